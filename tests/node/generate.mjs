// node generate.mjs MODEL.onnx TOKEN_COUNT ID... prints the prompt's ids and their greedy continuation, as JSON.
import { InferenceSession, Tensor } from "onnxruntime-node";

const CACHE_ROWS = 256;
const [modelPath, tokenCount, ...promptIds] = process.argv.slice(2);
const session = await InferenceSession.create(modelPath);
const createInt64Tensor = (values, shape) => new Tensor("int64", BigInt64Array.from(values, BigInt), shape);

const state = {}; // all zeros is the empty state
for (const { name, shape } of session.inputMetadata) {
  if (session.outputNames.includes(`next_${name}`)) {
    const sizes = [1, ...shape.slice(1).map((size) => (typeof size === "number" ? size : CACHE_ROWS))];
    state[name] = new Tensor("float32", new Float32Array(sizes.reduce((a, b) => a * b)), sizes);
  }
}

const tokenIds = promptIds.map(Number);
let position = 0;
for (let step = 0; step < Number(tokenCount); step++) {
  const stepIds = tokenIds.slice(position);
  const outputs = await session.run({
    input_ids: createInt64Tensor(stepIds, [1, stepIds.length]),
    positions: createInt64Tensor([position], [1]),
    lengths: createInt64Tensor([stepIds.length], [1]),
    ...state,
  });
  for (const name of Object.keys(state)) state[name] = outputs[`next_${name}`];
  position = tokenIds.length;
  const logits = outputs.logits.data;
  tokenIds.push(logits.reduce((best, logit, index) => (logit > logits[best] ? index : best), 0));
}
console.log(JSON.stringify(tokenIds));

"""Builds model.onnx: a function call for each call of the program, over the weight files of its stages."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...runtime.format.files import compute_content_digest
from ...runtime.format.manifest import Manifest
from ...runtime.format.ngrams import HISTORY_BUFFER, Ngrams
from ...runtime.format.program import LOGITS, TOKEN_IDS
from ...runtime.format.stages import File, ModelFile, ModelState, Stage
from ..tracing.recorder import IR_VERSION_OF_E8M0
from . import dispatch, ngram_lookup
from .graph_builder import GraphBuilder, StageLibrary, Values, get_onnx_type
from .program import get_call_name

FILE_NAME = "model.onnx"
_ROPE_FREQUENCIES = "rope.weight"


def write_model_file(output_directory: Path, manifest: Manifest, stage_library: StageLibrary) -> ModelFile:
    linker = _Linker(output_directory, manifest, stage_library)
    content = ir.to_proto(linker.link()).SerializeToString()
    (output_directory / FILE_NAME).write_bytes(content)
    onnx.checker.check_model(output_directory / FILE_NAME)
    return ModelFile(FILE_NAME, len(content), compute_content_digest(content), linker.state)


def _reads_8_bit_floats(model: ir.Model, function: ir.Function) -> bool:
    """ONNX Runtime 1.32 takes no E4M3 or E8M0 tensor as a function's input."""
    callees = (model.functions[key] for node in function if (key := node.op_identifier()) in model.functions)
    has_operator = any(node.op_type in ("QMoE", "MatMulBlockQuantizedFp8Weight") for node in function)
    return has_operator or any(_reads_8_bit_floats(model, callee) for callee in callees)


def _create_file_tensor(name: str, file: File, dtype: np.dtype[np.generic], row_shape: list[int]) -> ir.Value:
    shape = ir.Shape([file.bytes // dtype.itemsize // math.prod(row_shape), *row_shape])
    tensor = ir.ExternalTensor(file.path, 0, file.bytes, ir.DataType.from_numpy(dtype), shape=shape, name=name)
    return ir.Value(name=name, const_value=tensor)


class _Linker:
    def __init__(self, output_directory: Path, manifest: Manifest, stage_library: StageLibrary) -> None:
        self._directory, self._manifest, self._stage_library = output_directory, manifest, stage_library
        self._rope_frequencies: dict[bytes, ir.Value] = {}
        self._caches: dict[str, ir.Value] = {}  # after this step's update, by buffer name
        self._builder = GraphBuilder(stage_library, "model")
        self.state: list[ModelState] = []

    def link(self) -> ir.Model:
        builder, decoder, stages = self._builder, self._manifest.decoder, self._manifest.index_stages()
        assert decoder
        input_ids = builder.add_input("input_ids", "int64", ["batch", "tokens"])
        builder.add_step_inputs()
        builder.step_values |= builder.add_call(dispatch.MASK_PADDING, "padding", {"input_ids": input_ids})
        if self._stage_library.fuses_operators:
            builder.step_values |= builder.add_call(dispatch.STEP_SIZES, "sizes", {"input_ids": input_ids})
        values = {TOKEN_IDS: builder.step_values["token_ids"]} | (
            self._add_ngram_rows(decoder.ngrams) if decoder.ngrams else {}
        )
        for call in decoder.program:
            inputs = {port: values[name] for port, name in call.inputs.items()}
            if call.outputs["output"] == LOGITS:
                inputs = {
                    port: builder.add_call(dispatch.LAST_TOKEN, f"last_{port}", {"values": value})["output"]
                    for port, value in inputs.items()
                }
            outputs = self._call_stage(stages[call.kind, call.layer], inputs)
            values |= {name: outputs[port] for port, name in call.outputs.items()}
        logits = builder.add_call(dispatch.MASK_LOGITS, "mask_logits", {"head_output": values[LOGITS]})["logits"]
        builder.add_output(logits, LOGITS, ir.DataType.FLOAT, ir.Shape(["batch", decoder.vocabulary]))
        builder.graph.outputs.insert(0, builder.graph.outputs.pop())
        model = builder.create_model()
        if self._stage_library.fuses_operators or any(stage.uses_qmoe for stage in stages.values()):
            model.ir_version = IR_VERSION_OF_E8M0
            passes.InlinePass(partial(_reads_8_bit_floats, model))(model)
        if self._stage_library.fuses_operators:  # an Identity before a cache's output would copy the cache
            passes.IdentityEliminationPass()(model)
        return model

    def _add_ngram_rows(self, ngrams: Ngrams) -> dict[str, ir.Value]:
        """Return each table's rows. For a GPU they are inputs, since the tables stay on the host."""
        builder, manifest = self._builder, self._manifest
        dtype = manifest.layers[0].graphs[0].get_port("hidden_states").dtype
        if manifest.options.tune == "gpu":
            return {
                x.value_name: builder.add_input(x.value_name, dtype, ["batch", "tokens", len(x.moduli) * x.width])
                for x in ngrams.tables
            }
        history_shape = manifest.buffers[HISTORY_BUFFER].shape[1:]
        history = builder.add_input(HISTORY_BUFFER, "int64", ["batch", *history_shape])
        token_map = _create_file_tensor("token_map", ngrams.token_map, np.dtype(np.int64), [])
        text = ngram_lookup.format_ngram_keys(history_shape[0], len(ngrams.tables[0].multipliers), ngrams.pad_id)
        keys = builder.add_call(text, "ngrams", {"history": history, "token_map": token_map})
        builder.add_output(keys["next_history"], f"next_{HISTORY_BUFFER}", history.dtype, history.shape)
        self.state.append(ModelState(HISTORY_BUFFER, HISTORY_BUFFER, None))
        operands, rows = keys | ngram_lookup.create_decoding_tables(), {}
        for table in ngrams.tables:
            name, record_length = f"layer_{table.layer}.table", table.record_bytes // table.element_type.itemsize
            operands["records"] = _create_file_tensor(f"{name}.records", table, table.element_type, [record_length])
            text = ngram_lookup.format_table_rows(table, get_onnx_type(dtype))
            rows[table.value_name] = builder.add_call(text, name, operands)["rows"]
        return rows

    def _call_stage(self, stage: Stage, inputs: Values) -> Values:
        builder, call_name = self._builder, get_call_name(stage.kind, stage.layer)
        weights_file = stage.weights or stage.records
        assert weights_file
        inputs = {**inputs, **self._stage_library.create_weights(stage, weights_file.path, f"{call_name}.")}
        if stage.records:
            return self._call_experts(stage, len(stage.records.digests), inputs)
        if self._stage_library.fuses_operators and stage.is_attention:  # equal frequencies then give one RoPE table
            tensor = inputs[_ROPE_FREQUENCIES].const_value
            assert isinstance(tensor, ir.ExternalTensor)
            content = np.fromfile(
                self._directory / weights_file.path, np.uint8, tensor.nbytes, offset=tensor.offset or 0
            )
            inputs[_ROPE_FREQUENCIES] = self._rope_frequencies.setdefault(content.tobytes(), inputs[_ROPE_FREQUENCIES])
        state_inputs = builder.add_state_inputs(stage, f"layer_{stage.layer}.")
        inputs |= {x.name: self._caches[stage.bindings[x.name]] for x in stage.shared_inputs if x.role == "borrowed"}
        outputs = builder.add_call(self._stage_library.trace_stage(stage), call_name, inputs | state_inputs)
        for pair in stage.graphs[0].state:
            state, self._caches[stage.bindings[pair.input]] = state_inputs[pair.input], outputs[pair.output]
            builder.add_output(outputs[pair.output], f"next_{state.name}", state.dtype, state.shape)
            self.state.append(ModelState(str(state.name), stage.bindings[pair.input], pair.stride))
        return outputs

    def _call_experts(self, stage: Stage, expert_count: int, inputs: Values) -> Values:
        routing = dispatch.format_routing_weights(expert_count)
        inputs = {**inputs, **self._builder.add_call(routing, f"layer_{stage.layer}.routing", inputs)}
        library, dtype = self._stage_library, get_onnx_type(stage.graphs[0].get_port("output").dtype)
        if library.fuses_operators and "w2.fp4" in inputs:
            router = self._manifest.index_stages()["expert_input", stage.layer]
            assert stage.kernel and router.kernel
            top_k, limit = router.graphs[0].get_port("shares").shape[-1], stage.kernel.attributes["limit"]
            scaling = None if "is_unnormalized" in router.kernel.attributes else router.kernel.attributes["scaling"]
            text = dispatch.format_cuda_qmoe_experts(dtype, expert_count, top_k, limit, scaling)
        elif stage.uses_qmoe:
            text = dispatch.format_qmoe_experts(library.trace_stage(stage))
        elif self._manifest.options.tune == "cpu":
            text = dispatch.format_expert_loop(library.trace_stage(stage), dtype)
        else:
            text = dispatch.format_unrolled_experts(library.trace_stage(stage), dtype, expert_count)
        return self._builder.add_call(text, get_call_name(stage.kind, stage.layer), inputs)

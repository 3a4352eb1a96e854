"""A Flash layer's routed experts in isolation, compared with the integer modes of ONNX Runtime's QMoE."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper, save_model

from csaport.export import export
from csaport.export.families import PRESETS
from csaport.runtime import Model

from .common import CHUNK_SIZE, THREAD_COUNT, BenchmarkCase, log_progress, print_table, time_interleaved
from .whole_export import register_preset

EXPERT_COUNT = 32  # 25 MB each, so that none stays in the CPU cache
CONFIG = PRESETS["flash"] | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
CONFIG |= {"n_routed_experts": EXPERT_COUNT, "vocab_size": 320}
HIDDEN_SIZE = CONFIG["hidden_size"]
INTERMEDIATE_SIZE = CONFIG["moe_intermediate_size"]
TOP_K = CONFIG["num_experts_per_tok"]
# (weight bits, block size per scale). Both quantize their inputs to int8, and 4 bits cannot represent FP4's values.
QMOE_FORMATS = ((8, 128), (4, 32))
VARIANTS = {"float": {}, "int8": {"weights": "int8"}, "`--qmoe`": {"qmoe": True}}
VARIANTS["int8 with `--qmoe`"] = {"weights": "int8", "qmoe": True}
TOKEN_COUNTS = (1, 8, CHUNK_SIZE)


def run(tmp_path):
    source, runners = register_preset("experts", CONFIG), {}
    for variant, options in VARIANTS.items():
        export(source.identity.location, tmp_path / variant, whole_model=True, verify=False, **options)
        runners[f"csaport, {variant}"] = _create_csaport_runner(Model(tmp_path / variant, threads=THREAD_COUNT))
    for bits, block_size in QMOE_FORMATS:
        name = f"QMoE, {bits} bits, a scale for each {block_size}"
        log_progress(name)
        runners[name] = _create_qmoe_runner(tmp_path / f"{bits}-{block_size}.onnx", bits, block_size)
    columns = [
        time_interleaved({name: _create_case(runner, token_count) for name, runner in runners.items()}, 5)
        for token_count in TOKEN_COUNTS
    ]
    rows = [[name, *(f"{times_ms[name]:.1f}" for times_ms in columns)] for name in runners]
    print_table(f"{TOP_K} of {EXPERT_COUNT} Flash experts", ["ms, for tokens", *map(str, TOKEN_COUNTS)], rows)


def _create_case(runner, token_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((token_count, HIDDEN_SIZE), np.float32)
    return BenchmarkCase(
        lambda: runner(x, rng.standard_normal((token_count, EXPERT_COUNT), np.float32)),
        call_count=max(8 // token_count, 1),
    )


def _create_csaport_runner(model):
    experts = model._executor.experts[0]
    experts.file.read_verified_bytes()

    def run_experts(x, scores):
        selected = scores.argsort(1)[:, -TOP_K:]
        experts.add_to(np.zeros_like(x), x, selected, np.ones(selected.shape, np.float32))

    return run_experts


def _create_qmoe_runner(path, bits, block_size):
    rng, tensors = np.random.default_rng(0), {}
    for name, output_size, input_size in (
        ("w13", 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE),
        ("w2", HIDDEN_SIZE, INTERMEDIATE_SIZE),
    ):
        tensors[name] = rng.integers(256, size=(EXPERT_COUNT, output_size, input_size * bits // 8), dtype=np.uint8)
        shape = (EXPERT_COUNT, output_size, input_size // block_size)
        tensors[f"{name}_scale"] = np.full(shape, 2.0 ** -(bits + 4), np.float32)
    node = helper.make_node(
        "QMoE",
        ["x", "scores", "w13", "w13_scale", "", "w2", "w2_scale"],
        ["y"],
        domain="com.microsoft",
        k=TOP_K,
        activation_type="swiglu",
        swiglu_fusion=1,
        swiglu_limit=10.0,
        expert_weight_bits=bits,
        accuracy_level=4,  # the fastest level, with int8 inputs
        block_size=block_size,
    )
    x, scores, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["tokens", size])
        for name, size in (("x", HIDDEN_SIZE), ("scores", EXPERT_COUNT), ("y", HIDDEN_SIZE))
    )
    weights = [numpy_helper.from_array(values, name) for name, values in tensors.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "experts", [x, scores], [y], weights)
    save_model(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, save_as_external_data=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x, scores: session.run(None, {"x": x, "scores": scores})

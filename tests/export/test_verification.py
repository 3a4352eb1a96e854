"""Each fault injected into the exported files must fail verification at the affected stage."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from matplotlib.image import imread
from onnx import helper, numpy_helper

from csaport.export import VerificationError, export, verify
from csaport.export.families.core import CoreFamily
from csaport.export.reference.fake_quantization import FP4
from csaport.export.reference.formulas import load_float64_tensors
from csaport.export.reference.v4 import V4Layer, compress_tokens, rotate_entries
from csaport.export.source import open_source
from csaport.export.verification import comparator, memory
from csaport.export.verification.comparator import count_misrounded_blocks
from csaport.graphs.parts.rope import compute_rope_frequencies
from csaport.runtime import Session
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    compute_token_errors,
    copy_directory,
    edit_graphs,
    generate_v4_tensors,
    open_stored_weight,
    read_directory_files,
    run_cli,
    run_failing_command,
    sample_normal,
    write_checkpoint,
)


def create_weight_fault(name, transform):
    def inject_fault(directory):
        with open_stored_weight(directory, name) as weight:
            weight[:] = transform(np.array(weight))

    return inject_fault


def create_constant_fault(transform, pattern="*.onnx"):
    def edit(graph):
        for tensor in graph.initializer:
            if (
                tensor.data_location != tensor.EXTERNAL
                and (values := transform(numpy_helper.to_array(tensor))) is not None
            ):
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    return lambda directory: edit_graphs(directory, edit, pattern)


def shrink_window(mask):
    """If `mask` is the sliding window mask, return it with each token's oldest key masked out, otherwise None."""
    if mask.dtype == bool and mask.shape[-1] >= 128:
        return mask & (mask.cumsum(-1) > 1)


def create_node_fault(op_type, transform, pattern="*.onnx"):
    def edit(graph):
        for node in list(graph.node):
            if node.op_type == op_type:
                transform(graph, node)

    return lambda directory: edit_graphs(directory, edit, pattern)


def unmask_padding(graph, node):
    if node.input[1] == "hidden_states":
        node.input[2] = "hidden_states"


def drop_index_keys(graph, node):
    if node.input[0] == "index_keys":
        node.CopyFrom(helper.make_node("Identity", ["index_keys"], node.output))


def create_perturbation(delta):
    def perturb(weight):
        weight.flat[7] += delta
        return weight

    return perturb


FAULTS = {
    "sink dropped": (0, create_weight_fault("attn_sink.weight", lambda sink: sink - 1e30), "output"),
    "window off by one": (0, create_constant_fault(shrink_window), "output"),
    "window off by one in decode only": (2, create_constant_fault(shrink_window, "decode.onnx"), "output"),
    "window off by one in a short step only": (1, create_constant_fault(shrink_window, "step32.onnx"), "output"),
    "wrong rope base": (
        2,
        create_weight_fault("rope.weight", lambda _: compute_rope_frequencies(16, 10000.0).numpy()),
        "window",
    ),
    "indexer weights negated": (
        1,
        create_weight_fault("wx.weight", lambda w: np.vstack([w[:-8], -w[-8:]])),
        "selection",
    ),
    "index keys dropped": (1, create_node_fault("TensorScatter", drop_index_keys), "index_keys"),
    "position bias dropped": (2, create_weight_fault("compressor.ape.weight", np.zeros_like), "compressed"),
    "corrupt weight": (1, create_weight_fault("wo_b.weight", create_perturbation(0.05)), "output"),
    "padding unmasked": (1, create_node_fault("Where", unmask_padding), "output"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_fails_with_its_location(create_export, tmp_path, capsys, fault):
    layer, inject_fault, stage = FAULTS[fault]
    directory = copy_directory(create_export(), tmp_path)
    inject_fault(directory / f"layer_{layer}")
    status, _, message = run_cli(capsys, "verify", directory, "--layers", layer)
    assert status == 1
    assert re.search(rf"layer {layer} \(\w+\), position \d+, row 0, stage '{stage}'", message), message
    assert Manifest.load(directory).verification["passed"] is False


def test_corruption_within_tolerance_fails_the_digest_check(create_export, tmp_path, capsys):
    directory = copy_directory(create_export(), tmp_path)
    create_weight_fault("wo_b.weight", create_perturbation(1e-6))(directory / "layer_0")
    status, stdout, _ = run_cli(capsys, "verify", directory, "--json")
    assert status == 1
    assert [layer["failure"] and layer["failure"]["stage"] for layer in json.loads(stdout)["layers"]] == [
        "files",
        None,
        None,
    ]


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"dtype": "bf16"}, {"batch_size": 3}], ids=str)
def test_valid_export_passes_on_every_graph_and_is_unmodified(create_export, tmp_path, options):
    directory = copy_directory(create_export(**options), tmp_path)
    edit_graphs(directory, lambda graph: None)
    initial_files, report = read_directory_files(directory), verify(directory)
    assert [layer["graphs"] for layer in report["layers"]] == [
        len(layer.all_graphs) for layer in Manifest.load(directory).layers
    ]
    assert all(layer["last_position"] == 599 for layer in report["layers"])
    assert report["layers"][1]["selections_scored"] > 200
    assert read_directory_files(directory) == initial_files


def test_fp32_errors_are_far_below_tolerance(create_export):
    assert all(0 < layer["max_error"] < 5e-6 for layer in Manifest.load(create_export()).verification["layers"])


@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ({"dtype": "bf16"}, "output"),
        ({"weights": "int8"}, "wo_a_input"),
        ({"weights": "int8", "tune": "gpu"}, "output"),
    ],
    ids=str,
)
def test_low_precision_exports_fail_on_faults(create_export, tmp_path, options, stage):
    directory = copy_directory(create_export(**options), tmp_path)
    create_weight_fault("attn_sink.weight", lambda sink: sink - 1e30)(directory / "layer_0")
    create_node_fault("Relu", lambda graph, node: setattr(node, "op_type", "Abs"))(directory / "layer_1")
    create_constant_fault(shrink_window)(directory / "layer_2")
    with pytest.raises(VerificationError) as raised:
        verify(directory)
    assert [layer["failure"]["stage"] for layer in raised.value.report["layers"]] == [stage, "selection", stage]


def test_injected_fp16_overflow_is_detected(create_export, tmp_path):
    def insert_scale_round_trip(graph, node):
        """Multiply and divide the output of `node` by 256, which is exact unless the product overflows."""
        if node.input[1] == "hidden_states":
            output_name, node.output[0] = node.output[0], "x"
            graph.initializer.append(numpy_helper.from_array(np.float16(256), "factor"))
            insert_index = list(graph.node).index(node) + 1
            graph.node.insert(insert_index, helper.make_node("Div", ["large", "factor"], [output_name]))
            graph.node.insert(insert_index, helper.make_node("Mul", ["x", "factor"], ["large"]))

    directory = copy_directory(create_export(dtype="fp16"), tmp_path)
    create_node_fault("Where", insert_scale_round_trip)(directory / "layer_0")
    with pytest.raises(VerificationError, match=r"not finite.*outliers") as raised:
        verify(directory, layers=0)
    assert "keeps every fp16 rounding" in raised.value.report["method"]


@pytest.mark.parametrize(
    ("dtype", "unit_roundoff"), [pytest.param("fp16", 2**-11, marks=pytest.mark.exhaustive), ("bf16", 2**-8)]
)
@pytest.mark.slow
def test_half_precision_caches_are_accurate_at_million_token_context(create_export, dtype, unit_roundoff):
    directory = create_export(dtype=dtype, max_context=2**20, chunk_size=16)
    for layer, result in zip(
        Manifest.load(directory).layers, Manifest.load(directory).verification["layers"], strict=True
    ):
        assert result["last_position"] == 2**20 - 1
        assert unit_roundoff < result["median_error"] < 4 * unit_roundoff  # a smaller error implies elided roundings
        assert {layer.graphs[0].get_port(pair.input).dtype for pair in layer.graphs[0].state} == {
            dtype.replace("fp", "float").replace("bf", "bfloat")
        }
    graph = onnx.shape_inference.infer_shapes(onnx.load(directory / "layer_1" / "decode.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    sensitive_nodes = [node for node in graph.node if node.op_type in ("RMSNormalization", "Sin", "Softmax", "TopK")]
    assert len(sensitive_nodes) > 8 and {types[node.output[0]] for node in sensitive_nodes} == {onnx.TensorProto.FLOAT}


def test_weights_that_overflow_fp16_are_rejected(tmp_path, capsys):
    tensors = generate_v4_tensors()
    tensors["layers.0.attn.wkv.weight"][0, 0] = 1e6
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, tensors)
    assert "too large for torch.float16" in run_failing_command(
        capsys, "export", directory, tmp_path / "out", "--dtype", "fp16"
    )


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_incorrect_cache_rounding_is_detected(create_export, tmp_path, dtype):
    directory = copy_directory(create_export(rounding="deepseek", dtype=dtype), tmp_path)
    create_node_fault("Round", lambda graph, node: setattr(node, "op_type", "Floor"))(directory / "layer_0")
    create_node_fault(
        "Round", lambda graph, node: node.name.startswith("indexer/") and setattr(node, "op_type", "Identity")
    )(directory / "layer_1")
    with pytest.raises(VerificationError) as raised:
        verify(directory, layers="0-1")
    assert [layer["failure"]["stage"] for layer in raised.value.report["layers"]] == [
        "window rounding",
        "index_queries rounding",
    ]


def test_both_rounding_directions_are_accepted_only_near_a_tie():
    def count_misrounded(unrounded, actual):
        unrounded, actual = (np.array([[5.9 if x is unrounded else 6, x, *[0] * 30]]) for x in (unrounded, actual))
        return count_misrounded_blocks(actual, unrounded, np.ones(1), FP4, 1e-4)[0]

    assert [count_misrounded(2.50001, actual) for actual in (2, 3, 2.5, 4)] == [0, 0, 1, 1]
    assert [count_misrounded(2.51, actual) for actual in (2, 3)] == [1, 0]


def test_moved_source_is_accepted_and_modified_source_is_rejected(tmp_path, capsys):
    source, directory = write_checkpoint(tmp_path / "a", TINY, generate_v4_tensors()), tmp_path / "out"
    export(source, directory, layers=0, max_context=50, verify=False)
    moved_source = source.rename(tmp_path / "b")
    assert "--source" in run_failing_command(capsys, "verify", directory)
    assert "weights differ" in run_failing_command(capsys, "verify", directory, "--source", "preset:tiny")
    modified_source = write_checkpoint(tmp_path / "c", TINY | {"rope_theta": 500}, generate_v4_tensors())
    assert "config differs" in run_failing_command(capsys, "verify", directory, "--source", modified_source)
    assert Manifest.load(directory).verification is None
    assert run_cli(capsys, "verify", directory, "--source", moved_source)[0] == 0
    assert Manifest.load(directory).verification["passed"]


def test_verify_uses_and_validates_custom_inputs(create_export, tmp_path, capsys):
    path = tmp_path / "x.npy"
    np.save(path, sample_normal(590, 128))
    assert [layer["tokens"] for layer in verify(create_export(), inputs=path)["layers"]] == [590] * 3
    np.save(path, 6e4 * np.sign(sample_normal(1, 9, 128)))
    assert run_cli(capsys, "verify", create_export(dtype="fp16"), "--inputs", path)[0] == 1
    for array, message in [
        (sample_normal(601, 128), "1 to 600"),
        (sample_normal(5, 3), "shape"),
        (sample_normal(5, 128) * np.nan, "not finite"),
        (np.array([{}]), "cannot read"),
    ]:
        np.save(path, array)
        assert message in run_failing_command(capsys, "verify", create_export(), "--inputs", path)


def test_plots_are_written_for_passes_and_failures(create_export, tmp_path, capsys):
    directory = copy_directory(create_export(), tmp_path)
    assert run_cli(capsys, "verify", directory, "--plot", tmp_path / "pass.png")[0] == 0
    FAULTS["padding unmasked"][1](directory / "layer_1")
    assert run_cli(capsys, "verify", directory, "--plot", tmp_path / "fail.png")[0] == 1
    passed, failed = (imread(tmp_path / f"{name}.png") for name in ("pass", "fail"))
    assert passed.std() > 0.05 and not np.array_equal(passed, failed)
    assert "--plot needs" in run_failing_command(capsys, "verify", directory, "--plot", tmp_path / "nowhere" / "a.png")


@pytest.mark.slow
def test_every_top_k_graph_is_scored_at_any_sample_size(tmp_path, monkeypatch):
    monkeypatch.setattr(comparator, "MAX_SCORING_MULTIPLICATIONS", 1)
    monkeypatch.setattr(comparator, "MIN_SCORED_TOKENS", 2)
    layer = export("preset:tiny", tmp_path / "out", layers=1, max_context=3000).layers[0]
    top_k_graphs = [graph for graph in layer.graphs if graph.context > 67]
    assert len(top_k_graphs) > 5
    for graph in top_k_graphs:
        directory = copy_directory(tmp_path / "out", tmp_path / graph.path)
        create_node_fault("Relu", lambda graph, node: setattr(node, "op_type", "Abs"), graph.path)(directory)
        with pytest.raises(VerificationError, match=rf"stage 'selection'.*\({graph.path},"):
            verify(directory)


def test_unexecuted_or_unscored_graph_fails(create_export, tmp_path, monkeypatch):
    core_export, tiny_export = (
        copy_directory(create_export("csa_core"), tmp_path / "core"),
        copy_directory(create_export(), tmp_path),
    )
    monkeypatch.setattr(CoreFamily, "generate_cases", lambda *_: [])
    with pytest.raises(VerificationError, match=r"model\.onnx never ran"):
        verify(core_export)
    monkeypatch.setattr(comparator, "_sample_scored_tokens", lambda tokens, ranking: tokens[:0])
    with pytest.raises(VerificationError, match=r"no selection of layer_1/prefill\.onnx was scored"):
        verify(tiny_export, layers=1)


def test_edited_graph_with_identical_outputs_fails_the_digest_check(create_export, tmp_path):
    directory = copy_directory(create_export(), tmp_path)
    edit_graphs(directory, lambda graph: setattr(graph, "name", "edited"), "layer_0/step8.onnx")
    with pytest.raises(VerificationError, match=r"stage 'files'.*step8\.onnx.*\n.*export it again"):
        verify(directory, layers=0)


def test_reported_end_to_end_error_matches_measured_error(create_export, tmp_path):
    np.save(tmp_path / "x.npy", x := sample_normal(1, 500, 128))
    int8_export = create_export(weights="int8")
    (reported,) = verify(int8_export, layers=1, inputs=tmp_path / "x.npy")["layers"]
    measured = compute_token_errors(Session(int8_export, 1).run(x), Session(create_export(), 1).run(x))[0, 67:]
    assert reported["own_max_error"] == pytest.approx(measured.max(), 1e-3)
    assert reported["own_median_error"] == pytest.approx(np.median(measured), 1e-3)
    assert reported["own_max_error"] > 3 * reported["max_loss"]


@pytest.mark.slow
def test_outliers_amplify_gate_rounding_error_in_pooled_entries(create_export, tmp_path):
    """When pooled from the graph's rounded projections, the same entry differs by at most one unit roundoff."""
    source, unit_roundoff, max_errors = open_source("preset:tiny"), 2**-8, np.zeros(2)
    weights = load_float64_tensors(source.get_layer_weights(1).read, source.layers[1].get_tensor_shapes())
    layer, session = V4Layer(source.layers[1], weights, False), Session(create_export(dtype="bf16"), 1)
    for seed in range(400):
        x = sample_normal(1, 8, 128, seed=seed)
        x[..., ::43] = 400 * np.tanh(x[..., :1])
        x = x.astype(ml_dtypes.bfloat16).astype(np.float64)
        session.reset()
        session.run(x)
        state = session.snapshot().rows[0]
        exact = rotate_entries(
            layer, compress_tokens(layer, "compressor", x[0], np.arange(8), 0 * state["tail"])[1]
        ).values[1]
        identity_weights = {
            f"compressor.{name}.weight": w for name, w in zip(("wkv", "wgate"), np.split(np.eye(320), 2), strict=True)
        }
        tail = state["tail"].astype(np.float64)
        pooled = compress_tokens(
            layer._replace(weights=weights | identity_weights), "compressor", tail, np.arange(8), 0 * tail
        )[1]
        repooled = rotate_entries(layer, pooled).values[1]
        max_errors = np.maximum(max_errors, compute_token_errors([state["compressed"][1]] * 2, [exact, repooled]))
    assert max_errors[0] > 10 * unit_roundoff and max_errors[1] < unit_roundoff


@pytest.mark.parametrize("dtype", ["fp16", pytest.param("bf16", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_correct_half_precision_exports_pass_on_random_weights(tmp_path, dtype):
    for seed in range(10):
        directory = write_checkpoint(tmp_path / str(seed), TINY, generate_v4_tensors(seed=seed))
        assert export(directory, directory / "out", layers=1, dtype=dtype, max_context=300).verification["passed"]


def test_failure_message_suggests_a_fix(create_export, tmp_path, capsys):
    np.save(tmp_path / "x.npy", 6e4 * np.sign(sample_normal(1, 9, 128)))
    assert (
        "Try --dtype bf16" in run_cli(capsys, "verify", create_export(dtype="fp16"), "--inputs", tmp_path / "x.npy")[2]
    )


def test_verification_exceeding_available_memory_is_rejected_before_writing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 3 * 10**9)
    message = run_failing_command(capsys, "export", "preset:flash", tmp_path / "out", "--batch-size", 32)
    assert "3.0 GB is available" in message and "--no-verify" in message and not list(tmp_path.iterdir())

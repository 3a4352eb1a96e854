"""model.onnx: its contract, its structure, and its verification."""

import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest
from onnx.external_data_helper import ExternalDataInfo

from csaport.export import VerificationError, export, verify
from csaport.export.linking import dispatch
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.export.verification import model_file_trace
from csaport.graphs.parts.symbolic import clamp_size, create_size
from csaport.runtime import Model, Snapshot
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    ROOT,
    TINY,
    assert_close,
    compute_token_errors,
    copy_directory,
    generate_model_tensors,
    require_reference_case,
    run_cli,
    sample_token_ids,
    write_checkpoint,
)
from .test_older_runtimes import get_openvino_core

pytestmark = pytest.mark.filterwarnings("ignore:without AVX-512")
SMALL_CONFIG = TINY | {"num_hidden_layers": 1, "compress_ratios": [4], "hc_sinkhorn_iters": 2}
# Ragged lengths, an inactive sequence, and enough tokens to complete an HCA entry and for top-k to discard entries.
CALL_LENGTHS = [[1, 1, 0], [3, 0, 2], [140, 9, 70], [1, 1, 1], [2, 7, 0], [1, 0, 1]]


@pytest.fixture(scope="module")
def export_directory(create_export):
    return create_export(whole_model=True, batch_size=3)


def load_structure(directory):
    return onnx.load(directory / "model.onnx", load_external_data=False)


def iter_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from iter_nodes(attribute.g.node)


class ModelLoop:
    """The documented generation loop. `run(feeds)` executes the graph and returns its outputs by name."""

    def __init__(self, directory, batch_size=1, cache_rows=256, run=None):
        self.run_graph, self.positions, self.state = (
            run or self.open_session(directory),
            np.zeros(batch_size, np.int64),
            {},
        )
        for value in (x for x in load_structure(directory).graph.input[3:] if not x.name.endswith("engram_rows")):
            tensor_type = value.type.tensor_type
            shape = [batch_size, *(dim.dim_value or cache_rows for dim in tensor_type.shape.dim[1:])]
            self.state[value.name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))

    @staticmethod
    def open_session(directory, provider="CPUExecutionProvider"):
        session = ort.InferenceSession(directory / "model.onnx", providers=[provider])
        return lambda feeds: dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))

    def step(self, ids, lengths=None):
        lengths = np.array([len(row) for row in ids] if lengths is None else lengths)
        outputs = self.run_graph(
            {"input_ids": np.array(ids), "positions": self.positions, "lengths": lengths} | self.state
        )
        self.state = {name: np.array(outputs[f"next_{name}"]) for name in self.state}
        self.positions = self.positions + lengths
        return np.array(outputs["logits"])


def compare_with_model(loop, model):
    """Return each active row's logit error over `CALL_LENGTHS`. The padding has ids outside the vocabulary."""
    errors = []
    for seed, lengths in enumerate(np.array(CALL_LENGTHS)):
        ids = np.where(
            np.arange(lengths.max()) < lengths[:, None], sample_token_ids(3, lengths.max(), seed=seed), -(10**6)
        )
        actual, expected = loop.step(ids, lengths), model.run(ids, lengths)
        assert actual.dtype == np.float32 and not actual[lengths == 0].any()
        errors += list(compute_token_errors(actual[lengths > 0], expected[lengths > 0]))
    return np.array(errors)


def test_ragged_batch_matches_model_logits_and_state_without_warnings(export_directory, capfd):
    loop, model = ModelLoop(export_directory, 3), Model(export_directory)
    assert compare_with_model(loop, model).max() < 1e-5 and capfd.readouterr().err == ""
    for state_input in Manifest.load(export_directory).decoder.model.state:
        for actual, expected in zip(loop.state[state_input.name], model.snapshot().rows, strict=True):
            rows = expected[state_input.buffer]
            np.testing.assert_allclose(actual.reshape(-1, rows.shape[1])[: len(rows)], rows, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"tune": "gpu"}, 1e-5), ({"tune": "gpu", "opset": 18, "form": "mask"}, 1e-5), ({"dtype": "fp16"}, 4e-3)],
    ids=str,
)
def test_gpu_export_has_no_control_flow_and_matches_model_logits(tmp_path, options, tolerance):
    source = write_checkpoint(tmp_path / "checkpoint", SMALL_CONFIG, generate_model_tensors(SMALL_CONFIG))
    export(
        source,
        directory := tmp_path / "export",
        whole_model=True,
        batch_size=3,
        max_context=200,
        verify=False,
        **options,
    )
    inlined = onnx.inliner.inline_local_functions(load_structure(directory))
    assert not {"Loop", "If", "NonZero", "Unique", "Compress"} & {node.op_type for node in inlined.graph.node}
    data_values = {value.name for value in inlined.graph.input}
    for node in inlined.graph.node:
        if node.op_type in ("Reshape", "Slice", "Expand", "Split", "TopK", "Range"):
            assert data_values.isdisjoint(node.input[node.op_type != "Range" :]), node.name
        if node.op_type != "Shape" and not data_values.isdisjoint(node.input):
            data_values.update(node.output)
    assert np.median(compare_with_model(ModelLoop(directory, 3), Model(directory))) < tolerance


def test_model_onnx_is_not_limited_by_export_batch_size_or_context(tmp_path):
    case = require_reference_case("v4-model")
    expected = np.load(case / "expected.npz")
    export(case / "checkpoint", tmp_path, whole_model=True, max_context=1, verify=False)
    loop = ModelLoop(tmp_path, batch_size=2, cache_rows=400)
    logits = loop.step(expected["token_ids"][[0, 0]], [expected["token_ids"].shape[1], 77])
    np.testing.assert_allclose(logits, expected["logits"][0, [-1, 76]], atol=1e-4, rtol=0)
    for token_id in expected["greedy"][0]:
        assert logits[0].argmax() == token_id
        logits = loop.step([[token_id], [0]])


def test_model_onnx_resumes_long_context_from_model_state(create_export):
    directory = create_export(whole_model=True, verify=False, max_context=32768)
    model, manifest, loop = Model(directory), Manifest.load(directory), ModelLoop(directory, cache_rows=8192)
    past = create_random_snapshot(manifest, manifest.layers, 32_000)
    model.restore(Snapshot(model.snapshot().stages, past.positions, past.rows))
    loop.positions += 32_000
    for state_input in manifest.decoder.model.state:
        rows = past.rows[0][state_input.buffer]
        loop.state[state_input.name].reshape(-1)[: rows.size] = rows.reshape(-1)
    for token_count in (1, 9, 1):
        assert_close(loop.step(ids := sample_token_ids(1, token_count)), model.run(ids), 1e-4)


def test_cache_with_too_few_rows_raises(export_directory):
    loop = ModelLoop(export_directory, cache_rows=2)
    loop.step(sample_token_ids(1, 8))
    with pytest.raises(Exception, match="invalid indice"):
        loop.step([[5]])


def test_model_onnx_is_standard_preserves_module_structure_and_embeds_no_weights(export_directory):
    onnx.checker.check_model(export_directory / "model.onnx", full_check=True)
    model, manifest = load_structure(export_directory), Manifest.load(export_directory)
    function_names = {function.name for function in model.functions}
    assert {"HyperConnection", "Compressor", "Indexer", "SparseAttention", "Router", "RoutedExperts"} <= function_names
    for node in iter_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        assert node.op_type in function_names if node.domain else onnx.defs.has(node.op_type)
    shapes = {
        x.name: [dim.dim_param or dim.dim_value for dim in x.type.tensor_type.shape.dim]
        for x in (*model.graph.input, *model.graph.output)
    }
    assert (shapes["input_ids"], shapes["logits"]) == (["batch", "tokens"], ["batch", 300])
    assert shapes["layer_1.index_keys"] == shapes["next_layer_1.index_keys"] == ["batch", 1, "cache_rows_4", 32]

    ranges = sorted((x.location, x.offset, x.length) for x in map(ExternalDataInfo, model.graph.initializer))
    assert {path for path, _, _ in ranges} == {(stage.weights or stage.records).path for stage in manifest.stages}
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(ranges))
    assert manifest.decoder.model.bytes < 200_000


def test_step_runs_only_the_experts_of_valid_tokens(export_directory, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(export_directory / "model.onnx", options, ["CPUExecutionProvider"])
    feeds = {"input_ids": sample_token_ids(1, 30), "positions": np.array([0]), "lengths": np.array([1])}
    session.run(["logits"], feeds | ModelLoop(export_directory, run=len).state)
    operators = [
        event.get("args", {}).get("op_name", "") for event in json.loads(Path(session.end_profiling()).read_text())
    ]
    assert sum(name.startswith("MatMulInteger") for name in operators) == 3 * TINY["num_experts_per_tok"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "original", "replacement"),
    [
        ("LAST_TOKEN", "Sub(lengths, one)", "Sub(one, one)"),
        ("LAST_TOKEN", "Sub(lengths, one)", "Sub(lengths, lengths)"),
        ("MASK_PADDING", "Where(is_valid, input_ids, zero)", "Where(is_valid, zero, input_ids)"),
        ("MASK_LOGITS", "Greater(length_column, zero)", "Less(length_column, zero)"),
    ],
)
def test_fault_in_model_onnx_fails_the_export(tmp_path, monkeypatch, name, original, replacement):
    monkeypatch.setattr(dispatch, name, getattr(dispatch, name).replace(original, replacement))
    source = write_checkpoint(tmp_path / "checkpoint", SMALL_CONFIG, generate_model_tensors(SMALL_CONFIG))
    with pytest.raises(VerificationError, match=r"model\.onnx") as raised:
        export(source, tmp_path / "export", whole_model=True, max_context=16, chunk_size=1)
    assert raised.value.report["model"]["passed"] and not raised.value.report["model_onnx"]["passed"]


def test_segmented_verification_accepts_hard_links_and_detects_corruption(tmp_path, monkeypatch, capsys):
    source = write_checkpoint(tmp_path / "checkpoint", SMALL_CONFIG, generate_model_tensors(SMALL_CONFIG))
    manifest = export(source, directory := tmp_path / "export", whole_model=True, max_context=80, chunk_size=1)
    (tmp_path / "link").hardlink_to(directory / "head/weights.bin")
    monkeypatch.setattr(model_file_trace, "MAX_SEGMENT_BYTES", 1)
    report = verify(directory)["model_onnx"]
    assert report["passed"] and report["tokens"] == manifest.verification["model_onnx"]["tokens"] > 0
    (directory / "model.onnx").write_bytes(b"damage")
    status, _, stderr = run_cli(capsys, "verify", directory)
    assert "PROBLEM: model.onnx has 6 bytes" in run_cli(capsys, "inspect", directory)[1]
    assert status == 1 and "model.onnx: expected XXH3-128" in stderr


@pytest.mark.slow
def test_openvino_runs_model_onnx_with_functions_inlined(export_directory, tmp_path):
    directory = copy_directory(export_directory, tmp_path)
    onnx.save(onnx.inliner.inline_local_functions(load_structure(directory)), directory / "inlined.onnx")
    precision = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    compiled = get_openvino_core().compile_model(directory / "inlined.onnx", "CPU", precision)
    assert compare_with_model(ModelLoop(directory, 3, run=compiled), Model(directory)).max() < 1e-4


@pytest.mark.node
def test_onnxruntime_node_matches_model_tokens(tmp_path):
    export(ROOT / "demo/model", tmp_path, whole_model=True, verify=False)
    model = Model(tmp_path)
    prompt_ids = model.tokenizer.encode("And the king said")
    arguments = [ROOT / "tests/node/generate.mjs", tmp_path / "model.onnx", 40, *prompt_ids]
    result = subprocess.run(["node", *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    assert json.loads(result.stdout) == prompt_ids + model.generate([prompt_ids], 40, stop_at_eos=False)[0]


def test_symbolic_size_rejects_branching_and_differs_from_its_clamp():
    size = create_size((1009, 2003), "Input")
    assert type((size + 128) - size) is int and (-(-size // 4)).samples == (253, 501)
    assert len({x.samples for x in (size, size - 4, clamp_size(size, minimum=1), clamp_size(size, maximum=1))}) == 4
    assert (clamp_size(0, minimum=1), clamp_size(9, maximum=4)) == (1, 4)
    with pytest.raises(TypeError, match="symbolic size"):
        max(size, 1)

"""TensorRT-RTX builds for an explicit target. They check that TensorRT accepts each graph, not its outputs."""

import json
import shlex

import msgspec
import onnx
import pytest

from csaport.export import build, export, inspect
from csaport.export.engines import builder
from csaport.export.engines.compiler import Compiler
from csaport.runtime import InputError, ProviderError, Session
from csaport.runtime.backends.gpu.program import build_device_model
from csaport.runtime.backends.gpu.tensorrt_library import load_tensorrt_library
from csaport.runtime.format.costs import specialize_stage_for_gpu
from csaport.runtime.format.files import compute_file_digest
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.format.stage_files import StageFiles

from ..helpers import (
    copy_directory,
    edit_graphs,
    open_stored_weight,
    read_directory_files,
    run_cli,
    run_failing_command,
)

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed: pip install '.[tensorrt-rtx]'")
pytestmark = pytest.mark.engines
RTX_OPTIONS = {"backend": "tensorrt-rtx", "target": "sm89"}
DTYPES = ("fp32", "fp16", "bf16")
# Each block, form, format and dtype is built, but not every combination.
BUILD_MATRIX = [
    ("tiny", {"dtype": "fp32", "form": "mask", "batch_size": 3}),
    ("tiny", {"dtype": "fp16", "form": "gather", "batch_size": 3}),
    ("tiny", {"dtype": "bf16", "form": "mask", "layers": 1}),
    ("tiny", {"dtype": "fp16", "form": "mask", "layers": 1, "shards": 2, "rounding": "deepseek"}),
    ("tiny", {"dtype": "fp32", "layers": 1, "weights": "int8", "opset": 18, "batch_size": 2}),
    ("tiny", {"dtype": "bf16", "layers": 1, "weights": "int8", "rounding": "deepseek"}),
    ("tiny", {"layers": 1, "tune": "cpu"}),
    ("v41", {"dtype": "fp16", "batch_size": 2}),
    ("v41", {"dtype": "bf16", "weights": "int8", "opset": 18, "layers": 2}),
    ("published", {"whole_model": True, "provider": "tensorrt"}),
    ("tiny", {"whole_model": True, "dtype": "fp16", "weights": "int8", "opset": 18}),
    *((source, {"dtype": dtype, "batch_size": 2}) for source in ("latent", "csa_core", "hca_core") for dtype in DTYPES),
    ("csa_core", {"form": "mask"}),
]


@pytest.fixture(autouse=True)
def disable_gpu(monkeypatch):
    """Simulate a missing GPU, so that the tests only build engines, even on a machine that could run them."""

    def raise_no_gpu(extra, device):
        raise ProviderError("no usable NVIDIA GPU")

    monkeypatch.setattr(builder, "Device", raise_no_gpu)


@pytest.mark.parametrize(("source", "options"), BUILD_MATRIX, ids=str)
def test_every_graph_builds(create_export, tmp_path, source, options):
    directory = copy_directory(create_export(source, **{"tune": "gpu", "verify": False} | options), tmp_path)
    report = build(directory, **RTX_OPTIONS)
    manifest = Manifest.load(directory)
    graphs = [
        graph for stage in manifest.stages for graph in specialize_stage_for_gpu(stage, manifest.options.tune).graphs
    ]
    matmul_paths = {directory / engine.path for engine in manifest.matmul_engines.values()}
    assert {(directory / x.path).with_suffix(".engine") for x in graphs} | matmul_paths == set(
        directory.rglob("*.engine")
    )
    assert bool(matmul_paths) == (manifest.options.tune == "gpu" and source in ("tiny", "v41", "published"))
    assert len(graphs) == sum(len(stage.all_graphs) for stage in manifest.stages) or manifest.options.tune == "cpu"
    assert report["verification"] is None
    for graph in graphs:
        engine = graph.engine
        assert (engine.target, engine.version, engine.verified) == ("sm89", trt.__version__, None)
        assert (engine.graph_digest, engine.bytes) == (
            compute_file_digest(directory / graph.path),
            (directory / engine.path).stat().st_size,
        )


@pytest.mark.parametrize("tune", ["gpu", "cpu"])
def test_flash_csa_layer_engine_count_size_and_scratch_are_bounded(tmp_path, tune):
    """By default, TensorRT fuses the index score tiles, which requires over 2 GB at this context length."""
    options = {"dtype": "fp16", "max_context": 2**17} if tune == "gpu" else {"max_context": 8192}
    (stage,) = export("preset:flash", tmp_path / "out", layers=1, verify=False, **options).layers
    engines = build(tmp_path / "out", **RTX_OPTIONS)["engines"]
    assert sum("matmul" not in x["path"] for x in engines) <= len(stage.graphs) / (1 if tune == "gpu" else 4)
    assert all(engine["bytes"] < stage.weights.bytes / 10 and engine["scratch_bytes"] < 1.5e9 for engine in engines)
    assert inspect(tmp_path / "out")["device_memory"]["scratch"] == max(engine["scratch_bytes"] for engine in engines)


@pytest.fixture
def built_export(create_export, tmp_path, capsys):
    directory = copy_directory(create_export(layers=1, tune="gpu"), tmp_path / "it's here")
    status, stdout, stderr = run_cli(capsys, "build", directory, "--backend", "tensorrt-rtx", "--target", "sm89")
    assert status == 0 and "built but not run" in stdout and "[3/3]" in stderr
    return directory


def test_caches_are_updated_in_place_and_tf32_is_disabled(built_export):
    compiler, stage = Compiler("tensorrt-rtx", "sm89", None), Manifest.load(built_export).layers[0]
    builder = trt.Builder(load_tensorrt_library("tensorrt-rtx").logger)
    assert not compiler.create_compiler_config(builder).get_flag(trt.BuilderFlag.TF32)
    network, _parser = compiler.parse_network(
        builder, build_device_model(StageFiles(built_export, stage), stage.graphs[-1]), "decode"
    )
    assert [network.get_layer(index).type for index in range(network.num_layers)].count(
        trt.LayerType.KV_CACHE_UPDATE
    ) == 2


def test_inspect_shows_engines_and_overwrite_replaces_them(built_export):
    assert [graph["engine"]["target"] for graph in inspect(built_export)["layers"][0]["graphs"]] == ["sm89"] * 3
    export("preset:tiny", built_export, layers=0, max_context=50, overwrite=True)
    assert not list(built_export.rglob("*.engine"))


def modify_weights(directory):
    with open_stored_weight(directory / "layer_1", "wx.weight") as weight:
        weight[0, 0] += 1


def edit_graphs_and_digests(directory, edit):
    """Apply `edit` to the graphs and update their manifest digests, as if they had been exported with the edit."""
    edit_graphs(directory, edit)
    manifest = Manifest.load(directory)
    for graph in manifest.layers[0].graphs:
        graph.digest = compute_file_digest(directory / graph.path)
    manifest.save(directory)


def test_build_rejects_modified_files(built_export, capsys):
    modify_weights(built_export)
    assert "weights.bin: expected XXH3-128" in run_failing_command(
        capsys, "build", built_export, "--backend", "tensorrt-rtx"
    )


def change_engine_version(directory):
    manifest = Manifest.load(directory)
    manifest.layers[0].graphs[0].engine = msgspec.structs.replace(manifest.layers[0].graphs[0].engine, version="0.9")
    manifest.save(directory)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (
            lambda directory: edit_graphs_and_digests(directory, lambda graph: setattr(graph, "name", "edited")),
            "is stale",
        ),
        (
            lambda directory: (directory / "layer_1/decode.engine").write_bytes(
                (directory / "layer_1/prefill.engine").read_bytes()
            ),
            "is not the engine",
        ),
        (lambda directory: (directory / "layer_1/decode.engine").unlink(), "is missing"),
        (change_engine_version, "built by tensorrt-rtx 0.9"),
    ],
)
def test_stale_or_mismatched_engine_is_rejected_with_rebuild_command(built_export, inject_fault, message):
    inject_fault(built_export)
    with pytest.raises(InputError, match=message) as raised:
        Session(built_export, provider="tensorrt")
    rebuild_command = shlex.split(str(raised.value).split("Rebuild it with: ")[1])
    assert rebuild_command == ["csaport", "build", str(built_export), "--backend", "tensorrt-rtx", "--target", "sm89"]


def test_parser_error_names_the_node_and_preserves_existing_engines(built_export, capsys):
    def insert_unsupported_operator(graph):
        node = next(node for node in graph.node if node.op_type == "Softmax")
        node.op_type, node.name = "Det", "the/culprit"
        node.ClearField("attribute")

    edit_graphs_and_digests(built_export, insert_unsupported_operator)
    initial_files = read_directory_files(built_export)
    status, _, message = run_cli(capsys, "build", built_export, "--backend", "tensorrt-rtx", "--target", "sm89")
    assert status == 1 and "node the/culprit (Det)" in message
    assert read_directory_files(built_export) == initial_files


def test_builder_error_names_the_node(built_export, capsys):
    def remove_cache_output(graph):
        node = next(node for node in graph.node if node.op_type == "TensorScatter")
        node.name = "the/culprit"
        graph.output.remove(next(value for value in graph.output if value.name == node.output[0]))

    edit_graphs_and_digests(built_export, remove_cache_output)
    onnx.checker.check_model(built_export / "layer_1" / "prefill.onnx")
    status, _, message = run_cli(capsys, "build", built_export, "--backend", "tensorrt-rtx", "--target", "sm89")
    assert status == 1 and "cannot build" in message and "the/culprit" in message


def test_export_directory_is_locked_during_build(built_export, monkeypatch):
    original_compile = Compiler.compile

    def compile_with_concurrent_writes(compiler, *arguments):
        for write in (
            lambda: build(built_export, **RTX_OPTIONS),
            lambda: export("preset:tiny", built_export, overwrite=True),
        ):
            with pytest.raises(InputError, match="another export or build is writing"):
                write()
        return original_compile(compiler, *arguments)

    monkeypatch.setattr(Compiler, "compile", compile_with_concurrent_writes)
    assert len(build(built_export, **RTX_OPTIONS)["engines"]) == 3 + 4  # the graphs, and the matmuls


def test_target_validation_and_default(built_export, capsys):
    message = run_failing_command(capsys, "build", built_export, "--backend", "tensorrt-rtx", "--target", "sm90")
    assert "choose from sm" in message and "H100" in message and "--backend tensorrt" in message
    status, stdout, _ = run_cli(capsys, "build", built_export, "--backend", "tensorrt-rtx", "--json")
    assert (status, json.loads(stdout)["target"]) == (0, "any")

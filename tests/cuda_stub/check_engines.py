"""The full GPU runtime with a fake TensorRT that computes on the CPU, so the state's values are checked too."""

import functools
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest

from benchmarks import providers
from csaport.export import build
from csaport.export.engines import builder
from csaport.export.timing.benchmark import create_random_inputs
from csaport.runtime import DeviceTensor, InputError, Model, ProviderError, Session, Stack
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.backends.gpu.tensorrt_library import BACKENDS
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.placement.sizes import ModelSizes

from ..helpers import (
    assert_close,
    assert_same_state,
    copy_directory,
    run_failing_command,
    sample_normal,
    sample_token_ids,
)
from . import engines
from .control import counting, create_host_view

pytestmark = pytest.mark.usefixtures("install_fake_tensorrt")


@pytest.fixture
def create_engine_export(create_export, tmp_path):
    def export_and_build(source="tiny", backend="tensorrt", **options):
        export_directory = copy_directory(create_export(source, **{"tune": "gpu"} | options), tmp_path)
        assert build(export_directory, backend=backend)["verification"]["passed"]
        return export_directory

    return export_and_build


def copy_to_device(values, device=0):
    """Copy `values` to GPU `device`, and return a cuda.core view with the same strides."""
    gpu, base_array = Device("cuda", device), values if values.base is None else values.base
    base_tensor, offset = DeviceTensor.from_array(gpu, base_array), values.ctypes.data - base_array.ctypes.data
    buffer = gpu.core.Buffer.from_handle(base_tensor.pointer + offset, base_array.nbytes - offset, owner=base_tensor)
    strides = tuple(stride // values.itemsize for stride in values.strides)
    with gpu:
        return gpu.core.utils.StridedMemoryView.from_buffer(buffer, values.shape, strides, dtype=values.dtype)


def copy_to_host(tensor):
    """Import `tensor` through DLPack, as another library would, and return a host copy."""
    gpu = Device("cuda")
    with gpu:
        view = gpu.core.utils.StridedMemoryView.from_dlpack(tensor, int(gpu.stream.handle))
    gpu.synchronize_stream()
    assert view.is_device_accessible
    return create_host_view(view.ptr, view.shape, view.dtype).copy()


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        *zip(BACKENDS * 2, [{}, {"opset": 18}, {"shards": 2, "layers": 1}, {"tune": "cpu", "layers": 1}], strict=True),
        ("tensorrt", {"source": "v41", "layers": 5, "rounding": "none"}),
    ],
    ids=str,
)
def test_a_stack_matches_cpu_results_for_host_and_device_tensors(create_engine_export, backend, options):
    export_directory, x = create_engine_export(backend=backend, batch_size=2, **options), sample_normal(2, 420, 128)
    cpu_stack, gpu_stack, start = Stack(export_directory), Stack(export_directory, "tensorrt"), 0
    calls = [(1, None), (130, [130, 7]), (1, [0, 1]), (1, None), (3, [0, 0]), (0, None), (5, None), (270, [3, 270])]
    for call_index, (tokens, lengths) in enumerate(calls):
        chunk, start = x[:, start : start + tokens], start + tokens
        for layer in gpu_stack.layers:
            if (call_index + layer) % 2 and tokens:
                actual = copy_to_host(gpu_stack.run(layer, copy_to_device(chunk), lengths))
            else:
                actual = gpu_stack.run(layer, chunk, lengths)
            np.testing.assert_allclose(actual, cpu_stack.run(layer, chunk, lengths), atol=1e-4)
    gpu_state, cpu_state = gpu_stack.snapshot(), cpu_stack.snapshot()
    assert gpu_state.positions == cpu_state.positions == (140, 285)
    for name in gpu_state.rows[1]:
        np.testing.assert_allclose(gpu_state.rows[1][name], cpu_state.rows[1][name], atol=1e-4)
    assert len(engines.Runtime._latest._scratch_pointers) == 1


@pytest.mark.parametrize("source", ["latent", "csa_core"])
def test_latent_and_core_blocks_verify_and_accept_device_tensors(create_engine_export, source):
    export_directory = create_engine_export(source)
    inputs = create_random_inputs(Manifest.load(export_directory).layers[0].graphs[0])
    actual = Session(export_directory, provider="tensorrt").run(
        **{name: copy_to_device(x) for name, x in inputs.items()}
    )
    assert_close(copy_to_host(actual), Session(export_directory).run(**inputs))


@pytest.mark.parametrize(("stream", "expected_waits"), [(None, 1), (1, 1), (2, 1), (-1, 0)])
def test_a_result_outlives_its_session_and_the_dlpack_consumer_stream_waits_for_it(
    create_engine_export, stream, expected_waits
):
    export_directory, x = create_engine_export(layers=0), sample_normal(1, 5, 128)
    y = Session(export_directory, provider="tensorrt").run(copy_to_device(x))
    with counting() as export_counts:
        y.__dlpack__(stream=stream, max_version=(1, 0))
    assert (export_counts.stream_waits, export_counts.syncs) == (expected_waits, 0)
    assert_close(y.numpy(), Session(export_directory).run(x))


def test_layers_of_the_same_kind_and_shards_share_an_engine(create_engine_export):
    export_directory = create_engine_export(shards=2, layers=1)
    with counting() as open_counts:
        stack = Stack(export_directory, "tensorrt")
    graphs = [graph for stage in Manifest.load(export_directory).layers for graph in stage.graphs]
    assert engines.Runtime._latest._load_count == len(graphs) // 2
    assert all(graph.engine.verified and graph.engine.weights_digest is None for graph in graphs)
    weight_bytes = sum(path.stat().st_size for path in export_directory.rglob("weights.bin"))
    assert open_counts.bytes_in < weight_bytes and stack.on_device


@pytest.mark.parametrize("convert_input", [np.asarray, copy_to_device])
@pytest.mark.parametrize("embeds_weights", [False, True])
def test_non_finite_values_are_reported_and_leave_the_state_unchanged(
    create_engine_export, monkeypatch, tmp_path, convert_input, embeds_weights
):
    if embeds_weights:  # engines from the first release embed their weights and have no checksum output
        monkeypatch.setattr(
            builder, "build_device_model", lambda files, graph: onnx.load(files.export_directory / graph.path)
        )
    session, x = Session(create_engine_export(layers=1, batch_size=2), provider="tensorrt"), sample_normal(2, 300, 128)
    x[0, 100:] = np.nan
    session.run(convert_input(x), [100, 300])
    initial_state = session.snapshot()
    for value, message in [
        (np.inf, "hidden_states is not finite in float32 at row 1, token 200"),
        (3e38, "row 1 over"),
    ]:
        x[1, 200] = value
        with pytest.raises(InputError, match=message):
            session.run(convert_input(x), [5, 290])
        assert_same_state(session.snapshot(), initial_state)


def test_a_snapshot_during_a_pass_returns_the_state_before_the_pass(create_engine_export):
    stack, x = Stack(create_engine_export(), "tensorrt"), sample_normal(1, 300, 128)
    for layer in stack.layers:
        stack.run(layer, x[:, :9])
    initial_state = stack.snapshot()
    stack.run(0, x)
    assert_same_state(stack.snapshot(), initial_state)


@pytest.mark.parametrize(
    ("values", "device", "message"),
    [
        (sample_normal(1, 4, 128).astype(np.float16), 0, "has dtype float16, expected the export's float32 on a GPU"),
        (sample_normal(1, 128, 4).transpose(0, 2, 1), 0, "each batch row must be contiguous"),
        (sample_normal(1, 4, 128), 1, "is on GPU 1, and this runs on GPU 0"),
        (sample_normal(1, 4, 64), 0, r"has shape \[1, 4, 64\]"),
    ],
)
def test_incompatible_device_tensors_are_rejected(create_engine_export, values, device, message):
    with pytest.raises(InputError, match=message):
        Session(create_engine_export(layers=0), provider="tensorrt").run(copy_to_device(values, device))


def test_timing_and_kernel_caches_persist_and_a_corrupted_cache_is_replaced(create_engine_export, tmp_path):
    export_directory = create_engine_export(layers=0)
    engine_count = len(list(export_directory.rglob("*.engine")))
    (timing_cache,) = (tmp_path / "cache" / "csaport").iterdir()
    assert timing_cache.read_bytes() == b"timed." * engine_count
    timing_cache.write_bytes(b"damaged")
    build(export_directory, backend="tensorrt")
    assert timing_cache.read_bytes() == b"timed." * engine_count
    build(export_directory, backend="tensorrt-rtx")
    (kernel_cache,) = timing_cache.parent.glob("*kernels")
    kernel_cache.write_bytes(b"earlier.")
    Session(export_directory, provider="tensorrt")
    assert kernel_cache.read_bytes() == b"earlier.compiled."


def test_a_gpu_target_mismatch_is_rejected_and_targets_unsupported_by_rtx_suggest_tensorrt(
    create_engine_export, capsys, monkeypatch
):
    export_directory = create_engine_export(backend="tensorrt-rtx", layers=0)
    for target, backend in [("sm86", "tensorrt-rtx"), ("sm90", "tensorrt")]:
        monkeypatch.setattr(Device, "target", property(lambda _, target=target: target, lambda *_: None), raising=False)
        with pytest.raises(InputError, match=f"this GPU is {target}.*--backend {backend} --target {target}$"):
            Session(export_directory, provider="tensorrt")
    assert "build with --backend tensorrt" in run_failing_command(
        capsys, "build", export_directory, "--backend", "tensorrt-rtx"
    )


def test_the_gpu_report_times_only_verified_providers(tmp_path, capsys, monkeypatch):
    """The stub's CUDA provider executes no kernels, so it must fail verification."""
    monkeypatch.setattr(providers, "time_interleaved", functools.partial(providers.time_interleaved, rounds=1))
    monkeypatch.setattr(providers, "export", functools.partial(providers.export, max_context=600))
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # a CUDA build would detect the stub as a GPU
    rows = providers.run(tmp_path, "preset:tiny", [256], ["fp16"])
    assert [row[2].split(":")[0] for row in rows] == ["passed", "FAILED", "passed", "not run"]
    assert [row[-1].endswith("x)") for row in rows] == [True, False, True, False]
    assert "- tensorrt-rtx: tensorrt-rtx is not installed" in capsys.readouterr().out


@pytest.mark.parametrize("has_free_memory", [True, False])
def test_a_whole_model_matches_cpu_logits_and_keeps_experts_on_the_device_if_memory_allows(
    create_export, tmp_path, monkeypatch, has_free_memory
):
    export_directory = copy_directory(create_export(whole_model=True, tune="gpu", batch_size=2, verify=False), tmp_path)
    ids = sample_token_ids(2, 150)
    monkeypatch.setattr(builder, "Device", Mock(side_effect=ProviderError))  # so that `build` skips verification
    build(export_directory, backend="tensorrt-rtx")
    monkeypatch.setattr(Device, "get_free_bytes", lambda _: 2**40 if has_free_memory else 2**30)
    gpu_model, cpu_model = Model(export_directory, "tensorrt"), Model(export_directory)
    assert_close(gpu_model.run(ids, [150, 20]), cpu_model.run(ids, [150, 20]))
    with counting() as step_counts:
        actual = gpu_model.run(ids[:1, :1])
    assert_close(actual, cpu_model.run(ids[:1, :1]))
    assert (step_counts.bytes_in < 3 * 128 * 96) == has_free_memory
    assert step_counts.syncs == 2 * 3 + 1  # before and after each layer's experts, and for the logits

    monkeypatch.setattr(ModelSizes, "select_experts", lambda _, layers: dict.fromkeys(layers, 2**31))
    placement = {"devices": [0, 1], "expert_device": "cpu"} if not has_free_memory else {}
    gpu_model, cpu_model = (
        Model(export_directory, "tensorrt", batch_size=3, **placement),
        Model(export_directory, batch_size=3),
    )
    assert bool(gpu_model._executor._placed.host_experts) != has_free_memory
    for lengths in ([5, 0, 9], [0, 0, 1], [1, 1, 1]):
        actual, expected = (model.run(ids[[0, 1, 1]], lengths)[np.nonzero(lengths)] for model in (gpu_model, cpu_model))
        assert_close(actual, expected)
    with pytest.raises(InputError, match="runs static graphs: export again with --max-context 601"):
        Model(export_directory, "tensorrt", max_context=601)

"""ONNX Runtime's real CUDA provider with csaport's real backend. No kernel runs, so no output values are checked."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from csaport.export import bench, export, inspect
from csaport.export.timing.benchmark import create_random_inputs
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import DeviceTensor, InputError, Model, Session, Stack
from csaport.runtime.backends.binding import BoundSession
from csaport.runtime.backends.gpu.cuda import CUDA
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.backends.ort_library import create_session_options, ort
from csaport.runtime.backends.providers import ExecutionConfig, open_backend
from csaport.runtime.format.costs import specialize_stage_for_gpu
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.format.stage_files import StageFiles
from csaport.runtime.format.stages import DTYPES
from csaport.runtime.format.wiring import include_producer_layers
from csaport.runtime.steps.loading import open_runners

from ..helpers import GPU_CASES, ROOT, TINY, generate_v4_tensors, sample_normal, write_checkpoint
from .control import captures_to_invalidate, counting, counts, get_current_device, stub

RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
# The CUDA provider assigns the arithmetic on model.onnx's symbolic dimensions to the CPU.
SIZE_OPERATORS = {"Add", "Concat", "Div", "Gather", "Max", "Min", "Mul", "Squeeze", "Sub"}


def run_forward_pass(stack, *arguments, **inputs):
    return [stack.run(layer, *arguments, **inputs) for layer in stack.layers]


@pytest.mark.parametrize(("source", "options"), GPU_CASES, ids=str)
def test_every_graph_is_placed_on_the_gpu_captured_and_replayed_with_one_sync(create_export, source, options):
    """Opening the stack would fail if any node fell back to the CPU."""
    export_directory = create_export(source, verify=False, **{"tune": "gpu"} | options)
    manifest = Manifest.load(export_directory)
    for stage in (stage for stage in manifest.layers if stage.shard == 0):
        required_stages = [
            manifest.find_layer(layer, 0)
            for layer in include_producer_layers([stage.layer], manifest.get_producer_layers)
        ]
        with counting() as open_counts:
            stack = Stack(export_directory, "cuda", layers=[required.layer for required in required_stages], shard=0)
        graphs = specialize_stage_for_gpu(stage, manifest.options.tune).graphs
        capture_count = open_counts.captures - len(required_stages) + 1
        shared_output_count = sum(x.role == "token" and x.name in stage.bindings for x in stage.graphs[0].outputs)
        for graph in graphs:
            inputs = {value.name: create_random_inputs(graph)[value.name] for value in stage.caller_inputs}
            past_state = create_random_snapshot(manifest, required_stages, graph.context - graph.tokens)
            for _ in range(2):
                if stage.has_token_inputs:
                    stack.restore(past_state)
                    stack.snapshot()  # drains the work queue
                for source in stack.layers[:-1]:
                    stack.run(source, **inputs)
                with counting() as deltas:
                    stack.run(stage.layer, **inputs)
                capture_count += deltas.captures
            assert (deltas.graph_launches, deltas.syncs, deltas.captures, deltas.allocations) == (
                1,
                1,
                0,
                shared_output_count,
            )
        assert capture_count == len(graphs) and open_counts.kernels > 10 and not counts.global_captures


@pytest.mark.parametrize("opset", [24, 18])
def test_device_tensors_are_not_copied_to_the_host_and_caches_are_updated_in_place(create_export, opset):
    stack = Stack(create_export(dtype="fp16", max_context=2**17, layers=1, opset=opset, verify=False), "cuda")
    for tokens in (128, 1):
        x = DeviceTensor.from_array(Device("cuda"), sample_normal(1, tokens, 128).astype(np.float16))
        for _ in range(2):
            with counting() as deltas:
                y = stack.run(1, x)
        assert isinstance(y, DeviceTensor) and (y.shape, y.dtype) == (x.shape, DTYPES["float16"])
        assert (deltas.syncs, deltas.copies_out, deltas.bytes_out) == (1, 1, 4)
        assert deltas.bytes_in < 100 * tokens + 8000  # positions, and ONNX Runtime's Concat and Split tables
        assert deltas.bytes_within < 1.1 * 2**17 // 4 * 32 * 2  # only the Slice of the index keys, not a full cache


def test_a_stack_allocates_each_weight_once_shares_one_scratch_buffer_and_frees_all_memory(tmp_path):
    config = TINY | {"num_hidden_layers": 7, "compress_ratios": [0, 4, 128, 4, 128, 4, 128]}
    source, export_directory = (
        write_checkpoint(tmp_path / "model", config, generate_v4_tensors(config)),
        tmp_path / "out",
    )
    manifest = export(source, export_directory, dtype="fp16", max_context=2**16, verify=False)
    memory_by_layer_count = {}
    for layers in ([0, 1, 2], range(7)):
        with counting() as lifetime_counts:
            with counting() as run_counts:
                stack = Stack(export_directory, "cuda", layers=layers)
                for position in (0, 300, 5000, 2**16 - 200):
                    stack.restore(create_random_snapshot(manifest, manifest.layers[: len(layers)], position))
                    for tokens in (128, 1):
                        run_forward_pass(stack, sample_normal(1, tokens, 128))
            del stack
        memory_by_layer_count[len(layers)] = (
            run_counts.bytes_on_0,
            inspect(export_directory, layers=layers)["device_memory"],
        )
        assert lifetime_counts.bytes_on_0 < 10_000  # ONNX Runtime keeps a few constants
    (small_allocated, small_estimate), (large_allocated, large_estimate) = memory_by_layer_count.values()
    assert (
        small_estimate["scratch"] == large_estimate["scratch"] > 5 * (large_estimate["total"] - small_estimate["total"])
    )
    assert large_allocated - small_allocated == pytest.approx(
        large_estimate["total"] - small_estimate["total"], rel=0.05
    )
    assert 0.8 < large_allocated / large_estimate["total"] < 1.5


@pytest.mark.parametrize("caller_device", [None, 0, 1])
@pytest.mark.parametrize("device", [0, 1])
def test_only_the_selected_device_is_used_and_the_caller_device_stays_current(create_export, caller_device, device):
    def run_session():
        if caller_device is not None:
            stub.cudaSetDevice(caller_device)
        observed_devices = [get_current_device()]
        with counting() as device_usage:
            session = Session(export_directory, 1, "cuda", device=device)
            for operation in (lambda: session.run(sample_normal(1, 130, 128)), session.snapshot, session.reset):
                operation()
                observed_devices.append(get_current_device())
        session = operation = None  # also check after the session is freed
        return {*observed_devices, get_current_device()}, [device_usage.bytes_on_0 > 0, device_usage.bytes_on_1 > 0]

    export_directory = create_export(tune="gpu")
    with ThreadPoolExecutor(1) as executor:
        observed_devices, device_usage = executor.submit(run_session).result()
    assert observed_devices == {(caller_device or 0, caller_device is not None)}
    assert device_usage == [device == 0, device == 1]


def test_garbage_collecting_a_session_does_not_invalidate_the_capture_of_another(create_export, monkeypatch):
    sessions_to_free = [Session(create_export(tune="gpu"), 0, "cuda", device=1)]
    session = Session(create_export(tune="gpu"), 0, "cuda")
    original_call = BoundSession.__call__

    def free_sessions_and_call(*arguments):
        if next(call_counter):
            sessions_to_free.clear()
        return original_call(*arguments)

    call_counter = itertools.count()
    monkeypatch.setattr(BoundSession, "__call__", free_sessions_and_call)
    with counting() as deltas:
        session.run(sample_normal(1, 1, 128))
    assert (deltas.captures, deltas.faults, sessions_to_free) == (1, 0, [])


def test_a_worker_thread_that_exits_late_adds_nothing_to_the_next_capture(create_export, monkeypatch):
    """ONNX Runtime frees an exited thread's host buffers in its next run, through a host function on the stream."""

    class ExitDelay:
        def __del__(self):
            capture_started.wait(timeout=0.3)

    def call_and_delay_exit(*arguments):
        if not worker_threads:
            thread_state.exit_delay = ExitDelay()
        worker_threads.append(threading.current_thread())
        if len(worker_threads) == 4:  # each of the two steps runs once eagerly and once under capture
            capture_started.set()
            worker_threads[0].join()
        return original_call(*arguments)

    export_directory, original_call = create_export(tune="gpu"), BoundSession.__call__
    worker_threads, thread_state, capture_started = [], threading.local(), threading.Event()
    monkeypatch.setattr(BoundSession, "__call__", call_and_delay_exit)
    with counting() as deltas:
        session = Session(export_directory, 1, "cuda")
        for token_count in (128, 1):
            session.run(sample_normal(1, token_count, 128))
    assert (deltas.captures, deltas.faults) == (2, 0)


def test_a_nonexistent_device_is_reported(create_export):
    with pytest.raises(InputError, match="no device 2: CUDA sees 2"):
        Session(create_export(tune="gpu"), 1, "cuda", device=2)


def test_sessions_open_and_capture_concurrently_and_another_thread_does_not_recapture(create_export):
    """Opening a session synchronizes the whole device, which the stub counts as a fault during a capture."""
    export_directory, barrier = create_export(tune="gpu"), threading.Barrier(4)

    def open_and_run(_):
        barrier.wait()
        stack = Stack(export_directory, "cuda")
        run_forward_pass(stack, sample_normal(1, 1, 128))
        return stack

    with ThreadPoolExecutor(4) as executor:
        stacks = list(executor.map(open_and_run, range(4)))
    with counting() as replay_counts:
        run_forward_pass(stacks[0], sample_normal(1, 1, 128))
    assert (replay_counts.captures, replay_counts.graph_launches) == (0, 3)


@pytest.mark.parametrize(("invalidated_count", "expected_launches"), [(1, [0, 0, 1, 1, 1]), (3, [0] * 5)])
def test_an_invalidated_capture_falls_back_to_uncaptured_execution(create_export, invalidated_count, expected_launches):
    session, actual_launches = Session(create_export(tune="gpu"), 0, "cuda"), []
    captures_to_invalidate.value = invalidated_count
    for _ in expected_launches:
        with counting() as deltas:
            session.run(sample_normal(1, 1, 128))
        actual_launches.append(deltas.graph_launches)
        assert deltas.graph_launches or deltas.kernels
    assert actual_launches == expected_launches and session.positions == [5] and not captures_to_invalidate.value


def test_a_version_1_export_is_captured_and_replayed():
    stack, x = Stack(ROOT / "tests/stored/v1/export", "cuda"), np.load(ROOT / "tests/stored/v1/hidden_states.npy")
    run_forward_pass(stack, x[:, :1])
    with counting() as deltas:
        (output,) = run_forward_pass(stack, x[:, 1:2])
    assert (deltas.graph_launches, deltas.captures, deltas.syncs) == (1, 0, 1)
    assert output.shape == x[:, :1].shape and stack.positions == [2] * len(x)


def test_the_bench_command(create_export):
    report = bench(create_export(tune="gpu"), layers=1, provider="cuda", device=1, contexts=[100])
    assert "CUDA stub" in report["method"] and len(report["layers"][0]["steps"]) == 2


@pytest.mark.parametrize(
    "options", [{"dtype": "fp32"}, {"dtype": "fp16", "weights": "int8"}, {"dtype": "bf16"}], ids=str
)
def test_every_stage_of_a_whole_model_is_placed_on_the_gpu_and_captured(create_export, options):
    export_directory = create_export(whole_model=True, tune="gpu", verify=False, **options)
    manifest = Manifest.load(export_directory)
    for stage in (stage for stage in manifest.decoder.stages if stage.layer < 2 or stage.kind == "head"):
        (runner,) = open_runners(
            open_backend([StageFiles(export_directory, stage)], manifest, ExecutionConfig("cuda")), manifest
        )
        with counting() as first_step_counts:
            for graph in runner.stage.graphs:
                runner.run_graph(graph, {}, {}, ["output"])
        assert first_step_counts.captures == len(stage.graphs)
    session = ort.InferenceSession(
        export_directory / "model.onnx", create_session_options({RECORD_ASSIGNMENT: "1"}, 1), [CUDA]
    )
    subgraphs = [x for x in session.get_provider_graph_assignment_info() if x.ep_name != CUDA]
    assert {node.op_type for subgraph in subgraphs for node in subgraph.get_nodes()} <= SIZE_OPERATORS
    with counting() as open_counts:
        model = Model(export_directory, "cuda", device=1)
    assert model.on_device and open_counts.bytes_on_1 > 0 >= open_counts.bytes_on_0

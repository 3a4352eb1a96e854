import itertools
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from csaport.export import export
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import InputError, Session, Stack
from csaport.runtime.backends.cpu import matmuls
from csaport.runtime.steps.runner import StageRunner

from ..helpers import (
    TINY,
    assert_close,
    assert_same_state,
    generate_v4_tensors,
    sample_chunk_sizes,
    sample_normal,
    write_checkpoint,
)
from .test_host_process import linux_only, run_script

pytestmark = pytest.mark.usefixtures("force_shared_session")
X = sample_normal(3, 400, 128)
SEVEN_LAYER_CONFIG = TINY | {"num_hidden_layers": 7, "compress_ratios": [0, 4, 128, 4, 128, 4, 0]}


def run_forward_pass(stack, x, lengths=None):
    """Run all layers of `stack` on `x`, feeding each layer's output to the next through a residual connection."""
    for layer in stack.layers:
        x = x + 0.3 * stack.run(layer, x, lengths)
    return x


@pytest.fixture(scope="module")
def seven_layer_exports(tmp_path_factory):
    directory = write_checkpoint(
        tmp_path_factory.mktemp("deep"), SEVEN_LAYER_CONFIG, generate_v4_tensors(SEVEN_LAYER_CONFIG)
    )
    for weights in ("float", "int8"):
        export(directory, directory / weights, weights=weights, max_context=2400, verify=False)
    return directory


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.slow
def test_layers_that_share_graphs_match_single_layer_sessions(seven_layer_exports, weights):
    stack = Stack(seven_layer_exports / weights)
    sessions = [Session(seven_layer_exports / weights, layer) for layer in range(7)]
    assert stack.layers == list(range(7))
    for step, tokens in enumerate(sample_chunk_sizes(np.random.default_rng(0), 1400)):
        x = sample_normal(1, tokens, 128, seed=step)
        for layer, session in enumerate(sessions):
            assert stack.positions == session.positions
            np.testing.assert_array_equal(stack.run(layer, x), session.run(x))
    assert stack.positions == [1400]


def test_prepacked_float_weights_match_memory_mapped_weights(seven_layer_exports, monkeypatch):
    """Tiny matrices are below the prepacking threshold, so lower it to include about half of them."""
    monkeypatch.setattr(matmuls, "MIN_PREPACK_BYTES", 40000)
    packed, mapped = Stack(seven_layer_exports / "float"), Stack(seven_layer_exports / "float", low_memory=True)
    loaded_graphs = (stack._shards[0][0].backend._graphs.values() for stack in (packed, mapped))
    assert [{graph.has_prepacked_weights for graph in graphs} for graphs in loaded_graphs] == [{True}, {False}]
    for tokens in (1, 2, 60, 7, 1, 300):
        for layer in packed.layers:
            assert_close(packed.run(layer, X[:1, :tokens]), mapped.run(layer, X[:1, :tokens]))


def test_a_stack_runs_a_layer_subset_across_all_shards(create_export):
    stack = Stack(create_export(shards=2, tune="gpu"), layers=[2, 1])
    assert_close(run_forward_pass(stack, X[:1]), run_forward_pass(Stack(create_export(), layers=[1, 2]), X[:1]))
    with pytest.raises(InputError, match="no layer 5"):
        Stack(create_export(), layers=[5])


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda stack, x: stack.run(0, x), "layer 0 is out of order: layer 2 was next"),
        (lambda stack, x: stack.run(1, x), "out of order"),
        (lambda stack, x: stack.run(9, x), "out of order"),
        (lambda stack, x: stack.run(2, X[:, :7]), "same tokens"),
        (lambda stack, x: stack.run(2, x, [1, 0, 1]), "same tokens"),
        (lambda stack, x: stack.run(2, x * np.nan), "not finite"),
        (lambda stack, x: stack.run(2, np.full_like(x, 3e38)), "row . overflows float32 before or in layer 2"),
    ],
)
def test_a_failure_or_an_out_of_order_call_rolls_back_the_whole_pass(create_export, tokens, inject_fault, message):
    stack = Stack(create_export(batch_size=3))
    run_forward_pass(stack, X[:, :70], [70, 3, 0])
    initial_state, x = stack.snapshot(), X[:, :tokens]
    expected = run_forward_pass(stack, x)
    stack.restore(initial_state)
    for layer in (0, 1):
        stack.run(layer, -x)
    assert_same_state(stack.snapshot(), initial_state)  # also while the pass is in progress
    with pytest.raises(InputError, match=message):
        inject_fault(stack, x)
    assert_same_state(stack.snapshot(), initial_state)
    np.testing.assert_array_equal(run_forward_pass(stack, x), expected)


def test_a_pass_is_atomic_across_layers_under_an_interrupt_at_any_line(create_export):
    stack = Stack(create_export(), threads=1)
    run_forward_pass(stack, X[:1, :125])
    old_state = stack.snapshot()
    run_forward_pass(stack, X[:1, :130])
    new_state, line_counter = stack.snapshot(), None

    def trace_lines(frame, event, argument):
        if event == "line" and next(line_counter) == 0:
            raise KeyboardInterrupt
        return trace_lines if frame.f_globals["__name__"].startswith("csaport.runtime") else None

    def run_with_interrupt(line_index):
        nonlocal line_counter
        stack.restore(old_state)
        line_counter = itertools.count(-line_index)
        with suppress(KeyboardInterrupt):
            sys.settrace(trace_lines)
            run_forward_pass(stack, X[:1, :130])
        sys.settrace(None)
        assert_same_state(stack.snapshot(), old_state if stack.positions == [125] else new_state)
        return stack.positions[0] if next(line_counter) > 0 else None

    end_index = next(line_index for line_index in itertools.count(0, 17) if run_with_interrupt(line_index) is None)
    positions_in_reverse = map(run_with_interrupt, range(end_index, 0, -1))  # every line back to the commit
    assert 255 in list(itertools.takewhile(lambda position: position != 125, positions_in_reverse))


def test_a_saved_state_covers_all_layers(create_export, tmp_path):
    stack, unbatched_stack = Stack(create_export(batch_size=3)), Stack(create_export())
    run_forward_pass(stack, X[:, :140], [5, 140, 0])
    stack.save_state(tmp_path / "state", row=1)
    unbatched_stack.load_state(tmp_path / "state")
    stack.run(0, X[:, :9])  # a pass that `reset` discards
    stack.reset(row=0)
    assert (stack.positions, unbatched_stack.positions) == ([0, 140, 0], [140])
    batched_output = run_forward_pass(stack, X[:, :20])
    assert_close(batched_output[1], run_forward_pass(unbatched_stack, X[1:2, :20])[0])
    assert_close(batched_output[0], run_forward_pass(Stack(create_export()), X[:1, :20])[0])
    with pytest.raises(InputError, match=r"from layer 0 .* layer 2 .*, expected layer 1"):
        Session(create_export(), 1).load_state(tmp_path / "state")


@pytest.mark.parametrize(
    ("lengths", "expected_steps"),
    [
        ([1] * 8, [(range(8), 1)]),
        ([0, 0, 1, 0, 0, 0, 0, 0], [(range(2, 3), 1)]),
        ([1, 1, 1, 128, 1, 1, 1, 1], [(range(8), 1), (range(3, 4), 128)]),
    ],
)
def test_a_step_runs_only_the_rows_and_tokens_that_it_needs(create_export, monkeypatch, lengths, expected_steps):
    session, actual_steps, original_execute = Session(create_export(batch_size=8, layers=1)), [], StageRunner._execute

    def record_step(runner, graph, feeds, control, first_slot):
        actual_steps.append((range(first_slot, first_slot + graph.inputs[0].shape[0]), graph.tokens))
        return original_execute(runner, graph, feeds, control, first_slot)

    monkeypatch.setattr(StageRunner, "_execute", record_step)
    session.run(sample_normal(8, 128, 128), lengths)
    assert actual_steps == expected_steps


@linux_only
@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.slow
def test_the_thread_count_is_independent_of_layers_and_graphs_and_threads_exit_with_the_stack(
    seven_layer_exports, weights
):
    script = """
        from csaport.runtime import Stack
        count_threads = lambda: len(os.listdir("/proc/self/task"))
        initial_count, stack = count_threads(), Stack(sys.argv[1], threads=6)
        for tokens in [140, 1, 2, 7, 30] * 13:
            for layer in stack.layers:
                stack.run(layer, x[:, :tokens])
        print(count_threads() - initial_count)
        del stack
        print(count_threads() - initial_count)
    """
    assert run_script(script, seven_layer_exports / weights) == ["5", "0"]


@linux_only
def test_reset_releases_the_cache_pages(tmp_path):
    manifest = export("preset:tiny", tmp_path, layers=1, max_context=2**20, tune="gpu", verify=False)
    stack, state = Stack(tmp_path), create_random_snapshot(manifest, manifest.layers, 2**20)
    stack.restore(state)
    rss_before_reset = psutil.Process().memory_info().rss
    stack.reset()
    assert rss_before_reset - psutil.Process().memory_info().rss > 0.9 * state.nbytes
    assert_close(stack.run(1, X[:1, :9]), Stack(tmp_path).run(1, X[:1, :9]))

"""Runs scenarios on the saved graphs, and records each batch row's results for comparison with the reference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.format.stages import DTYPES, Array, Graph, Value
from ...runtime.steps.runner import StageRunner
from ..reference.results import Arrays, Past
from .comparator import Metric, SequenceRun
from .scenarios import Scenario, generate_random_state

OUTLIER_MAGNITUDE = 400.0
_COMPARISON_CHUNK_ROWS = 2**14  # cache rows compared at a time


class ScenarioResult(NamedTuple):
    """`graph_paths` has the graph that ran each token. `metrics` need no reference: padding and existing state."""

    scenario: str
    row: int
    run: SequenceRun
    graph_paths: list[str]
    metrics: list[Metric]

    @property
    def end(self) -> int:
        return self.run.past.start + len(self.graph_paths)

    def get_graph_path(self, position: int) -> str:
        return self.graph_paths[min(max(position - self.run.past.start, 0), len(self.graph_paths) - 1)]


def run_stateless_cases(
    runner: StageRunner, graph: Graph, cases: Iterable[tuple[str, Arrays]]
) -> Iterator[ScenarioResult]:
    for name, case_inputs in cases:
        feeds = {value.name: case_inputs[value.name].astype(DTYPES[value.dtype], copy=False) for value in graph.inputs}
        results = runner.run_graph(graph, feeds, {}, _get_output_names(graph))
        for row in range(len(results["output"])):
            inputs, outputs = ({key: x[row : row + 1] for key, x in arrays.items()} for arrays in (feeds, results))
            yield ScenarioResult(name, row, SequenceRun(inputs, Past(0, {}), outputs), [graph.path], [])


class SharedInputs(NamedTuple):
    """Callbacks for one batch row's inputs from earlier stages. `get_cache(port, row, token_count)` returns a cache's
    rows after `token_count` tokens, and `get_tokens(port, row, positions)` the per-token data at `positions`."""

    get_cache: Callable[[str, int, int], Array]
    get_tokens: Callable[[str, int, Array], Array]


class ScenarioRunner:
    """Runs scenarios on a stage with per-token inputs. It sets the position of each batch row itself."""

    def __init__(self, runner: StageRunner, rng: np.random.Generator, shared_inputs: SharedInputs) -> None:
        self._shared_inputs = shared_inputs
        self._runner, self._store, self._rng = runner, runner.store, rng
        self._buffer_names = {pair.input: runner.stage.bindings[pair.input] for pair in runner.stage.graphs[0].state}
        self._end_positions: dict[int, int] = {}

    def run(self, scenario: Scenario, shared_inputs: SharedInputs | None = None) -> Iterator[ScenarioResult]:
        shared_inputs, first_row = shared_inputs or self._shared_inputs, scenario.row or 0
        rows = range(first_row, first_row + len(scenario.starts))
        prepare_state = self._read_state if scenario.is_continuation else self._write_random_state
        ends = scenario.starts + sum(step.lengths for step in scenario.steps)
        initial_states = [
            {**prepare_state(row, int(start)), **self._write_shared_caches(shared_inputs, row, int(end))}
            for row, start, end in zip(rows, scenario.starts, ends, strict=True)
        ]
        step_records = self._run_steps(scenario, shared_inputs, rows)
        self._end_positions.update(zip(rows, ends, strict=True))

        for index, (row, start, end) in enumerate(zip(rows, scenario.starts, ends, strict=True)):
            if end == start:
                continue
            lengths = np.array([step.lengths[index] for step in scenario.steps])
            inputs, outputs = (
                _concatenate_steps(step_arrays, index, lengths) for step_arrays in zip(*step_records, strict=True)
            )
            has_nonzero_padding = [
                np.any(results["output"][index, n:] != 0) for (_, results), n in zip(step_records, lengths, strict=True)
            ]
            metrics = [Metric("padding", "fault", start + np.cumsum(lengths), np.array(has_nonzero_padding, float))]
            for port, name in self._buffer_names.items():
                buffer = self._store.buffers[name]
                first_row, end_row = (
                    buffer.count_filled_rows(start) if buffer.stride else 0,
                    buffer.count_filled_rows(end),
                )
                outputs[port] = self._store.read(name, row, first_row, end_row)
                if buffer.stride:
                    is_corrupted = np.array(
                        [self._is_cache_corrupted(name, row, initial_states[index][port], end_row)], float
                    )
                    metrics.append(Metric(f"{port} write", "fault", np.array([end - 1]), is_corrupted))
            graph_paths = [step.graph.path for step in scenario.steps for _ in range(step.lengths[index])]
            yield ScenarioResult(
                scenario.name,
                row,
                SequenceRun(inputs, Past(int(start), initial_states[index]), outputs),
                graph_paths,
                metrics,
            )

    def _run_steps(self, scenario: Scenario, shared_inputs: SharedInputs, rows: range) -> list[tuple[Arrays, Arrays]]:
        """Run the steps of `scenario`, and return each step's inputs and results."""
        runner, positions, step_records = self._runner, scenario.starts, []
        for graph, lengths in scenario.steps:
            feeds = self._generate_inputs(scenario, graph, lengths, positions[0] - scenario.starts[0])
            feeds |= {
                port: _create_shared_input(shared_inputs, graph.get_port(port), rows, positions, lengths)
                for port in runner.shared_input_names
            }
            control = {"positions": positions.tolist(), "lengths": lengths.tolist()}
            results = runner.run_graph(graph, {**feeds, **scenario.weights}, control, _get_output_names(graph), rows[0])
            step_records.append((feeds, {name: values.copy() for name, values in results.items()}))
            self._store.copy_next_state(runner.recurrent_state_names, rows)
            positions = positions + lengths
        return list(step_records)

    def _generate_inputs(self, scenario: Scenario, graph: Graph, lengths: Array, offset: int) -> dict[str, Array]:
        """Return the caller's inputs for the step that follows `offset` tokens of `scenario`."""
        ports = [graph.get_port(value.name) for value in self._runner.caller_inputs]
        if scenario.generate_inputs:
            tokens = scenario.generate_inputs({port.name: port.shape[1:] for port in ports})
            return {port.name: tokens[port.name].astype(DTYPES[port.dtype])[None] for port in ports}
        feeds = {port.name: self._generate_tokens(port, lengths) for port in ports}
        hidden = feeds[ports[0].name]
        if scenario.hidden_states is not None:
            hidden[:, : lengths[0]] = scenario.hidden_states[:, offset : offset + lengths[0]]
        if scenario.has_outliers:  # in real models, a few fixed channels are huge
            outliers = OUTLIER_MAGNITUDE * np.tanh(hidden[..., :1].astype(np.float32))
            hidden[..., :: -(-hidden.shape[-1] // 3)] = outliers
        return feeds

    def _read_state(self, row: int, start: int) -> Arrays:
        store = self._store
        return {
            port: store.read(name, row, 0, store.buffers[name].count_filled_rows(start))
            for port, name in self._buffer_names.items()
        }

    def _write_random_state(self, row: int, start: int) -> Arrays:
        store = self._store
        buffers = {name: store.buffers[name] for name in self._buffer_names.values()}
        state = generate_random_state(buffers, start, self._rng)
        for name, buffer in buffers.items():
            store.write(name, row, state[name])
            store.clear(
                name, row, buffer.count_filled_rows(start), buffer.count_filled_rows(self._end_positions.get(row, 0))
            )
        return {port: state[name] for port, name in self._buffer_names.items()}

    def _write_shared_caches(self, shared_inputs: SharedInputs, row: int, end: int) -> Arrays:
        """Write and return the shared caches. They are filled to `end`, since their producers already ran these
        tokens."""
        stage = self._runner.stage
        caches = {
            value.name: shared_inputs.get_cache(value.name, row, end)
            for value in stage.shared_inputs
            if value.role == "borrowed"
        }
        for port, rows in caches.items():
            self._store.write(stage.bindings[port], row, rows)
        return caches

    def _generate_tokens(self, value: Value, lengths: Array) -> Array:
        """Generate tokens of varying scale, a few small enough for a norm's epsilon to matter. Padding is NaN."""
        scale = self._rng.choice([1e-3, 0.5, 1, 2], (*value.shape[:2], 1), p=[0.05, 0.2, 0.55, 0.2])
        tokens = (self._rng.standard_normal(value.shape, np.float32) * scale).astype(np.float32)
        tokens[np.arange(value.shape[1]) >= lengths[:, None]] = np.nan
        return tokens.astype(DTYPES[value.dtype])

    def _is_cache_corrupted(self, name: str, row: int, old_rows: Array, filled_count: int) -> bool:
        """Return whether a cache's existing rows changed, or the rows just past `filled_count` are not zero."""
        read, row_count = self._store.read, self._store.buffers[name].shape[-2]
        chunks = (
            (first, min(first + _COMPARISON_CHUNK_ROWS, len(old_rows)))
            for first in range(0, len(old_rows), _COMPARISON_CHUNK_ROWS)
        )
        has_changed = any(
            not np.array_equal(read(name, row, first, last), old_rows[first:last]) for first, last in chunks
        )
        return has_changed or bool(
            np.any(read(name, row, filled_count, min(filled_count + _COMPARISON_CHUNK_ROWS // 4, row_count)) != 0)
        )


def _create_shared_input(
    shared_inputs: SharedInputs, value: Value, rows: Sequence[int], positions: Array, lengths: Array
) -> Array:
    """Return the shared per-token input `value` for one step. Padding is an out-of-range index."""
    data = np.full(value.shape, 2**30, DTYPES[value.dtype])
    for row_data, row, position, length in zip(data, rows, positions, lengths, strict=True):
        row_data[:length] = shared_inputs.get_tokens(value.name, row, position + np.arange(length))
    return data


def _get_output_names(graph: Graph) -> list[str]:
    return [value.name for value in graph.outputs if value.role not in ("cache", "carried")]


def _concatenate_steps(steps: tuple[Arrays, ...], row: int, lengths: Array) -> dict[str, Array]:
    """Concatenate one batch row's valid tokens over `steps`, with zeros where a graph lacks an output."""
    templates = {name: x for step in steps for name, x in step.items()}
    return {
        name: np.concatenate(
            [
                step[name][row, :length] if name in step else np.zeros((length, *x.shape[2:]), x.dtype)
                for step, length in zip(steps, lengths, strict=True)
            ]
        )
        for name, x in templates.items()
    }

"""The step sequences that verification runs on a stateful layer. Together they cover every graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.format.stages import Array, Buffer, Graph, Stage
from ...runtime.steps.graph_selector import GraphSelector

MIN_RUN_TOKENS = 128  # for any chunk size: a full window and compression group, and enough tokens for a median
MIN_GRAPH_TOKENS = 8  # for any graph: two overlapping compression groups
MAX_RUN_TOKENS = 512  # per reference call, unless one step is longer
CROSS_LAYER_MAX_CONTEXT = 2**15  # long enough for every top-k to discard, short enough to retain all caches
CROSS_LAYER_CALL_LENGTHS = (5, 1, 1, 1, 2, 1, 13)  # some single tokens complete a compression group, others do not

InputGenerator = Callable[[Mapping[str, tuple[int, ...]]], Mapping[str, Array]]
"""Returns one sequence's inputs, given their shapes [tokens, ...] by name."""


class Step(NamedTuple):
    graph: Graph
    lengths: Array  # for each batch row


class Scenario(NamedTuple):
    """`starts` are the batch rows' initial positions. The initial state is random, unless `is_continuation` is set.

    If `row` is set, the steps use single-sequence graphs and run on that batch row. `generate_inputs` replaces the
    random hidden states, and `weights` are those that the graphs take as inputs.
    """

    name: str
    starts: Array
    steps: list[Step]
    has_outliers: bool = False
    is_continuation: bool = False
    hidden_states: Array | None = None
    row: int | None = None
    generate_inputs: InputGenerator | None = None
    weights: Mapping[str, Array] = {}


def generate_random_state(buffers: Mapping[str, Buffer], position: int, rng: np.random.Generator) -> dict[str, Array]:
    """Return random state for one batch row at `position`. Any state is valid, so this replaces running up to a million
    tokens.

    Small integers are fast to generate, and exact in every dtype.
    """
    shapes = {name: (buffer.count_filled_rows(position), buffer.shape[-1]) for name, buffer in buffers.items()}
    max_magnitude = 2 if position else 0
    return {name: rng.integers(-max_magnitude, max_magnitude + 1, shape, np.int8) for name, shape in shapes.items()}


def generate_standard_scenarios(stage: Stage, batch_size: int, rng: np.random.Generator) -> Iterator[Scenario]:
    yield from _generate_scenarios(stage.graphs, batch_size, rng)
    for scenario in _generate_scenarios(stage.row_graphs, 1, rng) if stage.row_graphs else ():
        yield scenario._replace(row=int(rng.integers(batch_size)))


def _generate_scenarios(graphs: Sequence[Graph], batch_size: int, rng: np.random.Generator) -> Iterator[Scenario]:
    capacity = max(graph.context for graph in graphs)
    largest_graphs = {graph.tokens: graph for graph in graphs if graph.context == capacity}
    chunk_size = max(largest_graphs)
    chunk_lengths = [chunk_size] * -(-MIN_RUN_TOKENS // chunk_size)

    def create_scenario(
        name: str, start: int, steps: Sequence[tuple[Graph, int]], has_outliers: bool = False
    ) -> Scenario:
        """Run `steps` on one random batch row. The other rows start at random positions, and get 0 to 9 tokens a
        step."""
        is_primary_row = np.arange(batch_size) == rng.integers(batch_size)
        starts = np.where(is_primary_row, start, rng.integers(start // 2, start + 1, batch_size))
        batch_steps = [
            Step(g, np.where(is_primary_row, length, rng.integers(0, min(length, 9) + 1, batch_size)))
            for g, length in steps
        ]
        return Scenario(name, starts, batch_steps, has_outliers)

    def create_ending_at(
        context: int, name: str, graph: Graph, lengths: Sequence[int], has_outliers: bool = False
    ) -> Scenario:
        """Create a scenario that ends at position `context`, from the longest suffix of `lengths` that fits."""
        starts = np.maximum(context - np.cumsum(lengths[::-1])[::-1], 0)
        steps = [(graph, int(length)) for length in np.diff([*starts, context]) if length]
        return create_scenario(name, int(starts[0]), steps, has_outliers)

    graph_selector, steps, position = GraphSelector(graphs), [], 0
    for length in (1, 1, 1, 1, 1, *chunk_lengths, 3, 1, chunk_size // 2 + 1, 7):
        if length := min(length, chunk_size, capacity - position):
            graph = graph_selector.select_graph([(position, length)])
            steps.append((graph, min(length, graph.tokens)))
            position += steps[-1][1]
    yield create_scenario("empty state", 0, steps)

    # One scenario per graph, so that sampling a scenario's tokens cannot skip a graph.
    for graph in sorted(graphs, key=lambda graph: (graph.context, -graph.tokens)):
        lengths = [graph.tokens] * -(-MIN_GRAPH_TOKENS // graph.tokens)
        if graph is largest_graphs[chunk_size]:
            lengths = [max(chunk_size // 8 - 1, 1), *chunk_lengths]
        yield create_ending_at(graph.context, f"filled to {graph.context}", graph, lengths)
        for stride in {pair.stride for pair in graph.state if pair.stride}:
            if stride <= graph.context and graph.context % stride >= sum(lengths):  # that wrote no row of the cache
                end = graph.context - graph.context % stride
                yield create_ending_at(end, f"filled to {end}", graph, lengths)
    yield create_ending_at(capacity, "outliers", largest_graphs[chunk_size], [min(chunk_size, 32)], has_outliers=True)
    yield create_ending_at(capacity, "outliers", largest_graphs[1], [1] * MIN_GRAPH_TOKENS, has_outliers=True)


def create_stateless_scenario(
    name: str, graphs: Sequence[Graph], generate_inputs: InputGenerator, weights: Mapping[str, Array]
) -> Scenario:
    """Run all `graphs` of a stage without state in one scenario, so that the reference reads its weights once."""
    steps = [Step(x, np.array([x.tokens])) for x in graphs for _ in range(-(-MIN_GRAPH_TOKENS // x.tokens))]
    return Scenario(name, np.zeros(1, np.int64), steps, generate_inputs=generate_inputs, weights=weights)


def create_cross_layer_scenario(stage: Stage) -> Scenario:
    """Create the cross-layer scenario: the same tokens for every stage, split into steps for the graphs of `stage`."""
    batch_size = stage.batch_size
    end = min(stage.capacity, CROSS_LAYER_MAX_CONTEXT)
    graph_selector = GraphSelector(stage.graphs)
    position, steps = max(end - sum(CROSS_LAYER_CALL_LENGTHS), 0), []
    starts = position - np.arange(batch_size) % (position // 2 + 1)
    for call_length in CROSS_LAYER_CALL_LENGTHS:
        call_end = min(position + call_length, end)
        while position < call_end:
            steps.append(_select_next_step(graph_selector, batch_size, position, call_end))
            position += int(steps[-1].lengths[0])
    return Scenario("the layers together", starts, steps)


def generate_user_scenarios(stage: Stage, hidden_states: Array) -> Iterator[Scenario]:
    """Yield scenarios that run `hidden_states` [B, tokens, hidden] from an empty state, in a Session's steps."""
    (batch_size, token_count), graph_selector = hidden_states.shape[:2], GraphSelector(stage.graphs)
    position = 0
    while position < token_count:
        start, steps = position, []
        while position < min(token_count, start + MAX_RUN_TOKENS):
            steps.append(_select_next_step(graph_selector, batch_size, position, token_count))
            position += int(steps[-1].lengths[0])
        yield Scenario(
            "own inputs", np.full(batch_size, start), steps, False, start > 0, hidden_states[:, start:position]
        )


def _select_next_step(graph_selector: GraphSelector, batch_size: int, position: int, end: int) -> Step:
    """Return the step that a Session would run next, with every batch row advancing from `position` to `end`."""
    graph = graph_selector.select_graph([(position, end - position)])
    return Step(graph, np.full(batch_size, min(graph.tokens, end - position)))

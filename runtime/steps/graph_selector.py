"""Selects the graph for the next step, by its token count and its context bucket."""

from bisect import bisect_left
from collections.abc import Sequence

from ..format.stages import Graph

Sequences = Sequence[tuple[int, int]]
"""Each sequence's position, and its number of remaining tokens."""


class GraphSelector:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._step_sizes = sorted({graph.tokens for graph in graphs})
        self._context_buckets = sorted({graph.context for graph in graphs})
        graphs = sorted(graphs, key=lambda graph: graph.context)
        # For each step size, the smallest graph that covers each context bucket.
        self._graphs_by_context_bucket = {
            size: [
                next(x for x in graphs if x.tokens == size and x.context >= bucket) for bucket in self._context_buckets
            ]
            for size in self._step_sizes
        }

    def select_graph(self, sequences: Sequences) -> Graph:
        """Return the first graph of the cheapest series of steps that runs all remaining tokens."""
        token_count = max(count for _, count in sequences)
        return self._get_graph(1 if token_count == 1 else self._plan_steps(sequences, token_count)[1], sequences)

    def estimate_cost(self, position: int, token_count: int) -> float:
        sequences = [(position, token_count)]
        return self._get_graph(1, sequences).cost if token_count == 1 else self._plan_steps(sequences, token_count)[0]

    def _get_graph(self, step_size: int, sequences: Sequences) -> Graph:
        context = max(position + min(count, step_size) for position, count in sequences if count)
        return self._graphs_by_context_bucket[step_size][bisect_left(self._context_buckets, context)]

    def _plan_steps(self, sequences: Sequences, token_count: int) -> tuple[float, int]:
        """Return the total cost and the first step's size, for the cheaper of two plans: one padded step, or as many
        full steps of the next smaller size as fit, and then the remainder."""
        plans, index = [], bisect_left(self._step_sizes, token_count)
        if index < len(self._step_sizes):
            plans.append((self._get_graph(self._step_sizes[index], sequences).cost, self._step_sizes[index]))
        if index:
            step_count, remainder = divmod(token_count, size := self._step_sizes[index - 1])
            remainder_cost = self._plan_steps(sequences, remainder)[0] if remainder else 0
            plans.append((step_count * self._get_graph(size, sequences).cost + remainder_cost, size))
        return min(plans)

"""Decides which slots run in one step, and with which of a stage's graphs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..format.costs import CPU
from ..format.stages import Buffer, Graph, Stage, Value
from .graph_selector import GraphSelector

DYNAMIC_COST_FACTOR = 1.2  # for the dynamic graph's shape arithmetic, and its lack of tiling
# The dynamic graph is not tiled, so these bound the intermediates of a step that has more than one token a sequence.
MAX_DYNAMIC_TOKENS, MAX_DYNAMIC_TOKENS_TIMES_CONTEXT = 1024, 2**22


class SlotGroup(NamedTuple):
    """Consecutive `slots` that run as one batch. Those with a token count of 0 are idle."""

    selector: GraphSelector
    slots: range
    token_counts: list[int]


class SlotBatcher:
    """A static graph runs on an aligned block of as many slots as the export's batch size, and a row graph on any one.

    With `buffers`, which are the resized state, the dynamic graph replaces the blocks, and extends the context.
    """

    def __init__(self, stage: Stage, buffers: Mapping[str, Buffer] | None = None) -> None:
        self._stage, self._buffers, self._block_size, self._capacity = stage, buffers, stage.batch_size, stage.capacity
        self.block_selector = GraphSelector(stage.graphs)
        self._row_selector = self.block_selector if stage.batch_size == 1 else None
        if stage.row_graphs:
            self._row_selector = GraphSelector(stage.row_graphs)
        self._dynamic_selectors: dict[tuple[int, int], GraphSelector] = {}
        self.is_always_dynamic = False  # set by verification, to cover that graph

    def group_slots(self, positions: Sequence[int], token_counts: Sequence[int]) -> list[SlotGroup]:
        """Return groups that cover each slot that has tokens once. They must run in this order: a batch's step also
        rewrites the next recurrent state of its idle slots."""
        if len(token_counts) == 1 and not self._buffers:  # the most common case has nothing to decide
            return [SlotGroup(self.block_selector, range(1), list(token_counts))] if token_counts[0] else []
        active_slots = [slot for slot, count in enumerate(token_counts) if count]
        end_positions = {slot: positions[slot] + token_counts[slot] for slot in active_slots}
        blocks: dict[int, list[int]] = {}
        for slot in active_slots:
            blocks.setdefault(0 if self._buffers else slot // self._block_size, []).append(slot)
        groups = []
        for slots in blocks.values():
            batched_slots = self._select_batched_slots(slots, end_positions, token_counts)
            if batched_slots:
                selector, slot_range = self._get_batch(batched_slots, end_positions)
                counts = [token_counts[slot] if slot in batched_slots else 0 for slot in slot_range]
                groups.append(SlotGroup(selector, slot_range, counts))
            for slot in (slot for slot in slots if slot not in batched_slots):
                selector = self._get_row_selector(end_positions[slot])
                groups.append(SlotGroup(selector, range(slot, slot + 1), [token_counts[slot]]))
        return groups

    def _select_batched_slots(
        self, slots: list[int], end_positions: Mapping[int, int], token_counts: Sequence[int]
    ) -> list[int]:
        """A batch step costs each slot what the costliest needs, so batch the cheapest slots, as many as gain by it."""
        if self.is_always_dynamic or not (self._row_selector or self._buffers):
            return slots
        if len(slots) == 1:
            return []
        costs = {}
        for slot in slots:
            end_position, count = end_positions[slot], token_counts[slot]
            costs[slot] = self._get_row_selector(end_position).estimate_cost(end_position - count, count)
        slots = sorted(slots, key=costs.__getitem__)
        best_cost = unbatched_cost = sum(costs.values())
        best_count = max_token_count = max_end_position = 0
        for count, slot in enumerate(slots, 1):
            max_token_count = max(max_token_count, token_counts[slot])
            max_end_position, unbatched_cost = max(max_end_position, end_positions[slot]), unbatched_cost - costs[slot]
            selector, _ = self._get_batch(slots[:count], end_positions)
            if (
                cost := selector.estimate_cost(max_end_position - max_token_count, max_token_count) + unbatched_cost
            ) < best_cost:
                best_cost, best_count = cost, count
        return slots[:best_count]

    def _get_batch(self, slots: Sequence[int], end_positions: Mapping[int, int]) -> tuple[GraphSelector, range]:
        if not self._buffers:
            first_slot = slots[0] - slots[0] % self._block_size
            return self.block_selector, range(first_slot, first_slot + self._block_size)
        slot_range = range(min(slots), max(slots) + 1)
        return self._get_dynamic_selector(len(slot_range), max(end_positions[slot] for slot in slots)), slot_range

    def _get_row_selector(self, end_position: int) -> GraphSelector:
        if self._row_selector and end_position <= self._capacity:
            return self._row_selector
        return self._get_dynamic_selector(1, end_position)

    def _get_dynamic_selector(self, batch_size: int, end_position: int) -> GraphSelector:
        context = 1 << (end_position - 1).bit_length()
        if (batch_size, context) not in self._dynamic_selectors:
            max_tokens = max(min(MAX_DYNAMIC_TOKENS, MAX_DYNAMIC_TOKENS_TIMES_CONTEXT // context) // batch_size, 1)
            step_sizes = {graph.tokens for graph in self._stage.graphs if graph.tokens <= max_tokens}
            graphs = [self._specialize_graph(batch_size, token_count, context) for token_count in step_sizes]
            self._dynamic_selectors[batch_size, context] = GraphSelector(graphs)
        return self._dynamic_selectors[batch_size, context]

    def _specialize_graph(self, batch_size: int, token_count: int, context: int) -> Graph:
        """Describe one step of the dynamic graph. Its cost is extrapolated from the nearest static graph's."""
        stage, buffers, graph = self._stage, self._buffers, self._stage.dynamic_graph
        assert graph and buffers

        def specialize_port(value: Value) -> Value:
            if buffer := buffers.get(stage.bindings.get(value.name, "")):
                return replace(value, shape=(batch_size, *buffer.shape[1:]))
            return replace(value, shape=(batch_size, token_count, *value.shape[2:])[: len(value.shape)])

        static_context = min(context, self._capacity)
        static_cost = min(x.cost for x in stage.graphs if x.tokens == token_count and x.context >= static_context)
        shared_cost = min(CPU.estimate_step_seconds(0, stage.weights_bytes), static_cost)
        sequence_cost = (static_cost - shared_cost) / self._block_size * context / static_context
        cost = DYNAMIC_COST_FACTOR * (shared_cost + batch_size * sequence_cost)
        inputs, outputs = (list(map(specialize_port, values)) for values in (graph.inputs, graph.outputs))
        return replace(graph, tokens=token_count, context=context, cost=cost, inputs=inputs, outputs=outputs)

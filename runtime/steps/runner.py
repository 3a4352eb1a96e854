"""Runs one stage on the tokens of a call, a step at a time."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from ..backends.base import Backend
from ..backends.gpu.tensors import Tensor, to_host
from ..backends.memory import clear_tensor, copy_tensor
from ..errors import NotFiniteError
from ..format.stages import Array, Graph, Stage, Value
from ..state.store import StateStore, view_slots
from .batching import SlotBatcher, SlotGroup

Tensors = Mapping[str, Tensor]
Control = Mapping[str, Sequence[int]]
Scratch = dict[tuple[str, str, int], Tensor]
"""Flat tensors for the ports that are not state, by name, dtype and size. Stages run in turn, and share them."""
StepObserver = Callable[[Stage, str, int, Mapping[str, Array]], None]
"""Takes a step's stage, graph path and slot, and that slot's outputs [tokens, ...], valid only during the call.

For a stage with no state, it also takes the step's input `y`, or those of each tap.
"""
DeferredChecks = list[Callable[[], None]]


class StageRunner:
    """`stage_index` is the stage's index in the back end."""

    def __init__(self, stage_index: int, backend: Backend, store: StateStore, scratch: Scratch) -> None:
        self.stage = stage = backend.get_supported_stage(stage_index)
        self.files, self.uses_kernel = backend.stages[stage_index], backend.has_kernel(stage_index)
        self.stage_index, self.backend, self.store, self._scratch = stage_index, backend, store, scratch
        self.caller_inputs, self.has_token_inputs, graph = stage.caller_inputs, stage.has_token_inputs, stage.graphs[0]
        self.token_inputs = stage.token_inputs
        self.shared_input_names = [value.name for value in stage.shared_inputs if value.role == "token"]
        self.token_outputs = {value.name: value for value in graph.outputs if value.role == "token"}
        self._result_names = [name for name in self.token_outputs if name == "output" or name in stage.bindings]
        self._zeroes_padding = any(value.name == "lengths" for value in graph.inputs)
        self._state_names = [stage.bindings[pair.input] for pair in graph.state]
        self.recurrent_state_names = [name for name in self._state_names if store.buffers[name].role == "carried"]
        self._largest_graph = max(stage.graphs, key=lambda graph: graph.cost)
        self.batcher = SlotBatcher(stage, store.buffers if backend.uses_dynamic_graphs else None)
        self._stateless_graphs: dict[int, Graph] = {}  # by the number of remaining tokens
        self._port_tensors: dict[tuple[str, int, int, int], dict[str, Tensor]] = {}
        self.observer: StepObserver | None = None
        self.observed_input_names = [x.name for x in self.token_inputs if x.name.partition("_")[0] == "y"]

    def load_initial_graph(self) -> None:
        """On a GPU that is the largest graph, which reads all the weights."""
        decode_graph = self.batcher.block_selector.select_graph([(0, 1)])
        self.backend.get_executable(self.stage_index, self._largest_graph if self.backend.on_device else decode_graph)

    def warm_up(self) -> None:
        """Run the largest graph on no tokens, which leaves the state unchanged."""
        positions = self.store.positions[: self.stage.batch_size]
        self.run_graph(self._largest_graph, {}, {"positions": positions, "lengths": [0] * len(positions)}, ["output"])

    def allocate_output(self, name: str, leading_shape: tuple[int, ...], on_device: bool) -> Tensor:
        value = self.token_outputs[name]
        return self.backend.allocate_result((*leading_shape, *value.shape[2:]), value.dtype, on_device)

    def run_unsequenced(self, inputs: Tensors, on_device: bool) -> Tensor:
        """Run a stage that has no token axis."""
        graph = self.stage.graphs[0]
        result = self.backend.allocate_result(graph.get_port("output").shape, graph.get_port("output").dtype, on_device)
        copy_tensor(result, self._execute(graph, inputs, {}, 0)[0]["output"])
        self.backend.synchronize()
        return result

    def run_stateless(self, inputs: Tensors, outputs: Tensors, weights: Tensors | None = None) -> None:
        """Fill `outputs` from `inputs`, which are all [1, tokens, ...]. `weights` are those of the graphs' inputs."""
        token_count, start = outputs["output"].shape[1], 0
        if token_count and self.uses_kernel and not self.backend.on_device:
            self._run_kernel(inputs, outputs, weights or {})
            return
        while start < token_count:
            if (graph := self._stateless_graphs.get(token_count - start)) is None:
                graph = self.batcher.block_selector.select_graph([(0, token_count - start)])
                self._stateless_graphs[token_count - start] = graph
            stop = min(start + graph.tokens, token_count)
            feeds = _slice_tokens(inputs, start, stop)
            tensors, _ = self._execute(graph, {**feeds, **(weights or {})}, {}, 0)
            _copy_outputs(_slice_tokens(outputs, start, stop), tensors)
            self._observe_stateless_step(graph, feeds, tensors, stop - start)
            start = stop

    def _run_kernel(self, inputs: Tensors, outputs: Tensors, weights: Tensors) -> None:
        """A CPU kernel reads and writes the caller's tensors, with no padding and no copy."""
        arrays = {name: np.ascontiguousarray(values) for name, values in inputs.items()}
        self.backend.get_executable(self.stage_index, self._largest_graph)({**arrays, **outputs, **weights})
        self._observe_stateless_step(self._largest_graph, inputs, outputs, outputs["output"].shape[1])

    def _observe_stateless_step(self, graph: Graph, inputs: Tensors, outputs: Tensors, token_count: int) -> None:
        if self.observer:
            arrays = {name: to_host(inputs[name])[0] for name in self.observed_input_names}
            self.observer(self.stage, graph.path, 0, arrays | _read_outputs(graph, outputs, 0, token_count))

    def run_batch(self, inputs: Tensors, token_counts: Sequence[int], on_device: bool) -> Tensors:
        """Within a pass, run `inputs` [slots, tokens, ...]. Return the outputs that are read later, zero for padding.

        `on_device` says where `output` goes. The other outputs stay with the back end.
        """
        shape = next(iter(inputs.values())).shape[:2]
        outputs = {
            name: self.allocate_output(name, shape, on_device or name != "output") for name in self._result_names
        }
        for group in self.batcher.group_slots(self.store.positions, token_counts):
            self.run_group(group, _slice_slots(inputs, group.slots), _slice_slots(outputs, group.slots))
        for output in () if self._zeroes_padding else outputs.values():
            for slot, count in enumerate(token_counts):
                clear_tensor(output[slot, count:])
        return outputs

    def run_group(
        self,
        group: SlotGroup,
        inputs: Tensors,
        outputs: Tensors,
        deferred_checks: DeferredChecks | None = None,
        updates_only_state: bool = False,
    ) -> None:
        """Within a pass, fill `outputs` from `inputs`, which are all [len(group.slots), tokens, ...].

        Each step raises NotFiniteError if it overflows. With `deferred_checks`, no step waits or raises: the caller
        must wait, and call `check_state` and each entry of that list. With `updates_only_state`, the outputs are
        wrong: the graph of the shortest context runs, which writes the same state and attends to few entries.
        """
        start, max_token_count = 0, max(group.token_counts)
        initial_positions = self.store.positions[group.slots.start : group.slots.stop]
        while start < max_token_count:
            if start:
                self.store.advance_recurrent_state(self.recurrent_state_names, group.slots)
            remaining = [
                (position + min(count, start), max(count - start, 0))
                for position, count in zip(initial_positions, group.token_counts, strict=True)
            ]
            graph = group.selector.select_graph([(0, x) for _, x in remaining] if updates_only_state else remaining)
            positions, lengths = [x for x, _ in remaining], [min(count, graph.tokens) for _, count in remaining]
            stop, control = start + graph.tokens, {"positions": positions, "lengths": lengths}
            tensors, checksums = self._execute(graph, _slice_tokens(inputs, start, stop), control, group.slots.start)
            _copy_outputs(_slice_tokens(outputs, start, stop), tensors)
            if deferred_checks is None:
                self.backend.synchronize()
                self._check_step(tensors, checksums, group.slots, positions, lengths)
            elif checksums is not None:
                deferred_checks.append(partial(self._check_step, {}, checksums, group.slots, positions, lengths))
            for index, length in enumerate(lengths if self.observer else ()):
                if length and self.observer:
                    arrays = _read_outputs(graph, tensors, index, length)
                    self.observer(self.stage, graph.path, group.slots[index], arrays)
            start = stop
        self.store.defer_state_update(self.recurrent_state_names, group.slots)

    def _check_step(
        self, tensors: Tensors, checksums: Array | None, slots: range, positions: Sequence[int], lengths: Sequence[int]
    ) -> None:
        for index, (slot, position, length) in enumerate(zip(slots, positions, lengths, strict=True)):
            if not length:
                continue
            if checksums is None:
                self.check_state(slot, position, length)
                arrays = [to_host(tensors[name][index, :length]) for name in self._result_names]
            else:
                arrays = [checksums[index]]
            if not all(np.isfinite(array).all() for array in arrays):
                raise self.create_overflow_error(slot, position, length)

    def check_state(self, slot: int, position: int, token_count: int) -> None:
        """Raise NotFiniteError unless the state is finite that `token_count` tokens from `position` have written."""
        for name in self._state_names:
            if not self.store.is_update_finite(name, slot, position, token_count):
                raise self.create_overflow_error(slot, position, token_count)

    def create_overflow_error(self, slot: int, position: int, token_count: int) -> NotFiniteError:
        return NotFiniteError(
            f"row {slot} overflows {self.token_outputs['output'].dtype} before or in layer {self.stage.layer}, "
            f"at positions {position} to {position + token_count - 1}"
        )

    def run_graph(
        self, graph: Graph, feeds: Tensors, control: Control, output_names: Iterable[str], first_slot: int = 0
    ) -> dict[str, Array]:
        """Run one graph on the state from `first_slot` on. The results are valid only until the next step."""
        tensors, _ = self._execute(graph, feeds, control, first_slot)
        return {name: to_host(tensors[name]) for name in output_names}

    def _execute(self, graph: Graph, feeds: Tensors, control: Control, first_slot: int) -> tuple[Tensors, Array | None]:
        """Return the tensor of each port, and any checksums."""
        execute = self.backend.get_executable(self.stage_index, graph)
        key = graph.path, graph.tokens, graph.inputs[0].shape[0], first_slot
        if (tensors := self._port_tensors.get(key)) is None:
            tensors = self._port_tensors[key] = self._create_port_tensors(graph, first_slot)
        for name, values in control.items():
            if name in tensors:
                copy_tensor(tensors[name], np.array(values))
        stage_input = self.backend.stage_input
        return tensors, execute(tensors | {name: stage_input(tensors[name], values) for name, values in feeds.items()})

    def view_state(self, slots: range) -> dict[str, Tensor]:
        """Return all the state of `slots`, by input and output port, and the caches that the stage borrows."""
        stage, store = self.stage, self.store
        tensors = {x.name: store.current[stage.bindings[x.name]] for x in stage.shared_inputs if x.role == "borrowed"}
        for pair in stage.graphs[0].state:
            name = stage.bindings[pair.input]
            tensors |= {pair.input: store.current[name], pair.output: store.next[name]}
        return {port: tensor[slots.start : slots.stop] for port, tensor in tensors.items()}

    def _create_port_tensors(self, graph: Graph, first_slot: int) -> dict[str, Tensor]:
        tensors = {}
        for values, state in ((graph.inputs, self.store.current), (graph.outputs, self.store.next)):
            for value in values:
                if (name := self.stage.bindings.get(value.name)) in state:
                    tensors[value.name] = view_slots(state[name], first_slot, value.shape)
                else:
                    tensors[value.name] = self._get_scratch(value)
        return tensors

    def _get_scratch(self, value: Value) -> Tensor:
        """A dynamic graph has many shapes, which share a tensor for each power of two."""
        size = math.prod(value.shape)
        capacity = 1 << (size - 1).bit_length() if self.backend.uses_dynamic_graphs and self._state_names else size
        if (key := (value.name, value.dtype, capacity)) not in self._scratch:
            self._scratch[key] = self.backend.allocate((capacity,), value.dtype)
        return self._scratch[key][:size].reshape(value.shape)


def _slice_slots(tensors: Tensors, slots: range) -> Tensors:
    return {name: x if x.shape[0] == len(slots) else x[slots.start : slots.stop] for name, x in tensors.items()}


def _slice_tokens(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: x if start == 0 and x.shape[1] <= stop else x[:, start:stop] for name, x in tensors.items()}


def _copy_outputs(outputs: Tensors, port_tensors: Tensors) -> None:
    for name, output in outputs.items():
        tensor = port_tensors[name]
        copy_tensor(output, tensor if tensor.shape == output.shape else tensor[:, : output.shape[1]])


def _read_outputs(graph: Graph, tensors: Tensors, batch_index: int, token_count: int) -> dict[str, Array]:
    names = (value.name for value in graph.outputs if value.role in ("token", "check"))
    return {name: to_host(tensors[name][batch_index, :token_count]) for name in names}

"""Repeats a short step on CPU kernels whose arguments are already bound, so little Python runs between them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ..backends.cpu.backend import CpuBackend
from ..backends.gpu.tensors import Tensor, to_host
from ..format.program import EXPERT_INPUT_PORTS
from ..format.stages import Array
from ..steps.runner import StageRunner
from .experts import Experts
from .packed_step import PackedStep
from .program_analysis import ProgramPart, find_input_names
from .value_allocator import ValueAllocator

MAX_ROW_COUNT = 32  # limits the arrays that stay allocated between steps


def open_bound_step(
    part: ProgramPart, runners: Sequence[StageRunner], experts: Mapping[int, Experts]
) -> BoundStep | None:
    call_count = sum(stage.kind != "head" and not stage.is_draft for stage in part.stages)
    has_kernels = all(x.uses_kernel or x.stage.kind == "embedding" for x in runners[:call_count])
    if has_kernels and type(backend := runners[0].backend) is CpuBackend:
        return BoundStep(backend, part, runners[:call_count], experts)
    return None


class BoundStep:
    """Runs the first `call_count` calls, which end before the head and the draft's context.

    The bindings are those of the last step's slots and token count.
    """

    def __init__(
        self, backend: CpuBackend, part: ProgramPart, runners: Sequence[StageRunner], experts: Mapping[int, Experts]
    ) -> None:
        self._backend, self._runners, self._experts, self._store = backend, runners, experts, runners[0].store
        self.call_count, self._calls = len(runners), part.calls[: len(runners)]
        written_names = {name for call in self._calls for name in call.outputs.values()}
        later_names = (*find_input_names(part.calls[len(runners) :]), *part.output_names)
        self._output_names = [name for name in later_names if name in written_names]
        self._recurrent_names = [name for runner in runners for name in runner.recurrent_state_names]
        self._max_token_count = min(max(x.tokens for x in runner.stage.graphs) for runner in runners)
        self._key: tuple[range, int] | None = None

    def try_execute(self, step: PackedStep) -> dict[str, Array] | None:
        """Within a pass, return the values that later calls read, until the next step. With None, nothing has run."""
        first_slot = min(step.offsets)
        slots, token_count = range(first_slot, first_slot + len(step.offsets)), step.token_counts[first_slot]
        if (
            not 0 < token_count <= self._max_token_count
            or step.row_count > MAX_ROW_COUNT
            or step.row_count != len(slots) * token_count
            or any(step.token_counts[slot] != token_count for slot in slots)
            or any(step.offsets[slot] != index * token_count for index, slot in enumerate(slots))
            or any(runner.observer for runner in self._runners)
        ):
            return None
        if self._key != (slots, token_count):
            self._key = None  # in case binding is interrupted
            self._bind(step, slots, token_count)
            self._key = slots, token_count
        for name, array in self._inputs.items():
            array[...] = to_host(step.inputs[name])
        self._positions[:] = self._store.positions[slots.start : slots.stop]
        for action in self._actions:
            action()
        self._store.defer_state_update(self._recurrent_names, slots)
        return self._outputs

    def _bind(self, step: PackedStep, slots: range, token_count: int) -> None:
        row_count = len(slots) * token_count
        values = ValueAllocator(
            lambda _, shape, dtype: np.zeros(shape, dtype), self._calls, self._output_names, is_observed=False
        )
        self._inputs = {name: np.zeros_like(to_host(step.inputs[name])) for name in find_input_names(self._calls)}
        values.tensors |= self._inputs
        self._positions = np.zeros(len(slots), np.int64)
        control = {"positions": self._positions, "lengths": np.full(len(slots), token_count)}
        self._actions: list[Callable[[], None]] = []
        for index, (call, runner) in enumerate(zip(self._calls, self._runners, strict=True)):
            ports = values.allocate_ports(index, runner, row_count)
            inputs, outputs = ({port: ports[port][None] for port in side} for side in (call.inputs, call.outputs))
            if not runner.uses_kernel:
                self._actions.append(partial(runner.run_stateless, inputs, outputs))
            elif runner.stage.records:
                arrays = [*(inputs[port][0] for port in EXPERT_INPUT_PORTS), outputs["output"][0]]
                self._actions.append(partial(self._experts[call.layer].compute_sum, *arrays))
            else:
                tensors: dict[str, Tensor] = {**inputs, **outputs}
                if runner.stage.is_attention:
                    tensors = {port: x.reshape((len(slots), token_count, -1)) for port, x in tensors.items()}
                    tensors |= control | runner.view_state(slots)
                self._actions.append(self._backend.kernels.bind_kernel(index, tensors))
        self._outputs = {name: values.tensors[name][None] for name in self._output_names}

"""Runs a step one stage at a time, dispatching the experts on the host."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ..backends.casts import cast
from ..backends.gpu.tensors import Tensor, download_tensors, to_host
from ..backends.memory import copy_tensor
from ..format.program import EXPERT_INPUT_PORTS, LOGITS, TOKEN_IDS, Call
from ..format.stages import DTYPES, Array
from ..steps.runner import DeferredChecks, StageRunner, Tensors
from .bound_step import open_bound_step
from .experts import Experts
from .linked_step import LinkedStep
from .packed_step import PackedStep
from .program_analysis import ProgramPart
from .value_allocator import find_last_readers


class StagedSteps:
    """`runners` have the stages of `part`. A `linked_step` replaces them in decode."""

    def __init__(
        self,
        part: ProgramPart,
        runners: Sequence[StageRunner],
        experts: Mapping[int, Experts],
    ) -> None:
        self._part, self._runners, self._experts, self._store = part, runners, experts, runners[0].store
        self._last_readers = find_last_readers(part.calls, part.output_names)
        self._is_attention = [stage.is_attention for stage in part.stages]
        self.linked_step: LinkedStep | None = None
        self.bound_step = open_bound_step(part, runners, experts)

    def execute(self, step: PackedStep, logit_indices: Sequence[int]) -> dict[str, Array]:
        """An overflow in any stage spreads along the residual streams, to a later layer's state or to the results."""
        deferred_checks, logits = DeferredChecks(), None
        call_count = self._part.early_call_count if step.skips_last_layers else len(self._runners)
        is_decode = not step.skips_last_layers and {step.token_counts[slot] for slot in step.offsets} == {1}
        if self.linked_step and is_decode:
            logits = self.linked_step.try_execute(to_host(step.inputs[TOKEN_IDS]), list(step.offsets))
        if logits is None:
            results = self._run_calls(step, call_count, logit_indices, deferred_checks)
        else:
            results = {LOGITS: logits[list(logit_indices)]}
        for check in deferred_checks:
            check()
        for runner in () if deferred_checks else self._runners[:call_count]:
            for slot in step.offsets if runner.stage.is_attention else ():
                runner.check_state(slot, self._store.positions[slot], step.token_counts[slot])
        return results

    def _run_calls(
        self, step: PackedStep, call_count: int, logit_indices: Sequence[int], deferred_checks: DeferredChecks
    ) -> dict[str, Array]:
        for runner in self._runners:
            runner.files.check_unchanged()
        for experts in self._experts.values():
            experts.file.invalidate_if_modified()
        values: dict[str, Tensor] = {name: to_host(array)[None] for name, array in step.inputs.items()}
        start, is_complete = 0, call_count == len(self._runners)
        if self.bound_step and is_complete and (bound_values := self.bound_step.try_execute(step)):
            start, values = self.bound_step.call_count, values | bound_values
        for index in range(start, call_count):
            call, runner = self._part.calls[index], self._runners[index]
            inputs = {port: values[name] for port, name in call.inputs.items()}
            for name in call.inputs.values():
                if self._last_readers.get(name) == index:
                    values.pop(name, None)
            if self._is_attention[index]:
                outputs = self._run_attention(call, runner, inputs, step, deferred_checks, index == call_count - 1)
            elif call.outputs["output"] == LOGITS:
                outputs = _run_head(runner, inputs, logit_indices)
            else:
                outputs = run_stateless_call(call, runner, inputs, self._experts)
            values |= {name: outputs[port] for port, name in call.outputs.items()}
            if runner.stage.kind == "draft_keys":
                self._append_draft_keys(call.outputs["output"], runner, outputs["output"][0], step)
        names = self._part.output_names if is_complete else []
        for runner in self._runners if deferred_checks else ():
            runner.backend.synchronize()
        return dict(zip(names, download_tensors([values[name][0] for name in names]), strict=True))

    def _append_draft_keys(self, name: str, runner: StageRunner, keys: Tensor, step: PackedStep) -> None:
        for slot, offset in step.offsets.items():
            count = step.token_counts[slot]
            self._store.append_recurrent_rows(name, slot, keys[offset : offset + count])
            if not self._store.is_update_finite(name, slot, self._store.positions[slot], count):
                raise runner.create_overflow_error(slot, self._store.positions[slot], count)

    def _run_attention(
        self,
        call: Call,
        runner: StageRunner,
        inputs: Tensors,
        step: PackedStep,
        deferred_checks: DeferredChecks,
        is_last_call: bool,
    ) -> Tensors:
        """Attention is the last call only in a step that skips the last layers, which needs only its state."""
        outputs = _allocate_outputs(call, runner, inputs)
        for group in runner.batcher.group_slots(self._store.positions, step.token_counts):
            shape = len(group.slots), max(group.token_counts)
            spans = [
                (index, step.offsets[slot], count)
                for index, (slot, count) in enumerate(zip(group.slots, group.token_counts, strict=True))
                if count
            ]
            start = spans[0][1]
            if spans == [(index, start + index * shape[1], shape[1]) for index in range(shape[0])]:  # no padding
                group_inputs, group_outputs = (
                    {port: x[:, start : start + shape[0] * shape[1]].reshape(shape + x.shape[2:]) for port, x in side}
                    for side in (inputs.items(), outputs.items())
                )
                runner.run_group(group, group_inputs, group_outputs, deferred_checks, is_last_call)
                continue
            group_inputs = {
                x.name: runner.backend.allocate_result(shape + x.shape[2:], x.dtype, True) for x in runner.token_inputs
            }
            group_outputs = _allocate_outputs(call, runner, group_inputs)
            for (index, offset, count), port in itertools.product(spans, inputs):
                copy_tensor(group_inputs[port][index, :count], inputs[port][0, offset : offset + count])
            runner.run_group(group, group_inputs, group_outputs, deferred_checks, is_last_call)
            for (index, offset, count), port in itertools.product(spans, outputs):
                copy_tensor(outputs[port][0, offset : offset + count], group_outputs[port][index, :count])
        return outputs


def run_stateless_call(call: Call, runner: StageRunner, inputs: Tensors, experts: Mapping[int, Experts]) -> Tensors:
    """`inputs` and the outputs are [1, tokens, ...]. Dispatching the experts is the only synchronization."""
    if not runner.stage.records:
        runner.run_stateless(inputs, outputs := _allocate_outputs(call, runner, inputs))
        return outputs
    x, selected, routing_weights, shared_output = download_tensors([inputs[port][0] for port in EXPERT_INPUT_PORTS])
    y = np.empty_like(shared_output)
    experts[call.layer].compute_sum(x, selected, routing_weights, shared_output, y)
    # A GPU rounds the sum as it uploads it, and the CPU must compute the same.
    return {"output": cast(cast(y, DTYPES[runner.token_outputs["output"].dtype]), y.dtype)[None]}


def _allocate_outputs(call: Call, runner: StageRunner, inputs: Tensors) -> dict[str, Tensor]:
    shape = next(iter(inputs.values())).shape[:2]
    return {port: runner.allocate_output(port, shape, on_device=True) for port in call.outputs}


def _run_head(runner: StageRunner, inputs: Tensors, logit_indices: Sequence[int]) -> Tensors:
    shape = 1, len(logit_indices)
    if list(logit_indices) != list(range(next(iter(inputs.values())).shape[1])):
        selected = {
            x.name: runner.backend.allocate_result(shape + x.shape[2:], x.dtype, True) for x in runner.caller_inputs
        }
        for (index, token_index), port in itertools.product(enumerate(logit_indices), inputs):
            copy_tensor(selected[port][0, index], inputs[port][0, token_index])
        inputs = selected
    runner.run_stateless(inputs, outputs := {"output": runner.allocate_output("output", shape, on_device=False)})
    return outputs

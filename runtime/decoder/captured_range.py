"""Plans and queues the part of a step that one GPU runs, as a CUDA graph for each bucket of sizes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..backends.gpu.tensors import DeviceTensor, Tensor
from ..errors import NotFiniteError
from ..format.draft import get_window_name
from ..format.program import LOGITS
from ..format.stages import Array, Value
from ..kernels.gpu.drafting import add_window_append, describe_window
from ..kernels.gpu.plan import FLOAT32, INT32, Plan, Step
from ..kernels.gpu.shortening import StepShortener
from ..kernels.gpu.stage_kernels import GpuKernels
from ..kernels.gpu.steps import SlotCopier, add_overflow_check
from ..steps.runner import StageRunner
from .packed_step import PackedStep
from .program_analysis import ProgramPart
from .value_allocator import ValueAllocator, iter_token_outputs

_TABLE_ALIGNMENT = 4  # in int32 elements, so that every bucket uses the same compiled kernels


class Bucket(NamedTuple):
    row_count: int
    sequence_count: int
    logit_count: int
    context: int
    skips_last_layers: bool

    def get_table_offsets(self) -> list[int]:
        sizes = 4 * self.row_count, 2 * self.sequence_count, self.logit_count
        return list(itertools.accumulate((size + -size % _TABLE_ALIGNMENT for size in sizes), initial=0))

    def split_table[T: (Array, DeviceTensor)](self, table: T) -> list[T]:
        """Return the `tokens` and the `sequences` of a `Step`, and the rows whose logits are computed."""
        shapes = (self.row_count, 4), (self.sequence_count, 2), (self.logit_count,)
        pairs = zip(self.get_table_offsets(), shapes, strict=False)
        return [table[start : start + math.prod(shape)].reshape(shape) for start, shape in pairs]


class BucketGraph(NamedTuple):
    """`checksums` is [calls, slots], and `ports` has the tensors of each call that runs."""

    run: Callable[[], None]
    table: DeviceTensor
    sequences: DeviceTensor
    checksums: DeviceTensor
    inputs: dict[str, DeviceTensor]
    outputs: dict[str, DeviceTensor]
    ports: list[dict[str, DeviceTensor]]


class CapturedRange:
    """`runners` have the stages of `part`, in order."""

    def __init__(self, kernels: GpuKernels, part: ProgramPart, runners: Sequence[StageRunner]) -> None:
        self.workspace, self.part, self._kernels, self._runners = kernels.workspace, part, kernels, runners
        self._store, self._graphs = runners[0].store, dict[Bucket, BucketGraph]()
        self._copiers = {x: self._create_copier(runners[:x]) for x in {part.early_call_count, len(runners)} if x}
        self._checked_calls = [index for index, runner in enumerate(runners) if runner.stage.is_attention]

    def _create_copier(self, runners: Sequence[StageRunner]) -> SlotCopier:
        names = [name for runner in runners for name in runner.recurrent_state_names]
        names += [get_window_name(runner.stage.layer) for runner in runners if runner.stage.kind == "draft_keys"]
        return SlotCopier(self.workspace, [(self._store.current[x], self._store.next[x]) for x in names])  # type: ignore[misc]

    def queue_step(self, bucket: Bucket, table: Array, values: Mapping[str, Tensor], row_count: int) -> BucketGraph:
        """`values` have the inputs in their first `row_count` rows, on the host or on any GPU."""
        if bucket not in self._graphs:
            self._graphs[bucket] = self._plan_graph(bucket, values)
        graph = self._graphs[bucket]
        graph.table.copy_from(table)
        for name, tensor in graph.inputs.items():
            tensor[:row_count].copy_from(values[name][:row_count])
        graph.run()
        return graph

    def defer_commit(self, graph: BucketGraph, sequence_count: int) -> None:
        """No other step changes the table before this one's commit."""
        self._store.add_commit_action(
            partial(self._copiers[len(graph.ports)].copy_slots, graph.sequences, sequence_count)
        )

    @cached_property
    def shortener(self) -> StepShortener:
        store, gpu = self._store, self.workspace.gpu
        states = ((store.buffers[name], tensor, store.next[name]) for name, tensor in store.current.items())
        return StepShortener(
            self.workspace,
            [
                (x, y, z)
                for x, y, z in states
                if isinstance(y, DeviceTensor) and isinstance(z, DeviceTensor) and y.gpu is gpu
            ],
        )

    def _plan_graph(self, bucket: Bucket, example_inputs: Mapping[str, Tensor]) -> BucketGraph:
        plan, slot_count, part = Plan(self.workspace), len(self._store.positions), self.part
        call_count = part.early_call_count if bucket.skips_last_layers else len(part.calls)
        table = DeviceTensor.zeros(self.workspace.gpu, (bucket.get_table_offsets()[-1],), INT32)
        tokens, sequences, logit_rows = bucket.split_table(table)
        row_length = slot_count + -slot_count % _TABLE_ALIGNMENT
        checksums = plan.get_scratch("step_checksums", (len(self._checked_calls) + 1, row_length), FLOAT32)
        plan.add_clear(checksums)
        values, ports = ValueAllocator(plan.get_scratch, part.calls, part.output_names, self._is_observed), []
        read_names = {*(name for call in part.calls for name in call.inputs.values()), *part.output_names}
        inputs = {
            name: values.allocate_input(name, self._describe_input(name, x), bucket.row_count)
            for name, x in example_inputs.items()
            if name in read_names
        }
        for index, (call, runner) in enumerate(zip(part.calls[:call_count], self._runners, strict=False)):
            is_head, kernel = call.outputs["output"] == LOGITS, self._kernels.get_kernel(index)
            tensors = values.allocate_ports(index, runner, bucket.logit_count if is_head else bucket.row_count)
            tensors |= runner.view_state(range(slot_count))  # type: ignore[arg-type]
            if index == call_count - 1 and runner.stage.is_attention:  # the step skips the last layers
                del tensors["output"]
            checksum_row = self._checked_calls.index(index) if runner.stage.is_attention else -1
            step = Step(tokens, sequences, bucket.context, checksums[checksum_row])
            if not is_head:
                kernel.add_launches(plan, step, tensors)
            elif bucket.logit_count:
                kernel.add_launches(plan, step, tensors | {"row_indices": logit_rows})
                add_overflow_check(plan, step, tensors["output"], logit_rows)
            if call.kind == "draft_keys":
                name = call.outputs["output"]
                window = describe_window(self._store.current[name], self._store.next[name])
                add_window_append(plan, step, tensors["output"], window)
            ports.append(tensors)
        outputs = {name: values.tensors[name] for name in part.output_names if call_count == len(part.calls)}
        return BucketGraph(plan.create_runner(), table, sequences, checksums, inputs, outputs, ports)

    def _describe_input(self, name: str, example: Tensor) -> Value:
        """A value that only passes through has no port."""
        ports = (
            port
            for call, runner in zip(self.part.calls, self._runners, strict=True)
            for port in runner.token_inputs
            if call.inputs.get(port.name) == name
        )
        return next(ports, Value(name, example.dtype.name, (1, *example.shape), "token"))

    @property
    def _is_observed(self) -> bool:
        return self._runners[0].observer is not None

    def raise_if_overflowed(self, checksums: Array, step: PackedStep) -> None:
        for row, slot in np.argwhere(checksums)[:1].tolist():
            if row == len(self._checked_calls):
                dtype = self._runners[self._checked_calls[0]].token_outputs["output"].dtype
                raise NotFiniteError(f"row {slot} overflows {dtype} before or in the head")
            runner = self._runners[self._checked_calls[row]]
            raise runner.create_overflow_error(slot, self._store.positions[slot], step.token_counts[slot])

    def notify_observers(
        self, graph: BucketGraph, step: PackedStep, slots: list[int], logit_indices: Sequence[int]
    ) -> None:
        for call, runner, tensors in (
            zip(self.part.calls, self._runners, graph.ports, strict=True) if self._is_observed else ()
        ):
            assert runner.observer
            stage, names = runner.stage, [x.name for x in iter_token_outputs(runner)]
            arrays = {name: tensors[name].numpy() for name in (*names, *runner.observed_input_names)}
            spans = {0: slice(step.row_count)}
            if stage.is_attention:
                spans = {x: slice(step.offsets[x], step.offsets[x] + step.token_counts[x]) for x in slots}
            elif call.outputs["output"] == LOGITS:
                arrays["y"] = arrays["y"][list(logit_indices)]
                spans = {0: slice(len(logit_indices))} if logit_indices else {}
            for slot, rows in spans.items():
                runner.observer(stage, stage.graphs[0].path, slot, {name: x[rows] for name, x in arrays.items()})

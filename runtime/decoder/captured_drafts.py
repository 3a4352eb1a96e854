"""Runs an export's draft layers on a GPU as one CUDA graph, which may follow a step before the host has its result."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.gpu.tensors import DeviceTensor, queue_download
from ..format.draft import TOKEN_POSITIONS, Draft
from ..format.program import LOGITS, TOKEN_IDS
from ..format.stages import Array, Value
from ..kernels.gpu import drafting
from ..kernels.gpu.plan import FLOAT32, INT32, INT64, Plan, Step
from ..kernels.gpu.shortening import MAX_TOKEN_COUNT
from ..kernels.gpu.stage_kernels import GpuKernels
from ..steps.runner import StageRunner
from .draft_layers import DraftProposal, RunnerIndex
from .packed_step import PackedStep
from .value_allocator import ValueAllocator, iter_token_outputs


class _DraftGraph(NamedTuple):
    """`ports` has the runner and the tensors of each call."""

    run: Callable[[], None]
    requests: DeviceTensor
    sampled_ids: DeviceTensor
    draft_ids: DeviceTensor
    logits: DeviceTensor
    ports: list[tuple[StageRunner, dict[str, DeviceTensor]]]


class CapturedDrafts:
    def __init__(self, kernels: GpuKernels, draft: Draft, runners: RunnerIndex) -> None:
        self._kernels, self._draft, self._runners = kernels, draft, runners
        self._markov_runner = runners["draft_markov", draft.markov_stage.layer]
        self._store, self._graphs = self._markov_runner.store, dict[int, _DraftGraph]()
        self.max_token_count = min(MAX_TOKEN_COUNT, self._store.buffers[draft.window_names[0]].shape[1])
        """The most tokens of a sequence in a step that `queue_after_step` follows."""

    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        """As `DraftLayers.propose_blocks`."""
        requests = [(x, self._store.positions[x], 0, 0, y) for x, y in zip(slots, token_ids, strict=True)]
        graph = self._queue_graph(requests, None)
        draft_ids = graph.draft_ids[: len(slots)].numpy()
        for runner, tensors in graph.ports if self._markov_runner.observer else ():
            assert runner.observer
            names = [*(x.name for x in iter_token_outputs(runner) if x.name in tensors), *runner.observed_input_names]
            row_count = tensors["output"].shape[0] * len(slots) // graph.requests.shape[0]
            runner.observer(
                runner.stage, runner.stage.graphs[0].path, 0, {x: tensors[x][:row_count].numpy() for x in names}
            )
        return DraftProposal(draft_ids, graph.logits[: len(slots)])

    def queue_after_step(self, step: PackedStep, sampled_ids: DeviceTensor) -> Array:
        """Queue the proposals that follow each sequence's accepted tokens, and return their pending download.

        A sequence's tokens in the uncommitted `step` are a sampled one and its draft. `sampled_ids` follow each token.
        """
        token_ids, requests = np.asarray(step.inputs[TOKEN_IDS]).tolist(), []
        for slot, start in step.offsets.items():
            count = step.token_counts[slot]
            requests.append((slot, self._store.positions[slot], count, start, *token_ids[start : start + count]))
        return queue_download(self._queue_graph(requests, sampled_ids).draft_ids[: len(requests)])

    def _queue_graph(self, requests: Sequence[tuple[int, ...]], sampled_ids: DeviceTensor | None) -> _DraftGraph:
        if (sequence_count := 1 << (len(requests) - 1).bit_length()) not in self._graphs:
            self._graphs[sequence_count] = self._plan_graph(sequence_count)
        graph = self._graphs[sequence_count]
        table = np.zeros(graph.requests.shape, np.int32)
        table[len(requests) :, 0] = -1
        for row, request in zip(table, requests, strict=False):
            row[: len(request)] = request
        graph.requests.copy_from(table)
        if sampled_ids:
            graph.sampled_ids[: sampled_ids.shape[0]].copy_from(sampled_ids)
        graph.run()
        return graph

    def _plan_graph(self, sequence_count: int) -> _DraftGraph:
        plan, draft = Plan(self._kernels.workspace), self._draft

        def get_scratch(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
            return plan.get_scratch(f"draft_{name}", shape, dtype)

        values = ValueAllocator(get_scratch, draft.program, [LOGITS], self._markov_runner.observer is not None)
        row_count, index_port = sequence_count * draft.block_size, Value("", "int64", (1, 1), "token")
        blocks = drafting.Blocks(
            get_scratch("tokens", (row_count, 4), INT32),
            values.allocate_input(TOKEN_IDS, index_port, row_count),
            values.allocate_input(TOKEN_POSITIONS, index_port, row_count),
            previous_ids=get_scratch("previous_ids", (sequence_count,), INT64),
            kept_counts=get_scratch("kept_counts", (sequence_count,), INT32),
            block_size=draft.block_size,
        )
        requests = get_scratch("requests", (sequence_count, drafting.REQUEST_WIDTH.value), INT32)
        sampled_ids = get_scratch("sampled_ids", (sequence_count * MAX_TOKEN_COUNT,), INT64)
        drafting.add_acceptance(plan, requests, sampled_ids, blocks, draft.noise_id)
        for name in draft.window_names:
            buffer = self._store.buffers[name]
            window = values.allocate_input(name, Value(name, buffer.dtype, (1, *buffer.shape), "token"), sequence_count)
            state = drafting.describe_window(self._store.current[name], self._store.next[name])
            drafting.add_window_gather(plan, requests, blocks, state, window)

        step, ports = Step(blocks.tokens, blocks.tokens, 1, blocks.tokens), []
        for index, call in enumerate(draft.program):
            runner = self._runners[call.kind, call.layer]
            tensors = values.allocate_ports(
                index, runner, sequence_count if call.kind == "draft_attention" else row_count
            )
            for port in runner.token_inputs if not runner.stage.records else ():
                shape = math.prod(tensors[port.name].shape) // math.prod(port.shape[2:]), *port.shape[2:]
                tensors[port.name] = tensors[port.name].reshape(shape)
            self._kernels.get_kernel(runner.stage_index).add_launches(plan, step, tensors)
            ports.append((runner, tensors))

        block_logits = values.tensors[LOGITS]
        logits = get_scratch("logits", (sequence_count, draft.block_size, block_logits.shape[1]), FLOAT32)
        draft_ids = get_scratch("ids", logits.shape[:2], INT64)
        for index in range(draft.block_size):
            bias = get_scratch(f"bias_{index}", (sequence_count, block_logits.shape[1]), FLOAT32)
            ports.append((self._markov_runner, tensors := {"token_ids": blocks.previous_ids, "output": bias}))
            self._kernels.get_kernel(self._markov_runner.stage_index).add_launches(plan, step, tensors)
            drafting.add_token_choice(plan, blocks, index, block_logits, bias, logits, draft_ids)
        return _DraftGraph(plan.create_runner(), requests, sampled_ids, draft_ids, logits, ports)

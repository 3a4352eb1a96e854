"""Executes a whole model's steps on a pipeline of workers."""

import math
import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.providers import ExecutionConfig
from ..decoder.draft_layers import DraftProposal
from ..decoder.program_analysis import PrefillShortcut
from ..decoder.step_executor import Outputs, StepExecutor, StepRequest
from ..format.manifest import Manifest
from ..format.options import MAX_CONTEXT
from ..format.program import LOGITS
from ..format.stages import raise_if_cpu_only
from ..placement.planner import plan_devices, raise_if_too_large, split_layers
from ..placement.sizes import ModelSizes
from ..state.conversation import Conversation
from .cluster import WorkerGroup
from .micro_batches import MicroBatch, split_step
from .remote_store import RemoteStore
from .worker import StageDescription, compute_export_identity

# With m micro-batches for each of p workers, a worker is idle for (p - 1) / (p m + p - 1) of a step.
MICRO_BATCHES_PER_WORKER = 8
_IDLE_PASSES_PER_WORKER = 4  # in an engine's step, which delays any prompt that arrives during it
_MAX_IN_FLIGHT_PER_WORKER = 2  # micro-batches of a step, which bounds the activations that Ray holds
_OPEN_TIMEOUT_SECONDS = 6 * 3600  # for reading and checking hundreds of gigabytes


class PipelineExecutor(StepExecutor):
    """A step is committed only after every worker has completed it. The driver reads no weights."""

    store: RemoteStore

    def __init__(
        self, export_directory: Path, manifest: Manifest, config: ExecutionConfig, slot_count: int, max_context: int
    ) -> None:
        self._vocab_size = manifest.require_decoder(export_directory).vocabulary
        self._chunk_size, self.on_device = manifest.options.chunk_size, config.gpu_count > 0
        if self.on_device:
            raise_if_cpu_only(manifest.stages, config.provider)
        sizes = ModelSizes.measure(manifest, slot_count, max_context)
        split_layers(sizes, range(len(manifest.layers)), [1] * (config.pipeline_size or 1), True)  # before any start
        self._group = group = WorkerGroup(config)
        self.lane_count = min(len(group.workers), slot_count)
        try:
            stages = self._open_workers(
                export_directory.absolute(), manifest, config, -(-slot_count // self.lane_count), max_context
            )
        except BaseException:
            group.close()
            raise
        self.store = RemoteStore(group, manifest.buffers, [x.buffer_names for x in stages], slot_count, self.lane_count)
        self.can_extend_context = all(stage.can_extend_context for stage in stages)
        self.suffix_length = PrefillShortcut.find(manifest).suffix_length
        self.draft_block_size = manifest.draft.block_size if manifest.draft else 0
        self._max_micro_batch_tokens = min(stage.micro_batch_tokens for stage in stages)
        self._pending_token_counts: list[int] | None = None

    def _open_workers(
        self, export_directory: Path, manifest: Manifest, config: ExecutionConfig, slot_count: int, max_context: int
    ) -> list[StageDescription]:
        """`slot_count` is that of each lane. Ray numbers each worker's own GPUs from 0."""
        group, layers = self._group, range(len(manifest.layers))
        config = replace(
            config, device=0, devices=tuple(range(len(config.devices))), ray_address=None, pipeline_size=None
        )
        sizes = ModelSizes.measure(manifest, slot_count * self.lane_count, max_context)
        if self.on_device:
            free_bytes = group.wait_for_all([worker.get_free_bytes.remote(config) for worker in group.workers])
            plans = plan_devices(
                sizes, layers, dict(zip(group.names, free_bytes, strict=True)), config.expert_device == "cpu"
            )
            raise_if_too_large(sizes, plans)
            ranges = [plan.layers for plan in plans]
        else:
            ranges = split_layers(sizes, layers, group.thread_counts, includes_experts=True)
        identity = compute_export_identity(manifest)
        references = [
            worker.open_layers.remote(
                export_directory,
                identity,
                replace(config, threads=threads),
                own_layers,
                slot_count,
                max_context,
                self.lane_count,
            )
            for worker, threads, own_layers in zip(group.workers, group.thread_counts, ranges, strict=True)
        ]
        return group.wait_for_all(references, _OPEN_TIMEOUT_SECONDS)

    def get_pass_length(self, row_count: int) -> int:
        """A step of any length is split into micro-batches."""
        return MAX_CONTEXT

    @property
    def idle_prefill_tokens(self) -> int:
        return self._max_micro_batch_tokens * _IDLE_PASSES_PER_WORKER * len(self._group.workers)

    def submit(self, request: StepRequest) -> Callable[[], Outputs]:
        """The only input is the token ids, and the only output the logits. `logit_indices` must ascend."""
        worker_count, self._pending_token_counts = len(self._group.workers), None
        chunk_count = math.ceil(sum(request.lengths) / (MICRO_BATCHES_PER_WORKER * worker_count * self._chunk_size))
        max_tokens = min(chunk_count * self._chunk_size, self._max_micro_batch_tokens)
        logits = np.empty((len(request.logit_indices), self._vocab_size), np.float32)
        in_flight = deque[tuple[MicroBatch, Any]]()

        def receive_results(max_in_flight: int) -> None:
            while len(in_flight) > max_in_flight:
                batch, reference = in_flight.popleft()
                if isinstance(outputs := pickle.loads(self._group.wait_for_result(reference)), Exception):
                    raise outputs
                if batch.logit_rows:
                    logits[batch.logit_rows] = outputs[LOGITS]

        def wait_for_step() -> Outputs:
            receive_results(0)
            lengths = dict(zip(request.slot_indices, request.lengths, strict=True))
            self._pending_token_counts = [lengths.get(slot, 0) for slot in range(len(self.store.positions))]
            return {LOGITS: logits}

        for batch in split_step(request, self.lane_count, max_tokens, self.suffix_length):
            receive_results(_MAX_IN_FLIGHT_PER_WORKER * worker_count)
            result: Any = pickle.dumps({})
            for index in range(worker_count):
                arguments = batch.lane, batch.request, batch.index_in_lane, batch.step_slots
                result = self.store.send_task(index, "run_micro_batch", arguments, result)
            in_flight.append((batch, result))
        return wait_for_step

    def commit(
        self, conversations: Mapping[int, Conversation] | None = None, kept_lengths: Mapping[int, int] | None = None
    ) -> None:
        token_counts, self._pending_token_counts = self._pending_token_counts, None
        assert token_counts, "commit must follow a successful execute"
        self.store.commit(token_counts, kept_lengths or {}, conversations or {})

    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        """The logits stay with the last worker."""
        lane_slots, lanes = np.divmod(slots, self.lane_count)
        draft_ids = np.empty((len(slots), self.draft_block_size), np.int64)
        for lane in np.unique(lanes).tolist():
            arguments = lane_slots[lanes == lane].tolist(), np.array(token_ids)[lanes == lane].tolist()
            reference = self.store.send_task(-1, "call_lane", (lane, "propose_blocks", arguments))
            draft_ids[lanes == lane] = self._group.wait_for_result(reference).token_ids
        return DraftProposal(draft_ids, np.zeros(0, np.float32))

    def find_failure(self) -> Exception | None:
        return self._group.find_failure()

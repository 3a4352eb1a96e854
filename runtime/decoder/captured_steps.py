"""Runs a whole step as one CUDA graph on each GPU, when every stage has a kernel."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..backends.gpu.tensors import DeviceTensor, Tensor, queue_download
from ..format.draft import DRAFT_IDS
from ..format.program import LOGITS, SAMPLED_IDS
from ..format.stages import Array
from ..kernels.gpu.sampling import sample_tokens
from ..kernels.gpu.shortening import MAX_TOKEN_COUNT
from ..state.store import StateStore
from ..text.sampling import Draw
from .captured_drafts import CapturedDrafts
from .captured_range import Bucket, CapturedRange
from .packed_step import PackedStep

ROW_MULTIPLE = 256  # buckets are powers of two up to this, and then its multiples
MIN_CONTEXT = 2048  # the longest power of two at which Flash and Pro select every entry


class CapturedSteps:
    """A step takes any slots. It is queued on all of `ranges` in order, and then waits for each GPU once."""

    def __init__(
        self, ranges: Sequence[CapturedRange], store: StateStore, max_context: int, drafts: CapturedDrafts | None
    ) -> None:
        self._ranges, self._store, self._max_context, self._drafts = ranges, store, max_context, drafts

    def execute(
        self, step: PackedStep, logit_indices: Sequence[int], keeps_logits: bool, draws: Mapping[int, Draw]
    ) -> dict[str, Tensor]:
        """Within a pass, return the outputs on the host, or with `keeps_logits` a copy of the logits on the GPU."""
        slots = sorted(slot for slot in step.offsets if step.token_counts[slot])
        end_position = max((self._store.positions[slot] + step.token_counts[slot] for slot in slots), default=1)
        context = min(max(1 << (end_position - 1).bit_length(), MIN_CONTEXT), self._max_context)
        bucket = Bucket(
            _round_up(step.row_count),
            _round_up(len(slots)),
            _round_up(len(logit_indices)),
            context,
            step.skips_last_layers,
        )
        table, values, graphs = self._create_table(bucket, step, slots, logit_indices), dict(step.inputs), []
        ranges = [x for x in self._ranges if x.part.early_call_count or not step.skips_last_layers]
        for captured_range in ranges:
            graphs.append(graph := captured_range.queue_step(bucket, table, values, step.row_count))
            values = {**step.inputs, **{name: x for name, x in graph.outputs.items() if name not in step.inputs}}
        results: dict[str, Tensor] = {}
        for name, tensor in graph.outputs.items():
            rows = tensor[: len(logit_indices) if name == LOGITS else step.row_count]
            results[name] = rows.copy() if keeps_logits and name == LOGITS else queue_download(rows)
        if draws:
            logits = [graph.outputs[LOGITS][row] for row in draws]
            results[SAMPLED_IDS] = queue_download(sampled_ids := self.sample_tokens(logits, list(draws.values())))
            if self._drafts and step.proposes_blocks:
                results[DRAFT_IDS] = self._drafts.queue_after_step(step, sampled_ids)
        all_checksums = [queue_download(graph.checksums) for graph in graphs]
        self.synchronize()
        for captured_range, graph, checksums in zip(ranges, graphs, all_checksums, strict=True):
            captured_range.raise_if_overflowed(checksums, step)
            captured_range.notify_observers(graph, step, slots, logit_indices)
            if slots:
                captured_range.defer_commit(graph, len(slots))
        return results

    def synchronize(self) -> None:
        for captured_range in self._ranges:
            captured_range.workspace.gpu.synchronize_stream()

    def shorten_steps(self, steps: Sequence[tuple[int, int, int, int]]) -> Collection[str]:
        """Apply `StepShortener` to the state on the GPUs if it can. Return the names of the remaining buffers."""
        if max(token_count for _, _, token_count, _ in steps) > MAX_TOKEN_COUNT:
            return self._store.buffers
        for captured_range in self._ranges:
            captured_range.shortener.shorten_steps(steps)
        return [name for name, tensor in self._store.current.items() if not isinstance(tensor, DeviceTensor)]

    def sample_tokens(self, logits: Sequence[DeviceTensor], draws: Sequence[Draw]) -> DeviceTensor:
        return sample_tokens(self._ranges[-1].workspace, logits, draws)

    def _create_table(self, bucket: Bucket, step: PackedStep, slots: list[int], logit_indices: Sequence[int]) -> Array:
        table = np.zeros(bucket.get_table_offsets()[-1], np.int32)
        tokens, sequences, logit_rows = bucket.split_table(table)
        positions = self._store.positions
        entries = np.array([(x, positions[x], step.offsets[x], step.token_counts[x]) for x in slots], np.int32).reshape(
            -1, 4
        )
        sequences[: len(slots)], sequences[len(slots) :, 0], lengths = entries[:, ::3], -1, entries[:, 3]
        rows = entries.repeat(lengths, 0)
        indices_in_step = np.arange(len(rows)) - (lengths.cumsum() - lengths).repeat(lengths)
        row_indices, rows[:, 2] = rows[:, 2] + indices_in_step, indices_in_step
        tokens[row_indices] = rows
        logit_rows[:] = [*logit_indices, *list(logit_indices[-1:]) * (len(logit_rows) - len(logit_indices))]
        return table


def _round_up(count: int) -> int:
    return count and (1 << (count - 1).bit_length() if count <= ROW_MULTIPLE else count + -count % ROW_MULTIPLE)

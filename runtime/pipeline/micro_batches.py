"""Splits a step into micro-batches, so that each stage of a pipeline has one to work on."""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..backends.gpu.tensors import to_host
from ..decoder.drafting import DRAFT_LENGTHS
from ..decoder.step_executor import StepRequest
from ..format.program import TOKEN_IDS


class MicroBatch(NamedTuple):
    """`request` has the lane's own slots. Its logits are the step's rows `logit_rows`.

    It is at `index_in_lane`. If the lane has several, `step_slots` are the slots of them all.
    """

    lane: int
    request: StepRequest
    logit_rows: list[int]
    index_in_lane: int
    step_slots: list[int]


class _Span(NamedTuple):
    """Some of a slot's rows of a step. The slot's logits or state are next used `unobserved_count` tokens after it."""

    slot: int
    rows: range
    unobserved_count: int


def split_step(request: StepRequest, lane_count: int, max_tokens: int, suffix_length: float) -> list[MicroBatch]:
    """Return the lanes' micro-batches in turn. A step that may be a draft has one in each lane, to be shortened.

    A micro-batch skips the last layers if at least `suffix_length` unobserved tokens follow each of its spans.
    """
    can_split, logit_indices = max(request.lengths) > 1 + DRAFT_LENGTHS[-1], list(request.logit_indices)
    max_tokens, groups = max_tokens if can_split else sum(request.lengths), defaultdict[int, list[list[_Span]]](list)
    free_counts = defaultdict[int, int](int)
    bounds = itertools.pairwise(itertools.accumulate(request.lengths, initial=0))
    for slot, (start, stop) in zip(request.slot_indices, bounds, strict=True):
        lane_slot, lane = divmod(slot, lane_count)
        observed_stop = min([stop, *(x + 1 for x in logit_indices[bisect.bisect_left(logit_indices, start) :][:1])])
        while start < stop:
            if not free_counts[lane]:
                groups[lane].append([])
                free_counts[lane] = max_tokens
            rows = range(start, start := min(stop, start + free_counts[lane]))
            groups[lane][-1].append(_Span(lane_slot, rows, observed_stop - start))
            free_counts[lane] -= len(rows)

    token_ids, logit_rows, batches = to_host(request.inputs[TOKEN_IDS]), {x: i for i, x in enumerate(logit_indices)}, []
    for lane, lane_groups in groups.items():
        step_slots = sorted({span.slot for spans in lane_groups for span in spans}) if len(lane_groups) > 1 else []
        for index, spans in enumerate(lane_groups):
            step_rows = list(itertools.chain.from_iterable(span.rows for span in spans))
            own_request = StepRequest(
                {TOKEN_IDS: np.take(token_ids, step_rows)},
                [span.slot for span in spans],
                [len(span.rows) for span in spans],
                [own_row for own_row, row in enumerate(step_rows) if row in logit_rows],
                skips_last_layers=request.skips_last_layers or all(x.unobserved_count >= suffix_length for x in spans),
            )
            own_logit_rows = [logit_rows[step_rows[row]] for row in own_request.logit_indices]
            batches.append(MicroBatch(lane, own_request, own_logit_rows, index, step_slots))
    return sorted(batches, key=lambda batch: batch.index_in_lane)

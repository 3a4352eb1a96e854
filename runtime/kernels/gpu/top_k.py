"""Top-k without sorting. A program selects from one slice of a row, and further launches select among those results.

The selected indices are in ascending order, followed by -1. Ties go to the lower index.
"""

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .functions import count_visible_entries, get_tile_size, load_token
from .plan import FLOAT32, INT32, Plan

MIN_SLICE_SIZE = 8192  # 16 scores for each thread of a program
_MIN_KEY = tl.constexpr(-(2**31))


def add_top_k(
    plan: Plan,
    tokens: DeviceTensor,
    ratio: int,
    block_size: int,
    scores: DeviceTensor,
    indices: DeviceTensor | None,
    selected: DeviceTensor,
) -> None:
    """Fill `selected` [rows, k] from `scores` [rows, count], whose `indices` are ascending, or -1 where unused.

    Without `indices`, a score belongs to a block of `block_size` entries, and only visible blocks are selected.
    """
    (row_count, top_k), level = selected.shape, 0
    slice_size = get_tile_size(2 * top_k, MIN_SLICE_SIZE)
    while True:
        slice_count = triton.cdiv(scores.shape[1], slice_size)
        results: tuple[DeviceTensor | None, DeviceTensor] = None, selected
        if slice_count > 1:
            shape, level = (row_count, slice_count * top_k), level + 1
            results = (
                plan.get_scratch(f"top_scores_{level}", shape, FLOAT32),
                plan.get_scratch(f"top_indices_{level}", shape, INT32),
            )
        arguments = tokens, ratio, block_size, scores, indices, np.int32(scores.shape[1]), *results, top_k, slice_size
        plan.add_launch(_select_from_slice, (row_count, slice_count), *arguments, warp_count=16)
        if results[0] is None:
            return
        scores, indices = results[0], results[1]


def add_full_selection(plan: Plan, tokens: DeviceTensor, ratio: int, block_size: int, selected: DeviceTensor) -> None:
    """Select every visible block of `block_size` entries."""
    plan.add_launch(_select_all, selected.shape[:1], tokens, ratio, block_size, selected, selected.shape[1])


@triton.jit
def _select_all(
    tokens: tl.tensor, ratio: tl.constexpr, block_size: tl.constexpr, selected: tl.tensor, top_k: tl.constexpr
) -> None:
    row, slot = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(top_k))
    is_visible = slot * block_size < count_visible_entries(load_token(tokens, row), ratio)
    tl.store(selected + row * top_k + slot, tl.where(is_visible, slot, -1), slot < top_k)


@triton.jit
def _select_from_slice(
    tokens: tl.tensor,
    ratio: tl.constexpr,
    block_size: tl.constexpr,
    scores: tl.tensor,
    indices: tl.tensor | None,
    score_count: tl.tensor,
    top_scores: tl.tensor | None,
    top_indices: tl.tensor,
    top_k: tl.constexpr,
    slice_size: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * slice_size + tl.arange(0, slice_size)
    if indices is None:
        index = tl.where(
            column < tl.cdiv(count_visible_entries(load_token(tokens, row), ratio), block_size), column, -1
        )
    else:
        index = tl.load(indices + row * score_count + column, column < score_count, -1)
    values = tl.load(scores + row * score_count + column, (index >= 0) & (column < score_count), 0.0)
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    keys = tl.where(index >= 0, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _MIN_KEY + 1), _MIN_KEY)

    # Bisection keeps `count` keys at or above `threshold`. It ends early once that is top-k, or if there are fewer.
    threshold, increment = tl.full((), _MIN_KEY, tl.int64), tl.full((), 2**31, tl.int64)
    count = tl.sum((index >= 0).to(tl.int32))
    while (count > top_k) & (increment > 0):
        next_count = tl.sum((keys >= (threshold + increment).to(tl.int32)).to(tl.int32))
        threshold = tl.where(next_count >= top_k, threshold + increment, threshold)
        count, increment = tl.where(next_count >= top_k, next_count, count), increment >> 1
    is_above, is_tied = keys > threshold.to(tl.int32), (keys == threshold.to(tl.int32)) & (index >= 0)
    tie_capacity = top_k - tl.sum(is_above.to(tl.int32))
    is_selected = is_above | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= tie_capacity))

    first_slot = (row * tl.num_programs(1) + tl.program_id(1)) * top_k
    slot = first_slot + tl.cumsum(is_selected.to(tl.int32), 0) - 1
    tl.store(top_indices + slot, index, is_selected)
    if top_scores is not None:
        tl.store(top_scores + slot, values, is_selected)
    unused_slot = tl.arange(0, triton.next_power_of_2(top_k))
    tl.store(top_indices + first_slot + unused_slot, -1, (unused_slot >= count) & (unused_slot < top_k))

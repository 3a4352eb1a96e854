"""One softmax over the window, the selected entries and the sink, as `graphs.v4.windowed` defines it.

Keys are read where they are stored. A short step splits each token's keys over several programs, to fill the GPU.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .functions import MIN_DOT_SIZE, count_visible_entries, get_tile_size, load_floats, load_token, normalize_rows
from .plan import FLOAT32, MAX_DECODE_ROWS, Plan, Step
from .rope import Rope, rotate_by_table
from .state_update import RecurrentState

MAX_SPLITS = tl.constexpr(16)
_TARGET_PROGRAM_COUNT = 256
_TILE_BYTES = 2**15  # of the queries, and of the keys


class Heads(NamedTuple):
    """`gain` is the queries' norm, which includes the softmax scale. Without it they are only scaled.

    Unless `is_causal`, every token attends to the whole window before the step, and to all its sequence's tokens in it.
    """

    head_count: int
    width: int
    gain: DeviceTensor | None
    sinks: DeviceTensor
    eps: float
    is_causal: int = 1


class Entries(NamedTuple):
    """`cache` is [slots, row_count, width]. Without `selected` [rows, top_k], a token attends to all that it sees."""

    cache: DeviceTensor
    row_count: np.int32
    ratio: int
    selected: DeviceTensor | None
    top_k: int


def add_sparse_attention(
    plan: Plan,
    step: Step,
    heads: Heads,
    rope: Rope,
    q: DeviceTensor,
    kv: DeviceTensor,
    window: RecurrentState,
    entries: Entries | None,
) -> DeviceTensor:
    """Return the heads' outputs, in the shape of `q`, and zero for padding."""
    row_count, output = q.shape[0], plan.get_scratch("head_outputs", q.shape, q.dtype)
    column_tile, is_split = get_tile_size(heads.width, MIN_DOT_SIZE), row_count <= MAX_DECODE_ROWS
    key_tile = min(max(_TILE_BYTES // (column_tile * q.dtype.itemsize), MIN_DOT_SIZE), 64)
    head_tile = MIN_DOT_SIZE if is_split else min(get_tile_size(heads.head_count, MIN_DOT_SIZE), key_tile)
    group_count, split_count, partial_outputs = triton.cdiv(heads.head_count, head_tile), 1, None
    if is_split:
        split_count = min(triton.cdiv(_TARGET_PROGRAM_COUNT, row_count * group_count), MAX_SPLITS.value)
        shape = row_count, heads.head_count, split_count, heads.width + 4  # then the largest logit and the total weight
        partial_outputs = plan.get_scratch("partial_outputs", shape, FLOAT32)
    arguments = step.tokens, heads, rope, q, kv, window, entries, partial_outputs, output
    grid = row_count, group_count, split_count
    plan.add_launch(_attend, grid, *arguments, head_tile, key_tile, column_tile, warp_count=8, stage_count=1)
    if is_split:
        arguments = heads, rope, partial_outputs, np.int32(split_count), output  # type: ignore[assignment]
        plan.add_launch(_merge_splits, (row_count, heads.head_count), *arguments)
    return output


@triton.jit
def _attend(
    tokens: tl.tensor,
    heads: Heads,
    rope: Rope,
    queries: tl.tensor,
    kv: tl.tensor,
    window: RecurrentState,
    entries: Entries | None,
    partial_outputs: tl.tensor | None,
    output: tl.tensor,
    head_tile: tl.constexpr,
    key_tile: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """A token's keys are its window, newest first, and then its entries."""
    width: tl.constexpr = heads.width
    row, split, token = tl.program_id(0).to(tl.int64), tl.program_id(2), load_token(tokens, tl.program_id(0))
    head, column = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None], tl.arange(0, column_tile)[None, :]
    head_row, mask = row * heads.head_count + head, (head < heads.head_count) & (column < width)
    q = load_floats(queries + head_row * width + column, mask)
    q = q * width**-0.5 if heads.gain is None else normalize_rows(q, heads.gain, width, heads.eps)
    q = rotate_by_table(q, width, rope, row, 1).to(kv.dtype.element_ty)

    window_count = tl.where(token.is_valid, tl.minimum(token.position + 1, window.row_count), 0)
    last_index, last_row = token.step_index, row
    if not heads.is_causal:
        window_count = tl.minimum(token.position - token.step_index, window.row_count) + token.length
        last_index, last_row = token.length - 1, row + token.length - 1 - token.step_index
    key_count = window_count
    if entries is not None:
        visible_count = count_visible_entries(token, entries.ratio)
        key_count += visible_count if entries.selected is None else tl.minimum(visible_count, entries.top_k)
    largest, total = tl.full((head_tile, 1), -1e30, tl.float32), tl.zeros((head_tile, 1), tl.float32)
    weighted_sum = tl.zeros((head_tile, column_tile), tl.float32)
    for start in range(split * key_tile, key_count, tl.num_programs(2) * key_tile):
        key = start + tl.arange(0, key_tile)
        window_row = (token.slot + 1) * window.row_count + last_index - key
        key_rows = tl.where(key <= last_index, kv + (last_row - key) * width, window.current + window_row * width)
        is_visible = key < window_count
        if entries is not None:
            entry, is_entry = key - window_count, (key >= window_count) & (key < key_count)
            if entries.selected is not None:
                entry = tl.load(entries.selected + row * entries.top_k + entry, is_entry, -1).to(tl.int32)
                is_entry &= (entry >= 0) & (entry < visible_count)
            key_rows = tl.where(is_visible, key_rows, entries.cache + (token.slot * entries.row_count + entry) * width)
            is_visible |= is_entry
        if width % 8 == 0:  # Triton loses the rows' alignment in a choice between pointers, and would not vectorize
            key_rows = tl.multiple_of(key_rows, 16)
        keys = tl.load(key_rows[:, None] + column, is_visible[:, None] & (column < width), 0.0)
        logits = tl.where(is_visible[None, :], tl.dot(q, tl.trans(keys), None, "ieee"), -float("inf"))
        next_largest = tl.maximum(largest, tl.max(logits, 1)[:, None])
        weights, correction = tl.exp(logits - next_largest), tl.exp(largest - next_largest)
        weighted_sum = tl.dot(weights.to(keys.dtype), keys, weighted_sum * correction, "ieee")
        largest, total = next_largest, total * correction + tl.sum(weights, 1)[:, None]

    if partial_outputs is None:
        tl.store(
            output + head_row * width + column, _finish(heads, rope, row, head, weighted_sum, largest, total), mask
        )
    else:
        results = partial_outputs + (head_row * tl.num_programs(2) + split) * (width + 4)
        tl.store(results + column, weighted_sum, mask)
        tl.store(results + width, largest, head < heads.head_count)
        tl.store(results + width + 1, total, head < heads.head_count)


@triton.jit
def _merge_splits(
    heads: Heads, rope: Rope, partial_outputs: tl.tensor, split_count: tl.tensor, output: tl.tensor
) -> None:
    width: tl.constexpr = heads.width
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, column = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, triton.next_power_of_2(width))[None, :]
    results = partial_outputs + ((row * heads.head_count + head) * split_count + split) * (width + 4)
    split_largest = tl.load(results + width, split < split_count, -1e30)
    largest = tl.max(split_largest)
    correction = tl.exp(split_largest - largest)
    total = tl.sum(correction * load_floats(results + width + 1, split < split_count))
    weighted_sum = tl.sum(correction * load_floats(results + column, (split < split_count) & (column < width)), 0)
    result = _finish(heads, rope, row, head, weighted_sum[None, :], largest, total)
    tl.store(output + (row * heads.head_count + head) * width + column, result, column < width)


@triton.jit
def _finish(
    heads: Heads,
    rope: Rope,
    row: tl.tensor,
    head: tl.tensor,
    weighted_sum: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
) -> tl.tensor:
    """Add the sink to the softmax, and undo the rotation."""
    sink = load_floats(heads.sinks + head, head < heads.head_count)
    next_largest = tl.maximum(largest, sink)
    correction = tl.exp(largest - next_largest)
    scale = correction / (total * correction + tl.exp(sink - next_largest))
    return rotate_by_table(weighted_sum * scale, heads.width, rope, row, -1)

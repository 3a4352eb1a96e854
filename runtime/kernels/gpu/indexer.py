"""The lightning indexer, as `graphs.v4.indexer` and `graphs.v41.candidates` define it."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .fake_quantization import Quantizer, fake_quantize
from .functions import MIN_DOT_SIZE, Rows, count_visible_entries, get_tile_size, load_floats, load_token
from .plan import FLOAT32, INT32, Plan
from .rope import Rope, rotate_by_table
from .top_k import add_top_k

MAX_SCORE_COUNT = 2**25  # rows are scored in groups that fit this many floats
_KEY_TILE = tl.constexpr(64)
_TARGET_PROGRAM_COUNT = 1024
_QUERY_HEADS = tl.constexpr(8)


class Index(NamedTuple):
    """`queries` is [rows, heads * width], `weights` is [rows, heads], and `keys` is [slots, 1, entries, width]."""

    queries: DeviceTensor
    weights: DeviceTensor
    keys: DeviceTensor
    ratio: int


class Candidates(NamedTuple):
    """`blocks` [rows, count] are written if `is_output`, and otherwise restrict the selection."""

    blocks: DeviceTensor
    block_size: int
    is_output: bool


def add_index_queries(
    plan: Plan,
    tokens: DeviceTensor,
    projections: DeviceTensor,
    queries: DeviceTensor,
    width: int,
    rope: Rope,
    quantizer: Quantizer | None,
) -> None:
    head_count = queries.shape[1] // width
    grid = queries.shape[0], triton.cdiv(head_count, _QUERY_HEADS.value)
    plan.add_launch(_finish_queries, grid, tokens, projections, queries, head_count, width, rope, quantizer)


def add_selection(
    plan: Plan,
    tokens: DeviceTensor,
    index: Index,
    entry_count: int,
    candidates: Candidates | None,
    selected: DeviceTensor,
) -> None:
    """Fill `selected` [rows, k]. No token sees more than `entry_count` entries."""
    if candidates and not candidates.is_output:
        entry_count = candidates.blocks.shape[1] * candidates.block_size
    group_size = max(MAX_SCORE_COUNT // entry_count // MIN_DOT_SIZE, 1) * MIN_DOT_SIZE  # keeps pointers aligned
    for start in range(0, tokens.shape[0], group_size):
        rows = slice(start, start + group_size)
        group_index = index._replace(queries=index.queries[rows], weights=index.weights[rows])
        group_candidates = candidates and candidates._replace(blocks=candidates.blocks[rows])
        _add_group(plan, tokens[rows], group_index, entry_count, group_candidates, selected[rows])


def _add_group(
    plan: Plan,
    tokens: DeviceTensor,
    index: Index,
    score_count: int,
    candidates: Candidates | None,
    selected: DeviceTensor,
) -> None:
    row_count, (*_, cache_rows, width) = tokens.shape[0], index.keys.shape
    scores, indices = plan.get_scratch("scores", (row_count, score_count), FLOAT32), None
    blocks, block_size = None, 1
    if candidates and not candidates.is_output:
        indices, (blocks, block_size, _) = plan.get_scratch("scored_entries", scores.shape, INT32), candidates
    head_count, weights = (
        index.weights.shape[1],
        Rows(index.weights, index.weights.row_bytes // index.weights.dtype.itemsize),
    )
    grid = row_count, min(triton.cdiv(score_count, _KEY_TILE.value), triton.cdiv(_TARGET_PROGRAM_COUNT, row_count))
    inputs = tokens, index.queries, weights, index.keys, np.int32(cache_rows), blocks, block_size
    sizes = index.ratio, head_count, get_tile_size(head_count, MIN_DOT_SIZE), width, get_tile_size(width, MIN_DOT_SIZE)
    plan.add_launch(_score_entries, grid, *inputs, scores, indices, np.int32(score_count), *sizes, stage_count=2)
    add_top_k(plan, tokens, index.ratio, 1, scores, indices, selected)
    if candidates and candidates.is_output:
        block_count = triton.cdiv(score_count, candidates.block_size)
        block_scores = plan.get_scratch("block_scores", (row_count, block_count), FLOAT32)
        arguments = tokens, scores, block_scores, np.int32(score_count), index.ratio, candidates.block_size
        plan.add_launch(_score_blocks, (row_count, min(triton.cdiv(block_count, _KEY_TILE.value), grid[1])), *arguments)
        add_top_k(plan, tokens, index.ratio, candidates.block_size, block_scores, None, candidates.blocks)


@triton.jit
def _finish_queries(
    tokens: tl.tensor,
    projections: tl.tensor,
    queries: tl.tensor,
    head_count: tl.constexpr,
    width: tl.constexpr,
    rope: Rope,
    quantizer: Quantizer | None,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * _QUERY_HEADS + tl.arange(0, _QUERY_HEADS)[:, None]
    column = tl.arange(0, triton.next_power_of_2(width))[None, :]
    offsets, mask = (row * head_count + head) * width + column, (head < head_count) & (column < width)
    q = load_floats(projections + offsets, mask & load_token(tokens, row).is_valid)
    tl.store(queries + offsets, fake_quantize(rotate_by_table(q, width, rope, row, 1), quantizer, width), mask)


@triton.jit
def _score_entries(
    tokens: tl.tensor,
    queries: tl.tensor,
    weights: Rows,
    keys: tl.tensor,
    cache_rows: tl.tensor,
    blocks: tl.tensor | None,
    block_size: tl.constexpr,
    scores: tl.tensor,
    indices: tl.tensor | None,
    score_count: tl.tensor,
    ratio: tl.constexpr,
    head_count: tl.constexpr,
    head_tile: tl.constexpr,
    width: tl.constexpr,
    column_tile: tl.constexpr,
) -> None:
    """Score the visible entries. With candidate `blocks`, score only their entries, and write each index or -1."""
    row, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, head_tile)[None, :], tl.arange(0, column_tile)
    token = load_token(tokens, row)
    visible_count = count_visible_entries(token, ratio)
    q_mask = (head < head_count) & (column[:, None] < width)
    q = tl.load(queries + (row * head_count + head) * width + column[:, None], q_mask, 0.0).to(keys.dtype.element_ty)
    head_weights = load_floats(weights.pointer + row * weights.stride + head, head < head_count)
    stop = visible_count if blocks is None else score_count
    for start in range(tl.program_id(1) * _KEY_TILE, stop, tl.num_programs(1) * _KEY_TILE):
        slot = start + tl.arange(0, _KEY_TILE)
        if blocks is None:
            entry, is_visible = slot, slot < visible_count
        else:
            block = tl.load(blocks + row * (score_count // block_size) + slot // block_size, slot < score_count, -1)
            entry = block.to(tl.int32) * block_size + slot % block_size
            is_visible = (block >= 0) & (entry < visible_count)
            tl.store(indices + row * score_count + slot, tl.where(is_visible, entry, -1), slot < score_count)
        key_rows = keys + (token.slot * cache_rows + entry[:, None]) * width
        key_tile = tl.load(key_rows + column[None, :], is_visible[:, None] & (column[None, :] < width), 0.0)
        head_scores = tl.maximum(tl.dot(key_tile, q, None, "ieee"), 0.0)
        tl.store(scores + row * score_count + slot, tl.sum(head_scores * head_weights, 1), is_visible)


@triton.jit
def _score_blocks(
    tokens: tl.tensor,
    scores: tl.tensor,
    block_scores: tl.tensor,
    score_count: tl.tensor,
    ratio: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """A block has the largest score of its entries. The newest block is always selected."""
    row, member = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(block_size))[None, :]
    newest = tl.cdiv(count_visible_entries(load_token(tokens, row), ratio), block_size) - 1
    for start in range(tl.program_id(1) * _KEY_TILE, newest + 1, tl.num_programs(1) * _KEY_TILE):
        block = start + tl.arange(0, _KEY_TILE)
        mask = (block[:, None] < newest) & (member < block_size)
        values = tl.load(scores + row * score_count + block[:, None] * block_size + member, mask, -float("inf"))
        largest = tl.where(block == newest, float("inf"), tl.max(values, 1))
        tl.store(block_scores + row * tl.cdiv(score_count, block_size) + block, largest, block <= newest)

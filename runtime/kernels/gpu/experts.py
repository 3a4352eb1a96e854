"""A layer's routed experts in four launches, with no host dispatch. `graphs.decoder.eager` defines their sum.

An assignment is a token's use of one expert. A tile is a list of assignments to one expert, padded with -1.
"""

from collections.abc import Mapping

import numpy as np
import triton
import triton.language as tl

from .functions import compute_swiglu, load_floats, load_token
from .matmul import Tile, add_input_transform, multiply_tile, select_tile
from .plan import INT32, MAX_DECODE_ROWS, GpuKernel, Plan, Step, Tensors
from .weights import Matrix, StageWeights

_SCAN_TILE = tl.constexpr(1024)
_COLUMN_TILE = tl.constexpr(512)
WIDE_TILE_ROWS = 64  # used once an expert has more than MAX_DECODE_ROWS assignments on average


class ExpertsKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._w13, self._w2 = weights.read_matrix("w13"), weights.read_matrix("w2")
        self._limit, self._expert_count = attributes["limit"], int(attributes["expert_count"])

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        x, selected, expert_count = tensors["hidden_states"], tensors["selected"], self._expert_count
        (row_count, top_k), hidden_size = selected.shape, x.shape[1]
        assignment_count = row_count * top_k
        is_wide = assignment_count > MAX_DECODE_ROWS * expert_count
        tile_shape = (WIDE_TILE_ROWS, 128) if is_wide else (MAX_DECODE_ROWS, 64)
        tile_count = assignment_count // tile_shape[0] + min(expert_count, assignment_count)
        tile_experts = plan.get_scratch("tile_experts", (tile_count,), INT32)
        tiles = plan.get_scratch("tiles", (tile_count, tile_shape[0]), INT32)
        sizes = np.int32(assignment_count), np.int32(tile_count), top_k, tile_shape[0]
        plan.add_launch(_group_assignments, (expert_count,), step.tokens, selected, tile_experts, tiles, *sizes)

        activations = plan.get_scratch("expert_activations", (assignment_count, self._w2.input_size), x.dtype)
        results = plan.get_scratch("expert_results", (assignment_count, hidden_size), x.dtype)
        for source, matrix, target, divisor, limit in (
            (x, self._w13, activations, top_k, self._limit),
            (activations, self._w2, results, 1, None),
        ):
            tile = select_tile(plan, matrix, *tile_shape, x)
            output_count = matrix.output_size if matrix.format == "fp4" else target.shape[1]
            grid = triton.cdiv(output_count, tile.outputs), tile_count
            arguments = add_input_transform(plan, source, matrix), matrix, target, tile_experts, tiles
            plan.add_launch(_multiply_experts, grid, *arguments, divisor, limit, tile, stage_count=3 if is_wide else 4)
        ports = (tensors[name] for name in ("shares", "shared_output", "output"))
        grid = row_count, triton.cdiv(hidden_size, _COLUMN_TILE.value)
        plan.add_launch(_sum_experts, grid, step.tokens, results, *ports, top_k, hidden_size)


@triton.jit
def _group_assignments(
    tokens: tl.tensor,
    selected: tl.tensor,
    tile_experts: tl.tensor,
    tiles: tl.tensor,
    assignment_count: tl.tensor,
    tile_count: tl.tensor,
    top_k: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """Each expert's program fills its own range of the tiles. An unused tile gets the expert -1.

    After `start` assignments to lower experts, the range begins at `start // tile_rows + min(expert, start)`. That
    leaves one extra tile for each expert that is used, without a prefix sum across programs.
    """
    expert, start, count = tl.program_id(0), 0, 0
    for offset in range(0, assignment_count, _SCAN_TILE):
        experts = _load_experts(tokens, selected, offset + tl.arange(0, _SCAN_TILE), assignment_count, top_k)
        start += tl.sum(((experts >= 0) & (experts < expert)).to(tl.int32))
        count += tl.sum((experts == expert).to(tl.int32))
    first_tile = start // tile_rows + tl.minimum(expert, start)
    stop_tile = (start + count) // tile_rows + tl.minimum(expert + 1, start + count)
    stop_tile = tl.where(expert == tl.num_programs(0) - 1, tile_count, stop_tile)
    for offset in range(first_tile, stop_tile, _SCAN_TILE):
        tile = offset + tl.arange(0, _SCAN_TILE)
        tl.store(tile_experts + tile, tl.where((tile - first_tile) * tile_rows < count, expert, -1), tile < stop_tile)
    if count > 0:
        slots, padding = tiles + first_tile * tile_rows, count + tl.arange(0, tile_rows)
        tl.store(slots + padding, -1, padding < tl.cdiv(count, tile_rows) * tile_rows)
        for offset in range(0, assignment_count, _SCAN_TILE):
            assignment = offset + tl.arange(0, _SCAN_TILE)
            is_own = _load_experts(tokens, selected, assignment, assignment_count, top_k) == expert
            tl.store(slots + tl.cumsum(is_own.to(tl.int32), 0) - 1, assignment, is_own)
            slots += tl.sum(is_own.to(tl.int32))


@triton.jit
def _load_experts(
    tokens: tl.tensor, selected: tl.tensor, assignment: tl.tensor, assignment_count: tl.tensor, top_k: tl.constexpr
) -> tl.tensor:
    """Return -1 for padding, which must not make a step read another expert."""
    token = load_token(tokens, tl.minimum(assignment, assignment_count - 1) // top_k)
    return tl.load(selected + assignment, token.is_valid & (assignment < assignment_count), -1).to(tl.int32)


@triton.jit
def _multiply_experts(
    x: tl.tensor,
    matrix: Matrix,
    y: tl.tensor,
    tile_experts: tl.tensor,
    tiles: tl.tensor,
    assignments_per_row: tl.constexpr,
    swiglu_limit: tl.constexpr,
    tile: Tile,
) -> None:
    """With a `swiglu_limit`, the outputs are gate and up projections: alternating in FP4, and otherwise two halves."""
    expert = tl.load(tile_experts + tl.program_id(1))
    if expert >= 0:
        assignment = tl.load(tiles + tl.program_id(1) * tile.rows + tl.arange(0, tile.rows))[:, None].to(tl.int64)
        rows, is_used = x + assignment // assignments_per_row * matrix.input_size, assignment >= 0
        result = multiply_tile(rows, is_used, matrix, expert, tl.program_id(0) * tile.outputs, tile)
        width: tl.constexpr = matrix.output_size if swiglu_limit is None else matrix.output_size // 2
        if swiglu_limit is not None:
            if matrix.format == "fp4":
                result, up = tl.split(tl.reshape(result, tile.rows, tile.outputs // 2, 2))
            else:
                up = multiply_tile(rows, is_used, matrix, expert, width + tl.program_id(0) * tile.outputs, tile)
            result = compute_swiglu(result, up, swiglu_limit)
        column = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        tl.store(y + assignment * width + column, result, is_used & (column < width))


@triton.jit
def _sum_experts(
    tokens: tl.tensor,
    results: tl.tensor,
    routing_weights: tl.tensor,
    shared_output: tl.tensor,
    output: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    slot = tl.arange(0, triton.next_power_of_2(top_k))[:, None]
    is_used = load_token(tokens, row).is_valid & (slot < top_k)
    terms = load_floats(results + (row * top_k + slot) * width + column[None, :], is_used & (column[None, :] < width))
    total = tl.sum(terms * load_floats(routing_weights + row * top_k + slot, is_used), 0)
    total += load_floats(shared_output + row * width + column, column < width)
    tl.store(output + row * width + column, total, column < width)

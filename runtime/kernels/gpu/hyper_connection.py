"""Hyper-connections with Sinkhorn, as `graphs.decoder.hyper_connections` defines them, in two launches."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .functions import MIN_DOT_SIZE, get_tile_size, load_floats, normalize_rows
from .plan import FLOAT32, Plan, Tensors
from .weights import StageWeights

_ROW_TILE = tl.constexpr(MIN_DOT_SIZE)
_MAX_WEIGHT_TILE_ELEMENTS = 2048


class HyperConnection(NamedTuple):
    """Without `fn` and `base` it has no logits. With `is_delayed`, a mixing matrix ends with the input weights."""

    fn: DeviceTensor | None
    base: DeviceTensor | None
    gain: DeviceTensor
    hidden_size: int
    stream_count: int
    logit_count: int
    logit_tile: int
    column_tile: int
    sinkhorn_iterations: int
    eps: float
    norm_eps: float
    is_delayed: int


def describe_plain_update(gain: DeviceTensor, stream_count: int, norm_eps: float) -> HyperConnection:
    """Return a delayed connection that computes no logits."""
    return HyperConnection(None, None, gain, gain.shape[0], stream_count, 0, MIN_DOT_SIZE, 64, 0, 0.0, norm_eps, 1)


def read_hyper_connection(attributes: Mapping[str, float], weights: StageWeights) -> HyperConnection:
    fn, gain, norm_eps = weights.get("reader.fn"), weights["reader.norm"], attributes["rms_norm_eps"]
    if not fn:
        return describe_plain_update(gain, int(attributes["delayed_stream_count"]), norm_eps)
    (logit_count, flat_size), (hidden_size,) = fn.shape, gain.shape
    logit_tile = get_tile_size(logit_count, MIN_DOT_SIZE)
    column_tile = min(max(_MAX_WEIGHT_TILE_ELEMENTS // logit_tile, MIN_DOT_SIZE), 64)
    sizes = hidden_size, flat_size // hidden_size, logit_count, logit_tile, column_tile
    parameters = int(attributes["sinkhorn_iterations"]), attributes["eps"], norm_eps
    is_delayed = int("delayed_stream_count" in attributes)
    return HyperConnection(fn, weights["reader.base"], gain, *sizes, *parameters, is_delayed)


def add_stream_update(plan: Plan, connection: HyperConnection, tensors: Tensors) -> tuple[DeviceTensor, DeviceTensor]:
    """Return the next streams, and the terms of their logits. With a `row_indices` port, only those rows are read."""
    row_indices = tensors.get("row_indices")
    row_count = (row_indices or tensors["y"]).shape[0]
    block_count = triton.cdiv(connection.hidden_size, connection.column_tile)
    next_streams = tensors.get("next_streams") or plan.get_scratch(
        "head_streams", (row_count, connection.stream_count, connection.hidden_size), FLOAT32
    )
    sums = plan.get_scratch("mixing_sums", (row_count, block_count, connection.logit_count + 1), FLOAT32)
    inputs = tensors["y"], tensors["streams"], tensors["mixing"], row_indices
    grid = triton.cdiv(row_count, _ROW_TILE.value), block_count
    plan.add_launch(_update_streams, grid, connection, *inputs, next_streams, sums, np.int32(row_count))
    return next_streams, sums


def add_hyper_connection(
    plan: Plan,
    connection: HyperConnection,
    tensors: Tensors,
    output: DeviceTensor | None,
    float32_output: DeviceTensor | None,
) -> None:
    """Without a `next_mixing` port, none is computed."""
    (next_streams, sums), next_mixing = add_stream_update(plan, connection, tensors), tensors.get("next_mixing")
    inputs = next_streams, sums, tensors["mixing"], tensors.get("row_indices")
    arguments = connection, *inputs, sums.shape[1], output, float32_output, next_mixing
    plan.add_launch(_read_streams, (sums.shape[0], 2 if next_mixing else 1), *arguments, warp_count=8)


@triton.jit
def _update_streams(
    connection: HyperConnection,
    y: tl.tensor,
    streams: tl.tensor,
    mixing: tl.tensor,
    row_indices: tl.tensor | None,
    next_streams: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
) -> None:
    """Write some columns of the next streams, and their terms of the logits and of the sum of squares."""
    width: tl.constexpr = connection.hidden_size
    count: tl.constexpr = connection.stream_count
    row = (tl.program_id(0) * _ROW_TILE + tl.arange(0, _ROW_TILE)[:, None]).to(tl.int64)
    source_row = row
    if row_indices is not None:
        source_row = tl.load(row_indices + row, row < row_count, 0).to(tl.int64)
    column = tl.program_id(1) * connection.column_tile + tl.arange(0, connection.column_tile)
    logit, mask = tl.arange(0, connection.logit_tile)[None, :], (row < row_count) & (column[None, :] < width)
    added, weights = (
        load_floats(y + source_row * width + column[None, :], mask),
        mixing + source_row * (count + 1 + connection.is_delayed) * count,
    )
    logits, squares = tl.zeros((_ROW_TILE, connection.logit_tile), tl.float32), tl.zeros_like(added)
    for target in range(count):
        stream = added * load_floats(weights + count * count + target, row < row_count)
        for source in tl.static_range(count):
            values = load_floats(streams + (source_row * count + source) * width + column[None, :], mask)
            stream += values * load_floats(weights + source * count + target, row < row_count)
        tl.store(next_streams + (row * count + target) * width + column[None, :], stream, mask)
        if connection.logit_count > 0:
            fn_mask = (logit < connection.logit_count) & (column[:, None] < width)
            fn = load_floats(connection.fn + (logit * count + target) * width + column[:, None], fn_mask)
            logits = tl.dot(stream, fn, logits, "ieee")
        squares += stream * stream
    block_sums = sums + (row * tl.num_programs(1) + tl.program_id(1)) * (connection.logit_count + 1)
    tl.store(block_sums + logit, logits, (row < row_count) & (logit < connection.logit_count))
    tl.store(block_sums + connection.logit_count, tl.sum(squares, 1)[:, None], row < row_count)


@triton.jit
def _read_streams(
    connection: HyperConnection,
    streams: tl.tensor,
    sums: tl.tensor,
    mixing: tl.tensor,
    row_indices: tl.tensor | None,
    block_count: tl.constexpr,
    output: tl.tensor | None,
    float32_output: tl.tensor | None,
    next_mixing: tl.tensor | None,
) -> None:
    """One program of a row computes the sublayer's input, and the other the next mixing matrix."""
    width: tl.constexpr = connection.hidden_size
    count: tl.constexpr = connection.stream_count
    mixing_rows: tl.constexpr = count + 1 + connection.is_delayed
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(count))
    row_sums = sums + row * block_count * (connection.logit_count + 1)
    if tl.program_id(1) == 0:
        if connection.is_delayed:
            source_row = row
            if row_indices is not None:
                source_row = tl.load(row_indices + row).to(tl.int64)
            last_row = mixing + ((source_row + 1) * mixing_rows - 1) * count
            pre = load_floats(last_row + stream[:, None], stream[:, None] < count)
        else:
            pre = _compute_input_weights(connection, row_sums, block_count, stream[:, None])
        column = tl.arange(0, triton.next_power_of_2(width))[None, :]
        mask = (stream[:, None] < count) & (column < width)
        values = load_floats(streams + (row * count + stream[:, None]) * width + column, mask)
        x = tl.sum(pre * values, 0)[None, :]
        x = normalize_rows(x, connection.gain, width, connection.norm_eps)
        if output is not None:
            tl.store(output + row * width + column, x, column < width)
        if float32_output is not None:
            tl.store(float32_output + row * width + column, x, column < width)
    elif next_mixing is not None:
        source, target = stream[:, None], stream[None, :]
        post = _load_logits(connection, row_sums, block_count, count + target, target < count)
        tl.store(next_mixing + (row * mixing_rows + count) * count + target, 2 * tl.sigmoid(post), target < count)
        if connection.is_delayed:
            next_pre = _compute_input_weights(connection, row_sums, block_count, target)
            tl.store(next_mixing + (row * mixing_rows + count + 1) * count + target, next_pre, target < count)
        is_used = (source < count) & (target < count)
        logits = _load_logits(connection, row_sums, block_count, (2 + source) * count + target, is_used)
        matrix = _apply_sinkhorn(logits, is_used, connection)
        tl.store(next_mixing + (row * mixing_rows + source) * count + target, matrix, is_used)


@triton.jit
def _compute_input_weights(
    connection: HyperConnection, sums: tl.tensor, block_count: tl.constexpr, stream: tl.tensor
) -> tl.tensor:
    logits = _load_logits(connection, sums, block_count, stream, stream < connection.stream_count)
    return tl.sigmoid(logits) + connection.eps


@triton.jit
def _load_logits(
    connection: HyperConnection, sums: tl.tensor, block_count: tl.constexpr, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    block = tl.arange(0, triton.next_power_of_2(block_count))
    block_sums = sums + block * (connection.logit_count + 1)
    square_sum = tl.sum(load_floats(block_sums + connection.logit_count, block < block_count))
    scale = tl.rsqrt(square_sum / (connection.stream_count * connection.hidden_size) + connection.norm_eps)
    terms = load_floats(block_sums[:, None, None] + index[None], (block < block_count)[:, None, None] & mask[None])
    return tl.sum(terms, 0) * scale + load_floats(connection.base + index, mask)


@triton.jit
def _apply_sinkhorn(logits: tl.tensor, is_used: tl.tensor, connection: HyperConnection) -> tl.tensor:
    logits = tl.where(is_used, logits, -1e30)
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    matrix = tl.where(is_used, weights / tl.sum(weights, 1)[:, None] + connection.eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + connection.eps
    for _ in range(connection.sinkhorn_iterations - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + connection.eps
        matrix /= tl.sum(matrix, 0)[None, :] + connection.eps
    return matrix

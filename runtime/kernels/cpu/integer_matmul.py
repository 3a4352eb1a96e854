"""Multiplies the uint8 matrices of `graphs.parts.integer.IntegerLinear`, from a copy in tiles that are read in order.

AVX2 multiplies full-range bytes exactly only after widening them to 16 bits. So the inputs get 16 bits at no further
cost, where the graph rounds them to 8.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...format.stages import Array
from .base import KernelContext
from .compilation import jit
from .hadamard import INNER_SIZE, apply_hadamard_transform
from .simd import FLOAT32, INT16, INT32, LANES, Emitter, Value, microkernel
from .thread_pool import Pool, parallel
from .vectors import compute_quantization_scale

_TILE_COLUMNS, _TILE_TOKENS = 2 * LANES, 4  # whose sums are held in registers
_MAX_INPUT = 2**15 - 2  # rounding the scale may add 1
_ROWS_PER_SUM = 256  # so that a sum of products of `_MAX_INPUT` and 255 fits 32 bits
_TASK_BYTES = 2**17  # of the matrix, which stay in the second-level cache for all the tokens
_PREFETCH_BYTES = 2048
_RESIDUAL_ZERO_POINT, _RESIDUAL_SCALE_RATIO = 128, 254


class IntegerMatrix(NamedTuple):
    """`tiles` is [groups, outputs of a group / 16, rows / 2, 32]: each output has two adjacent rows' codes."""

    tiles: Array
    row_count: int
    zero_points: Array
    scales: Array


class QuantizedInputs(NamedTuple):
    """`values` are int16 [groups, tokens, rows]. Their `scales` and `sums` are [groups, tokens]."""

    values: Array
    scales: Array
    sums: Array


def can_multiply(context: KernelContext) -> bool:
    """Return whether this is faster than ONNX Runtime, and supports each of the stage's matrices."""
    features = context.cpu_features
    shapes = [x.shape for name, x in context.weights.items() if ".codes_" in name or name.endswith(".fine")]
    return (
        "avx2" in features
        and features.isdisjoint({"avx512f", "avxvnni"})
        and all(rows % INNER_SIZE == 0 and columns % _TILE_COLUMNS == 0 for rows, columns in shapes)
    )


def read_matrix(context: KernelContext, name: str) -> IntegerMatrix:
    weights, scales = context.weights, context.weights[f"{name}.scale"].copy()
    groups = range(len(scales) // weights[f"{name}.codes_0"].shape[1])
    zero_points = np.concatenate([weights[f"{name}.zero_{group}"] for group in groups], dtype=np.float32)
    return _pack_matrix([weights[f"{name}.codes_{group}"] for group in groups], zero_points, scales)


def read_residual_matrix(context: KernelContext, name: str) -> IntegerMatrix:
    """Return the matrix that corrects the first outputs of a `ResidualIntegerLinear`."""
    codes = context.weights[f"{name}.fine"]
    scales = context.weights[f"{name}.scale"][: codes.shape[1]] / _RESIDUAL_SCALE_RATIO
    return _pack_matrix([codes], np.full_like(scales, _RESIDUAL_ZERO_POINT), scales)


def _pack_matrix(group_codes: Sequence[Array], zero_points: Array, scales: Array) -> IntegerMatrix:
    row_count, column_count = group_codes[0].shape
    tiles = np.empty((len(group_codes), column_count // _TILE_COLUMNS, row_count // 2, _TILE_COLUMNS), "<u2")
    for group_tiles, codes in zip(tiles, group_codes, strict=True):
        for start in range(0, row_count, INNER_SIZE):  # in blocks that stay in the cache
            rows = codes[start : start + INNER_SIZE].astype("<u2")
            pairs = (rows[0::2] | rows[1::2] << 8).reshape(INNER_SIZE // 2, -1, _TILE_COLUMNS)
            group_tiles[:, start // 2 : (start + INNER_SIZE) // 2] = pairs.swapaxes(0, 1)
    return IntegerMatrix(tiles.view(np.uint8), row_count, zero_points, scales)


@jit
def project(pool: Pool, matrix: IntegerMatrix, x: Array) -> Array:
    return multiply(pool, matrix, quantize_inputs(pool, matrix, x))


@jit
def quantize_inputs(pool: Pool, matrix: IntegerMatrix, x: Array) -> QuantizedInputs:
    """Transform and quantize `x` [tokens, inputs] for `matrix`, or for any other with the same groups."""
    shape = len(matrix.tiles), len(x)
    values = np.empty((shape[0], len(x), matrix.row_count), np.int16)
    inputs = QuantizedInputs(values, np.empty(shape, np.float32), np.empty(shape, np.float32))
    _quantize_token(pool, shape[0] * len(x), x, inputs)
    return inputs


@parallel
def _quantize_token(task: int, x: Array, inputs: QuantizedInputs) -> None:
    group, token = divmod(task, len(x))
    row = np.empty(inputs.values.shape[2], np.float32)
    apply_hadamard_transform(x[token][group * len(row) :], row)
    scale = compute_quantization_scale(row, _MAX_INPUT)
    inputs.scales[group, token] = scale
    _store_quantized(row, len(row), np.float32(1) / scale, inputs.values[group, token], inputs.sums[group][token:])


@microkernel
def _store_quantized(
    emitter: Emitter, row: Value, count: Value, factor: Value, destination: Value, total: Value
) -> None:
    sums = emitter.create_variable(emitter.create_vector(INT32, [0] * LANES))
    with emitter.loop(count, LANES) as index:
        quantized = emitter.round_to_int32((row + index).load(LANES) * factor.broadcast())
        (destination + index).store(quantized.convert("trunc", INT16))
        sums.store(sums.load() + quantized)
    total.store(sums.load().convert("sitofp", FLOAT32).sum_lanes())


@jit
def multiply(pool: Pool, matrix: IntegerMatrix, inputs: QuantizedInputs) -> Array:
    """Return [tokens, outputs]."""
    outputs = np.empty((inputs.scales.shape[1], len(matrix.scales)), np.float32)
    task_tiles = max(_TASK_BYTES // (matrix.row_count * _TILE_COLUMNS), 1)
    strip_count = -(-matrix.tiles.shape[1] // task_tiles)
    _multiply_strip(pool, len(matrix.tiles) * strip_count, matrix, inputs, strip_count, task_tiles, outputs)
    return outputs


@parallel
def _multiply_strip(
    task: int, matrix: IntegerMatrix, inputs: QuantizedInputs, strip_count: int, task_tiles: int, outputs: Array
) -> None:
    group, strip = divmod(task, strip_count)
    tiles, row_count = matrix.tiles[group][strip * task_tiles : (strip + 1) * task_tiles], matrix.row_count
    start = (group * matrix.tiles.shape[1] + strip * task_tiles) * _TILE_COLUMNS
    block_count = -(-len(outputs) // _TILE_TOKENS)
    sums = np.empty((len(tiles), _TILE_TOKENS, _TILE_COLUMNS), np.float32)
    for block in range(block_count):
        first, stop = block * len(outputs) // block_count, (block + 1) * len(outputs) // block_count
        _multiply_tiles(tiles, len(tiles), row_count, inputs.values[group, first], stop - first, sums)
        for token in range(first, stop):
            input_sum, input_scale = inputs.sums[group, token], inputs.scales[group, token]
            for tile in range(len(tiles)):
                offset = start + tile * _TILE_COLUMNS
                zero_points, scales, output = matrix.zero_points[offset:], matrix.scales[offset:], outputs[token]
                _store_outputs(sums[tile, token - first], zero_points, scales, input_sum, input_scale, output[offset:])


@microkernel
def _store_outputs(
    emitter: Emitter,
    sums: Value,
    zero_points: Value,
    scales: Value,
    input_sum: Value,
    input_scale: Value,
    output: Value,
) -> None:
    for offset in (0, LANES):
        centered = (sums + offset).load(LANES) - (zero_points + offset).load(LANES) * input_sum.broadcast()
        (output + offset).store(centered * input_scale.broadcast() * (scales + offset).load(LANES))


@microkernel
def _multiply_tiles(
    emitter: Emitter, tiles: Value, tile_count: Value, row_count: Value, inputs: Value, token_count: Value, sums: Value
) -> None:
    """Fill `sums` [tiles, _TILE_TOKENS, 16]. There is a loop for each `token_count`."""
    for count in range(1, _TILE_TOKENS + 1):
        with emitter.if_equal(token_count, count), emitter.loop(tile_count) as tile:
            addresses = [sums + (tile * (_TILE_TOKENS * _TILE_COLUMNS) + index * LANES) for index in range(2 * count)]
            for address in addresses:
                address.store(emitter.create_vector(FLOAT32, [0.0] * LANES))
            with emitter.loop(row_count, _ROWS_PER_SUM) as first_row:
                codes = tiles + (tile * row_count + first_row) * _TILE_COLUMNS
                rows = [inputs + (row_count * token + first_row) for token in range(count)]
                totals = _accumulate(emitter, codes, rows, (row_count - first_row).minimum(_ROWS_PER_SUM))
                for address, total in zip(addresses, totals, strict=True):
                    address.store(address.load(LANES) + total.load().convert("sitofp", FLOAT32))


def _accumulate(emitter: Emitter, codes: Value, inputs: list[Value], row_count: Value) -> list[Value]:
    """Return the variables with each token's two vectors of int32 sums."""
    totals = [emitter.create_variable(emitter.create_vector(INT32, [0] * LANES)) for _ in range(2 * len(inputs))]
    with emitter.loop(row_count, 4) as first_row:
        emitter.prefetch(codes + (first_row * _TILE_COLUMNS + _PREFETCH_BYTES))
        for row in (first_row, first_row + 2):
            halves = [(codes + (row * _TILE_COLUMNS + offset)).load(16).convert("zext", INT16) for offset in (0, 16)]
            for token, values in enumerate(inputs):
                x = (values + row).to_pointer(INT32).load().broadcast().reinterpret(INT16)
                for total, weights in zip(totals[2 * token : 2 * token + 2], halves, strict=True):
                    total.store(total.load() + emitter.multiply_int16_pairs(weights, x))
    return totals

"""Multiplies FP4 matrices as they are published, by inputs that are quantized to int8 in blocks of 32.

An input row is stored as one record for each `RECORD_WIDTH` columns. A record has four vectors of int8 values, in the
order in which the weights' nibbles are unpacked, so that each int32 lane sums 16 products of a single block. Then
come a vector of each lane's scale, and one of each lane's correction for the weights' zero point.
"""

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .simd import FLOAT32, INT8, INT16, INT32, INT64, LANES, Emitter, Value, microkernel
from .vectors import compute_quantization_scale

BLOCK_SIZE, RECORD_WIDTH, RECORD_BYTES = 32, 128, 192
MAX_TILE_ROWS = 4  # input rows that share the unpacking of the weights, and stay in the first-level cache
_ZERO_POINT = 12  # twice an FP4 value is an integer from -12 to 12, and x86 needs one unsigned operand
_WEIGHT_TABLE = [_ZERO_POINT + sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_BLOCK_ORDER = (0, 2, 1, 3)  # of a record's blocks within each vector, where each has 8 bytes
_PREFETCH_BYTES = 2048


@jit
def quantize_record(values: Array, record: Array) -> None:
    """Fill `record` from `RECORD_WIDTH` `values`, and replace those by their quantization errors."""
    codes, factors = record[:RECORD_WIDTH], record[RECORD_WIDTH:].view(np.float32)
    for slot in range(4):
        block = values[_BLOCK_ORDER[slot] * BLOCK_SIZE :][:BLOCK_SIZE]
        scale = compute_quantization_scale(block, 127)
        inverse_scale = np.float32(1) / scale
        for lane in range(2):
            lane_sum = np.float32(0)
            for half in range(2):
                for offset in range(8):
                    column = 16 * half + 8 * lane + offset
                    quantized = np.rint(block[column] * inverse_scale)
                    codes[(2 * half + offset % 2) * 32 + 8 * slot + 4 * lane + offset // 2] = np.int8(quantized)
                    block[column] -= quantized * scale
                    lane_sum += quantized
            factors[2 * slot + lane] = scale / 2
            factors[LANES + 2 * slot + lane] = -_ZERO_POINT * lane_sum * scale / 2


def _unpack_weights(emitter: Emitter, packed: Value) -> list[Value]:
    first, second = ((packed + offset).load(32).reinterpret(INT64) for offset in (0, 32))
    halves = (first.interleave(second, half).reinterpret(INT16) for half in range(2))
    nibbles = (x.reinterpret(INT8) & 15 for half in halves for x in (half, half >> 4))
    return [emitter.look_up_nibbles(_WEIGHT_TABLE, indices) for indices in nibbles]


def _unpack_scales(emitter: Emitter, exponents: Value) -> Value:
    """Return each lane's power of two. An exponent byte is moved to the top of its lane, and then below the sign."""
    words = exponents.to_pointer(INT32).load().broadcast().reinterpret(INT8)
    indices = [i for lane in range(LANES) for i in (32, 32, 32, 4 * lane + _BLOCK_ORDER[lane // 2])]
    return (words.shuffle(indices, emitter.create_vector(INT8, [0] * 32)).reinterpret(INT32) >> 1).reinterpret(FLOAT32)


@microkernel
def _multiply_tile(
    emitter: Emitter,
    packed: Value,
    exponents: Value,
    output_count: Value,
    record_count: Value,
    records: Value,
    row_indices: Value,
    row_count: Value,
    outputs: Value,
) -> None:
    """Fill `outputs` [row_count, output_count]. There is a loop for each `row_count`, with its sums in registers."""
    for tile_rows in range(1, MAX_TILE_ROWS + 1):
        with emitter.if_equal(row_count, tile_rows):
            rows = [records + (row_indices + i).load() * record_count * RECORD_BYTES for i in range(tile_rows)]
            with emitter.loop(output_count) as output:
                totals = [emitter.create_variable(emitter.create_vector(FLOAT32, [0.0] * LANES)) for _ in rows]
                with emitter.loop(record_count) as record_index:
                    index = output * record_count + record_index
                    emitter.prefetch(packed + (index * (RECORD_WIDTH // 2) + _PREFETCH_BYTES))
                    weights = _unpack_weights(emitter, packed + index * (RECORD_WIDTH // 2))
                    scales = _unpack_scales(emitter, exponents + index * (RECORD_WIDTH // BLOCK_SIZE))
                    for row, total in zip(rows, totals, strict=True):
                        products = _multiply_record(emitter, weights, row + record_index * RECORD_BYTES)
                        total.store(emitter.multiply_add(products, scales, total.load()))
                for row_index, total in enumerate(totals):
                    (outputs + (output_count * row_index + output)).store(total.load().sum_lanes())


def _multiply_record(emitter: Emitter, weights: list[Value], record: Value) -> Value:
    sums = emitter.multiply_byte_quads([(x, (record + 32 * index).load(32)) for index, x in enumerate(weights)])
    factors = (record + RECORD_WIDTH).to_pointer(FLOAT32)
    return emitter.multiply_add(sums.convert("sitofp", FLOAT32), factors.load(LANES), (factors + LANES).load(LANES))


@jit
def multiply_fp4(packed: Array, exponents: Array, records: Array, row_indices: Array) -> Array:
    """Return the products [rows, out] of `records` [all rows, in / 128, RECORD_BYTES] at `row_indices`, and the matrix
    with the bytes `packed` [out, in / 2] and the scales' `exponents` [out, in / 32]."""
    outputs = np.empty((len(row_indices), len(packed)), np.float32)
    tile_count = -(-len(row_indices) // MAX_TILE_ROWS)
    for tile in range(tile_count):
        start, stop = tile * len(outputs) // tile_count, (tile + 1) * len(outputs) // tile_count
        _multiply_tile(
            packed, exponents, len(packed), records.shape[1], records, row_indices[start:], stop - start, outputs[start]
        )
    return outputs

"""Dot products of int16 queries and keys, of which AVX2 computes twice as many in a cycle as of float32 ones."""

import math

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .head_blocks import BLOCK_HEADS, KEY_TILE
from .simd import FLOAT32, INT16, INT32, LANES, Emitter, Value, microkernel

# Each vector is scaled to this Euclidean norm. By the Cauchy-Schwarz inequality, no sum of products then overflows.
_QUANTIZED_NORM = 32000
_MIN_NORM = 1e-30  # so that a vector of zeros has a positive scale


@jit
def quantize_vector(values: Array, quantized: Array) -> np.float32:
    """Fill the int16 vector `quantized`, and return its scale. The length is a multiple of `LANES`."""
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    scale = np.float32((math.sqrt(total) + _MIN_NORM) / _QUANTIZED_NORM)
    _store_scaled(values, len(values), np.float32(1) / scale, quantized)
    return scale


@microkernel
def _store_scaled(emitter: Emitter, values: Value, count: Value, factor: Value, quantized: Value) -> None:
    with emitter.loop(count, LANES) as index:
        scaled = (values + index).load(LANES) * factor.broadcast()
        (quantized + index).store(emitter.round_to_int32(scaled).convert("trunc", INT16))


@jit
def quantize_queries(heads: Array, queries: Array, scales: Array) -> None:
    """Fill `scales`, and `queries` [width / 2, BLOCK_HEADS] with int16 pairs, from `heads` [heads, width]."""
    pairs = np.empty(len(queries), np.int32)
    for head in range(len(heads)):
        scales[head] = quantize_vector(heads[head], pairs.view(np.int16))
        for index in range(len(pairs)):
            queries[index, head] = pairs[index]


@microkernel
def multiply_quantized(
    emitter: Emitter, queries: Value, pair_count: Value, keys: Value, key_count: Value, logits: Value
) -> None:
    """Fill float32 `logits` [keys, BLOCK_HEADS] from int16 `keys`. Both are padded to a multiple of `KEY_TILE`."""
    with emitter.loop(key_count, KEY_TILE) as first_key:
        rows = [keys.to_pointer(INT32) + (first_key + index) * pair_count for index in range(KEY_TILE)]
        zeros = emitter.create_vector(INT32, [0] * LANES)
        sums = [[emitter.create_variable(zeros) for _ in range(2)] for _ in rows]
        with emitter.loop(pair_count) as pair:
            halves = [(queries + (pair * BLOCK_HEADS + x)).load(LANES).reinterpret(INT16) for x in (0, LANES)]
            for variables, row in zip(sums, rows, strict=True):
                key_pair = (row + pair).load().broadcast().reinterpret(INT16)
                for variable, half in zip(variables, halves, strict=True):
                    variable.store(variable.load() + emitter.multiply_int16_pairs(half, key_pair))
        for index, variables in enumerate(sums):
            for offset, variable in zip((0, LANES), variables, strict=True):
                address = logits + ((first_key + index) * BLOCK_HEADS + offset)
                address.store(variable.load().convert("sitofp", FLOAT32))

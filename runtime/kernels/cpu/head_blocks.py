"""Attention's float32 arithmetic, for a block of 16 heads whose values are the lanes of two vectors.

Keys are read in place, through a table of their addresses, so that selecting entries copies none.
"""

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .simd import FLOAT32, LANES, Emitter, Value, microkernel
from .vectors import emit_exp

BLOCK_HEADS = 2 * LANES
KEY_TILE = 6  # keys whose logits fill the registers
_HEAD_TILES = (range(6), range(6, 11), range(11, BLOCK_HEADS))
_VALUE_TILE = 16  # keys whose cache lines fit the first-level cache, although their addresses conflict
_LINE_FLOATS = 16


@jit
def allocate_key_table(key_count: int) -> Array:
    """Return a table with the padding that `compute_logits` needs after its `key_count` addresses."""
    return np.empty(key_count + 2 * KEY_TILE, np.int64)


@jit
def transpose_queries(heads: Array, queries: Array) -> None:
    """Fill `queries` [width, BLOCK_HEADS] from `heads` [up to BLOCK_HEADS, width], and with zeros."""
    for channel in range(len(queries)):
        for head in range(BLOCK_HEADS):
            queries[channel, head] = heads[head, channel] if head < len(heads) else 0


@jit
def compute_logits(queries: Array, key_table: Array, key_count: int) -> Array:
    """Return [key_count, BLOCK_HEADS]. The last tile, and the one that it prefetches, repeat the first key."""
    for index in range(key_count, key_count + 2 * KEY_TILE):
        key_table[index] = key_table[0]
    logits = np.empty((key_count + KEY_TILE, BLOCK_HEADS), np.float32)
    _multiply_keys(queries, len(queries), key_table, key_count, logits)
    return logits[:key_count]


def _add_outer_product(emitter: Emitter, sums: list[list[Value]], scalars: list[Value], row: Value) -> None:
    """Add the value at each of `scalars`, times the two vectors at `row`, to its pair of variables in `sums`."""
    vectors = row.load(LANES), (row + LANES).load(LANES)
    for variables, scalar in zip(sums, scalars, strict=True):
        factor = scalar.load().broadcast()
        for variable, vector in zip(variables, vectors, strict=True):
            variable.store(emitter.multiply_add(factor, vector, variable.load()))


def _store_rows(sums: list[list[Value]], rows: list[Value]) -> None:
    for (low, high), row in zip(sums, rows, strict=True):
        row.store(low.load())
        (row + LANES).store(high.load())


@microkernel
def _multiply_keys(
    emitter: Emitter, queries: Value, width: Value, key_table: Value, key_count: Value, logits: Value
) -> None:
    with emitter.loop(key_count, KEY_TILE) as first_key:
        keys = [(key_table + first_key + index).load().to_pointer(FLOAT32) for index in range(KEY_TILE)]
        zeros = emitter.create_vector(FLOAT32, [0.0] * LANES)
        sums = [[emitter.create_variable(zeros) for _ in range(2)] for _ in keys]
        with emitter.loop(width, _LINE_FLOATS) as line:
            for index in range(KEY_TILE, 2 * KEY_TILE):
                emitter.prefetch((key_table + first_key + index).load().to_pointer(FLOAT32) + line)
            with emitter.loop(_LINE_FLOATS) as offset:
                channel = line + offset
                _add_outer_product(emitter, sums, [key + channel for key in keys], queries + channel * BLOCK_HEADS)
        _store_rows(sums, [logits + (first_key + index) * BLOCK_HEADS for index in range(KEY_TILE)])


@microkernel
def apply_softmax(emitter: Emitter, logits: Value, key_count: Value, sinks: Value) -> None:
    """Replace `logits` [key_count, BLOCK_HEADS] by probabilities. Each head's sink is one more logit."""
    for offset in (0, LANES):
        sink = (sinks + offset).load(LANES)
        maximum = emitter.create_variable(sink)
        with emitter.loop(key_count * BLOCK_HEADS, BLOCK_HEADS) as index:
            maximum.store(maximum.load().maximum((logits + offset + index).load(LANES)))
        total = emitter.create_variable(emit_exp(emitter, sink - maximum.load()))
        with emitter.loop(key_count * BLOCK_HEADS, BLOCK_HEADS) as index:
            address = logits + offset + index
            address.store(weights := emit_exp(emitter, address.load(LANES) - maximum.load()))
            total.store(total.load() + weights)
        factor = emitter.create_vector(FLOAT32, [1.0] * LANES) / total.load()
        with emitter.loop(key_count * BLOCK_HEADS, BLOCK_HEADS) as index:
            (logits + offset + index).store((logits + offset + index).load(LANES) * factor)


@microkernel
def add_weighted_values(
    emitter: Emitter, probabilities: Value, key_table: Value, key_count: Value, width: Value, outputs: Value
) -> None:
    """Add the keys, which are also the values, to `outputs` [BLOCK_HEADS, width]."""
    with emitter.loop(key_count, _VALUE_TILE) as first_key, emitter.loop(width, _LINE_FLOATS) as channel:
        for heads in _HEAD_TILES:
            rows = [outputs + (width * head + channel) for head in heads]
            sums = [[emitter.create_variable((row + offset).load(LANES)) for offset in (0, LANES)] for row in rows]
            with emitter.loop((key_count - first_key).minimum(_VALUE_TILE)) as offset:
                weights = probabilities + (first_key + offset) * BLOCK_HEADS
                values = (key_table + first_key + offset).load().to_pointer(FLOAT32) + channel
                _add_outer_product(emitter, sums, [weights + head for head in heads], values)
            _store_rows(sums, rows)


@microkernel
def add_index_scores(emitter: Emitter, logits: Value, key_count: Value, head_weights: Value, scores: Value) -> None:
    """Add to each key's score the sum of its rectified `logits`, weighted by head."""
    with emitter.loop(key_count) as key:
        rectified = (logits + key * BLOCK_HEADS).load(BLOCK_HEADS).maximum(0.0)
        (scores + key).store((scores + key).load() + (rectified * head_weights.load(BLOCK_HEADS)).sum_lanes())

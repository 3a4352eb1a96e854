"""The transform of `graphs.parts.hadamard` in butterfly form, for rows whose length is a multiple of `INNER_SIZE`."""

import math

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .simd import FLOAT32, LANES, Emitter, Value, microkernel

INNER_SIZE, _MAX_OUTER_SIZE = 64, 8
_SIGNS = tuple((-1.0) ** (index & index >> 1).bit_count() for index in range(INNER_SIZE))


@jit
def apply_hadamard_transform(source: Array, row: Array) -> None:
    """Fill `row` with the transform of the first `len(row)` of `source`."""
    outer_size = math.gcd(len(row) // INNER_SIZE, _MAX_OUTER_SIZE)
    segment_size = len(row) // outer_size
    for segment in range(outer_size):
        start, factor = segment * segment_size, np.float32(_SIGNS[segment] / math.sqrt(INNER_SIZE * outer_size))
        _transform_blocks(source[start:], segment_size, factor, row[start:])
    stride = segment_size
    while stride < len(row):
        for start in range(0, len(row), 2 * stride):
            first, second = row[start:], row[start + stride :]
            for index in range(stride):
                first[index], second[index] = first[index] + second[index], first[index] - second[index]
        stride *= 2


@microkernel
def _transform_blocks(emitter: Emitter, source: Value, count: Value, factor: Value, destination: Value) -> None:
    offsets, strides = range(0, INNER_SIZE, LANES), (1, 2, 4)
    factors = [emitter.create_vector(FLOAT32, _SIGNS[x : x + LANES]) * factor.broadcast() for x in offsets]
    with emitter.loop(count, INNER_SIZE) as start:
        vectors = [(source + start + x).load(LANES) * signs for x, signs in zip(offsets, factors, strict=True)]
        for stride in strides:  # between the lanes of a vector, and between the vectors
            signs = emitter.create_vector(FLOAT32, [-1.0 if lane & stride else 1.0 for lane in range(LANES)])
            partners = [lane ^ stride for lane in range(LANES)]
            vectors = [emitter.multiply_add(x, signs, x.shuffle(partners)) for x in vectors]
            vectors = [
                vectors[i ^ stride] - x if i & stride else vectors[i ^ stride] + x for i, x in enumerate(vectors)
            ]
        for offset, vector in zip(offsets, vectors, strict=True):
            (destination + start + offset).store(vector)

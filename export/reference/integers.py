"""The Hadamard transform and the quantization that an int8 export applies to the inputs of an integer matmul."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.format.stages import Array


def compute_hadamard_transform(rows: Array, inverse: bool = False) -> Array:
    """Apply the orthonormal Hadamard transform to `rows` [M, K], or its inverse if `inverse` is set."""
    width = rows.shape[1]
    inner_size = math.gcd(width, 64)
    outer_size = math.gcd(width // inner_size, 8)
    inner_matrix, outer_matrix = (
        _build_signed_hadamard_matrix(size).astype(rows.dtype) for size in (inner_size, outer_size)
    )
    if inverse:
        inner_matrix, outer_matrix = inner_matrix.T, outer_matrix.T
    segments = (rows.reshape(-1, inner_size) @ inner_matrix).reshape(len(rows), outer_size, -1)
    return (outer_matrix.T @ segments).reshape(rows.shape)


def _build_signed_hadamard_matrix(size: int) -> Array:
    """Return the orthonormal Hadamard matrix, with row i negated if i has an odd number of adjacent set-bit pairs."""
    i, j = np.ogrid[:size, :size]
    return (-1.0) ** (np.bitwise_count(i & j) + np.bitwise_count(i & i >> 1)) / math.sqrt(size)


class QuantizedInput(NamedTuple):
    """The input [tokens, width] of an integer matmul.

    `values` is the dequantized input. `scaled_values` is the exact input in units of the quantization scale, and
    `quantized_values` is the graph's integers in the same units.
    """

    positions: Array
    values: Array
    scaled_values: Array
    quantized_values: Array


def decode_quantized_input(positions: Array, x: Array, group_count: int, quantized: Array) -> QuantizedInput:
    """Decode `quantized`, the uint8 form of `x`, whose zero point is 128.

    Each group of a token is Hadamard-transformed, and scaled so that its largest magnitude is 127.
    """
    rows = compute_hadamard_transform(x.reshape(len(x) * group_count, -1))
    scale = np.maximum(np.abs(rows).max(1, keepdims=True) / 127, 1e-30)
    centered = quantized.reshape(rows.shape) - 128.0
    return QuantizedInput(
        positions,
        *(
            y.reshape(x.shape)
            for y in (compute_hadamard_transform(centered * scale, inverse=True), rows / scale, centered)
        ),
    )

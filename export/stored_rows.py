"""Reads a decoder stage's exported tensors in chunks of rows, because the head is too large to decode at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..graphs.parts.signed_int8 import MAX_QUANTIZED_WEIGHT
from ..runtime.format.ngrams import FP8_VALUES
from ..runtime.format.stages import Array
from .reference.decoder import LazyMatrix
from .reference.integers import compute_hadamard_transform
from .reference.matrices import decode_fp4
from .reference.results import Arrays
from .stored_weights import DequantizedMatrix, decode_signed

_CHUNK_ROWS = 64  # few enough float32 rows to stay in the CPU cache during the comparison
_RESIDENT_ROWS = 8192


class StoredRows(ABC):
    """One checkpoint tensor as an export stores it."""

    def matches(self, expected: Array, release_pages: Callable[[], None]) -> bool:
        """Return whether this is `expected`, which is float32, within the rounding that its format implies.

        `release_pages` is called at intervals, to unmap the stored rows that have been read.
        """
        for start in range(0, len(expected), _CHUNK_ROWS):
            rows = slice(start, min(start + _CHUNK_ROWS, len(expected)))
            if not self.matches_chunk(rows, expected[rows]):
                return False
            if rows.stop % _RESIDENT_ROWS == 0 or rows.stop == len(expected):
                release_pages()
        return True

    @abstractmethod
    def matches_chunk(self, rows: slice, expected: Array) -> bool: ...


@dataclass
class DenseRows(StoredRows):
    values: Array

    def matches_chunk(self, rows: slice, expected: Array) -> bool:
        return np.array_equal(self.values[rows], expected.astype(self.values.dtype, copy=False))


@dataclass
class PackedFp4Rows(StoredRows):
    packed_values: Array
    scales: Array

    def matches_chunk(self, rows: slice, expected: Array) -> bool:
        return np.array_equal(decode_fp4(self.packed_values[rows], self.scales[rows].astype(np.float32)), expected)


@dataclass
class Fp8Rows(StoredRows):
    values: Array
    scales: Array

    def matches_chunk(self, rows: slice, expected: Array) -> bool:
        blocks = FP8_VALUES[self.values[rows]].reshape(*self.scales[rows].shape, -1)
        return np.array_equal((blocks * self.scales[rows, :, None]).reshape(expected.shape), expected)


def open_transposed_fp4_rows(packed_values: Array, exponents: Array) -> PackedFp4Rows:
    """Read `packed_values` [in, out / 2], whose bytes each hold two outputs instead of two inputs."""
    even_inputs, odd_inputs = packed_values[0::2], packed_values[1::2]
    pairs = [(even_inputs & 15) | (odd_inputs << 4), (even_inputs >> 4) | (odd_inputs & 0xF0)]
    rows = np.stack([pair.T for pair in pairs], 1).reshape(len(exponents), -1)
    return PackedFp4Rows(rows, exponents.view(ml_dtypes.float8_e8m0fnu))


class _ByteRows(StoredRows):
    """The outputs of `module` from `first_row` on. Its quantized values are [in, out], or [out / tile, in, tile]."""

    def __init__(self, arrays: Arrays, module: str, first_row: int) -> None:
        self._scale, self._zero_point = arrays[f"{module}.scale"], arrays.get(f"{module}.zero_0")
        quantized_values = arrays[f"{module}.codes" if self._zero_point is None else f"{module}.codes_0"]
        self._tiles = quantized_values if quantized_values.ndim == 3 else quantized_values[None]
        self._first_row = first_row
        self._residual_rows = arrays.get(f"{module}.rest", np.zeros((0, len(self._scale)), np.int64))

    def _get_output_indices(self, rows: slice) -> Array:
        return self._first_row + np.arange(rows.start, rows.stop)

    def _read_outputs(self, indices: Array) -> DequantizedMatrix:
        tile_indices, columns = np.divmod(indices, self._tiles.shape[2])
        if (np.diff(columns) == 1).all() and tile_indices[0] == tile_indices[-1]:  # a slice is much faster to read
            quantized_values = self._tiles[tile_indices[0], :, columns[0] : columns[-1] + 1]
        else:
            quantized_values = self._tiles[tile_indices, :, columns].T
        if self._zero_point is not None:
            quantized_values = quantized_values - self._zero_point[indices].astype(np.float32)
        return decode_signed(quantized_values, self._scale[indices])


class ExactByteRows(_ByteRows):
    """FP4 values as bytes, each output being the sum of its own row and its residual rows."""

    def matches_chunk(self, rows: slice, expected: Array) -> bool:
        values = self._read_outputs(indices := self._get_output_indices(rows)).values
        for residual_indices in self._residual_rows[:, indices]:
            distinct_indices, inverse = np.unique(residual_indices, return_inverse=True)
            values += self._read_outputs(distinct_indices).values[inverse]
        underflow = MAX_QUANTIZED_WEIGHT * float(np.finfo(self._scale.dtype).smallest_subnormal)  # of a float16 scale
        return bool(np.abs(values - expected).max() <= underflow)


class QuantizedRows(_ByteRows):
    """A matrix that was Hadamard-transformed and then quantized to int8."""

    def _read_chunk(self, rows: slice) -> DequantizedMatrix:
        matrix = self._read_outputs(self._get_output_indices(rows))
        return DequantizedMatrix(
            compute_hadamard_transform(matrix.values, inverse=True), matrix.step_size, is_hadamard_transformed=True
        )

    def matches_chunk(self, rows: slice, expected: Array) -> bool:
        return self._read_chunk(rows).matches_within_rounding(expected)

    def to_reference_rows(self, row_count: int) -> LazyMatrix:
        return LazyMatrix(
            row_count, lambda rows: self._read_chunk(rows).values.astype(np.float64), self._zero_point is not None
        )


def open_stored_rows(arrays: Arrays, module: str, first_row: int, is_exact: bool) -> StoredRows:
    """Read `module` from `first_row` on. With `is_exact`, its bytes encode FP4 values exactly."""
    if (values := arrays.get(f"{module}.weight")) is not None:
        return DenseRows(values[first_row:])
    if (values := arrays.get(f"{module}.fp8")) is not None:
        return Fp8Rows(values[first_row:], arrays[f"{module}.scale"][first_row:])
    return (ExactByteRows if is_exact else QuantizedRows)(arrays, module, first_row)

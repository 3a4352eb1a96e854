"""DeepSeek's fake quantization of caches."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...runtime.format.stages import Array
from .formulas import ReferenceValues


class QuantizationFormat(NamedTuple):
    """Each block of `block_size` channels has one scale: the smallest power of two that brings its largest magnitude
    within `max_value`. If `uses_fp8_scales` is set, it is instead the FP8 value nearest to the exact scale."""

    dtype: Any
    block_size: int
    max_value: float
    min_amax: float
    uses_fp8_scales: bool = False

    def split_blocks(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], x.shape[-1] // self.block_size, self.block_size)

    def compute_scale(self, magnitudes: Array) -> Array:
        exact_scale = np.maximum(magnitudes.max(-1, keepdims=True), self.min_amax) / self.max_value
        return (
            FP8.round_to_nearest(exact_scale, np.ones(()))
            if self.uses_fp8_scales
            else 2.0 ** np.ceil(np.log2(exact_scale))
        )

    def get_next_scale(self, scale: Array) -> Array:
        if not self.uses_fp8_scales:
            return 2 * scale
        return scale + 2.0 ** np.maximum(np.floor(np.log2(scale)) - 3, -9)

    def round_to_nearest(self, blocks: Array, scale: Array) -> Array:
        return np.clip(blocks / scale, -self.max_value, self.max_value).astype(self.dtype).astype(np.float64) * scale


FP8 = QuantizationFormat(ml_dtypes.float8_e4m3fn, 64, 448.0, 1e-4)
FP4 = QuantizationFormat(ml_dtypes.float4_e2m1fn, 32, 6.0, 1e-35)


class FakeQuantizedValues(NamedTuple):
    """`values` is `exact.values` with the first `channel_count` channels fake-quantized."""

    check_name: str
    exact: ReferenceValues
    values: Array
    quantization_format: QuantizationFormat
    channel_count: int


def fake_quantize_entries(
    check_name: str, exact: ReferenceValues, rotary_dim: int, override: Array | None
) -> FakeQuantizedValues:
    """Fake-quantize all but the last `rotary_dim` channels to FP8."""
    return _fake_quantize_channels(check_name, exact, FP8, exact.values.shape[-1] - rotary_dim, override)


def fake_quantize_index(check_name: str, exact: ReferenceValues, override: Array | None) -> FakeQuantizedValues:
    """Multiply the channels by the orthonormal Sylvester-Hadamard matrix, then fake-quantize them to FP4."""
    index = np.arange(width := exact.values.shape[-1])
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(width)
    sensitivity = None if exact.sensitivity is None else np.sqrt(exact.sensitivity**2 @ hadamard**2)
    return fake_quantize_all(
        check_name, ReferenceValues(exact.positions, exact.values @ hadamard, sensitivity), FP4, override
    )


def fake_quantize_all(
    check_name: str, exact: ReferenceValues, quantization_format: QuantizationFormat, override: Array | None
) -> FakeQuantizedValues:
    return _fake_quantize_channels(check_name, exact, quantization_format, exact.values.shape[-1], override)


def _fake_quantize_channels(
    check_name: str,
    exact: ReferenceValues,
    quantization_format: QuantizationFormat,
    channel_count: int,
    override: Array | None,
) -> FakeQuantizedValues:
    if override is None:
        values, blocks = exact.values.copy(), quantization_format.split_blocks(exact.values[..., :channel_count])
        rounded = quantization_format.round_to_nearest(blocks, quantization_format.compute_scale(np.abs(blocks)))
        values[..., :channel_count] = rounded.reshape(*values.shape[:-1], channel_count)
    else:
        values = override.astype(np.float64).reshape(exact.values.shape)
    return FakeQuantizedValues(check_name, exact, values, quantization_format, channel_count)

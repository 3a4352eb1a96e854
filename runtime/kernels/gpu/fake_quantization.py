"""The fake quantization of caches and index queries, as `graphs.parts.fake_quantization` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from .functions import transform_hadamard


class Quantizer(NamedTuple):
    """Scales are powers of two unless `has_fp8_scales`. With `skips_rope`, the rotated channels stay as they are."""

    block_size: int
    mantissa_bits: int
    smallest_normal: float
    max_value: float
    min_amax: float
    has_fp8_scales: bool = False
    uses_hadamard: bool = False
    skips_rope: bool = False


class Quantizers(NamedTuple):
    window: Quantizer | None = None
    entries: Quantizer | None = None
    index_keys: Quantizer | None = None


_FP8, _FP4 = Quantizer(64, 3, 2.0**-6, 448.0, 1e-4), Quantizer(32, 1, 1.0, 6.0, 6 * 2.0**-120)
QUANTIZERS_BY_VERSION = {
    0.0: Quantizers(),
    4.0: Quantizers(_FP8._replace(skips_rope=True), _FP8._replace(skips_rope=True), _FP4._replace(uses_hadamard=True)),
    4.1: Quantizers(
        _FP8._replace(block_size=32), _FP4._replace(block_size=16, min_amax=6 * 2.0**-9, has_fp8_scales=True), _FP4
    ),
}


@triton.jit
def fake_quantize(x: tl.tensor, quantizer: Quantizer | None, rope_start: tl.constexpr) -> tl.tensor:
    """`x` is [rows, tile], and its rotated channels begin at `rope_start`."""
    result = x
    if quantizer is not None:
        if quantizer.uses_hadamard:
            result = transform_hadamard(x)
        blocks = tl.reshape(result, x.shape[0], x.shape[1] // quantizer.block_size, quantizer.block_size)
        amax = tl.maximum(tl.max(tl.abs(blocks), 2), quantizer.min_amax)[:, :, None]
        scale = tl.div_rn(amax, tl.full(amax.shape, quantizer.max_value, tl.float32))
        if quantizer.has_fp8_scales:
            scale = _round_to_nearest(tl.minimum(scale, 448.0), 3, 2.0**-6)
        else:
            scale = _floor_to_power_of_two(scale)
            scale = tl.where(scale * quantizer.max_value < amax, 2 * scale, scale)
        scaled = tl.div_rn(blocks, tl.broadcast_to(scale, blocks.shape))
        scaled = tl.clamp(scaled, -quantizer.max_value, quantizer.max_value, tl.PropagateNan.ALL)
        rounded = _round_to_nearest(scaled, quantizer.mantissa_bits, quantizer.smallest_normal) * scale
        result = tl.reshape(rounded, x.shape[0], x.shape[1])
        if quantizer.skips_rope:
            result = tl.where(tl.arange(0, x.shape[1])[None, :] < rope_start, result, x)
    return result


@triton.jit
def _floor_to_power_of_two(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _round_to_nearest(x: tl.tensor, mantissa_bits: tl.constexpr, smallest_normal: tl.constexpr) -> tl.tensor:
    """Float32 addition rounds to even, at the spacing of a number whose last bit is the format's."""
    offset = _floor_to_power_of_two(tl.maximum(tl.abs(x), smallest_normal)) * (1.5 * 2.0 ** (23 - mantissa_bits))
    return (x + offset) - offset

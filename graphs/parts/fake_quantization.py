"""The FP8 and FP4 fake quantization of caches that DeepSeek-V4 and V4.1 were trained with, in float32 arithmetic."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .hadamard import build_hadamard_matrix

FakeQuantizer = Callable[[Tensor], Tensor]


class BlockFloatFormat(NamedTuple):
    block_size: int
    mantissa_bits: int
    smallest_normal: float
    max_value: float
    min_amax: float


FP8 = BlockFloatFormat(block_size=64, mantissa_bits=3, smallest_normal=2.0**-6, max_value=448.0, min_amax=1e-4)
FP4 = BlockFloatFormat(block_size=32, mantissa_bits=1, smallest_normal=1.0, max_value=6.0, min_amax=6 * 2.0**-120)


def skip_fake_quantization(x: Tensor) -> Tensor:
    return x


def fake_quantize_entries(x: Tensor, rotary_dim: int) -> Tensor:
    """Fake-quantize all but the last `rotary_dim` channels of `x` to FP8."""
    x_nope, x_rope = x.split([x.shape[-1] - rotary_dim, rotary_dim], -1)
    return torch.cat([fake_quantize_blocks(x_nope, FP8), x_rope], -1)


def fake_quantize_index(x: Tensor) -> Tensor:
    """Multiply `x` by the orthonormal Sylvester-Hadamard matrix, then fake-quantize it to FP4."""
    return fake_quantize_blocks(x @ build_hadamard_matrix(x.shape[-1], x.device), FP4)


def fake_quantize_blocks(x: Tensor, float_format: BlockFloatFormat) -> Tensor:
    """Fake-quantize `x` to `float_format`, with a power-of-two scale per block."""
    blocks = x.reshape(-1, float_format.block_size)
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=float_format.min_amax)
    # The logarithm is inexact, so it only finds the nearest power of two. An exact comparison then rounds that up.
    nearest_power = torch.pow(2.0, _log2(amax / float_format.max_value).round())
    scale = torch.where(nearest_power * float_format.max_value < amax, nearest_power * 2, nearest_power)
    return (_round_to_nearest(blocks / scale, float_format) * scale).reshape(x.shape)


def fake_quantize_with_fp8_scales(x: Tensor, float_format: BlockFloatFormat) -> Tensor:
    """Fake-quantize `x` with an FP8 scale per block. If a scale is rounded down, the largest values are clamped."""
    blocks = x.reshape(-1, float_format.block_size)
    amax = blocks.abs().amax(-1, keepdim=True).clamp(min=float_format.min_amax)
    scale = _round_to_nearest((amax / float_format.max_value).clamp(max=FP8.max_value), FP8)
    return (
        _round_to_nearest((blocks / scale).clamp(-float_format.max_value, float_format.max_value), float_format) * scale
    ).reshape(x.shape)


def _round_to_nearest(x: Tensor, float_format: BlockFloatFormat) -> Tensor:
    # An inexact logarithm gives a wrong exponent only near a power of two, which both spacings round to.
    spacing = torch.pow(
        2.0, _log2(x.abs().clamp(min=float_format.smallest_normal)).floor() - float_format.mantissa_bits
    )
    return (x / spacing).round() * spacing


def _log2(x: Tensor) -> Tensor:
    return x.log() / math.log(2)

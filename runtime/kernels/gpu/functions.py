"""Triton functions that several kernels call. A tile's sizes are powers of two, and its padding is zero."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor

MIN_DOT_SIZE = 16
MAX_FLOAT32 = tl.constexpr(3.4028234e38)


class Token(NamedTuple):
    """A row of `Step.tokens`."""

    slot: tl.tensor
    position: tl.tensor
    step_index: tl.tensor
    length: tl.tensor
    is_valid: tl.tensor


class Rows(NamedTuple):
    """Some columns of a matrix. `stride` is in elements."""

    pointer: DeviceTensor
    stride: int


def get_tile_size(size: int, minimum: int = 1) -> int:
    return max(triton.next_power_of_2(size), minimum)


@triton.jit
def load_token(tokens: tl.tensor, row: tl.tensor) -> Token:
    index, length = tl.load(tokens + 4 * row + 2), tl.load(tokens + 4 * row + 3)
    position = tl.load(tokens + 4 * row + 1) + index
    return Token(tl.load(tokens + 4 * row).to(tl.int64), position, index, length, index < length)


@triton.jit
def count_visible_entries(token: Token, ratio: tl.constexpr) -> tl.tensor:
    return tl.where(token.is_valid, (token.position + 1) // ratio, 0)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def round_like(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """Round float32 `x` to the dtype that `pointer` refers to."""
    return x.to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def normalize_rows(x: tl.tensor, gain: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> tl.tensor:
    """RMS norm of `x` [rows, tile], with the `width` weights at `gain`."""
    column = tl.arange(0, x.shape[1])[None, :]
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps) * load_floats(gain + column, column < width)


@triton.jit
def report_overflow(x: tl.tensor, checksum: tl.tensor) -> None:
    tl.store(checksum, float("inf"), tl.max(tl.where(tl.abs(x) <= MAX_FLOAT32, 0, 1)) > 0)


@triton.jit
def compute_swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    if limit > 0:  # comparisons keep a NaN, which `tl.minimum` would drop
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def transform_hadamard(x: tl.tensor) -> tl.tensor:
    """Multiply `x` [rows, size] by the orthonormal Sylvester-Hadamard matrix."""
    row_count: tl.constexpr = x.shape[0]
    size: tl.constexpr = x.shape[1]
    for level in tl.static_range(16):
        if 2**level < size:
            even, odd = tl.split(tl.reshape(x, row_count, size // 2, 2))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), 0, 2, 1), row_count, size)
    return x * size**-0.5

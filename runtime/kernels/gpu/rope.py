"""Rotary position embedding of a tile's last channels, as `graphs.parts.rope` defines it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor


class Rope(NamedTuple):
    """`table` [rows, 2, pair_count] has the cosines and sines at each row's position."""

    frequencies: DeviceTensor
    table: DeviceTensor
    pair_count: int


@triton.jit
def store_rotation(rope: Rope, row: tl.tensor, position: tl.tensor) -> None:
    pair = tl.arange(0, triton.next_power_of_2(rope.pair_count + 1))
    angle = position.to(tl.float32) * tl.load(rope.frequencies + pair, pair < rope.pair_count, 0.0)
    tl.store(rope.table + 2 * row * rope.pair_count + pair, tl.cos(angle), pair < rope.pair_count)
    tl.store(rope.table + (2 * row + 1) * rope.pair_count + pair, tl.sin(angle), pair < rope.pair_count)


@triton.jit
def rotate_by_table(x: tl.tensor, width: tl.constexpr, rope: Rope, row: tl.tensor, sign: tl.constexpr) -> tl.tensor:
    """A `sign` of -1 inverts the rotation."""
    pair, is_rotated = _get_pairs(x, width, rope)
    cos = tl.load(rope.table + 2 * row * rope.pair_count + pair, is_rotated, 1.0)
    return _rotate(x, cos, sign * tl.load(rope.table + (2 * row + 1) * rope.pair_count + pair, is_rotated, 0.0))


@triton.jit
def rotate_by_position(x: tl.tensor, width: tl.constexpr, rope: Rope, position: tl.tensor) -> tl.tensor:
    pair, is_rotated = _get_pairs(x, width, rope)
    angle = position.to(tl.float32) * tl.load(rope.frequencies + pair, is_rotated, 0.0)
    return _rotate(x, tl.cos(angle), tl.sin(angle))


@triton.jit
def _get_pairs(x: tl.tensor, width: tl.constexpr, rope: Rope) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (width // 2 - rope.pair_count)
    return pair, (pair >= 0) & (pair < rope.pair_count)


@triton.jit
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape[0], x.shape[1])

"""Rotary position embedding, with YaRN."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..block import Settings
from .layers import ConstantTensor
from .ops import rotate

TAU_HIGH, TAU_MIDDLE = 201 / 2**5, 4059 / 2**21  # the first 8 bits of 2 pi, and the next 12
MAX_TWO_TERM_PERIODS = 2**13  # up to this many periods, rounding the low bits of 2 pi causes an error of at most 1e-6
PERIOD_SPLIT_FACTOR = 2**11  # splits a count of up to 2^22 periods into two 11-bit terms


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0


def compute_rope_frequencies(width: int, theta: float, yarn: Yarn | None = None) -> Tensor:
    """Return [width / 2] frequencies, in float32 as in the model: the last bit matters near position 10^6."""
    base_frequencies = 1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if yarn is None:
        return base_frequencies

    def find_correction_dim(rotation_count: float) -> float:
        """Return the index of the channel pair that makes `rotation_count` rotations over the original context."""
        inverse_frequency = yarn.original_max_position_embeddings / (rotation_count * math.tau)
        return width * math.log(inverse_frequency) / (2 * math.log(theta))

    low = max(math.floor(find_correction_dim(yarn.beta_fast)), 0)
    high = min(math.ceil(find_correction_dim(yarn.beta_slow)), width - 1)
    ramp = (torch.arange(width // 2, dtype=torch.float32) - low) / (high - low or 1e-3)
    extrapolation_factor = 1 - ramp.clamp(0, 1)
    return base_frequencies / yarn.factor * (1 - extrapolation_factor) + base_frequencies * extrapolation_factor


class RopeRotation(NamedTuple):
    """The rotation at a set of positions. `cos` and `sin` are [B, T, R / 2]."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        return rotate(x.float(), self.cos, self.sin)

    def inverse(self) -> RopeRotation:
        return RopeRotation(self.cos, -self.sin)

    def slice_tokens(self, tile: slice) -> RopeRotation:
        return RopeRotation(self.cos[:, tile], self.sin[:, tile])


class Rope(ConstantTensor):
    """Stores the frequencies, and maps `positions` [B, T] to a `RopeRotation`."""

    def __init__(self, pair_count: int, settings: Settings) -> None:
        super().__init__(pair_count)
        self.settings = settings

    def forward(self, positions: Tensor) -> RopeRotation:
        angle = positions.float()[..., None] * self.weight
        if not self.settings.uses_integer_matmul:  # integer matmul graphs never run on a GPU
            angle = reduce_angle_range(angle, self.settings.max_context + self.settings.chunk_size)
        return RopeRotation(angle.cos(), angle.sin())


def reduce_angle_range(angle: Tensor, max_angle: int) -> Tensor:
    """Return `angle` minus the nearest multiple of 2 pi. A GPU's fast sine and cosine are accurate only in one period.

    This is Cody-Waite reduction: the large products are exact, because their factors have few significant bits. It
    needs only float32, and no 64-bit integers, which some runtimes truncate. `max_angle` is an upper bound on `angle`.
    """
    period_count = (angle * (1 / math.tau)).round()
    if max_angle <= MAX_TWO_TERM_PERIODS * math.tau:
        return angle - period_count * TAU_HIGH - period_count * (math.tau - TAU_HIGH)
    high = (period_count * (1 / PERIOD_SPLIT_FACTOR)).round() * PERIOD_SPLIT_FACTOR
    low = period_count - high
    for tau_term in (TAU_HIGH, TAU_MIDDLE):
        angle = angle - high * tau_term - low * tau_term
    return angle - period_count * (math.tau - TAU_HIGH - TAU_MIDDLE)

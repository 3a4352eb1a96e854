"""The formulas that several references share."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ...graphs.block import TensorLoader
from ...runtime.format.stages import Array


class ReferenceValues(NamedTuple):
    """`values` [n, width], one row per position: an output, a cache's new rows, or all of any other state.

    `sensitivity` is the change in each value per unit of relative error in the logits of the softmax that produced it.
    """

    positions: Array
    values: Array
    sensitivity: Array | None = None


def compute_rms_norm(x: Array, eps: float) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def softmax(logits: Array, axis: int = -1) -> Array:
    weights = logits - logits.max(axis, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


def compute_base_frequencies(width: int, theta: float) -> Array:
    """Return the RoPE frequencies. The model uses PyTorch's float32 `pow`, whose last bit can differ from NumPy's."""
    return np.float32(1) / torch.pow(theta, torch.arange(0, width, 2, dtype=torch.float32) / width).numpy()


def apply_rope(x: Array, positions: Array, frequencies: Array) -> Array:
    """Rotate the last channels of `x` [tokens, ..., width]. The angle is a float32 product by definition."""
    angle = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
    rotation = np.exp(1j * angle).reshape(len(positions), *[1] * (x.ndim - 2), len(frequencies))
    rotated = np.array(x, np.float64)
    rotated[..., -2 * len(frequencies) :].view(np.complex128)[...] *= rotation
    return rotated


def load_float64_tensors(load_tensor: TensorLoader, names: Iterable[str]) -> dict[str, Array]:
    return {name: load_tensor(name).numpy().astype(np.float64) for name in names}

"""An orthonormal transform of a matrix's inputs, which redistributes outliers so that one scale fits an entire row.

Transforming both the input rows and the matrix preserves their product.
"""

import math

import torch
from torch import Tensor

INNER_SIZE = 64  # adjacent channels that are transformed together
OUTER_SIZE = 8  # equal segments of a row that are transformed together, since heads and groups differ in magnitude


def build_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal Sylvester-Hadamard matrix of order `size`."""
    signs = torch.ones(1, 1, device=device)
    while signs.shape[0] < size:
        signs = torch.cat([torch.cat([signs, signs], 1), torch.cat([signs, -signs], 1)])
    return signs * size**-0.5


def apply_hadamard_transform(rows: Tensor) -> Tensor:
    """Transform `rows` [M, K]. If K has few factors of two, the Hadamard matrices are smaller."""
    row_count, width = rows.shape
    inner_size, outer_size = math.gcd(width, INNER_SIZE), math.gcd(width // math.gcd(width, INNER_SIZE), OUTER_SIZE)
    rows = rows.reshape(-1, inner_size) @ _build_signed_hadamard_matrix(inner_size, rows)
    if outer_size > 1:
        rows = _build_signed_hadamard_matrix(outer_size, rows).T @ rows.reshape(row_count, outer_size, -1)
    return rows.reshape(row_count, width)


def _build_signed_hadamard_matrix(size: int, like: Tensor) -> Tensor:
    """Return the Hadamard matrix with Rudin-Shapiro row signs, in the dtype and on the device of `like`.

    The signs have low correlation with every Hadamard row, so a component common to all channels is redistributed too.
    """
    signs = torch.tensor([(-1.0) ** (i & i >> 1).bit_count() for i in range(size)], device=like.device)
    return (signs[:, None] * build_hadamard_matrix(size, like.device)).to(like.dtype)

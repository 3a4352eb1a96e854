"""The lightning indexer's scores, in floating point or in integers.

The formula's constant factor cannot change a ranking, and is omitted. Keys are processed one tile at a time, so that
the per-head scores are summed while they are still in the CPU cache.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .attention import matmul_heads
from .integer import MIN_SCALE, compute_quantization_scale
from .ops import matmul_integer, quantize
from .step import take_rows

# The sum of two products of this and the largest uint8 fits 16 bits, so no CPU saturates.
MAX_QUANTIZED_QUERY = 64


class FloatScores:
    """Scores `q` [B, T, H, D] with `weights` [B, T, H] against tiles of `keys` [B, N, D].

    The matmul with the keys is in their dtype, and the sum over heads is in float32.
    """

    def __init__(self, q: Tensor, weights: Tensor, keys: Sequence[Tensor]) -> None:
        q, weights, dtype = q.float(), weights.float(), keys[0].dtype
        if dtype == torch.float16:  # with an L1 norm of 1, a query's score is bounded by the keys: no overflow
            l1_norm = q.abs().sum(-1).clamp(min=MIN_SCALE)
            q, weights = q / l1_norm[..., None], weights * l1_norm
        self.q, self._weights, self._keys = q.to(dtype), weights[:, :, None], keys

    def compute_scores(self, q: Tensor, token_slice: slice) -> Tensor:
        """Return float32 scores [B, tokens, all keys]. `q` is the `token_slice` of `self.q`."""
        weights = self._weights[:, token_slice]
        return torch.cat([weights @ matmul_heads(q, keys.mT).relu().float() for keys in self._keys], -1).flatten(2)

    def compute_per_token_scores(self, q: Tensor, token_slice: slice, keys: Tensor) -> Tensor:
        """Score per-token `keys` [B, tokens, N, D]. They are the left operand, because a CPU repacks the right one."""
        return (self._weights[:, token_slice] @ (keys @ q.mT).relu().float().mT).flatten(2)


class PerTokenScores(FloatScores):
    """One matmul per token. With few heads, that is faster on a CPU than repacking the keys for a single matmul."""

    def compute_scores(self, q: Tensor, token_slice: slice) -> Tensor:
        return torch.cat([self.compute_per_token_scores(q, token_slice, keys[:, None]) for keys in self._keys], -1)


class IntegerScores:
    """Scores from 8-bit keys and 7-bit queries. A positive scale can be factored out of the ReLU."""

    def __init__(self, q: Tensor, weights: Tensor, keys: Sequence[Tensor]) -> None:
        batch_size, width = len(q), q.shape[-1]
        rows = q.reshape(-1, width)
        scale = compute_quantization_scale(rows, MAX_QUANTIZED_QUERY)
        quantized = (rows / scale[:, None]).round().clamp(-MAX_QUANTIZED_QUERY, MAX_QUANTIZED_QUERY).to(torch.int8)
        self.q, self._weights = quantized.reshape(q.shape).mT, (weights * scale.reshape(weights.shape))[..., None]
        tiles = [(rows, compute_quantization_scale(rows)) for rows in (tile.reshape(-1, width) for tile in keys)]
        self._keys = [quantize(rows, scale).reshape(batch_size, 1, -1, width) for rows, scale in tiles]
        self._key_scales = torch.cat([scale.reshape(batch_size, 1, -1) for _, scale in tiles], -1)

    def compute_scores(self, q: Tensor, token_slice: slice) -> Tensor:
        weights = self._weights[:, token_slice]
        zero_point = torch.zeros((), dtype=q.dtype, device=q.device)
        tile_scores = [matmul_integer(keys, q, zero_point).float().relu() @ weights for keys in self._keys]
        return torch.cat(tile_scores, 2).flatten(2) * self._key_scales


def rescore_entries(q: Tensor, weights: Tensor, keys: Tensor, entries: Tensor) -> Tensor:
    """Return the floating-point scores [B, T, S] of `keys` [B, N, D] at the per-token indices `entries` [B, T, S]."""
    return (weights[:, :, None] @ (q @ take_rows(keys, entries).mT).relu()).flatten(2)


def split_key_tiles(keys: Tensor, tiles: Sequence[slice]) -> list[Tensor]:
    """Split `keys` [B, N, D] into `tiles`. ONNX Runtime runs Slice on one thread, and Gather on all threads."""
    if len(tiles) == 1:
        return [keys[:, tiles[0]]]
    index = torch.arange(tiles[-1].stop, device=keys.device)[None]
    return [take_rows(keys, index[:, tile]) for tile in tiles]

"""The lightning indexer's scores, and top-k selection from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...runtime.format.stages import Array

_KEYS_PER_CHUNK = 4096  # a chunk of keys stays in the CPU cache for all tokens


class Ranking(NamedTuple):
    """Each token scores its first `visible_counts` `keys` [N, D] with `q` [tokens, H, D] and `weights` [tokens, H].

    `weight_error_scale` is the magnitude of each weight's rounding error per unit of relative error, which cancellation
    does not reduce. If `allowed_entries` is set, each token may select only its entries in it. If `block_size` is set,
    tokens select blocks of that many entries, each scored by its maximum, and must select the newest block.
    """

    visible_counts: Array
    top_k: int
    q: Array
    weights: Array
    keys: Array
    weight_error_scale: Array
    allowed_entries: Sequence[Array] | None = None
    block_size: int | None = None

    @property
    def choice_counts(self) -> Array:
        """The number of entries or blocks that each token can select from."""
        if self.allowed_entries is not None:
            return np.array([len(entries) for entries in self.allowed_entries])
        return -(-self.visible_counts // (self.block_size or 1))

    def is_valid_selection(self, token_index: int, indices: Array) -> bool:
        """Return whether the token at `token_index` may select `indices`, regardless of their scores."""
        if self.allowed_entries is not None:
            return bool(np.isin(indices, self.allowed_entries[token_index]).all())
        choice_count = -(-self.visible_counts[token_index] // (self.block_size or 1))
        if self.block_size and choice_count:
            return bool(
                len(indices) and indices[0] >= 0 and (np.diff(indices) > 0).all() and indices[-1] == choice_count - 1
            )
        return bool(((indices >= 0) & (indices < choice_count)).all())

    def compute_scores(self, token_indices: Array) -> list[Array]:
        """Return the scores of the visible keys or blocks for each of `token_indices`."""
        scores = np.empty((len(token_indices), len(self.keys)))
        for start in range(0, len(self.keys), _KEYS_PER_CHUNK):
            chunk = slice(start, start + _KEYS_PER_CHUNK)
            for row, token_index in zip(scores, token_indices, strict=True):
                dot_products = self.q[token_index] @ self.keys[chunk].T
                row[chunk] = self.weights[token_index] @ np.maximum(dot_products, 0, out=dot_products)
        return [
            self._get_choice_scores(token_index, row[: self.visible_counts[token_index]])
            for row, token_index in zip(scores, token_indices, strict=True)
        ]

    def _get_choice_scores(self, token_index: int, scores: Array) -> Array:
        if self.allowed_entries is not None:
            masked_scores = np.full(len(scores), -np.inf)
            masked_scores[self.allowed_entries[token_index]] = scores[self.allowed_entries[token_index]]
            return masked_scores
        if self.block_size and len(scores):
            scores = np.maximum.reduceat(scores, np.arange(0, len(scores), self.block_size))
            scores[-1] = np.inf
        return scores

    def select_best_indices(self, scores: Array) -> Array:
        """Return the top-k indices of `scores`. Ties go to the lower index. Block indices are in ascending order."""
        indices = np.argsort(-scores, kind="stable")[: min(self.top_k, np.sum(scores > -np.inf))]
        return np.sort(indices) if self.block_size else indices


class SelectionResult(NamedTuple):
    """`values` [tokens, slots] holds each token's entry indices, and -1 in unused slots."""

    positions: Array
    values: Array
    ranking: Ranking

    def get_valid_entries(self) -> list[Array]:
        return [
            row[(row >= 0) & (row < count)] for row, count in zip(self.values, self.ranking.visible_counts, strict=True)
        ]


def resolve_selection(positions: Array, ranking: Ranking, override: Array | None) -> SelectionResult:
    if override is not None:
        return SelectionResult(positions, override, ranking)
    values = np.full((len(positions), ranking.top_k), -1)
    for row, scores in zip(values, ranking.compute_scores(np.arange(len(positions))), strict=True):
        indices = ranking.select_best_indices(scores)
        row[: len(indices)] = indices
    return SelectionResult(positions, values, ranking)

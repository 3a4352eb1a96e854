"""Samples one token from its scores."""

from typing import NamedTuple

import numpy as np

from ..format.stages import Array


class Draw(NamedTuple):
    """Determines a token from its logits. A `temperature` of 0 is greedy, and `uniform` is random in [0, 1)."""

    temperature: float
    top_p: float
    uniform: float


def sample_token(logits: Array, draw: Draw, top_k: int = 0, min_p: float = 0) -> int:
    """The filters apply in transformers' order: top-k, which keeps ties, then top-p, and then min-p."""
    if not draw.temperature:
        return int(logits.argmax())
    if 0 < top_k < len(logits):
        token_ids = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        return int(token_ids[sample_token(logits[token_ids], draw, 0, min_p)])
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / draw.temperature)
    token_ids = select_nucleus(weights, draw.top_p) if draw.top_p < 1 else np.arange(len(weights))
    if min_p:
        token_ids = token_ids[weights[token_ids] >= min_p]
    cumulative_weights = np.cumsum(weights[token_ids])
    return int(token_ids[np.searchsorted(cumulative_weights, draw.uniform * cumulative_weights[-1], "right")])


def select_nucleus(weights: Array, top_p: float) -> Array:
    """Return the smallest set of token ids with `top_p` of the total weight. Negligible weights are not sorted."""
    total_weight = weights.sum()
    candidate_ids = np.flatnonzero(weights >= (1 - top_p) * total_weight / len(weights))
    sorted_ids = candidate_ids[np.argsort(-weights[candidate_ids], kind="stable")]
    return sorted_ids[: np.searchsorted(np.cumsum(weights[sorted_ids]), top_p * total_weight) + 1]

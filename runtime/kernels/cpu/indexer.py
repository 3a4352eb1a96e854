"""Scores and selects entries, as `graphs.v4.indexer.Indexer` does."""

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .head_blocks import BLOCK_HEADS, KEY_TILE, add_index_scores
from .int16_logits import multiply_quantized, quantize_queries, quantize_vector
from .thread_pool import Pool, parallel
from .vectors import rotate_pairs, select_top_indices

_TASK_KEYS = 32 * KEY_TILE  # stay in the second-level cache for all the tokens and heads of a task
_BATCH_TOKENS = 16  # scored together, which bounds the scores' memory


@jit
def select_entries(
    pool: Pool,
    q: Array,
    head_weights: Array,
    rotations: Array,
    keys: Array,
    slots: Array,
    visible_counts: Array,
    selected: Array,
) -> None:
    """Fill the row of `selected` [tokens, top-k] of each token that sees more than top-k of its slot's `keys`.

    `q` is [tokens, heads x width], and `head_weights` [tokens, heads].
    """
    block_count = -(-head_weights.shape[1] // BLOCK_HEADS)
    for start in range(0, len(q), _BATCH_TOKENS):
        stop = min(start + _BATCH_TOKENS, len(q))
        queries = np.zeros((stop - start, block_count, keys.shape[2] // 2, BLOCK_HEADS), np.int32)
        weights, counts = np.zeros((stop - start, block_count * BLOCK_HEADS), np.float32), visible_counts[start:stop]
        _prepare_queries(pool, stop - start, q[start:], head_weights[start:], rotations[start:], queries, weights)
        scores = np.zeros((stop - start, counts.max()), np.float32)
        _score_keys(pool, -(-scores.shape[1] // _TASK_KEYS), queries, weights, keys, slots[start:], counts, scores)
        _select_token_entries(pool, stop - start, scores, counts, selected[start:])


@parallel
def _prepare_queries(
    token: int, q: Array, head_weights: Array, rotations: Array, queries: Array, padded_weights: Array
) -> None:
    """A query's scale is positive, so it commutes with the ReLU and is folded into its head's weight."""
    heads = q[token].reshape(head_weights.shape[1], -1)
    for head in range(len(heads)):
        rotate_pairs(heads[head], rotations[token], 1)
    for block in range(queries.shape[1]):
        start = block * BLOCK_HEADS
        quantize_queries(heads[start : start + BLOCK_HEADS], queries[token, block], padded_weights[token][start:])
    for head in range(len(heads)):
        padded_weights[token, head] *= head_weights[token, head]


@parallel
def _score_keys(
    task: int, queries: Array, weights: Array, keys: Array, slots: Array, visible_counts: Array, scores: Array
) -> None:
    first_key, quantized_count = task * _TASK_KEYS, 0
    quantized_keys, key_scales = np.empty((_TASK_KEYS, keys.shape[2]), np.int16), np.empty(_TASK_KEYS, np.float32)
    logits = np.empty((_TASK_KEYS, BLOCK_HEADS), np.float32)
    for token in range(len(scores)):
        key_count, token_scores = min(visible_counts[token] - first_key, _TASK_KEYS), scores[token][first_key:]
        if token and slots[token] != slots[token - 1]:
            quantized_count = 0
        for index in range(quantized_count, key_count):
            key_scales[index] = quantize_vector(keys[slots[token], first_key + index], quantized_keys[index])
        quantized_count = max(key_count, 0)
        for block in range(queries.shape[1]):
            multiply_quantized(queries[token, block], queries.shape[2], quantized_keys, key_count, logits)
            add_index_scores(logits, key_count, weights[token][block * BLOCK_HEADS :], token_scores)
        for index in range(key_count):
            token_scores[index] *= key_scales[index]


@parallel
def _select_token_entries(token: int, scores: Array, visible_counts: Array, selected: Array) -> None:
    if visible_counts[token] > selected.shape[1]:
        select_top_indices(scores[token][: visible_counts[token]], selected[token])

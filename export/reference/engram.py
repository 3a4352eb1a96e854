"""DeepSeek-V4.1's Engram: the rows that a sequence selects, in Python's integers, and the gates."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ...graphs.decoder.config import EngramConfig
from ...runtime.format.stages import Array
from .decoder import Weights, compute_sigmoid, create_token_results, resolve_input, update_residual_streams
from .formulas import compute_rms_norm
from .results import Arrays, Past, Results


def list_row_indices(
    keys: Sequence[int], pad_key: int, multipliers: Sequence[int], moduli: Sequence[int]
) -> list[list[int]]:
    """Return the rows of each token of a whole sequence, whose mapped tokens are `keys`."""
    head_count, row_indices = len(moduli) // (len(multipliers) - 1), []
    for position in range(len(keys)):
        products = [(keys[position - k] if k <= position else pad_key) * m for k, m in enumerate(multipliers)]
        hashes = [functools.reduce(operator.xor, products[: 2 + column // head_count]) for column in range(len(moduli))]
        row_indices.append([value % moduli[column] + sum(moduli[:column]) for column, value in enumerate(hashes)])
    return row_indices


def compute_engram(config: EngramConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    streams, eps = update_residual_streams(inputs), config.streams.rms_norm_eps
    token_count, stream_count, width = streams.shape
    rows, results = resolve_input(weights["wkv.weight"], "wkv", inputs["rows"].astype(np.float64), overrides)
    blocks = weights["wkv.weight"].multiply_inputs(rows).reshape(token_count, stream_count + 1, width)
    queries = compute_rms_norm(streams, eps) * weights["q_weight"].read_all()
    scores = (queries * compute_rms_norm(blocks[:, :-1], eps) * weights["k_weight"].read_all()).sum(2) / np.sqrt(width)
    mixing_matrix: Array = inputs["mixing"].astype(np.float64)
    mixing_matrix[:, :stream_count] = np.eye(stream_count)
    mixing_matrix[:, stream_count] = compute_sigmoid(np.where(scores < 0, -1, 1) * np.sqrt(np.abs(scores).clip(1e-6)))
    return results | create_token_results(next_streams=streams, next_mixing=mixing_matrix, output=blocks[:, -1])

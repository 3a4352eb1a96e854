"""Changes the logits before a token is chosen, by a checkpoint's `GenerationConfig` and by a request's options."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..format.generation_config import GenerationConfig
from ..format.stages import Array
from .sampling_params import SamplingParams


def process_logits(
    config: GenerationConfig, logits: Array, history: Array, position: int, new_token_count: int, eos_ids: list[int]
) -> Array:
    """Return the scores of the token at `position`, after `history`. The fields apply in transformers' order."""
    scores = logits.copy()
    for sequence, bias in config.sequence_bias:
        scores[sequence[-1]] += bias * _ends_with(history, sequence[:-1])
    if (penalty := config.repetition_penalty) != 1:
        repeated = scores[history]
        scores[history] = np.where(repeated < 0, repeated * penalty, repeated / penalty)

    banned = [*config.suppress_tokens, *(config.begin_suppress_tokens if new_token_count == 0 else ())]
    for *prefix, last_id in config.bad_words_ids:
        if (prefix or last_id not in eos_ids) and _ends_with(history, prefix):
            banned.append(last_id)
    if 0 < config.no_repeat_ngram_size <= len(history):
        ngrams = sliding_window_view(history, config.no_repeat_ngram_size)
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
    if position < config.min_length if config.min_new_tokens is None else new_token_count < config.min_new_tokens:
        banned += eos_ids
    scores[banned] = -np.inf
    return scores


def apply_request_penalties(params: SamplingParams, scores: Array, reply_ids: Array) -> None:
    """Add the logit bias to `scores`, and subtract the penalties for the tokens that the reply already has."""
    scores[list(params.logit_bias)] += list(params.logit_bias.values())
    if params.presence_penalty or params.frequency_penalty:
        token_ids, counts = np.unique(reply_ids, return_counts=True)
        scores[token_ids] -= params.presence_penalty + params.frequency_penalty * counts


def find_fields_using_history(config: GenerationConfig) -> list[str]:
    """Return the names of the fields of `config` whose effect depends on earlier token ids."""
    uses_history = {
        "repetition_penalty": config.repetition_penalty != 1,
        "no_repeat_ngram_size": config.no_repeat_ngram_size > 0,
        "sequence_bias": any(len(sequence) > 1 for sequence, _ in config.sequence_bias),
        "bad_words_ids": any(len(sequence) > 1 for sequence in config.bad_words_ids),
    }
    return [name for name, is_used in uses_history.items() if is_used]


def _ends_with(token_ids: Array, suffix: Sequence[int]) -> bool:
    return not suffix or token_ids[-len(suffix) :].tolist() == suffix

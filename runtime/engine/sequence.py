"""One reply in progress. Only the thread that runs a step changes it, and any thread may read its results."""

from collections.abc import Iterable

import numpy as np

from ..decoder.drafting import Proposer
from ..format.stages import Array
from ..text.sampler import Sampler
from ..text.sampling_params import SamplingParams
from .outputs import FinishReason, TokenLogprobs, compute_logprobs
from .prefix_cache import Segment, encode_key


class Sequence:
    """The next turn of a chat is expected to begin with the first `stable_length` tokens of `prompt_ids`.

    A reader that reads `finish_reason` first, and then `token_ids`, finds log-probabilities for all of those ids.
    """

    def __init__(
        self, prompt_ids: Array, params: SamplingParams, sampler: Sampler, max_tokens: int, stable_length: int
    ) -> None:
        self.prompt_ids, self.prompt_length, self.prompt_key = prompt_ids, len(prompt_ids), encode_key(prompt_ids)
        self.params, self.sampler, self.max_tokens, self.stable_length = params, sampler, max_tokens, stable_length
        self.token_ids, self.logprobs = sampler.token_ids, list[TokenLogprobs]()
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None
        self.proposer: Proposer | None = None  # if the engine drafts
        self.slot = -1  # until it is admitted
        self.position = self.cached_token_count = 0
        self.scheduled_position = 0  # the end of its prompt's latest step, which may be in flight
        self.save_positions: list[int] = []  # ascending positions in the prompt at which to cache the state
        self.min_save_position = 1  # an earlier state may lack tokens that skipped the last layers
        self.segment: Segment | None = None  # the cache entries that the prefix cache has of this sequence
        self.samples_on_device = sampler.supports_device and params.logprobs is None and params.prompt_logprobs is None

    def get_input_ids(self, count: int) -> list[int]:
        if self.position < self.prompt_length:
            return self.prompt_ids[self.position : self.position + count].tolist()
        return self.token_ids[-1:]

    def get_state_ids(self) -> Array:
        """Return the ids that the slot's state has seen."""
        return np.concatenate([self.prompt_ids, np.array(self.token_ids, np.int32)])[: self.position]

    def count_unobserved_tokens(self) -> int:
        """Return how many more tokens run before this sequence's logits or its state are used."""
        if self.params.prompt_logprobs is not None:
            return 0
        return (self.save_positions[0] if self.save_positions else self.prompt_length) - self.position

    def count_logit_rows(self, token_count: int) -> int:
        """Return how many of a step's last tokens need logits, if it has `token_count` tokens of this sequence."""
        if self.params.prompt_logprobs is not None:
            return token_count
        return int(self.position + token_count >= self.prompt_length)

    def process_logits(self, logits: Array, draft_ids: list[int]) -> None:
        """Take the `logits` of the last tokens before `position` and of `draft_ids`. Sample after the prompt."""
        if self.params.prompt_logprobs is not None and not self.token_ids:
            next_ids = self.prompt_ids[self.position - len(logits) + 1 :][: len(logits)].tolist()
            self.prompt_logprobs += [
                compute_logprobs(row, token_id, self.params.prompt_logprobs)
                for row, token_id in zip(logits, next_ids, strict=False)
            ]
        if self.position >= self.prompt_length:
            self.accept_sampled_ids(map(self._choose_token, logits[-1 - len(draft_ids) :]), draft_ids)

    def _choose_token(self, logits: Array) -> int:
        token_id = self.sampler.choose_token(logits)
        if self.params.logprobs is not None:
            self.logprobs.append(compute_logprobs(logits, token_id, self.params.logprobs))
        return token_id

    def accept_sampled_ids(self, sampled_ids: Iterable[int], draft_ids: list[int]) -> None:
        """Append `sampled_ids` up to the first that differs from `draft_ids`, and advance past the accepted draft."""
        for index, token_id in enumerate(sampled_ids):
            if self.max_tokens:
                self.sampler.accept_token(token_id)
            if self.proposer:
                self.proposer.append_token(token_id)
            if self.sampler.is_stopped or len(self.token_ids) == self.max_tokens:
                self.finish_reason = "stop" if self.sampler.is_stopped else "length"
            if self.finish_reason or draft_ids[index : index + 1] != [token_id]:
                return
            self.position += 1

    def fail(self, error: Exception) -> None:
        if self.finish_reason is None:
            self.error, self.finish_reason = error, "error"

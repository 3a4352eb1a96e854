"""What an `Engine` returns for a request."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..format.stages import Array

type FinishReason = Literal["stop", "length", "cancelled", "error"]


class TokenLogprobs(NamedTuple):
    """The model's log-probability of `token_id`, and in `top` those of the likeliest ids, in descending order."""

    token_id: int
    logprob: float
    top: dict[int, float]


def compute_logprobs(logits: Array, token_id: int, top_count: int) -> TokenLogprobs:
    shifted = logits - logits.max()
    log_total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top_count = min(top_count, len(logits))
    top_ids = np.argpartition(shifted, -top_count)[-top_count:].tolist() if top_count else []
    top = {index: float(shifted[index]) - log_total for index in sorted(top_ids, key=lambda x: (-shifted[x], x))}
    return TokenLogprobs(token_id, float(shifted[token_id]) - log_total, top)


@dataclass(slots=True)
class CompletionOutput:
    """One reply, or in a stream its next part. `token_ids` include a final stop token, and `text` does not."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    error: Exception | None = None


@dataclass(slots=True)
class RequestOutput:
    """`outputs` has an entry for each of the `n` replies. The properties are those of the first.

    `prompt_logprobs` begin with the prompt's second token. `cached_token_count` tokens of it were not computed again.
    """

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs] | None = None
    cached_token_count: int = 0

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[TokenLogprobs] | None:
        return self.outputs[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason

    @property
    def error(self) -> Exception | None:
        return self.outputs[0].error

"""Chooses the tokens of a reply, and detects its end. `Model` and `Engine` both use this."""

from collections.abc import Callable

import msgspec
import numpy as np

from ..errors import InputError
from ..format.generation_config import GenerationConfig
from ..format.stages import Array
from .constraint import Constraint
from .logits_processing import apply_request_penalties, process_logits
from .sampling import Draw, sample_token
from .sampling_params import SamplingParams
from .tokenizer import Tokenizer

_UNIFORM_BLOCK_SIZE = 64


class SamplerFactory:
    """Checks `params` against a model, and compiles their constraint. A `temperature` of None is greedy.

    `get_tokenizer` is called only for stop strings and constraints.
    """

    def __init__(
        self,
        params: SamplingParams,
        config: GenerationConfig,
        vocab_size: int,
        eos_ids: list[int],
        get_tokenizer: Callable[[], Tokenizer],
    ) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            if (max_id := max(getattr(params, name), default=0)) >= vocab_size:
                raise InputError(
                    f"token id {max_id} in {name} is out of range: the vocabulary has 0 to {vocab_size - 1}"
                )
        if params.repetition_penalty is not None:
            config = msgspec.structs.replace(config, repetition_penalty=params.repetition_penalty)
        self.params, self.config, self.eos_ids = params, config, eos_ids
        self.stop_ids = frozenset([*params.stop_token_ids, *(() if params.ignore_eos else eos_ids)])
        self.tokenizer = get_tokenizer() if params.stop else None
        self.constraint = Constraint.compile(params, get_tokenizer()) if params.is_constrained else None
        self.changes_logits = config.changes_logits or any(
            (params.logit_bias, params.presence_penalty, params.frequency_penalty, params.is_constrained)
        )


class Sampler:
    """`index` selects one of the seed's random streams, so a reply does not depend on the others in its batch.

    `history` has the last ids before `position`. The reply began at `reply_start`, which may be earlier.
    """

    def __init__(self, factory: SamplerFactory, index: int, history: Array, position: int, reply_start: int) -> None:
        params, self._factory = factory.params, factory
        self._history, self._position, self._reply_start = history, position, reply_start
        self._temperature, self._top_p = float(params.temperature or 0), float(params.top_p or 1)
        self._top_k, self._min_p = max(params.top_k or 0, 0), params.min_p or 0
        self._generator = np.random.default_rng(np.random.SeedSequence(params.seed, spawn_key=(index,)))
        self._constraint = factory.constraint and factory.constraint.copy()
        self._text_stream = factory.tokenizer and factory.tokenizer.create_stream(params.stop)
        self.token_ids: list[int] = []
        self._uniforms: list[float] = []
        self.stop_ids, self.is_stopped = factory.stop_ids, False
        has_filters = self._temperature > 0 and (self._top_k > 0 or self._min_p > 0)
        self.supports_device = not (factory.changes_logits or has_filters)

    def create_draw(self, offset: int = 0) -> Draw:
        """Return the draw for the token `offset` after the next. With `supports_device`, only logits are missing.

        Each token of the reply has one random number, however often it is sampled.
        """
        while self._temperature and len(self._uniforms) <= len(self.token_ids) + offset:
            self._uniforms += self._generator.random(_UNIFORM_BLOCK_SIZE).tolist()
        return Draw(self._temperature, self._top_p, self._temperature and self._uniforms[len(self.token_ids) + offset])

    def choose_token(self, logits: Array) -> int:
        scores = self._compute_scores(logits) if self._factory.changes_logits else logits
        return sample_token(scores, self.create_draw(), self._top_k, self._min_p)

    def _compute_scores(self, logits: Array) -> Array:
        factory, position = self._factory, self._position + len(self.token_ids)
        history = np.concatenate([self._history, np.array(self.token_ids, np.int32)])
        reply_length = position - self._reply_start
        scores = process_logits(factory.config, logits, history, position, reply_length, factory.eos_ids)
        apply_request_penalties(factory.params, scores, history[max(len(history) - reply_length, 0) :])
        if self._constraint:
            self._constraint.mask_scores(scores)
        if scores.max() == -np.inf:
            raise InputError(f"the export's generation config bans every token allowed at position {position}")
        return scores

    def accept_token(self, token_id: int) -> None:
        """Append `token_id` to the reply, and set `is_stopped` if it is a stop token or completes a stop string."""
        self.token_ids.append(token_id)
        if token_id in self.stop_ids:
            self.is_stopped = True
            return
        if self._constraint:
            self._constraint.accept_token(token_id)
        if self._text_stream:
            self._text_stream.append_token(token_id)
            self.is_stopped = self._text_stream.is_stopped

"""The options that determine how one reply is sampled, and where it ends."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError
from ..format.generation_config import GenerationConfig
from ..format.options import MAX_CONTEXT, validate_integer

MAX_COMPLETION_COUNT = 16
MAX_STOP_COUNT, MAX_STOP_LENGTH = 16, 256
MAX_TOP_LOGPROBS = 20
_MAX_TOKEN_ID = 2**31 - 1
_INTEGER_RANGES = {
    "max_tokens": (0, MAX_CONTEXT),
    "top_k": (-1, _MAX_TOKEN_ID),
    "seed": (0, 2**64),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}
_PENALTY_LIMIT, _BIAS_LIMIT = 2, 100  # as in OpenAI's API


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """An `Engine` takes a sampling field that is None from the checkpoint's generation config.

    `logprobs` and `prompt_logprobs` are the number of alternatives to report for each token. `json_schema` or `regex`
    constrains the reply, or with `constraint_start_id` the part of it after that token.
    """

    max_tokens: int | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    constraint_start_id: int | None = None
    detokenize: bool = True

    def __post_init__(self) -> None:
        self._validate_numbers()
        normalized_fields = {
            name: validate_integer(name, value, *limits)
            for name, limits in _INTEGER_RANGES.items()
            if (value := getattr(self, name)) is not None
        }
        for name, value in (normalized_fields | self._normalize_collections()).items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "n", validate_integer("n", self.n, 1, MAX_COMPLETION_COUNT))
        if self.json_schema is not None and self.regex is not None:
            raise InputError("json_schema and regex are both set: give only one")
        if self.is_constrained and self.ignore_eos:
            raise InputError("a reply with a json_schema or a regex ends at EOS, so EOS cannot be ignored")

    def _validate_numbers(self) -> None:
        if self.temperature is not None and not (_is_real(self.temperature) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature must be a finite number >= 0, got {self.temperature!r}")
        if self.top_p is not None and not (_is_real(self.top_p) and 0 < self.top_p <= 1):
            raise InputError(f"top-p must be above 0 and at most 1, got {self.top_p!r}")
        if self.min_p is not None:
            _validate_range("min_p", self.min_p, 0, 1)
        if self.repetition_penalty is not None:
            _validate_range("repetition_penalty", self.repetition_penalty, 1 / _BIAS_LIMIT, _BIAS_LIMIT)
        for name in ("presence_penalty", "frequency_penalty"):
            _validate_range(name, getattr(self, name), -_PENALTY_LIMIT, _PENALTY_LIMIT)

    def _normalize_collections(self) -> dict[str, Any]:
        """Return copies, so that a caller's later changes do not reach a running request."""
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or len(stop) > MAX_STOP_COUNT:
            raise InputError(f"stop must be a string, or a list of at most {MAX_STOP_COUNT} strings")
        for index, text in enumerate(stop):
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise InputError(f"stop[{index}] must be a string of 1 to {MAX_STOP_LENGTH} characters")
        if not isinstance(self.logit_bias, Mapping) or not isinstance(self.stop_token_ids, Sequence):
            raise InputError("logit_bias must map token ids to numbers, and stop_token_ids must be a list of token ids")
        for token_id, bias in self.logit_bias.items():
            _validate_range(f"logit_bias[{token_id!r}]", bias, -_BIAS_LIMIT, _BIAS_LIMIT)
        return {
            "stop": tuple(stop),
            "stop_token_ids": tuple(_validate_id("stop_token_ids", token_id) for token_id in self.stop_token_ids),
            "logit_bias": {_validate_id("logit_bias", key): float(bias) for key, bias in self.logit_bias.items()},
        }

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def apply_defaults(self, config: GenerationConfig) -> SamplingParams:
        """Return a copy with the sampling fields of `config`. The temperature is 1 unless either sets it."""
        temperature = 1.0 if config.temperature is None else config.temperature
        defaults: dict[str, Any] = {name: getattr(config, name) for name in ("top_p", "top_k", "min_p")}
        defaults["temperature"] = 0.0 if config.do_sample is False else temperature
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _validate_range(name: str, value: Any, minimum: float, maximum: float) -> None:
    if not (_is_real(value) and minimum <= value <= maximum):
        raise InputError(f"{name} must be a number from {minimum:g} to {maximum:g}, got {value!r}")


def _validate_id(name: str, token_id: Any) -> int:
    return validate_integer(f"a token id in {name}", token_id, 0, _MAX_TOKEN_ID)

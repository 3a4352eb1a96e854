"""Constrains a reply to a JSON schema or a regular expression, through llguidance."""

import importlib
import json
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, ProviderError
from ..format.stages import Array
from .sampling_params import SamplingParams

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**16
# With free whitespace, a model can emit it until its token limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_ERROR_CHARACTERS = 300


def import_llguidance() -> ModuleType:
    try:
        return importlib.import_module("llguidance")
    except ImportError:
        raise ProviderError("json_schema and regex require llguidance: run pip install llguidance") from None


class Constraint:
    """Until the reply has had the token `start_id`, if that is not None, it may have any token except `eos_ids`."""

    def __init__(self, matcher: Any, start_id: int | None, eos_ids: list[int]) -> None:
        self._matcher, self._start_id, self._eos_ids = matcher, start_id, eos_ids

    @staticmethod
    def compile(params: SamplingParams, tokenizer: Tokenizer) -> Constraint:
        library, name = import_llguidance(), "json_schema" if params.regex is None else "regex"
        try:
            source = getattr(params, name)
            if len(text := source if isinstance(source, str) else json.dumps(source)) > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
            if name == "regex":
                grammar = library.LLMatcher.grammar_from_regex(text)
            else:
                grammar = library.LLMatcher.grammar_from_json_schema(text, defaults=_JSON_OPTIONS)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{name} is invalid: {error}") from None
        limits = library.LLParserLimits(verbose_errors=False)
        matcher = library.LLMatcher(tokenizer.grammar_tokenizer, grammar, log_level=0, limits=limits)
        _raise_if_failed(matcher, f"{name} is invalid")
        return Constraint(matcher, params.constraint_start_id, tokenizer.grammar_tokenizer.eos_tokens)

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._start_id, self._eos_ids)

    def mask_scores(self, scores: Array) -> None:
        """Set the score of each token that cannot come next to -inf."""
        if self._start_id is not None:
            scores[self._eos_ids] = -np.inf
            return
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _raise_if_failed(self._matcher, "the reply's constraint failed")
        np.putmask(scores, np.unpackbits(~bitmask, count=len(scores), bitorder="little").view(bool), -np.inf)

    def accept_token(self, token_id: int) -> None:
        if self._start_id is None:
            self._matcher.consume_token(token_id)  # the next mask reports a failure
        elif token_id == self._start_id:
            self._start_id = None


def _raise_if_failed(matcher: Any, context: str) -> None:
    if matcher.is_error():
        raise InputError(f"{context}: {matcher.get_error()[:_MAX_ERROR_CHARACTERS].strip()}")

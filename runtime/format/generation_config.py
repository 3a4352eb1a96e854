"""The fields of a checkpoint's generation_config.json that csaport applies."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ..errors import InputError

Count = Annotated[int, Meta(ge=0)]
TokenSequence = Annotated[list[Count], Meta(min_length=1)]

# These fields are only the defaults of a request's options.
_DEFAULT_FIELDS = ("max_length", "max_new_tokens", "do_sample", "temperature", "top_p", "top_k", "min_p")


class GenerationConfig(Struct, omit_defaults=True):
    """Each field has the name and the meaning that it has in transformers."""

    repetition_penalty: Annotated[float, Meta(gt=0, lt=1e30)] = 1.0
    no_repeat_ngram_size: Count = 0
    sequence_bias: list[tuple[TokenSequence, Annotated[float, Meta(gt=-1e30, lt=1e30)]]] = []
    bad_words_ids: list[TokenSequence] = []
    suppress_tokens: list[Count] = []
    begin_suppress_tokens: list[Count] = []
    min_length: Count = 0
    min_new_tokens: Count | None = None
    max_length: Count | None = None
    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, lt=1e30)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None

    @property
    def changes_logits(self) -> bool:
        return replace(self, **dict.fromkeys(_DEFAULT_FIELDS)) != GenerationConfig()

    def get_end_position(self, reply_start: int) -> int | None:
        """Return the position at which a reply ends by default, or None if the config has no limit."""
        if self.max_new_tokens is not None:
            return reply_start + self.max_new_tokens
        if self.max_length is not None and self.max_length <= reply_start:
            raise InputError(
                f"the prompt ends at position {reply_start}, and the checkpoint's max_length is {self.max_length}: "
                "set --max-new-tokens, max_new_tokens or max_tokens"
            )
        return self.max_length

    def iter_token_ids(self) -> Iterator[tuple[str, int]]:
        """Yield the field name and the value of each token id in the config."""
        sequences = {
            "sequence_bias": [sequence for sequence, _ in self.sequence_bias],
            "bad_words_ids": self.bad_words_ids,
            "suppress_tokens": [self.suppress_tokens],
            "begin_suppress_tokens": [self.begin_suppress_tokens],
        }
        return ((name, token_id) for name in sequences for sequence in sequences[name] for token_id in sequence)

"""What a `Model` records about a sequence in addition to its attention state. It is committed with the positions."""

from dataclasses import dataclass, field, replace
from typing import TypedDict

import numpy as np

from ..backends.gpu.tensors import DeviceTensor, Tensor
from ..format.stages import Array


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, eq=False)
class Conversation:
    """`token_ids` are the sequence's last tokens: all of them, unless it continues a state that was saved without any.

    `next_logits` predict the next token. `reply_start` is the position after the last prompt, or None if the caller
    supplied the last token through `run`. `messages` are the chat template's input for the tokens before
    `reply_start`, with chat markers escaped, or empty if those tokens did not all come from the template.
    """

    token_ids: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    next_logits: Tensor | None = None
    reply_start: int | None = None
    messages: tuple[Message, ...] = ()

    def __post_init__(self) -> None:
        for array in (self.token_ids, self.next_logits):
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # snapshots share them

    def append_tokens(self, token_ids: Array, next_logits: Tensor | None) -> Conversation:
        """Logits on the host are copied. Those on a GPU must never change."""
        all_ids = np.concatenate([self.token_ids, token_ids], dtype=np.int32)
        next_logits = next_logits.copy() if isinstance(next_logits, np.ndarray) else next_logits
        return replace(self, token_ids=all_ids, next_logits=next_logits)

    def move_to_host(self) -> Conversation:
        return (
            replace(self, next_logits=logits.numpy()) if isinstance(logits := self.next_logits, DeviceTensor) else self
        )

    def ends_with_any(self, token_ids: list[int]) -> bool:
        return len(self.token_ids) > 0 and int(self.token_ids[-1]) in token_ids

    def is_valid(self, position: int, vocab_size: int) -> bool:
        """Return whether this can describe a sequence of `position` tokens from a vocabulary of `vocab_size`."""
        token_ids, logits = self.token_ids, self.next_logits
        return (
            (token_ids.ndim, token_ids.dtype.name) == (1, "int32")
            and len(token_ids) <= position
            and bool(((token_ids >= 0) & (token_ids < vocab_size)).all())
            and (logits is None or (logits.shape, logits.dtype.name) == ((vocab_size,), "float32"))
            and 0 <= (self.reply_start or 0) <= position
        )


EMPTY_CONVERSATION = Conversation()

"""What a batch of sequences needs from their state, wherever its tensors are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

from ..format.stages import DTYPES, Array, Buffer
from .conversation import Conversation
from .journal import Journal

RowState = Mapping[str, Array]
"""One slot's filled state: [entries, width] by buffer name."""


class SlotStates(ABC):
    def __init__(self, buffers: Mapping[str, Buffer], slot_count: int) -> None:
        self.buffers, self._journal = buffers, Journal(slot_count)

    @property
    def positions(self) -> tuple[int, ...]:
        return self._journal.positions

    @property
    def conversations(self) -> tuple[Conversation, ...]:
        return self._journal.conversations

    def count_state_bytes(self, position: int) -> int:
        """Return the size of `read_state` for a slot at `position`."""
        return sum(
            x.count_filled_rows(position) * x.shape[-1] * DTYPES[x.dtype].itemsize for x in self.buffers.values()
        )

    def _add_to_positions(self, token_counts: Sequence[int]) -> list[int]:
        return [position + count for position, count in zip(self.positions, token_counts, strict=True)]

    @abstractmethod
    def replay_journal(self) -> None:
        """Undo a pass that was not committed, or complete a change that was."""

    @abstractmethod
    def begin_transaction(self, slots: Iterable[int]) -> AbstractContextManager[None]:
        """If the block raises, undo the passes that it has committed, which must have advanced only `slots`."""

    @abstractmethod
    def read_state(self, slot: int, start_position: int = 0) -> RowState:
        """Return a read-only copy of the last committed state, without the cache entries before `start_position`."""

    @abstractmethod
    def replace(self, states: Mapping[int, tuple[int, RowState]], conversations: Sequence[Conversation] = ()) -> None:
        """Atomically set the position, state and conversation of each slot in `states`. Omitted data becomes empty."""

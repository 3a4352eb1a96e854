"""Makes state updates atomic, even if a signal handler raises an exception during one.

An exception from a signal handler can be raised between any two instructions, also inside an `except` or `finally`
block. So nothing here relies on immediate cleanup. The journal always holds the actions that would make the buffers
consistent with its positions. Each action is idempotent, and the next user of the buffers replays them first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .conversation import EMPTY_CONVERSATION, Conversation

Action = Callable[[], None]


class _JournalRecord(NamedTuple):
    positions: tuple[int, ...]
    conversations: tuple[Conversation, ...]
    pending_actions: list[Action]


class Journal:
    def __init__(self, batch_size: int) -> None:
        self._record = _JournalRecord((0,) * batch_size, (EMPTY_CONVERSATION,) * batch_size, [])

    @property
    def positions(self) -> tuple[int, ...]:
        return self._record.positions

    @property
    def conversations(self) -> tuple[Conversation, ...]:
        return self._record.conversations

    def add_undo_action(self, action: Action) -> None:
        """Register `action` for rollback. Call this before making the change that `action` undoes."""
        self._record.pending_actions.append(action)

    def commit(
        self, positions: Sequence[int], completion_actions: Iterable[Action], conversations: Mapping[int, Conversation]
    ) -> None:
        """Replace the undo actions with `completion_actions` in one atomic assignment, and then run those.

        `conversations` has the rows whose conversation changes.
        """
        new_conversations = self.conversations
        if conversations:
            new_conversations = tuple(conversations.get(row, current) for row, current in enumerate(new_conversations))
        self._record = _JournalRecord(tuple(positions), new_conversations, list(completion_actions))
        self.replay_pending_actions()

    def replay_pending_actions(self) -> None:
        pending_actions = self._record.pending_actions
        while pending_actions:
            pending_actions[-1]()
            pending_actions.pop()

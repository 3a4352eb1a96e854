"""The state of all the stages of a stack: a slot for each sequence, and one commit for each forward pass."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from ..backends.base import Backend
from ..backends.gpu.tensors import Tensor, to_host
from ..backends.memory import clear_tensor, copy_tensor
from ..format.stages import DTYPES, Array, Buffer
from .conversation import EMPTY_CONVERSATION, Conversation
from .journal import Action
from .slots import RowState, SlotStates


class StateStore(SlotStates):
    """Axis 0 of each buffer is the slot. `owners` has the one of `backends` that holds each buffer.

    A step appends to a cache in place, where entries past the position are not yet valid. It writes recurrent state,
    which has the latest token last, to a second tensor, so that the step can be discarded.
    """

    def __init__(
        self, buffers: Mapping[str, Buffer], slot_count: int, backends: Sequence[Backend], owners: Mapping[str, Backend]
    ) -> None:
        super().__init__(buffers, slot_count)
        self._backends = backends
        self.current = {name: _allocate_buffer(owners[name], buffer) for name, buffer in buffers.items()}
        self.next = {
            name: self.current[name] if x.stride else _allocate_buffer(owners[name], x) for name, x in buffers.items()
        }
        self._recurrent_names = [name for name, buffer in buffers.items() if not buffer.stride]
        self._views: dict[tuple[str, range], tuple[Tensor, Tensor]] = {}
        self._commit_actions: list[Action] = []
        self._backups: dict[tuple[str, range], Tensor] = {}  # committed recurrent state that this pass has overwritten

    def replay_journal(self) -> None:
        for backend in self._backends:
            backend.check_process()
        self._journal.replay_pending_actions()
        self._commit_actions, self._backups = [], {}

    def begin_pass(self, token_counts: Sequence[int]) -> None:
        self.replay_journal()
        self._journal.add_undo_action(
            partial(self._truncate_caches, self.positions, self._add_to_positions(token_counts))
        )

    def advance_recurrent_state(self, names: Sequence[str], slots: range) -> None:
        """Make the last step's recurrent state the next step's input, in a way that can be undone."""
        for name in names:
            if (name, slots) not in self._backups:
                current, _ = self._get_views(name, slots)
                self._backups[name, slots] = backup = current.copy()
                self._journal.add_undo_action(partial(copy_tensor, current, backup))
        self.copy_next_state(names, slots)

    def defer_state_update(self, names: Sequence[str], slots: range) -> None:
        self.add_commit_action(partial(self.copy_next_state, names, slots))

    def append_recurrent_rows(self, name: str, slot: int, rows: Tensor) -> None:
        """Within a pass, append a step's `rows` [tokens, width] to a recurrent state that no stage updates."""
        current, updated = self.current[name][slot], self.next[name][slot]
        kept_count = max(current.shape[0] - rows.shape[0], 0)
        copy_tensor(updated[:kept_count], current[current.shape[0] - kept_count :])
        copy_tensor(updated[kept_count:], rows[rows.shape[0] + kept_count - current.shape[0] :])
        self.defer_state_update([name], range(slot, slot + 1))

    def add_commit_action(self, action: Action) -> None:
        """Run the idempotent `action` if this pass is committed."""
        self._commit_actions.append(action)

    def copy_next_state(self, names: Iterable[str], slots: range) -> None:
        for name in names:
            copy_tensor(*self._get_views(name, slots))

    def _get_views(self, name: str, slots: range) -> tuple[Tensor, Tensor]:
        """Return the current and next state of `slots`. Creating a view on a GPU takes longer than queuing its copy."""
        if (views := self._views.get((name, slots))) is None:
            index = slice(slots.start, slots.stop)
            views = self._views[name, slots] = self.current[name][index], self.next[name][index]
        return views

    def can_shorten_pass(self, token_count: int) -> bool:
        """Return whether every recurrent state still has all the tokens of a pass of `token_count`."""
        return all(token_count <= self.buffers[name].shape[-2] for name in self._recurrent_names)

    def shorten_pass(self, slot: int, token_count: int, kept_count: int, names: Iterable[str]) -> None:
        """Change the results of the uncommitted pass of `token_count` tokens to those of its first `kept_count`."""
        position = self.positions[slot]
        for name in names:
            if (buffer := self.buffers[name]).stride:
                self.clear(
                    name, slot, *(buffer.count_filled_rows(position + count) for count in (kept_count, token_count))
                )
                continue
            size, updated = buffer.shape[-2], self._get_entries(self.next[name], slot)
            kept_entries = updated[size - token_count : size - token_count + kept_count].copy()
            copy_tensor(updated[: size - kept_count], self._get_committed_entries(name, slot)[kept_count:])
            copy_tensor(updated[size - kept_count :], kept_entries)

    def commit(self, token_counts: Sequence[int], conversations: Mapping[int, Conversation] | None = None) -> None:
        actions, self._commit_actions = self._commit_actions, []
        self._journal.commit(self._add_to_positions(token_counts), actions, conversations or {})
        self._backups = {}

    def create_rollback(self, slots: Iterable[int]) -> Action:
        """Return an action that undoes the passes committed from now on, which must advance only `slots`."""
        self.replay_journal()
        positions, conversations = self.positions, dict(enumerate(self.conversations))
        tensors = [self.current[name][slot] for slot in slots for name in self._recurrent_names]
        restore_actions = [partial(copy_tensor, tensor, tensor.copy()) for tensor in tensors]

        def roll_back() -> None:
            self.replay_journal()
            truncate = partial(self._truncate_caches, positions, self.positions)
            self._journal.commit(positions, [truncate, *restore_actions], conversations)

        return roll_back

    @contextmanager
    def begin_transaction(self, slots: Iterable[int]) -> Iterator[None]:
        roll_back = self.create_rollback(slots)
        try:
            yield
        except BaseException:
            roll_back()
            raise

    def read_state(self, slot: int, start_position: int = 0) -> RowState:
        """This may also be called during a pass."""
        state = {}
        for name, buffer in self.buffers.items():
            start = buffer.count_filled_rows(start_position) if buffer.stride else 0
            entries = self._get_committed_entries(name, slot)[start : buffer.count_filled_rows(self.positions[slot])]
            state[name] = np.empty(entries.shape, DTYPES[buffer.dtype])
            copy_tensor(state[name], entries)
        for backend in self._backends:
            backend.synchronize()
        for array in state.values():
            array.flags.writeable = False
        return state

    def _get_committed_entries(self, name: str, slot: int) -> Tensor:
        for (backup_name, slots), backup in self._backups.items():
            if backup_name == name and slot in slots:
                return self._get_entries(backup, slot - slots.start)
        return self._get_entries(self.current[name], slot)

    def replace(self, states: Mapping[int, tuple[int, RowState]], conversations: Sequence[Conversation] = ()) -> None:
        self.replay_journal()
        positions, actions = list(self.positions), []
        for slot, (position, state) in states.items():
            actions.append(partial(self._replace_slot, slot, state, positions[slot]))
            positions[slot] = position
        conversations = conversations or [EMPTY_CONVERSATION] * len(states)
        self._journal.commit(positions, actions, dict(zip(states, conversations, strict=True)))

    def _replace_slot(self, slot: int, state: RowState, previous_position: int) -> None:
        for name, buffer in self.buffers.items():
            if name in state:
                self.write(name, slot, state[name])
            self.clear(name, slot, len(state.get(name, ())), buffer.count_filled_rows(previous_position))

    def _truncate_caches(self, positions: Sequence[int], end_positions: Sequence[int]) -> None:
        for name, buffer in self.buffers.items():
            for slot, (position, end_position) in enumerate(zip(positions, end_positions, strict=True)):
                self.clear(name, slot, buffer.count_filled_rows(position), buffer.count_filled_rows(end_position))

    def is_update_finite(self, name: str, slot: int, position: int, token_count: int) -> bool:
        """Return whether the entries are finite that the last `token_count` tokens, from `position`, have written."""
        buffer = self.buffers[name]
        stop = buffer.count_filled_rows(position + token_count)
        start = buffer.count_filled_rows(position) if buffer.stride else max(stop - token_count, 0)
        return start == stop or bool(np.isfinite(to_host(self._get_entries(self.next[name], slot)[start:stop])).all())

    def read(self, name: str, slot: int, start: int, stop: int) -> Array:
        """Return a copy of one slot's entries `start` to `stop`, as [entries, width] in the graph's dtype."""
        return to_host(self._get_entries(self.current[name], slot)[start:stop]).astype(DTYPES[self.buffers[name].dtype])

    def write(self, name: str, slot: int, entries: Array) -> None:
        copy_tensor(self._get_entries(self.current[name], slot)[: len(entries)], entries)

    def clear(self, name: str, slot: int, start: int, stop: int) -> None:
        if stop > start:
            clear_tensor(self._get_entries(self.current[name], slot)[start:stop])

    @staticmethod
    def _get_entries(tensor: Tensor, slot: int) -> Tensor:
        """A cache has an axis of size 1 between its slots and its entries."""
        return tensor[slot, 0] if tensor.ndim == 4 else tensor[slot]


def _allocate_buffer(backend: Backend, buffer: Buffer) -> Tensor:
    """Token ids are only read on the host."""
    return np.zeros(buffer.shape, np.int64) if buffer.dtype == "int64" else backend.allocate(buffer.shape, buffer.dtype)


def view_slots(tensor: Tensor, first_slot: int, shape: tuple[int, ...]) -> Tensor:
    """Return the state from `first_slot` on, in a port's `shape`. For one slot, that may have fewer cache entries."""
    start = first_slot * math.prod(tensor.shape[1:])
    return tensor.reshape((math.prod(tensor.shape),))[start : start + math.prod(shape)].reshape(shape)

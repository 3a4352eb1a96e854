"""The driver's view of a pipeline's state. It decides each change, and the workers apply it before their next task."""

import itertools
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ..format.stages import Buffer
from ..state.conversation import EMPTY_CONVERSATION, Conversation
from ..state.slots import RowState, SlotStates
from .cluster import WorkerGroup
from .worker import Command


class RemoteStore(SlotStates):
    """`buffer_names` has those of each worker. Slot s is a lane's slot `s // lane_count`."""

    def __init__(
        self,
        group: WorkerGroup,
        buffers: Mapping[str, Buffer],
        buffer_names: Sequence[Collection[str]],
        slot_count: int,
        lane_count: int,
    ) -> None:
        super().__init__({name: buffers[name] for names in buffer_names for name in names}, slot_count)
        self._group, self._buffer_names, self._lane_count = group, buffer_names, lane_count
        self._numbers, self._unsent_commands = itertools.count(1), [list[Command]() for _ in buffer_names]

    def replay_journal(self) -> None:
        self._journal.replay_pending_actions()

    def begin_transaction(self, slots: Iterable[int]) -> AbstractContextManager[None]:
        """A pipeline takes any call as one step."""
        return nullcontext()

    def send_task(self, worker_index: int, method: str, arguments: tuple[Any, ...], *references: Any) -> Any:
        """Call a worker's `method` with a message of `arguments`, and `references`. Return the result's reference."""
        self._group.raise_if_failed()
        self.replay_journal()
        commands = self._unsent_commands[worker_index]
        message = pickle.dumps((commands, arguments))
        reference = getattr(self._group.workers[worker_index], method).remote(message, *references)
        commands.clear()
        return reference

    def commit(
        self, token_counts: Sequence[int], kept_lengths: Mapping[int, int], conversations: Mapping[int, Conversation]
    ) -> None:
        """Commit a step of `token_counts` for each slot, which every worker has completed."""
        counts = [kept_lengths.get(slot, count) for slot, count in enumerate(token_counts)]
        shortened = {slot: count for slot, count in enumerate(counts) if count < token_counts[slot]}
        commands = [
            [Command(next(self._numbers), lane, "commit", (self._select_lane(shortened, lane),))]
            * len(self._buffer_names)
            for lane in range(self._lane_count)
            if any(token_counts[lane :: self._lane_count])
        ]
        self._journal.commit(self._add_to_positions(counts), [partial(self._queue_commands, commands)], conversations)

    def replace(self, states: Mapping[int, tuple[int, RowState]], conversations: Sequence[Conversation] = ()) -> None:
        self.replay_journal()
        commands = []
        for lane in sorted({slot % self._lane_count for slot in states}):
            number, own_states = next(self._numbers), self._select_lane(states, lane)
            commands.append(
                [Command(number, lane, "replace", (_select_buffers(own_states, x),)) for x in self._buffer_names]
            )
        positions = [states[slot][0] if slot in states else position for slot, position in enumerate(self.positions)]
        new_conversations = dict(zip(states, conversations or [EMPTY_CONVERSATION] * len(states), strict=True))
        self._journal.commit(positions, [partial(self._queue_commands, commands)], new_conversations)

    def read_state(self, slot: int, start_position: int = 0) -> RowState:
        lane_slot, lane = divmod(slot, self._lane_count)
        arguments = lane, "read_state", (lane_slot, start_position)
        states = self._group.wait_for_all(
            [self.send_task(x, "call_lane", arguments) for x in range(len(self._buffer_names))]
        )
        state = {name: array.copy() for x in states for name, array in x.items()}  # a view would pin Ray's object store
        for array in state.values():
            array.flags.writeable = False
        return state

    def _select_lane[T](self, values: Mapping[int, T], lane: int) -> dict[int, T]:
        return {slot // self._lane_count: x for slot, x in values.items() if slot % self._lane_count == lane}

    def _queue_commands(self, commands: Sequence[Sequence[Command]]) -> None:
        """Each entry of `commands` has one for each worker. A worker ignores a repetition."""
        for entry in commands if not self._group.failure else ():
            for unsent_commands, command in zip(self._unsent_commands, entry, strict=True):
                unsent_commands.append(command)


def _select_buffers(
    states: Mapping[int, tuple[int, RowState]], names: Collection[str]
) -> dict[int, tuple[int, RowState]]:
    return {slot: (position, {x: state[x] for x in names if x in state}) for slot, (position, state) in states.items()}

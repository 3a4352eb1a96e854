"""Keeps the states that sequences had at some positions, so that a prompt with the same start resumes from one.

A sliding window and a compressor's tail cannot be recovered from a later state, so a state serves only its exact
position. The caches only grow, so the states of one conversation share their entries.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..format.stages import Array
from ..state.slots import RowState, SlotStates

ID_BYTES = 4
_ARRAY_OVERHEAD_BYTES = 256  # for an array's Python object and its dictionary entry


def encode_key(token_ids: Array) -> bytes:
    return token_ids.astype(np.int32).tobytes()


@dataclass(eq=False, slots=True)
class Segment:
    """The cache entries that were filled from the `end_position` of `parent` to this one's."""

    parent: Segment | None
    end_position: int
    entries: RowState
    reference_count: int = 0  # of cached states, and of child segments that have a reference


class _CachedState(NamedTuple):
    segment: Segment
    recurrent_state: RowState


class PrefixCache:
    """Evicts the least recently used states beyond `max_bytes` of host memory. A key is from `encode_key`."""

    def __init__(self, store: SlotStates, max_bytes: int) -> None:
        self._store, self.max_bytes, self.used_bytes = store, max_bytes, 0
        self._states: OrderedDict[bytes, _CachedState] = OrderedDict()
        self._sorted_keys: list[bytes] = []

    def find_prefix(self, key: bytes) -> bytes:
        """Return the longest cached key that `key` starts with, or else an empty one."""
        while index := bisect.bisect_right(self._sorted_keys, key):
            if key.startswith(previous_key := self._sorted_keys[index - 1]):
                return previous_key
            key = key[: ID_BYTES * count_common_ids(key, previous_key)]
        return b""

    def count_shared_ids(self, key: bytes) -> int:
        """Return the length of the longest start that `key` has in common with a cached key, which is a neighbor."""
        index = bisect.bisect_right(self._sorted_keys, key)
        return max((count_common_ids(key, x) for x in self._sorted_keys[max(index - 1, 0) : index + 1]), default=0)

    def restore_state(self, key: bytes, slot: int) -> Segment:
        """Copy the state of the cached `key` into `slot`."""
        self._states.move_to_end(key)
        segment, recurrent_state = self._states[key]
        segments = list(_iter_ancestors(segment))[::-1]
        caches = {name: np.concatenate([x.entries[name] for x in segments]) for name in segment.entries}
        self._store.replace({slot: (segment.end_position, {**caches, **recurrent_state})})
        return segment

    def save_state(self, key: bytes, slot: int, parent: Segment | None) -> Segment | None:
        """Cache the state of `slot`, and return the `parent` for its next one. That has the entries saved so far."""
        if key in self._states:
            self._states.move_to_end(key)
            return self._states[key].segment
        position, buffers = self._store.positions[slot], self._store.buffers
        if self._store.count_state_bytes(position) > self.max_bytes:
            return parent
        state = self._store.read_state(slot, parent.end_position if parent else 0)
        segment = Segment(parent, position, {name: x for name, x in state.items() if buffers[name].stride})
        self._states[key] = _CachedState(segment, {name: x for name, x in state.items() if not buffers[name].stride})
        bisect.insort(self._sorted_keys, key)
        self._update_references(key, 1)
        while self.used_bytes > self.max_bytes:
            self.evict(next(iter(self._states)))
        return segment

    def evict(self, key: bytes) -> None:
        self._update_references(key, -1)
        del self._states[key], self._sorted_keys[bisect.bisect_left(self._sorted_keys, key)]

    def _update_references(self, key: bytes, change: int) -> None:
        """Count the memory of a state that is added, with a `change` of 1, or removed, with -1."""
        state = self._states[key]
        self.used_bytes += change * (len(key) + _count_bytes(state.recurrent_state))
        for segment in _iter_ancestors(state.segment):
            segment.reference_count += change
            if segment.reference_count > max(change, 0):
                break
            self.used_bytes += change * _count_bytes(segment.entries)


def count_common_ids(first_key: bytes, second_key: bytes) -> int:
    count = min(len(first_key), len(second_key)) // ID_BYTES
    is_different = np.frombuffer(first_key, np.int32, count) != np.frombuffer(second_key, np.int32, count)
    return int(is_different.argmax()) if is_different.any() else count


def _iter_ancestors(segment: Segment | None) -> Iterator[Segment]:
    while segment:
        yield segment
        segment = segment.parent


def _count_bytes(state: RowState) -> int:
    return sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in state.values())

"""The state of a batch of sequences, which `Session`, `Stack` and `Model` share: positions, resets and snapshots."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .errors import InputError
from .format.files import StrPath
from .format.manifest import Manifest
from .format.stages import Stage
from .locking import Lockable, synchronized
from .state.conversation import EMPTY_CONVERSATION
from .state.layout import SnapshotLayout
from .state.slots import SlotStates
from .state.snapshot import Snapshot, StageKey


class SequenceBatch[S: SlotStates](Lockable):
    def __init__(
        self,
        manifest: Manifest,
        stages: Sequence[Stage],
        store: S,
        on_device: bool,
        batch_size: int,
        max_context: int,
        other_stage_keys: Sequence[StageKey] = (),
    ) -> None:
        """`stages` own the state, and `other_stage_keys` identify any further weights that it depends on."""
        super().__init__()
        self._store, self._on_device = store, on_device
        self._layout = SnapshotLayout(stages, manifest.buffers, other_stage_keys)
        self._batch_size, self._max_context = batch_size, max_context
        self._is_at_model_limit = max_context >= manifest.max_exportable_context
        self._capacity_fix = "export with a larger --max-context"

    @property
    def positions(self) -> list[int]:
        """The number of tokens that each row has seen."""
        return list(self._store.positions[: self._batch_size])

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def max_context(self) -> int:
        return self._max_context

    @property
    def on_device(self) -> bool:
        """Whether the state is on a GPU, and `run` takes tensors that are there."""
        return self._on_device

    def _check_capacity(self, token_counts: Sequence[int]) -> None:
        for row, (position, count) in enumerate(zip(self._store.positions, token_counts, strict=False)):
            if position + count > self._max_context:
                raise InputError(
                    f"row {row} is at position {position}, and {count} more tokens would exceed the capacity "
                    f"of {self._max_context}: {self._suggest_capacity_fix(position)}"
                )

    def _suggest_capacity_fix(self, position: int) -> str:
        fix = "reset the row" if position else "shorten the input"
        if self._is_at_model_limit:
            return f"{fix}. That capacity is the model's own limit (max_position_embeddings)"
        return f"{fix}, or {self._capacity_fix}"

    def _discard_pass(self) -> None:
        """A subclass whose pass spans several calls ends it here."""

    def _has_active_pass(self) -> bool:
        return False

    @synchronized
    def reset(self, row: int | None = None) -> None:
        """Empty one row, or all, and release its memory. Other rows are unchanged."""
        self._discard_pass()
        self._store.replace(dict.fromkeys(self._select_rows(row), (0, {})))

    @synchronized
    def snapshot(self, row: int | None = None) -> Snapshot:
        """Return a copy of the filled state of one row, or of all, as of the last complete pass."""
        rows = self._select_rows(row)
        if not self._has_active_pass():
            self._store.replay_journal()
        snapshot = self._layout.create_snapshot([(self._store.positions[x], self._store.read_state(x)) for x in rows])
        conversations = tuple(self._store.conversations[index].move_to_host() for index in rows)
        has_conversations = any(conversation is not EMPTY_CONVERSATION for conversation in conversations)
        return replace(snapshot, conversations=conversations) if has_conversations else snapshot

    @synchronized
    def restore(self, snapshot: Snapshot, row: int | None = None) -> None:
        """Restore a snapshot of the same layers. With `row`, restore a one-row snapshot into that row."""
        self._discard_pass()
        rows = self._select_rows(row)
        states = dict(zip(rows, self._layout.extract_row_states(snapshot, len(rows), self._max_context), strict=True))
        self._check_snapshot(snapshot)
        self._store.replace(states, snapshot.conversations)

    def _check_snapshot(self, snapshot: Snapshot) -> None:
        """A subclass checks here what it adds to a snapshot."""

    def save_state(self, path: StrPath, row: int | None = None) -> None:
        """Write a snapshot to a safetensors file atomically."""
        self.snapshot(row).save(Path(path))

    def load_state(self, path: StrPath, row: int | None = None) -> None:
        self.restore(Snapshot.load(Path(path)), row)

    def _select_rows(self, row: int | None) -> Sequence[int]:
        if row is None:
            return range(self.batch_size)
        if not isinstance(row, int | np.integer) or not 0 <= row < self.batch_size:
            raise InputError(f"row must be an integer from 0 to {self.batch_size - 1}, got {row!r}")
        return [int(row)]

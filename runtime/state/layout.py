"""Maps state buffers to the tensor names of a snapshot, and validates a snapshot against them."""

from collections.abc import Mapping, Sequence

from ..errors import InputError
from ..format.draft import is_window_name
from ..format.ngrams import HISTORY_BUFFER
from ..format.stages import DTYPES, Buffer, Stage
from .slots import RowState
from .snapshot import Snapshot, StageKey


class SnapshotLayout:
    """A multi-stage snapshot keys each state by its buffer name, and a single-stage one by its input port name."""

    def __init__(
        self, stages: Sequence[Stage], buffers: Mapping[str, Buffer], extra_keys: Sequence[StageKey] = ()
    ) -> None:
        self._stage_keys = (*(StageKey(stage.layer, stage.shard, stage.identity) for stage in stages), *extra_keys)
        ports_by_buffer = {
            stage.bindings[state_pair.input]: state_pair.input
            for stage in stages
            for state_pair in stage.graphs[0].state
        }
        self._snapshot_names = {
            buffer: port if len(stages) == 1 else buffer for buffer, port in ports_by_buffer.items()
        }
        if extra_keys and HISTORY_BUFFER in buffers:  # only a whole model has it
            self._snapshot_names[HISTORY_BUFFER] = HISTORY_BUFFER
        self._buffers = buffers
        # They affect only drafts, and a state from an export without draft layers lacks them.
        self._optional_names = {name for name in buffers if extra_keys and is_window_name(name)}
        self._snapshot_names |= {name: name for name in self._optional_names}

    def create_snapshot(self, rows: Sequence[tuple[int, RowState]]) -> Snapshot:
        states = tuple({self._snapshot_names[buffer]: values for buffer, values in state.items()} for _, state in rows)
        return Snapshot(self._stage_keys, tuple(position for position, _ in rows), states)

    def extract_row_states(self, snapshot: Snapshot, row_count: int, capacity: int) -> list[tuple[int, RowState]]:
        """Return the position and state of each row of `snapshot`. Raise InputError if it is incompatible."""
        if not isinstance(snapshot, Snapshot):
            raise InputError(f"snapshot must be a Snapshot, as returned by snapshot(), got {type(snapshot).__name__}")
        if (actual_stages := _format_stage_keys(snapshot.stages)) != (
            expected_stages := _format_stage_keys(self._stage_keys)
        ):
            raise InputError(f"snapshot stage mismatch: the state is from {actual_stages}, expected {expected_stages}")
        if snapshot.stages != self._stage_keys:
            expected, actual = max(
                zip(self._stage_keys, snapshot.stages, strict=True), key=lambda keys: keys[0] != keys[1]
            )
            raise InputError(
                f"snapshot identity mismatch at layer={expected.layer}, shard={expected.shard}: expected "
                f"{expected.identity}, got {actual.identity}. The state was saved with other weights, or another "
                "config, dtype, rounding or shard count"
            )
        if len(snapshot.positions) != row_count:
            raise InputError(f"the snapshot has {len(snapshot.positions)} batch rows, expected {row_count}")
        for position, state in zip(snapshot.positions, snapshot.rows, strict=True):
            if not 0 <= position <= capacity:
                raise InputError(f"snapshot position {position} is out of range: this export's capacity is {capacity}")
            for buffer, name in self._snapshot_names.items():
                spec, array = self._buffers[buffer], state.get(name)
                shape = (spec.count_filled_rows(position), spec.shape[-1])
                if array is None and name in self._optional_names:
                    continue
                if array is None or array.shape != shape or array.dtype != DTYPES[spec.dtype]:
                    raise InputError(
                        f"the snapshot is corrupt: {name} must be {spec.dtype} {list(shape)}, "
                        f"got {'no tensor' if array is None else f'{array.dtype} {list(array.shape)}'}"
                    )
        states = (
            {x: state[name] for x, name in self._snapshot_names.items() if name in state} for state in snapshot.rows
        )
        return list(zip(snapshot.positions, states, strict=True))


def _format_stage_keys(keys: Sequence[StageKey]) -> str:
    return ", ".join(f"layer {key.layer} (shard {key.shard})" for key in keys)

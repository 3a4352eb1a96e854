"""A small model's decode step as one call of model.onnx, since passing between its stages would double its time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..backends.binding import BoundSession
from ..backends.cpu.backend import LOW_COST_SECONDS, CpuBackend
from ..backends.ort_library import CPU, create_ort_session, create_session_options
from ..errors import CorruptExportError
from ..format.costs import CPU as COSTS
from ..format.manifest import Manifest
from ..format.mapped import read_checked_file
from ..format.program import LOGITS
from ..format.stages import Array, Stage
from ..steps.runner import StageRunner
from .experts import Experts

MAX_WEIGHT_BYTES = 2**24  # the session copies all weights


def is_linkable(manifest: Manifest) -> bool:
    """Return whether the model is small, and has a model.onnx that verification covers and that updates all state."""
    options, stages = manifest.options, manifest.stages
    return (
        bool(manifest.decoder and manifest.decoder.model and not manifest.decoder.ngrams and not manifest.draft)
        and (options.dtype, options.tune) == ("fp32", "cpu")
        and not any(stage.uses_qmoe for stage in stages)
        and sum(stage.weights_bytes for stage in stages) <= MAX_WEIGHT_BYTES
    )


def open_linked_step(
    export_directory: Path, manifest: Manifest, runners: Sequence[StageRunner], experts: Mapping[int, Experts]
) -> LinkedStep | None:
    if is_linkable(manifest) and type(runners[0].backend) is CpuBackend and len(runners) == len(manifest.stages):
        with suppress(CorruptExportError):  # the stages need no model.onnx, and report an expert when it is used
            return LinkedStep(export_directory, manifest, runners, experts)
    return None


class LinkedStep:
    """Runs on the store of `runners`, in one thread, up to the context at which attention gains from more."""

    def __init__(
        self, export_directory: Path, manifest: Manifest, runners: Sequence[StageRunner], experts: Mapping[int, Experts]
    ) -> None:
        assert manifest.decoder and manifest.decoder.model
        self._state, self._vocab_size = manifest.decoder.model.state, manifest.decoder.vocabulary
        self._store, self._recurrent_names = runners[0].store, [x.buffer for x in self._state if not x.stride]
        self._max_context = min(map(_find_max_low_cost_context, manifest.layers))
        self._slots, self._tensors = range(0), dict[str, Array]()  # of the last step

        contents = {x.stage.weights.path: x.files.weights for x in runners if x.stage.weights}
        for stage in (runner.stage for runner in runners):
            if stage.records:
                contents[stage.records.path] = experts[stage.layer].file.read_verified_bytes()
        options = create_session_options(manifest.session_options, 1)
        options.add_external_initializers_from_files_in_memory(
            list(contents), list(contents.values()), [data.size for data in contents.values()]
        )
        for name in ("tokens", "batch") if len(self._store.positions) == 1 else ("tokens",):
            options.add_free_dimension_override_by_name(name, 1)  # so that their shape arithmetic is folded
        content = read_checked_file(export_directory, manifest.decoder.model)
        self._session = BoundSession(create_ort_session(content, options, [CPU]), {})

    def try_execute(self, token_ids: Array, slots: Sequence[int]) -> Array | None:
        """Within a pass, run one token for each of `slots` and return the logits. With None, nothing has run."""
        positions, slot_range = self._store.positions, range(min(slots), max(slots) + 1)
        if max(positions[slot] for slot in slots) >= self._max_context:
            return None
        if slot_range != self._slots:
            self._tensors, self._slots = self._create_tensors(slot_range), slot_range
        tensors, batch_indices = self._tensors, np.subtract(slots, slot_range.start)
        tensors["positions"][:], tensors["lengths"][:] = positions[slot_range.start : slot_range.stop], 0
        tensors["input_ids"][batch_indices, 0], tensors["lengths"][batch_indices] = token_ids, 1
        self._session(tensors)
        self._store.defer_state_update(self._recurrent_names, slot_range)
        return tensors[LOGITS][batch_indices]

    def _create_tensors(self, slots: range) -> dict[str, Array]:
        tensors = {name: np.zeros(len(slots), np.int64) for name in ("positions", "lengths")}
        tensors["input_ids"] = np.zeros((len(slots), 1), np.int64)
        tensors[LOGITS] = np.zeros((len(slots), self._vocab_size), np.float32)
        for state in self._state:
            for name, buffers in ((state.name, self._store.current), (f"next_{state.name}", self._store.next)):
                tensors[name] = np.asarray(buffers[state.buffer][slots.start : slots.stop])
        return tensors


def _find_max_low_cost_context(stage: Stage) -> int:
    graphs = (
        x
        for x in stage.graphs
        if x.tokens == 1 and COSTS.estimate_compute_seconds(x.flops, x.bytes_read) < LOW_COST_SECONDS
    )
    return max((graph.context for graph in graphs), default=0)

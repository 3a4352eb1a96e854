"""One stage of a pipeline: a range of layers, with a store for each lane. Ray runs it as an actor."""

import importlib.metadata
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..backends.gpu.device import Device
from ..backends.providers import ExecutionConfig
from ..decoder.draft_layers import DraftProposal
from ..decoder.executor import Executor
from ..decoder.step_executor import Outputs, StepRequest
from ..errors import CsaportError, InputError
from ..format.files import compute_content_digest
from ..format.manifest import Manifest
from ..state.journal import Action
from ..state.slots import RowState


class Command(NamedTuple):
    """A call of a `Lane` method that the driver has already decided. Commands are numbered from 1, in order."""

    number: int
    lane: int
    method: str
    arguments: tuple[Any, ...]


class StageDescription(NamedTuple):
    buffer_names: list[str]
    micro_batch_tokens: int
    can_extend_context: bool


def compute_export_identity(manifest: Manifest) -> str:
    """Hash what the layers compute. That excludes engines and verification, which may differ between machines."""
    assert manifest.decoder
    files = [file for x in manifest.stages for file in (x.weights, x.records, *x.loadable_graphs) if file]
    digests = [file.digest for file in (*files, *manifest.decoder.tables)]
    return compute_content_digest(msgspec.json.encode([manifest.options, manifest.decoder.program, digests]))


class Lane:
    """A step of several micro-batches commits each before the next, and undoes them unless the step is committed."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._undo_step: Action | None = None
        self._step_error: Exception | None = None

    def execute(
        self, request: StepRequest, index: int, step_slots: Sequence[int], activations: Outputs | Exception
    ) -> Outputs | Exception:
        """Run micro-batch `index` of a step, or return the step's first error.

        `step_slots` are those of all the micro-batches, if there are several.
        """
        if not index:
            self._discard_step()
            self._undo_step = self._executor.store.create_rollback(step_slots) if step_slots else None
            self._step_error = None
        if isinstance(activations, Exception):
            self._step_error = self._step_error or activations
        elif not self._step_error:
            if index:
                self._executor.commit()
            try:
                return self._executor.execute(request._replace(inputs={**request.inputs, **activations}))
            except (InputError, MemoryError) as error:
                self._step_error = error.with_traceback(None)
        return self._step_error

    def commit(self, kept_lengths: Mapping[int, int]) -> None:
        self._executor.commit(None, kept_lengths)
        self._undo_step = None

    def _discard_step(self) -> None:
        undo_step, self._undo_step = self._undo_step, None
        (undo_step or self._executor.store.replay_journal)()

    def replace(self, states: Mapping[int, tuple[int, RowState]]) -> None:
        self._discard_step()
        self._executor.store.replace(states)

    def read_state(self, slot: int, start_position: int) -> RowState:
        self._discard_step()
        return self._executor.store.read_state(slot, start_position)

    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        """The driver does not need the logits."""
        self._discard_step()
        return self._executor.propose_blocks(slots, token_ids)._replace(logits=np.zeros(0, np.float32))


class PipelineWorker:
    """An error that leaves the state valid is returned, and not raised: Ray would skip the next stage's task.

    A `message` has the driver's unsent commands and a task's arguments. Ray passes one bytes object faster than it
    serializes several arguments.
    """

    def __init__(self) -> None:
        self._lanes: list[Lane] = []
        self._command_number = 0

    def get_version(self) -> str:
        return get_runtime_version()

    def get_free_bytes(self, config: ExecutionConfig) -> int | CsaportError:
        try:
            return sum(Device("cuda", index).get_free_bytes() for index in config.devices)
        except CsaportError as error:
            return error

    def open_layers(
        self,
        export_directory: Path,
        identity: str,
        config: ExecutionConfig,
        layers: range,
        slot_count: int,
        max_context: int,
        lane_count: int,
    ) -> StageDescription | CsaportError:
        """`slot_count` is that of each lane."""
        try:
            manifest = Manifest.load(export_directory)
            if not manifest.decoder or compute_export_identity(manifest) != identity:
                raise InputError(f"{export_directory} is another export than the driver's: copy the same one there")
            executor = Executor(export_directory, manifest, config, slot_count, max_context, layers, lane_count)
        except CsaportError as error:
            return error
        self._lanes = [Lane(executor), *(Lane(executor.create_copy()) for _ in range(lane_count - 1))]
        return StageDescription(list(executor.store.buffers), executor.get_pass_length(1), executor.can_extend_context)

    def call_lane(self, message: bytes) -> Any:
        commands, (lane, method, arguments) = pickle.loads(message)
        self._apply_commands(commands)
        return getattr(self._lanes[lane], method)(*arguments)

    def run_micro_batch(self, message: bytes, previous_result: bytes) -> bytes:
        """A result is a stage's outputs, or the first error."""
        commands, (lane, request, index, step_slots) = pickle.loads(message)
        self._apply_commands(commands)
        return pickle.dumps(self._lanes[lane].execute(request, index, step_slots, pickle.loads(previous_result)))

    def _apply_commands(self, commands: Sequence[Command]) -> None:
        """An interrupted driver may send a command twice."""
        for number, lane, method, arguments in commands:
            if number > self._command_number:
                getattr(self._lanes[lane], method)(*arguments)
                self._command_number = number


def get_runtime_version() -> str:
    """The slim install has another distribution name."""
    distributions = (x for name in ("csaport", "csaport-runtime") for x in importlib.metadata.distributions(name=name))
    return next((distribution.version for distribution in distributions), "unknown")

"""Runs a prompt and some decode steps through `Model`, and records every stage's outputs."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ...runtime import Model
from ...runtime.backends.gpu.tensors import to_host
from ...runtime.backends.providers import ExecutionConfig
from ...runtime.decoder.executor import Executor
from ...runtime.decoder.linked_step import is_linkable
from ...runtime.format.manifest import Manifest
from ...runtime.format.stages import Array, Stage
from ..reference.results import Arrays
from .comparator import compute_relative_errors

PROMPT_TOKENS = 131  # a whole window and HCA group, and a second prefill step
SHORT_CALL_TOKENS = 5
DECODE_STEPS = 4  # the last completes a CSA group
DYNAMIC_CALL_TOKENS = (3, 1)  # in further calls, on the dynamic graphs
# Repeated ids choose similar experts, which bounds the bytes that a step reads.
DISTINCT_TOKEN_IDS = 8


class StageTraces:
    """Each step's recorded arrays [tokens, ...]. They are kept in `file`, so memory does not grow with the layers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.kernel_stages = set[tuple[str, int]]()  # by kind and layer, the stages that did not run on their graphs
        self._steps = defaultdict[tuple[str, int, int], list[tuple[list[str], dict[str, int]]]](list)

    def create_sibling(self) -> StageTraces:
        """Return empty traces of the same stages, in the same file."""
        traces = StageTraces(self._file)
        traces.kernel_stages = self.kernel_stages
        return traces

    def record(self, stage: Stage, graph_path: str, row: int, arrays: Arrays) -> None:
        if stage.kind == "experts":  # their sum is recorded as the next stage's input
            return
        offsets = {}
        for name, values in arrays.items():
            offsets[name] = self._file.seek(0, os.SEEK_END)
            np.save(self._file, values.astype(np.float32) if values.dtype.kind == "V" else values)  # bfloat16
        self._steps[stage.kind, stage.layer, row].append(([graph_path] * len(arrays["output"]), offsets))

    def get_graph_paths(self, stage: Stage, row: int = 0) -> list[str]:
        """Return the graph that ran each token."""
        return [path for paths, _ in self._steps[stage.kind, stage.layer, row] for path in paths]

    def read(self, stage: Stage, row: int = 0) -> dict[str, Array]:
        """Concatenate the steps. Where a graph lacks an output, zeros stand for it."""
        arrays, start, token_count = dict[str, Array](), 0, len(self.get_graph_paths(stage, row))
        for paths, offsets in self._steps[stage.kind, stage.layer, row]:
            for name, offset in offsets.items():
                self._file.seek(offset)
                values = np.load(self._file)
                if name not in arrays:
                    arrays[name] = np.zeros((token_count, *values.shape[1:]), values.dtype)
                arrays[name][start : start + len(paths)] = values
            start += len(paths)
        return arrays


class ModelCall(NamedTuple):
    token_ids: Array
    lengths: Array
    all_logits: bool

    @property
    def is_valid(self) -> Array:
        return np.arange(self.token_ids.shape[1]) < self.lengths[:, None]

    @property
    def has_logits(self) -> Array:
        return self.is_valid if self.all_logits else np.arange(self.token_ids.shape[1]) == self.lengths[:, None] - 1


class DraftRun(NamedTuple):
    """One proposal for each row that has tokens. `token_ids` [rows, 1 + block_size] begin with the sampled token."""

    token_ids: Array
    logits: Array
    traces: StageTraces


class ModelRun(NamedTuple):
    """`token_ids`, `rows` and `has_logits` describe the tokens of all calls, in call order and then row order.

    `logits` are what the calls returned. `states` has each row's final state, by buffer name. `linked_step_errors` has,
    for each decode step of a small model, the difference between its single call of model.onnx and its traced stages.
    """

    token_ids: Array
    rows: Array
    has_logits: Array
    logits: Array
    states: Mapping[int, Arrays]
    linked_step_errors: Sequence[float] = ()
    draft: DraftRun | None = None

    @staticmethod
    def from_calls(calls: Sequence[ModelCall], logits: Sequence[Array], states: Mapping[int, Arrays]) -> ModelRun:
        valid_logits = (
            x[call.is_valid if call.all_logits else call.lengths > 0] for call, x in zip(calls, logits, strict=True)
        )
        return ModelRun(
            np.concatenate([call.token_ids[call.is_valid] for call in calls]),
            np.concatenate([call.is_valid.nonzero()[0] for call in calls]),
            np.concatenate([call.has_logits[call.is_valid] for call in calls]),
            np.concatenate(list(valid_logits)),
            states,
        )


def trace_model(
    export_directory: Path, manifest: Manifest, execution_config: ExecutionConfig, traces: StageTraces
) -> ModelRun:
    """Run the model at the export's batch size. Then continue with one more row, on any dynamic graphs."""

    def open_model(batch_size: int) -> Model:
        model = Model._from_manifest(
            export_directory, manifest, replace(execution_config, streams_weights=True), batch_size
        )
        for runner in _get_executor(model).all_runners:
            runner.observer, runner.batcher.is_always_dynamic = traces.record, runner.backend.uses_dynamic_graphs
        traces.kernel_stages |= {
            (x.stage.kind, x.stage.layer) for x in _get_executor(model).all_runners if x.uses_kernel
        }
        return model

    model = open_model(batch_size := manifest.options.batch_size)
    calls = plan_calls(batch_size, model.max_context, model.vocabulary, model._executor.can_extend_context)
    linked_model = (
        Model._from_manifest(export_directory, manifest, execution_config, batch_size)
        if is_linkable(manifest)
        else None
    )
    logits, linked_step_errors = [], []
    for call in calls:
        if len(call.lengths) > model.batch_size:
            snapshots = [model.snapshot(row) for row in range(batch_size)]
            del model
            model = open_model(len(call.lengths))
            for row, snapshot in enumerate(snapshots):
                model.restore(snapshot, row)
        if linked_model and call.token_ids.shape == (batch_size, 1):
            linked_model.restore(model.snapshot())
            logits.append(model.run(*call))
            linked_step_errors.append(_compare_step(linked_model, call, logits[-1], model))
        else:
            logits.append(model.run(*call))
    states = {row: model._store.read_state(row) for row, position in enumerate(model.positions) if position}
    draft_run = _trace_draft(model, list(states), traces.create_sibling()) if manifest.draft else None
    return ModelRun.from_calls(calls, logits, states)._replace(linked_step_errors=linked_step_errors, draft=draft_run)


def _get_executor(model: Model) -> Executor:
    assert isinstance(model._executor, Executor)
    return model._executor


def _trace_draft(model: Model, rows: list[int], traces: StageTraces) -> DraftRun:
    for runner in _get_executor(model).all_runners:
        runner.observer = traces.record
    sampled_ids = np.random.default_rng(0).integers(model.vocabulary, size=len(rows)).tolist()
    draft_ids, logits = model._executor.propose_blocks(rows, sampled_ids)
    return DraftRun(np.column_stack([sampled_ids, draft_ids]), to_host(logits), traces)


def _compare_step(model: Model, call: ModelCall, expected_logits: Array, expected_model: Model) -> float:
    """Run `call` on `model`. Return the largest relative error of its logits, and of any entry of its state."""
    pairs = [(model.run(*call), expected_logits)]
    if model.positions != expected_model.positions:
        return np.inf
    for actual, expected in zip(model.snapshot().rows, expected_model.snapshot().rows, strict=True):
        pairs += [(actual[name], entries) for name, entries in expected.items()]
    return max(float(compute_relative_errors(x, y.astype(np.float64)).max(initial=0)) for x, y in pairs)


def plan_calls(batch_size: int, capacity: int, vocab_size: int, has_dynamic_calls: bool = False) -> list[ModelCall]:
    """A prompt, a short call that returns all its logits, and decode steps: the last of these that fit `capacity`.

    In a batch, the first row takes fewer tokens than the last, and the others are idle. Dynamic calls add a row.
    """
    full_lengths, rng = [PROMPT_TOKENS, SHORT_CALL_TOKENS, *[1] * DECODE_STEPS], np.random.default_rng(0)
    static_count = len(full_lengths)
    if has_dynamic_calls:
        full_lengths += DYNAMIC_CALL_TOKENS
    token_count = min(capacity, sum(full_lengths))
    call_starts = np.maximum(token_count - np.cumsum(full_lengths[::-1]), 0)[::-1]
    distinct_ids, calls = np.array([0, vocab_size - 1, *rng.integers(vocab_size, size=DISTINCT_TOKEN_IDS - 2)]), []
    for index, length in enumerate(np.diff([*call_starts, token_count]).tolist()):
        lengths = np.zeros(batch_size + (index >= static_count), np.int64)
        lengths[0], lengths[-1] = min(length, {0: 9, 1: 2, 2: 0}.get(index, 1)), min(length, 2)
        lengths[batch_size - 1] = length
        if length:
            calls.append(ModelCall(rng.choice(distinct_ids, (len(lengths), length)), lengths, all_logits=index == 1))
    return calls

"""A forward pass over attention layers that the caller runs one call at a time, as in `Session` and `Stack`."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from .backends.gpu.tensors import DeviceTensor, Tensor, to_host
from .backends.providers import ExecutionConfig
from .errors import InputError, NotFiniteError
from .format.manifest import Manifest
from .format.stages import DTYPES, Stage
from .format.wiring import include_producer_layers
from .sequences import SequenceBatch
from .state.store import StateStore
from .steps.arguments import check_finite, validate_input_arrays, validate_lengths
from .steps.loading import open_stages
from .steps.runner import StageRunner, Tensors


class _ForwardPassState(NamedTuple):
    """`intermediate_tensors` has the token data that the completed layers have produced for later ones."""

    completed_layer_count: int
    padded_length: int
    token_counts: list[int]
    intermediate_tensors: dict[str, Tensor]


class LayerSequences(SequenceBatch[StateStore]):
    def __init__(
        self, export_directory: Path, manifest: Manifest, stages: Sequence[Stage], execution_config: ExecutionConfig
    ) -> None:
        _require_producer_layers(manifest, {stage.layer for stage in stages})
        runners = open_stages(export_directory, manifest, stages, execution_config)
        self._backend, capacity = runners[0].backend, min(stage.capacity for stage in stages)
        super().__init__(manifest, stages, runners[0].store, self._backend.on_device, stages[0].batch_size, capacity)
        self._shards: dict[int, list[StageRunner]] = {}
        for runner in runners:
            self._shards.setdefault(runner.stage.layer, []).append(runner)
        self._layers = list(self._shards)
        self._pass: _ForwardPassState | None = None
        self._pass_thread = threading.current_thread()  # the last one that ran a layer
        self._preempted_threads = weakref.WeakSet[threading.Thread]()  # whose pass another thread has discarded

    def _has_active_pass(self) -> bool:
        return self._pass is not None

    def _discard_pass(self) -> None:
        if self._pass and self._pass_thread is not threading.current_thread():
            self._preempted_threads.add(self._pass_thread)
        self._pass = None

    def _claim_pass(self, layer: int) -> None:
        """Keep the calling thread from continuing another thread's pass instead of its own, which was discarded."""
        thread = threading.current_thread()
        if thread in self._preempted_threads:
            self._preempted_threads.discard(thread)
            if layer != self._layers[0]:
                raise InputError(
                    f"cannot run layer {layer!r}: a call from another thread discarded this thread's pass. "
                    f"Start again from layer {self._layers[0]}"
                )
        if self._pass and layer != self._layers[self._pass.completed_layer_count] and thread is not self._pass_thread:
            self._preempted_threads.add(self._pass_thread)
        self._pass_thread = thread

    def _run(self, layer: int, x: Any, lengths: ArrayLike | None, named_inputs: Mapping[str, Any]) -> Any:
        # Only a call that succeeds stores the pass again. After any other, the store's next user undoes it.
        active_pass, self._pass = self._pass, None
        layer_index = active_pass.completed_layer_count if active_pass else 0
        if layer != self._layers[layer_index]:
            raise InputError(
                f"layer {layer!r} is out of order: layer {self._layers[layer_index]} was next. The pass is discarded; "
                f"start again from layer {self._layers[0]}"
            )
        first_shard = self._shards[layer][0]
        for runner in self._shards[layer]:
            runner.files.check_unchanged()
        if x is not None and first_shard.caller_inputs:
            named_inputs = {first_shard.caller_inputs[0].name: x, **named_inputs}
        if lengths is not None and not first_shard.has_token_inputs:
            raise InputError("this export has no state, and takes no lengths argument")
        inputs = validate_input_arrays(
            named_inputs, first_shard.caller_inputs, first_shard.has_token_inputs, self._backend
        )
        if not first_shard.has_token_inputs:
            return first_shard.run_unsequenced(inputs, _is_any_on_device(inputs))

        active_pass = self._begin_or_continue_pass(active_pass, inputs, lengths)
        if not self._backend.on_device:
            check_finite(inputs, active_pass.token_counts)
        try:
            y = self._run_shards(self._shards[layer], inputs, active_pass)
        except NotFiniteError:
            check_finite(inputs, active_pass.token_counts)  # a GPU checks only what a step has written
            raise
        if layer_index + 1 < len(self._layers):
            self._pass = active_pass._replace(completed_layer_count=layer_index + 1)
        else:
            self._store.commit(active_pass.token_counts)
        return y

    def _run_shards(self, runners: Sequence[StageRunner], inputs: Tensors, active_pass: _ForwardPassState) -> Tensor:
        on_device = _is_any_on_device(inputs)
        if len(runners) == 1:
            return _run_stage(runners[0], inputs, active_pass, on_device)
        y, *other_outputs = (to_host(_run_stage(runner, inputs, active_pass, False)) for runner in runners)
        for output in other_outputs:
            y += output
        return self._backend.to_device(y.astype(DTYPES[runners[0].caller_inputs[0].dtype])) if on_device else y

    def _begin_or_continue_pass(
        self, active_pass: _ForwardPassState | None, inputs: Tensors, lengths: ArrayLike | None
    ) -> _ForwardPassState:
        if active_pass and not inputs:
            return active_pass
        padded_length = next(iter(inputs.values())).shape[1]
        token_counts = validate_lengths(lengths, self.batch_size, padded_length)
        if active_pass:
            if (padded_length, token_counts) != (active_pass.padded_length, active_pass.token_counts):
                raise InputError(
                    f"every layer of a pass takes the same tokens: it began with {active_pass.padded_length} of "
                    f"lengths {active_pass.token_counts}, and this call has {padded_length} of lengths {token_counts}. "
                    "The pass is discarded"
                )
            return active_pass
        self._check_capacity(token_counts)
        self._store.begin_pass(token_counts)
        return _ForwardPassState(0, padded_length, token_counts, {})


def _require_producer_layers(manifest: Manifest, layers: set[int]) -> None:
    for layer in sorted(layers):
        for port, producer_layer in manifest.get_producer_layers(layer).items():
            if producer_layer not in layers:
                raise InputError(
                    f"layer {layer} takes {port} from layer {producer_layer}, and runs only after it, in one Stack: "
                    f"use Stack(folder, layers={include_producer_layers(layers, manifest.get_producer_layers)})"
                )


def _run_stage(runner: StageRunner, inputs: Tensors, active_pass: _ForwardPassState, on_device: bool) -> Tensor:
    bindings, intermediate_tensors = runner.stage.bindings, active_pass.intermediate_tensors
    shared_inputs = {port: intermediate_tensors[bindings[port]] for port in runner.shared_input_names}
    outputs = runner.run_batch({**inputs, **shared_inputs}, active_pass.token_counts, on_device)
    for port in outputs.keys() & bindings.keys():
        # The caller receives `output`, and may modify it.
        intermediate_tensors[bindings[port]] = outputs[port].copy() if port == "output" else outputs[port]
    return outputs["output"]


def _is_any_on_device(inputs: Tensors) -> bool:
    return any(isinstance(tensor, DeviceTensor) for tensor in inputs.values())

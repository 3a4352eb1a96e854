"""The order of the decoder's stages, stated independently of the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ...runtime.format.stages import Array
from .results import Arrays


class DecoderEvaluator(ABC):
    """Supplies each stage's outputs [tokens, ...] from its inputs.

    `tapped_states` receives the residual state that enters each of `tap_layers`, or leaves the last layer.
    """

    def __init__(self, tap_layers: Collection[int]) -> None:
        self._tap_layers, self.tapped_states = tap_layers, dict[int, Arrays]()

    @abstractmethod
    def run_stage(self, kind: str, layer: int, inputs: Arrays) -> Arrays: ...

    @abstractmethod
    def run_attention(self, layer: int, hidden_states: Array) -> Array: ...

    @abstractmethod
    def add_routed_experts(self, layer: int, shared_output: Array, router_outputs: Arrays) -> Array: ...

    def compute_head_inputs(
        self,
        layers: Sequence[int],
        token_ids: Array,
        ngram_rows: Mapping[int, Array],
        run_attention: Callable[[int, Array], Array] | None = None,
    ) -> Arrays:
        """Run all of `token_ids` through one stage at a time, so that each weight is read once.

        `ngram_rows` has the table rows of each layer with an Engram.
        """
        outputs = self.run_stage("embedding", 0, {"token_ids": token_ids})
        residual_state = _create_residual_state(outputs, outputs["output"])
        for layer in layers:
            if layer in ngram_rows:
                outputs = self.run_stage("engram", layer, {**residual_state, "rows": ngram_rows[layer]})
                residual_state = _create_residual_state(outputs, outputs["output"])
            self._tap_state(layer, residual_state)
            outputs = self.run_stage("attention_input", layer, residual_state)
            residual_state = _create_residual_state(
                outputs, (run_attention or self.run_attention)(layer, outputs["output"])
            )
            outputs = self.run_stage("expert_input", layer, {**residual_state, "token_ids": token_ids})
            shared_output = self.run_stage("shared_expert", layer, {"hidden_states": outputs["output"]})["output"]
            residual_state = _create_residual_state(outputs, self.add_routed_experts(layer, shared_output, outputs))
        self._tap_state(layers[-1] + 1, residual_state)
        return residual_state

    def _tap_state(self, layer: int, residual_state: Arrays) -> None:
        if layer in self._tap_layers:
            self.tapped_states[layer] = residual_state


def _create_residual_state(outputs: Arrays, y: Array) -> Arrays:
    streams = outputs["next_streams"].reshape(len(y), -1, y.shape[1])
    return {"y": y, "streams": streams, "mixing": outputs["next_mixing"].reshape(len(y), -1, streams.shape[1])}


def sum_routed_experts(router_outputs: Arrays, run_expert: Callable[[int, Array], Array]) -> Array:
    """Return each token's weighted sum of its experts. `run_expert` takes an expert's index and its hidden states."""
    hidden_states, selected = router_outputs["output"], router_outputs["selected"]
    total = np.zeros(hidden_states.shape)
    for expert_index in np.unique(selected).astype(int).tolist():
        is_routed = (selected == expert_index).any(1)
        routing_weights = (router_outputs["shares"] * (selected == expert_index)).sum(1, keepdims=True)
        total[is_routed] += routing_weights[is_routed] * run_expert(expert_index, hidden_states[is_routed])
    return total

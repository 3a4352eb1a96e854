"""Implementations of a layer's routed experts, over their memory-mapped weights."""

from collections.abc import Mapping

import numpy as np

from ..backends.gpu.tensors import Tensor
from ..format.expert_weights import ExpertWeightFile
from ..format.stages import Array
from ..steps.runner import StageRunner


class Experts:
    """Groups the tokens by expert on the host, and runs each selected expert once, on its tokens."""

    def __init__(self, runner: StageRunner, streams_weights: bool) -> None:
        self.file = ExpertWeightFile(runner.files.export_directory, runner.stage)
        self._runner, self._streams_weights = runner, streams_weights
        self._device_weights: dict[int, Mapping[str, Tensor]] = {}

    def compute_sum(
        self, x: Array, selected: Array, routing_weights: Array, shared_output: Array, output: Array
    ) -> None:
        """Fill `output` with the sum of the shared expert's output and those of the routed experts."""
        if np.isfinite(routing_weights).all():
            output[...] = shared_output
            self.add_to(output, x, selected, routing_weights)
        else:  # `selected` is then arbitrary, and the step's final check fails
            output.fill(np.nan)

    def add_to(self, y: Array, x: Array, selected: Array, routing_weights: Array) -> None:
        """Add each token's `selected` experts [tokens, K] of `x`, times their `routing_weights`, to `y`."""
        order = np.argsort(selected, axis=None, kind="stable")
        expert_indices, token_indices = selected.ravel()[order].tolist(), order // selected.shape[1]
        sorted_weights, results, start = routing_weights.reshape(-1, 1)[order], [], 0
        for stop in range(1, len(order) + 1):
            if stop == len(order) or expert_indices[stop] != expert_indices[start]:
                inputs = {"hidden_states": x[token_indices[None, start:stop]]}
                results.append((slice(start, stop), self._run(inputs, self._get_weights(expert_indices[start]))))
                start = stop
        self._runner.backend.synchronize()
        for assignments, result in results:
            result *= sorted_weights[assignments]
            for token_index, row in zip(token_indices[assignments].tolist(), result, strict=True):
                y[token_index] += row

    def _run(self, inputs: Mapping[str, Array], weights: Mapping[str, Tensor]) -> Array:
        """Return the output [tokens, hidden], which is valid after `Backend.synchronize`."""
        output = np.empty(inputs["hidden_states"].shape, np.float32)
        self._runner.run_stateless(inputs, {"output": output}, weights)
        if self._streams_weights:
            self.file.release_pages()
        return output[0]

    def _get_weights(self, expert_index: int) -> Mapping[str, Tensor]:
        if expert_index in self._device_weights:
            return self._device_weights[expert_index]
        backend, weights = self._runner.backend, self.file.get_expert_weights(expert_index)
        if not (backend.on_device and backend.has_free_memory(sum(values.nbytes for values in weights.values()))):
            return weights
        self._device_weights[expert_index] = {name: backend.to_device(values) for name, values in weights.items()}
        return self._device_weights[expert_index]


class QmoeExperts(Experts):
    """Its graphs take the stacked weights of all experts, and group the tokens themselves."""

    def add_to(self, y: Array, x: Array, selected: Array, routing_weights: Array) -> None:
        dense_weights = np.zeros((len(selected), len(self.file)), np.float32)
        np.add.at(dense_weights, (np.arange(len(selected))[:, None], selected), routing_weights)  # experts may repeat
        inputs = {"hidden_states": x[None], "shares": dense_weights[None]}
        y += self._run(inputs, self.file.get_stacked_weights(set(selected.ravel().tolist())))


def open_experts(runner: StageRunner, streams_weights: bool) -> Experts:
    return (QmoeExperts if runner.stage.uses_qmoe else Experts)(runner, streams_weights)

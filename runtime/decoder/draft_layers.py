"""Runs an export's draft layers one stage at a time, after a step has been committed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.gpu.tensors import Tensor, download_tensors
from ..format.draft import TOKEN_POSITIONS, Draft
from ..format.program import LOGITS, TOKEN_IDS
from ..format.stages import Array
from ..steps.runner import StageRunner
from .experts import Experts
from .staged_steps import run_stateless_call

RunnerIndex = Mapping[tuple[str, int], StageRunner]
"""By the kind and the layer of their stages."""


class DraftProposal(NamedTuple):
    """The greedy `token_ids` [sequences, block_size], and their `logits`, which are valid until the next proposal."""

    token_ids: Array
    logits: Tensor


class DraftLayers:
    def __init__(self, draft: Draft, runners: RunnerIndex, experts: Mapping[int, Experts]) -> None:
        self._draft, self._runners, self._experts = draft, runners, experts
        self._markov_runner = runners["draft_markov", draft.markov_stage.layer]

    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        """Propose the tokens after `token_ids`, each of which follows the state of its entry of `slots`."""
        logits = self._compute_block_logits(slots, token_ids)
        draft_ids = np.column_stack([token_ids, np.zeros(logits.shape[:2], np.int64)])
        for index in range(self._draft.block_size):
            bias = np.empty((1, len(slots), logits.shape[-1]), np.float32)
            self._markov_runner.run_stateless({"token_ids": draft_ids[None, :, index]}, {"output": bias})
            self._markov_runner.backend.synchronize()
            logits[:, index] += bias[0]
            draft_ids[:, index + 1] = logits[:, index].argmax(1)
        return DraftProposal(draft_ids[:, 1:], logits)

    def _compute_block_logits(self, slots: Sequence[int], token_ids: Sequence[int]) -> Array:
        draft, store = self._draft, self._markov_runner.store
        block_ids = np.full((len(slots), draft.block_size), draft.noise_id)
        block_ids[:, 0], positions = (
            token_ids,
            np.add.outer([store.positions[x] for x in slots], range(draft.block_size)),
        )
        values: dict[str, Tensor] = {TOKEN_IDS: block_ids, TOKEN_POSITIONS: positions}
        for name in draft.window_names:
            values[name] = np.stack(download_tensors([store.current[name][slot] for slot in slots]))
        for call in draft.program:
            runner = self._runners[call.kind, call.layer]
            shapes = {port.name: port.shape[2:] for port in runner.token_inputs if not runner.stage.records}
            inputs = {port: _reshape_tokens(values[name], shapes.get(port)) for port, name in call.inputs.items()}
            outputs = run_stateless_call(call, runner, inputs, self._experts)
            values |= {name: outputs[port] for port, name in call.outputs.items()}
        return download_tensors([values[LOGITS]])[0].reshape(len(slots), draft.block_size, -1)


def _reshape_tokens(tensor: Tensor, token_shape: tuple[int, ...] | None) -> Tensor:
    """Return `tensor` as [1, tokens, *token_shape], which groups the tokens into blocks or separates them again."""
    if token_shape is None:
        return tensor
    return tensor.reshape((1, math.prod(tensor.shape) // math.prod(token_shape), *token_shape))

"""The order of the draft layers' stages, stated independently of the runtime."""

from collections.abc import Mapping

import numpy as np

from ...runtime.format.stages import Array
from ..families.decoder_family import DraftSpec
from .decoder_order import DecoderEvaluator


def compute_context_keys(evaluator: DecoderEvaluator, draft: DraftSpec, positions: Array) -> dict[int, Array]:
    """Return each draft layer's keys of the tokens at `positions`, for which `evaluator` has run the decoder."""
    taps = [evaluator.tapped_states[layer] for layer in draft.tap_layers]
    inputs = {f"{name}_{index}": values for index, state in enumerate(taps) for name, values in state.items()}
    context = evaluator.run_stage("draft_input", draft.layers[0], inputs)["output"]
    inputs = {"hidden_states": context, "token_positions": positions}
    return {layer: evaluator.run_stage("draft_keys", layer, inputs)["output"] for layer in draft.layers}


def take_window(draft: DraftSpec, keys: Array) -> Array:
    """Return the last rows of one sequence's `keys`, after zeros if they do not fill the window."""
    return np.concatenate([np.zeros((draft.window_size, keys.shape[1])), keys])[-draft.window_size :]


def compute_block_logits(
    evaluator: DecoderEvaluator, draft: DraftSpec, windows: Mapping[int, Array], lengths: Array, token_ids: Array
) -> Array:
    """Return [sequences, block_size, vocab_size] without the Markov term. `token_ids` follow `lengths` tokens.

    `windows` has [sequences, window_size, head_dim] for each layer.
    """
    positions = lengths[:, None] + np.arange(draft.block_size)
    block_ids = np.where(positions == lengths[:, None], token_ids[:, None], draft.noise_id)

    def run_attention(layer: int, x: Array) -> Array:
        keys = evaluator.run_stage("draft_keys", layer, {"hidden_states": x, "token_positions": positions.ravel()})
        blocks = {"hidden_states": x, "keys": keys["output"]}
        inputs = {name: values.reshape(*positions.shape, -1) for name, values in blocks.items()}
        inputs |= {"window": windows[layer], "token_positions": positions}
        return evaluator.run_stage("draft_attention", layer, inputs)["output"].reshape(x.shape)

    head_inputs = evaluator.compute_head_inputs(draft.layers, block_ids.ravel(), {}, run_attention)
    return evaluator.run_stage("head", draft.layers[-1], head_inputs)["output"].reshape(*positions.shape, -1)

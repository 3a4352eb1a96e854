"""The state updates of an attention layer: its sliding windows, and `graphs.v4.compressor.Compressor`."""

from typing import NamedTuple

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .vectors import apply_rms_norm, compute_rotation, copy_vector, exponentiate, rotate_pairs


class Compressor(NamedTuple):
    """Its values and gates begin at `first_column` of the projected tokens. `gate_bias` has a row per pooled token."""

    first_column: int
    ratio: int
    gate_bias: Array
    norm_weight: Array


class CompressorState(NamedTuple):
    """`cache` is [slots, entries, width], and the tails are [slots, pooled tokens, values and gates]."""

    cache: Array
    tail: Array
    next_tail: Array


@jit
def get_recent_row(window: Array, projected: Array, first_column: int, index: int) -> Array:
    """Return the row of the step's token `index`. A negative index refers to the earlier tokens in `window`."""
    if index < 0:
        return window[len(window) + index]
    return projected[index][first_column : first_column + window.shape[1]]


@jit
def slide_window(window: Array, projected: Array, first_column: int, next_window: Array) -> None:
    for row in range(len(window)):
        copy_vector(
            next_window[row], get_recent_row(window, projected, first_column, len(projected) - len(window) + row)
        )


@jit
def append_entries(
    compressor: Compressor,
    state: CompressorState,
    slot: int,
    position: int,
    projected: Array,
    frequencies: Array,
    eps: float,
) -> None:
    """Write the entries that the `projected` tokens of one sequence complete, and its next tail."""
    ratio, (pooled_count, width) = compressor.ratio, compressor.gate_bias.shape
    tail, rotation = state.tail[slot], np.empty((len(frequencies), 2), np.float32)
    for entry in range(position // ratio, (position + len(projected)) // ratio):
        first_position = (entry + 1) * ratio - pooled_count
        indices = range(max(-first_position, 0), pooled_count)
        values, logits = np.empty((pooled_count, width), np.float32), np.empty((pooled_count, width), np.float32)
        max_logits, totals = np.full(width, -np.inf, np.float32), np.zeros(width, np.float32)
        for index in indices:
            # With overlap, each group of pooled tokens contributes another part of its values and gates.
            row = get_recent_row(tail, projected, compressor.first_column, first_position + index - position)
            row_values, gates = row[index // ratio * width :], row[len(row) // 2 + index // ratio * width :]
            for channel in range(width):
                values[index, channel] = row_values[channel]
                logits[index, channel] = gates[channel] + compressor.gate_bias[index, channel]
                max_logits[channel] = max(max_logits[channel], logits[index, channel])
        pooled = np.zeros(width, np.float32)
        for index in indices:
            weights = logits[index]
            for channel in range(width):
                weights[channel] -= max_logits[channel]
            exponentiate(weights, width)
            for channel in range(width):
                pooled[channel] += weights[channel] * values[index, channel]
                totals[channel] += weights[channel]
        for channel in range(width):
            pooled[channel] /= totals[channel]
        apply_rms_norm(pooled, compressor.norm_weight, eps)
        compute_rotation(entry * ratio, frequencies, rotation)
        rotate_pairs(pooled, rotation, 1)
        copy_vector(state.cache[slot, entry], pooled)
    slide_window(tail, projected, compressor.first_column, state.next_tail[slot])

"""The launches around the draft layers' stages, which `decoder.draft_layers` and the state store do on the host."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor, Tensor
from .functions import load_floats, load_token
from .plan import Plan, Step
from .shortening import MAX_TOKEN_COUNT
from .state_update import SHIFT_PROGRAMS, RecurrentState, append_to_state, shift_state

REQUEST_WIDTH = tl.constexpr(4 + MAX_TOKEN_COUNT)
"""A request has a slot, or -1 for padding, its position, its token count and first row in a step, and those ids.

With a token count of 0, the state is committed, and the first id is the token after it.
"""
_STEP_TILE, _VOCABULARY_TILE = tl.constexpr(MAX_TOKEN_COUNT), tl.constexpr(8192)


class Blocks(NamedTuple):
    """`tokens` is a `Step`'s table of the blocks' rows. `previous_ids` has each block's latest chosen token."""

    tokens: DeviceTensor
    token_ids: DeviceTensor
    positions: DeviceTensor
    previous_ids: DeviceTensor
    kept_counts: DeviceTensor
    block_size: int


def describe_window(current: Tensor, updated: Tensor) -> RecurrentState:
    assert isinstance(current, DeviceTensor) and isinstance(updated, DeviceTensor)
    return RecurrentState(current, updated, *current.shape[1:])


def add_window_append(plan: Plan, step: Step, keys: DeviceTensor, window: RecurrentState) -> None:
    grid = (keys.shape[0] + SHIFT_PROGRAMS.value * step.sequences.shape[0],)
    plan.add_launch(
        _append_keys, grid, step.tokens, step.sequences, step.checksums, np.int32(keys.shape[0]), keys, window
    )


def add_acceptance(
    plan: Plan, requests: DeviceTensor, sampled_ids: DeviceTensor, blocks: Blocks, noise_id: int
) -> None:
    """Fill `blocks`. A step keeps its tokens up to the first that differs from the id sampled before it."""
    plan.add_launch(_accept_tokens, requests.shape[:1], requests, sampled_ids, blocks, noise_id)


def add_window_gather(
    plan: Plan, requests: DeviceTensor, blocks: Blocks, window: RecurrentState, output: DeviceTensor
) -> None:
    """Fill `output` [sequences, rows, width] with each window as it is after the kept tokens."""
    plan.add_launch(_gather_window, output.shape[:2], requests, blocks.kept_counts, window, output)


def add_token_choice(
    plan: Plan,
    blocks: Blocks,
    index: int,
    block_logits: DeviceTensor,
    bias: DeviceTensor,
    logits: DeviceTensor,
    draft_ids: DeviceTensor,
) -> None:
    """Complete the `logits` at `index` of each block, and choose their largest."""
    arguments = blocks, np.int32(index), block_logits, bias, logits, draft_ids, bias.shape[1]
    plan.add_launch(_choose_token, bias.shape[:1], *arguments, warp_count=16)


@triton.jit
def _append_keys(
    tokens: tl.tensor,
    sequences: tl.tensor,
    checksums: tl.tensor,
    row_count: tl.tensor,
    keys: tl.tensor,
    window: RecurrentState,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(window.width))[None, :]
    if row < row_count:
        token = load_token(tokens, row)
        if token.is_valid:
            append_to_state(
                window, token, load_floats(keys + row * window.width + column, column < window.width), checksums
            )
    else:
        shift_state(window, sequences, row - row_count)


@triton.jit
def _accept_tokens(requests: tl.tensor, sampled_ids: tl.tensor, blocks: Blocks, noise_id: tl.constexpr) -> None:
    sequence, offset = tl.program_id(0), tl.arange(0, _STEP_TILE)
    request = requests + REQUEST_WIDTH * sequence
    slot, token_count, step_samples = tl.load(request), tl.load(request + 2), sampled_ids + tl.load(request + 3)
    has_draft = offset + 1 < token_count
    is_match = tl.load(step_samples + offset, has_draft, -1) == tl.load(request + 5 + offset, has_draft, 0)
    kept_count = tl.minimum(tl.min(tl.where(is_match, _STEP_TILE, offset)) + 1, token_count)
    next_id = tl.where(
        token_count > 0, tl.load(step_samples + kept_count - 1, token_count > 0, 0), tl.load(request + 4)
    )
    tl.store(blocks.kept_counts + sequence, kept_count)
    tl.store(blocks.previous_ids + sequence, next_id)
    index, position = tl.arange(0, triton.next_power_of_2(blocks.block_size)), tl.load(request + 1) + kept_count
    row, mask = sequence * blocks.block_size + index, index < blocks.block_size
    tl.store(blocks.token_ids + row, tl.where(index == 0, next_id, noise_id), mask)
    tl.store(blocks.positions + row, position + index, mask)
    tl.store(blocks.tokens + 4 * row, tl.maximum(slot, 0), mask)
    tl.store(blocks.tokens + 4 * row + 1, position, mask)
    tl.store(blocks.tokens + 4 * row + 2, index, mask)
    tl.store(blocks.tokens + 4 * row + 3, tl.where(slot < 0, 0, blocks.block_size), mask)


@triton.jit
def _gather_window(requests: tl.tensor, kept_counts: tl.tensor, window: RecurrentState, output: tl.tensor) -> None:
    """The step's keys are the last rows of the next state."""
    sequence, row = tl.program_id(0).to(tl.int64), tl.program_id(1)
    request, column = requests + REQUEST_WIDTH * sequence, tl.arange(0, triton.next_power_of_2(window.width))
    shifted_row = row + tl.load(kept_counts + sequence)
    offsets = (tl.maximum(tl.load(request), 0).to(tl.int64) * window.row_count + shifted_row) * window.width + column
    is_old, mask = shifted_row < window.row_count, column < window.width
    old_keys = load_floats(window.current + offsets, mask & is_old)
    new_keys = load_floats(
        window.next + offsets - tl.load(request + 2) * window.width, mask & (shifted_row >= window.row_count)
    )
    tl.store(output + (sequence * window.row_count + row) * window.width + column, old_keys + new_keys, mask)


@triton.jit
def _choose_token(
    blocks: Blocks,
    block_index: tl.tensor,
    block_logits: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    draft_ids: tl.tensor,
    vocab_size: tl.constexpr,
) -> None:
    """The id is in the vocabulary even if the logits are not finite."""
    sequence = tl.program_id(0).to(tl.int64)
    row, largest, token_id = sequence * blocks.block_size + block_index, tl.full((), -float("inf"), tl.float32), 0
    for start in range(0, vocab_size, _VOCABULARY_TILE):
        index = start + tl.arange(0, _VOCABULARY_TILE)
        values = tl.load(block_logits + row * vocab_size + index, index < vocab_size, -float("inf"))
        values += load_floats(bias + sequence * vocab_size + index, index < vocab_size)
        tl.store(logits + row * vocab_size + index, values, index < vocab_size)
        tile_largest = tl.max(values)
        tile_id = tl.min(tl.where(values == tile_largest, index, vocab_size - 1))
        token_id, largest = tl.where(tile_largest > largest, tile_id, token_id), tl.maximum(largest, tile_largest)
    tl.store(draft_ids + row, token_id)
    tl.store(blocks.previous_ids + sequence, token_id)

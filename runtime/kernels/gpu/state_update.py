"""Everything between a layer's first projection and its attention, in one launch: the query latent, the window and the
compressors. `graphs.v4.windowed` and `graphs.v4.compressor` define them."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .fake_quantization import Quantizer, fake_quantize
from .functions import Rows, Token, load_floats, load_token, normalize_rows, report_overflow, round_like
from .plan import Plan, Step
from .rope import Rope, rotate_by_position, store_rotation

SHIFT_PROGRAMS = tl.constexpr(16)  # for each recurrent state of a sequence
_SHIFT_TILE = tl.constexpr(4096)
_POOLED_ROWS = tl.constexpr(8)
_KEY_OUTPUTS = tl.constexpr(16)


class RecurrentState(NamedTuple):
    """[slots, row_count, width], with the latest token last."""

    current: DeviceTensor
    next: DeviceTensor
    row_count: int
    width: int


class Cache(NamedTuple):
    """`entries` is [slots, row_count, width]. `gain` is the norm of a new entry."""

    entries: DeviceTensor
    row_count: np.int32
    width: int
    gain: DeviceTensor
    quantizer: Quantizer | None


class Compressor(NamedTuple):
    """Without a `tail`, each token is an entry. With `key_matrix`, each entry also gives a row of `keys`."""

    projections: Rows
    tail: RecurrentState | None
    gate_bias: DeviceTensor | None
    cache: Cache
    key_matrix: DeviceTensor | None
    keys: Cache | None


class Latents(NamedTuple):
    """From their projections to the normalized `q_latent` [rows, rank] and the finished `kv` [rows, head_dim]."""

    q_projections: Rows
    q_gain: DeviceTensor
    q_latent: DeviceTensor
    rank: int
    kv_projections: Rows
    kv_gain: DeviceTensor
    kv: DeviceTensor
    quantizer: Quantizer | None
    window: RecurrentState


def add_state_update(
    plan: Plan, step: Step, latents: Latents, compressors: list[Compressor], rope: Rope, ratio: int, eps: float
) -> None:
    row_count, (first, second, *_) = step.tokens.shape[0], [*compressors, None, None]
    grid = row_count + SHIFT_PROGRAMS.value * step.sequences.shape[0], 1 + len(compressors)
    tables = step.tokens, step.sequences, step.checksums, np.int32(row_count)
    plan.add_launch(_update_state, grid, *tables, latents, first, second, rope, ratio, eps)


@triton.jit
def _update_state(
    tokens: tl.tensor,
    sequences: tl.tensor,
    checksums: tl.tensor,
    row_count: tl.tensor,
    latents: Latents,
    compressor: Compressor | None,
    index_compressor: Compressor | None,
    rope: Rope,
    ratio: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    """The first `row_count` programs of each job write their token's rows, and the others keep older tokens' rows."""
    row, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if job == 0:
        if row < row_count:
            _write_latents(latents, load_token(tokens, row), row, checksums, rope, eps)
        else:
            shift_state(latents.window, sequences, row - row_count)
    if compressor is not None:  # noqa: SIM102 (Triton evaluates only this condition at compile time)
        if job == 1:
            _run_compressor(compressor, tokens, sequences, row, row_count, checksums, rope, ratio, eps)
    if index_compressor is not None:  # noqa: SIM102
        if job == 2:
            _run_compressor(index_compressor, tokens, sequences, row, row_count, checksums, rope, ratio, eps)


@triton.jit
def shift_state(state: RecurrentState, sequences: tl.tensor, program: tl.tensor) -> None:
    size: tl.constexpr = state.row_count * state.width
    sequence = sequences + 2 * (program // SHIFT_PROGRAMS)
    slot, shift = tl.load(sequence).to(tl.int64), tl.minimum(tl.load(sequence + 1), state.row_count) * state.width
    first = (program % SHIFT_PROGRAMS).to(tl.int32) * _SHIFT_TILE
    for start in range(first, tl.where(slot < 0, 0, size - shift), SHIFT_PROGRAMS * _SHIFT_TILE):
        index = start + tl.arange(0, _SHIFT_TILE)
        values = tl.load(state.current + slot * size + shift + index, index < size - shift)
        tl.store(state.next + slot * size + index, values, index < size - shift)


@triton.jit
def append_to_state(state: RecurrentState, token: Token, values: tl.tensor, checksums: tl.tensor) -> None:
    row, column = state.row_count - token.length + token.step_index, tl.arange(0, values.shape[1])[None, :]
    pointers = state.next + (token.slot * state.row_count + row) * state.width + column
    tl.store(pointers, values, (row >= 0) & (column < state.width))
    report_overflow(round_like(values, state.next), checksums + token.slot)


@triton.jit
def _load_row(rows: Rows, row: tl.tensor, width: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    column = tl.arange(0, triton.next_power_of_2(width))[None, :]
    return load_floats(rows.pointer + row * rows.stride + column, mask & (column < width))


@triton.jit
def _store_row(pointer: tl.tensor, row: tl.tensor, width: tl.constexpr, values: tl.tensor) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer + row * width + column, values, column < width)


@triton.jit
def _write_latents(
    latents: Latents, token: Token, row: tl.tensor, checksums: tl.tensor, rope: Rope, eps: tl.constexpr
) -> None:
    """Padding gets zeros."""
    width: tl.constexpr = latents.window.width
    store_rotation(rope, row, token.position)
    q_latent = _load_row(latents.q_projections, row, latents.rank, token.is_valid)
    _store_row(latents.q_latent, row, latents.rank, normalize_rows(q_latent, latents.q_gain, latents.rank, eps))
    kv = normalize_rows(_load_row(latents.kv_projections, row, width, token.is_valid), latents.kv_gain, width, eps)
    kv = rotate_by_position(kv, width, rope, token.position)
    kv = fake_quantize(kv, latents.quantizer, width - 2 * rope.pair_count)
    _store_row(latents.kv, row, width, kv)
    if token.is_valid:
        append_to_state(latents.window, token, kv, checksums)


@triton.jit
def _run_compressor(
    compressor: Compressor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    row: tl.tensor,
    row_count: tl.tensor,
    checksums: tl.tensor,
    rope: Rope,
    ratio: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    if row < row_count:
        token = load_token(tokens, row)
        if token.is_valid:
            if compressor.tail is not None:
                projections = _load_row(compressor.projections, row, compressor.tail.width, token.is_valid)
                append_to_state(compressor.tail, token, projections, checksums)
            if (token.position + 1) % ratio == 0:
                _write_entry(compressor, token, row, checksums, rope, ratio, eps)
    elif compressor.tail is not None:
        shift_state(compressor.tail, sequences, row - row_count)


@triton.jit
def _write_entry(
    compressor: Compressor,
    token: Token,
    row: tl.tensor,
    checksums: tl.tensor,
    rope: Rope,
    ratio: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    width: tl.constexpr = compressor.cache.width
    if compressor.tail is None:
        entry = _load_row(compressor.projections, row, width, token.is_valid)
    else:
        entry = _pool_tokens(compressor, compressor.tail, token, row, ratio)
    entry = normalize_rows(entry, compressor.cache.gain, width, eps)
    _append_to_cache(compressor.cache, entry, token, checksums, rope, ratio)
    if compressor.keys is not None:
        key = _project_entry(
            round_like(entry, compressor.key_matrix), compressor.key_matrix, width, compressor.keys.width
        )
        key = normalize_rows(round_like(key, compressor.key_matrix), compressor.keys.gain, compressor.keys.width, eps)
        _append_to_cache(compressor.keys, key, token, checksums, rope, ratio)


@triton.jit
def _pool_tokens(
    compressor: Compressor, tail: RecurrentState, token: Token, row: tl.tensor, ratio: tl.constexpr
) -> tl.tensor:
    """Return the softmax-weighted sum over the tail that ends with `token`, from this step and from the last one."""
    width: tl.constexpr = compressor.cache.width
    pooled_length: tl.constexpr = ratio * tail.width // (2 * width)
    column = tl.arange(0, triton.next_power_of_2(width))[None, :]
    largest, total = tl.full(column.shape, -1e30, tl.float32), tl.zeros(column.shape, tl.float32)
    weighted_sum = tl.zeros(column.shape, tl.float32)
    for start in range(0, pooled_length, _POOLED_ROWS):
        member = start + tl.arange(0, _POOLED_ROWS)[:, None]
        age = pooled_length - 1 - member
        tail_row = (token.slot + 1) * tail.row_count + token.step_index - age
        rows = tl.where(
            age <= token.step_index,
            compressor.projections.pointer + (row - age) * compressor.projections.stride,
            tail.current + tail_row * tail.width,
        )
        mask = (age >= 0) & (age <= token.position) & (column < width)
        values = rows + member // ratio * width + column
        logits = load_floats(values + tail.width // 2, mask)
        if compressor.gate_bias is not None:
            logits += load_floats(compressor.gate_bias + member * width + column, mask)
        logits = tl.where(mask, logits, -1e30)
        next_largest = tl.maximum(largest, tl.max(logits, 0)[None, :])
        weights, correction = tl.exp(logits - next_largest), tl.exp(largest - next_largest)
        weighted_sum = weighted_sum * correction + tl.sum(weights * load_floats(values, mask), 0)[None, :]
        largest, total = next_largest, total * correction + tl.sum(weights, 0)[None, :]
    return weighted_sum / total


@triton.jit
def _project_entry(entry: tl.tensor, matrix: tl.tensor, width: tl.constexpr, output_size: tl.constexpr) -> tl.tensor:
    chunk_count: tl.constexpr = triton.cdiv(triton.next_power_of_2(output_size), _KEY_OUTPUTS)
    column, result = tl.arange(0, entry.shape[1])[None, :], tl.zeros((chunk_count, _KEY_OUTPUTS), tl.float32)
    for chunk in range(chunk_count):
        output = chunk * _KEY_OUTPUTS + tl.arange(0, _KEY_OUTPUTS)[:, None]
        weights = load_floats(matrix + output * width + column, (output < output_size) & (column < width))
        result = tl.where(tl.arange(0, chunk_count)[:, None] == chunk, tl.sum(weights * entry, 1)[None, :], result)
    return tl.reshape(result, 1, chunk_count * _KEY_OUTPUTS)


@triton.jit
def _append_to_cache(
    cache: Cache, entry: tl.tensor, token: Token, checksums: tl.tensor, rope: Rope, ratio: tl.constexpr
) -> None:
    """An entry has the position of its group's first token."""
    entry = rotate_by_position(entry, cache.width, rope, token.position + 1 - ratio)
    entry = fake_quantize(entry, cache.quantizer, cache.width - 2 * rope.pair_count)
    _store_row(cache.entries, token.slot * cache.row_count + token.position // ratio, cache.width, entry)
    report_overflow(round_like(entry, cache.entries), checksums + token.slot)

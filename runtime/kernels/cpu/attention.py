"""The kernel for a V4 attention layer with int8 weights. `graphs.v4.layer.V4Attention` defines it."""

from typing import NamedTuple

import numpy as np

from ...format.stages import Array
from .base import Kernel, KernelContext, Tensors
from .compilation import entry_point, jit
from .compressor import Compressor, CompressorState, append_entries, get_recent_row, slide_window
from .head_blocks import (
    BLOCK_HEADS,
    add_weighted_values,
    allocate_key_table,
    apply_softmax,
    compute_logits,
    transpose_queries,
)
from .indexer import select_entries
from .integer_matmul import (
    IntegerMatrix,
    can_multiply,
    multiply,
    project,
    quantize_inputs,
    read_matrix,
    read_residual_matrix,
)
from .thread_pool import Pool, parallel
from .vectors import add_scaled, apply_rms_norm, compute_rotation, copy_vector, rotate_pairs

_WIDTH_MULTIPLE = 16


class _Matrices(NamedTuple):
    wx: IntegerMatrix
    wx_residual: IntegerMatrix
    wq_b: IntegerMatrix
    index_wq_b: IntegerMatrix
    wo_a: IntegerMatrix
    wo_b: IntegerMatrix


class _Layer(NamedTuple):
    """A compressor that the layer lacks has ratio 0. `top_k` is 0 without an indexer."""

    frequencies: Array
    q_norm: Array
    head_norm: Array
    kv_norm: Array
    sinks: Array
    compressor: Compressor
    index_compressor: Compressor
    top_k: int
    eps: float


class _State(NamedTuple):
    window: Array
    next_window: Array
    entries: CompressorState
    index_keys: CompressorState


class _Step(NamedTuple):
    """The valid tokens are packed. `positions` and `starts` are by slot, and the other arrays by token."""

    positions: Array
    starts: Array
    slots: Array
    visible_counts: Array
    rotations: Array


class AttentionKernel(Kernel):
    def __init__(self, context: KernelContext) -> None:
        weights, attributes = context.weights, context.attributes
        wx, wq_b, wo_a, wo_b = (read_matrix(context, name) for name in ("wx", "wq_b", "wo_a", "wo_b"))
        # Compiled code has one type for each field, so `wq_b` stands in for an absent matrix.
        index_wq_b = read_matrix(context, "indexer.wq_b") if attributes["top_k"] else wq_b
        self._matrices = _Matrices(wx, read_residual_matrix(context, "wx"), wq_b, index_wq_b, wo_a, wo_b)
        q_norm, head_norm, kv_norm = (weights[f"{name}_norm.weight"].copy() for name in ("q", "head", "kv"))
        compressors, first_column = [], len(q_norm) + len(kv_norm)
        for name in ("compressor", "indexer.compressor"):
            gate_bias = weights.get(f"{name}.ape.weight", np.empty((0, 0), np.float32)).copy()
            ratio = int(attributes["ratio"]) if gate_bias.size else 0
            norm_weight = weights.get(f"{name}.norm.weight", kv_norm).copy()
            compressors.append(Compressor(first_column, ratio, gate_bias, norm_weight))
            first_column += 2 * gate_bias.size // max(ratio, 1)
        sinks = np.pad(weights["attn_sink.weight"][:, 0], (0, BLOCK_HEADS))
        vectors = weights["rope.weight"].copy(), q_norm, head_norm, kv_norm, sinks
        self._layer = _Layer(*vectors, compressors[0], compressors[1], int(attributes["top_k"]), attributes["eps"])
        self._no_state = CompressorState(*[np.empty((0, 0, 0), np.float32)] * 3)
        self._no_selection = np.empty((0, 0, 0), np.int64)

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        widths = [len(x) for name, x in context.weights.items() if name.endswith("norm.weight")]
        return can_multiply(context) and all(width % _WIDTH_MULTIPLE == 0 for width in widths)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        entries, index_keys = (
            CompressorState(tensors[cache][:, 0], tensors[tail], tensors[f"next_{tail}"])
            if cache in tensors
            else self._no_state
            for cache, tail in (("compressed", "tail"), ("index_keys", "index_tail"))
        )
        state = _State(tensors["window"], tensors["next_window"], entries, index_keys)
        ports = (tensors[name] for name in ("hidden_states", "positions", "lengths", "output"))
        return _run_layer, self._matrices, self._layer, state, *ports, tensors.get("selected", self._no_selection)


@entry_point
def _run_layer(
    pool: Pool,
    matrices: _Matrices,
    layer: _Layer,
    state: _State,
    hidden_states: Array,
    positions: Array,
    lengths: Array,
    output: Array,
    selected_output: Array,
) -> None:
    step = _pack_step(layer, positions, lengths)
    token_count = len(step.slots)
    x = np.empty((token_count, hidden_states.shape[2]), np.float32)
    for token, slot in enumerate(step.slots):
        copy_vector(x[token], hidden_states[slot, token - step.starts[slot]])
    inputs = quantize_inputs(pool, matrices.wx, x)
    projected, q_latent = multiply(pool, matrices.wx, inputs), np.empty((token_count, len(layer.q_norm)), np.float32)
    _finish_projections(
        pool, token_count, layer, step, multiply(pool, matrices.wx_residual, inputs), projected, q_latent
    )
    _update_state(pool, 3 * len(lengths), layer, step, projected, state)

    inputs, selected = quantize_inputs(pool, matrices.wq_b, q_latent), np.empty((token_count, layer.top_k), np.int64)
    for token in range(token_count):
        for index in range(layer.top_k):
            selected[token, index] = index if index < step.visible_counts[token] else -1
    if layer.top_k and token_count and step.visible_counts.max() > layer.top_k:
        index_q, keys = multiply(pool, matrices.index_wq_b, inputs), state.index_keys.cache
        head_weights = projected[:, projected.shape[1] - index_q.shape[1] // keys.shape[2] :]
        select_entries(pool, index_q, head_weights, step.rotations, keys, step.slots, step.visible_counts, selected)
    heads = multiply(pool, matrices.wq_b, inputs)
    block_count = -(-heads.shape[1] // (len(layer.head_norm) * BLOCK_HEADS))
    _attend(pool, token_count * block_count, block_count, layer, step, state, projected, selected, heads)
    _unpack_outputs(step, project(pool, matrices.wo_b, project(pool, matrices.wo_a, heads)), output, np.float32(0))
    _unpack_outputs(step, selected, selected_output, -1)


@jit
def _pack_step(layer: _Layer, positions: Array, lengths: Array) -> _Step:
    starts = np.zeros(len(lengths) + 1, np.int64)
    for slot, length in enumerate(lengths):
        starts[slot + 1] = starts[slot] + length
    slots, visible_counts = np.empty(starts[-1], np.int64), np.zeros(starts[-1], np.int64)
    rotations = np.empty((starts[-1], len(layer.frequencies), 2), np.float32)
    for slot, position in enumerate(positions):
        for index in range(lengths[slot]):
            token = starts[slot] + index
            slots[token] = slot
            compute_rotation(position + index, layer.frequencies, rotations[token])
            if layer.compressor.ratio:
                visible_counts[token] = (position + index + 1) // layer.compressor.ratio
    return _Step(positions, starts, slots, visible_counts, rotations)


@jit
def _unpack_outputs(step: _Step, packed: Array, output: Array, padding: float | np.float32) -> None:
    for slot in range(len(output)):
        for index in range(output.shape[1]):
            token = step.starts[slot] + index
            if token < step.starts[slot + 1]:
                copy_vector(output[slot, index], packed[token][: output.shape[2]])
            else:
                output[slot, index].fill(padding)


@parallel
def _finish_projections(
    token: int, layer: _Layer, step: _Step, residuals: Array, projected: Array, q_latent: Array
) -> None:
    """A row of `projected` begins with the low-rank query, and then the key, which is normalised in place."""
    row, rank = projected[token], len(layer.q_norm)
    add_scaled(row, residuals[token], np.float32(1))
    copy_vector(q_latent[token], row[:rank])
    apply_rms_norm(q_latent[token], layer.q_norm, layer.eps)
    key = row[rank : rank + len(layer.kv_norm)]
    apply_rms_norm(key, layer.kv_norm, layer.eps)
    rotate_pairs(key, step.rotations[token], 1)


@parallel
def _update_state(task: int, layer: _Layer, step: _Step, projected: Array, state: _State) -> None:
    slot, part = divmod(task, 3)
    tokens = projected[step.starts[slot] : step.starts[slot + 1]]
    compressor, buffers = (layer.compressor, state.entries) if part == 0 else (layer.index_compressor, state.index_keys)
    if part == 2:
        slide_window(state.window[slot], tokens, len(layer.q_norm), state.next_window[slot])
    elif compressor.ratio:
        append_entries(compressor, buffers, slot, step.positions[slot], tokens, layer.frequencies, layer.eps)


@parallel
def _attend(
    task: int,
    block_count: int,
    layer: _Layer,
    step: _Step,
    state: _State,
    projected: Array,
    selected: Array,
    all_heads: Array,
) -> None:
    """Replace one token's queries for a block of heads by those heads' outputs."""
    token, block = divmod(task, block_count)
    width, slot, rotation = len(layer.head_norm), step.slots[token], step.rotations[token]
    heads = all_heads[token].reshape(-1, width)[block * BLOCK_HEADS : (block + 1) * BLOCK_HEADS]
    for head in range(len(heads)):
        apply_rms_norm(heads[head], layer.head_norm, layer.eps)
        rotate_pairs(heads[head], rotation, 1)
    queries = np.empty((width, BLOCK_HEADS), np.float32)
    transpose_queries(heads, queries)

    window, tokens, index_in_step = state.window[slot], projected[step.starts[slot] :], token - step.starts[slot]
    window_count = min(len(window), step.positions[slot] + index_in_step + 1)
    entry_count = min(step.visible_counts[token], layer.top_k) if layer.top_k else step.visible_counts[token]
    key_count = window_count + entry_count
    key_table = allocate_key_table(key_count)
    for index in range(window_count):
        row = get_recent_row(window, tokens, len(layer.q_norm), index_in_step + 1 - window_count + index)
        key_table[index] = row.ctypes.data
    for index in range(entry_count):
        entry = selected[token, index] if layer.top_k else index
        key_table[window_count + index] = state.entries.cache[slot, entry].ctypes.data

    probabilities, outputs = compute_logits(queries, key_table, key_count), np.zeros((BLOCK_HEADS, width), np.float32)
    apply_softmax(probabilities, key_count, layer.sinks[block * BLOCK_HEADS :])
    add_weighted_values(probabilities, key_table, key_count, width, outputs)
    for head in range(len(heads)):
        rotate_pairs(outputs[head], rotation, -1)
        copy_vector(heads[head], outputs[head])

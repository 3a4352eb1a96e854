"""The kernel for a sublayer's input: `graphs.decoder.stages.SublayerInput`, a hyper-connection and maybe a router."""

import math
from typing import NamedTuple

import numpy as np

from ...format.stages import Array
from .base import Kernel, KernelContext, Tensors
from .compilation import entry_point, jit
from .integer_matmul import can_multiply
from .thread_pool import Pool, parallel
from .vectors import add_scaled, apply_rms_norm, compute_inverse_rms, copy_vector, select_top_indices

_TASK_ROWS, _TASK_TOKENS = 4, 16


class HyperConnection(NamedTuple):
    matrix: Array
    bias: Array
    norm_weight: Array
    sinkhorn_iterations: int
    eps: float
    norm_eps: float

    @staticmethod
    def read(context: KernelContext) -> HyperConnection:
        matrix, bias, norm_weight = (context.weights[f"reader.{name}.weight"] for name in ("fn", "base", "norm"))
        iterations, eps, norm_eps = (context.attributes[x] for x in ("sinkhorn_iterations", "eps", "rms_norm_eps"))
        return HyperConnection(matrix, bias, norm_weight.copy(), int(iterations), eps, norm_eps)


class SublayerInputKernel(Kernel):
    def __init__(self, context: KernelContext) -> None:
        weights, self._connection = context.weights, HyperConnection.read(context)
        self._gate = weights.get("router.gate.weight", self._connection.matrix[:0])
        self._bias = weights.get("router.bias.weight", self._connection.bias[:0])
        self._table = weights.get("router.table.weight", np.empty((0, 0))).astype(np.int32)
        self._scaling = context.attributes.get("scaling", 0.0)
        self._no_routing: Tensors = {
            "token_ids": np.empty((1, 0), np.int64),
            "selected": np.empty((1, 0, 0), np.int64),
            "shares": np.empty((1, 0, 0), np.float32),
        }

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        return can_multiply(context)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        names = "token_ids", "y", "streams", "mixing", "output", "next_streams", "next_mixing", "selected", "shares"
        tensors, router = {**self._no_routing, **tensors}, (self._gate, self._bias, self._table, self._scaling)
        return _run_stage, self._connection, *router, *(tensors[x][0] for x in names)


@entry_point
def _run_stage(
    pool: Pool,
    connection: HyperConnection,
    gate: Array,
    bias: Array,
    table: Array,
    scaling: float,
    token_ids: Array,
    y: Array,
    streams: Array,
    mixing: Array,
    output: Array,
    next_streams: Array,
    next_mixing: Array,
    selected: Array,
    routing_weights: Array,
) -> None:
    apply_hyper_connection(pool, connection, y, streams, mixing, output, next_streams, next_mixing)
    for token, token_id in enumerate(token_ids):
        if not 0 <= token_id < len(table):
            raise IndexError("a token id is outside the router's table")
        copy_vector(selected[token], table[token_id])
    if len(gate):
        _route_token(pool, len(y), _multiply_floats(pool, output, gate), bias, scaling, selected, routing_weights)


@jit
def apply_hyper_connection(
    pool: Pool,
    connection: HyperConnection,
    y: Array,
    streams: Array,
    mixing: Array,
    output: Array,
    next_streams: Array,
    next_mixing: Array,
) -> None:
    """Fill the last three arrays. The head's connection has no logits for `next_mixing`, and leaves it unchanged."""
    _update_stream(pool, len(y) * streams.shape[1], y, streams, mixing, next_streams)
    logits = _multiply_floats(pool, next_streams.reshape(len(y), connection.matrix.shape[1]), connection.matrix)
    _reduce_streams(pool, len(y), connection, logits, next_streams, output, next_mixing)


@parallel
def _update_stream(task: int, y: Array, streams: Array, mixing: Array, next_streams: Array) -> None:
    token, stream = divmod(task, streams.shape[1])
    updated = next_streams[token, stream]
    updated.fill(0)
    for source in range(streams.shape[1]):
        add_scaled(updated, streams[token, source], mixing[token, source, stream])
    add_scaled(updated, y[token], mixing[token, -1, stream])


@parallel
def _reduce_streams(
    token: int, connection: HyperConnection, all_logits: Array, streams: Array, output: Array, next_mixing: Array
) -> None:
    stream_count, logits, eps = streams.shape[1], all_logits[token], connection.eps
    inverse_rms = compute_inverse_rms(streams[token].reshape(-1), connection.norm_eps)
    for index in range(len(logits)):
        logits[index] = logits[index] * inverse_rms + connection.bias[index]
    output[token].fill(0)
    for stream in range(stream_count):
        add_scaled(output[token], streams[token, stream], np.float32(1 / (1 + math.exp(-logits[stream])) + eps))
    apply_rms_norm(output[token], connection.norm_weight, connection.norm_eps)
    if len(logits) > stream_count:
        matrix = next_mixing[token]
        for stream in range(stream_count):
            matrix[stream_count, stream] = 2 / (1 + math.exp(-logits[stream_count + stream]))
        _apply_sinkhorn(logits[2 * stream_count :], connection.sinkhorn_iterations, eps, matrix[:stream_count])


@jit
def _apply_sinkhorn(logits: Array, iteration_count: int, eps: float, matrix: Array) -> None:
    size = len(matrix)
    for row in range(size):
        row_logits = logits[row * size : (row + 1) * size]
        for column in range(size):
            total = 0.0
            for logit in row_logits:
                total += math.exp(logit - row_logits[column])
            matrix[row, column] = 1 / total + eps
    for step in range(2 * iteration_count - 1):
        for index in range(size):
            line, total = matrix[index, :] if step % 2 else matrix[:, index], eps
            for value in line:
                total += value
            for element in range(size):
                line[element] /= total


@parallel
def _route_token(
    token: int, logits: Array, bias: Array, scaling: float, selected: Array, routing_weights: Array
) -> None:
    """Without a `bias`, the experts are already `selected`."""
    scores, total = logits[token], 1e-20
    for expert, logit in enumerate(scores):
        scores[expert] = math.sqrt(max(np.float64(logit), 0) + math.log1p(math.exp(-abs(np.float64(logit)))))
    if len(bias):
        biased_scores = scores.copy()
        for expert in range(len(bias)):
            biased_scores[expert] += bias[expert]
        select_top_indices(biased_scores, selected[token])
    for expert in selected[token]:
        total += scores[expert]
    for index, expert in enumerate(selected[token]):
        routing_weights[token, index] = scaling * scores[expert] / total


@jit
def _multiply_floats(pool: Pool, x: Array, matrix: Array) -> Array:
    """Return `x` times the transpose of `matrix`, which has few rows."""
    output = np.empty((len(x), len(matrix)), np.float32)
    _multiply_rows(pool, -(-len(x) // _TASK_TOKENS) * -(-len(matrix) // _TASK_ROWS), x, matrix, output)
    return output


@parallel
def _multiply_rows(task: int, x: Array, matrix: Array, output: Array) -> None:
    token_block, row_block = divmod(task, -(-len(matrix) // _TASK_ROWS))
    first, last = row_block * _TASK_ROWS, len(matrix) - 1
    rows = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
    a, b, c, d = matrix[rows[0]], matrix[rows[1]], matrix[rows[2]], matrix[rows[3]]
    for token in range(token_block * _TASK_TOKENS, min((token_block + 1) * _TASK_TOKENS, len(x))):
        sum_a = sum_b = sum_c = sum_d = np.float32(0)
        for index in range(x.shape[1]):
            value = x[token, index]
            sum_a, sum_b = sum_a + value * a[index], sum_b + value * b[index]
            sum_c, sum_d = sum_c + value * c[index], sum_d + value * d[index]
        for index, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
            output[token, rows[index]] = total

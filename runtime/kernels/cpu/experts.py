"""The kernels for routed experts in FP4, which `QmoeExperts` and `RoutedExpert` in `graphs.decoder` define."""

from typing import NamedTuple

import numpy as np

from ...format.stages import Array
from .base import Kernel, KernelContext, Tensors
from .compilation import entry_point, jit
from .fp4_matmul import RECORD_BYTES, RECORD_WIDTH, multiply_fp4, quantize_record
from .fp4_transpose import transpose_fp4
from .thread_pool import Pool, parallel
from .vectors import add_scaled, apply_swiglu, copy_vector

EXACT_TERM_COUNT = 3  # int8 terms of an input, which together have float32's precision


class _Assignments(NamedTuple):
    """The tokens of expert `experts[i]` are `tokens[starts[i] : starts[i + 1]]`, each with its routing weight."""

    experts: Array
    starts: Array
    tokens: Array
    routing_weights: Array


class _Matrices(NamedTuple):
    """Each expert's bytes are [out, in / 2], or [in, out / 2] if `is_transposed`."""

    packed: Array
    exponents: Array
    is_transposed: bool


class Fp4ExpertsKernel(Kernel):
    def __init__(self, context: KernelContext) -> None:
        self._limit = context.attributes["limit"]
        self._term_count = 1 if context.has_int8_weights and context.rounds_inputs else EXACT_TERM_COUNT

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        """With AVX-512, ONNX Runtime multiplies in float32 with fewer instructions than three terms take."""
        is_faster = context.has_int8_weights or "avx512f" not in context.cpu_features
        return is_faster and _has_whole_records(context)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        weights = (tensors[name].view(np.uint8) for name in ("w13", "w13_scale", "w2", "w2_scale"))
        x, routing_weights, output = (tensors[name][0] for name in ("hidden_states", "shares", "output"))
        return _run_experts, x, routing_weights, *weights, self._limit, self._term_count, False, output


class CudaLayoutExpertKernel(Fp4ExpertsKernel):
    """One expert of an export for a GPU. Each task transposes the strip that it multiplies."""

    @staticmethod
    def is_applicable(context: KernelContext) -> bool:
        return bool(context.attributes["is_fp4"]) and _has_whole_records(context)

    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        weights = (tensors[name][None] for name in ("w13.fp4", "w13.exponents", "w2.fp4", "w2.exponents"))
        x, output = tensors["hidden_states"][0], tensors["output"][0]
        return _run_experts, x, np.ones((len(x), 1), np.float32), *weights, self._limit, self._term_count, True, output


def _has_whole_records(context: KernelContext) -> bool:
    return all(context.attributes[name] % RECORD_WIDTH == 0 for name in ("hidden_size", "width"))


@entry_point
def _run_experts(
    pool: Pool,
    x: Array,
    routing_weights: Array,
    w13: Array,
    w13_exponents: Array,
    w2: Array,
    w2_exponents: Array,
    limit: float,
    term_count: int,
    is_transposed: bool,
    output: Array,
) -> None:
    assignments = _group_by_expert(routing_weights)
    inputs = np.empty((len(x) * term_count, x.shape[1] // RECORD_WIDTH, RECORD_BYTES), np.int8)
    _quantize_token(pool, len(x), x, term_count, inputs)
    record_count = w13_exponents.shape[1] // (2 * RECORD_WIDTH)
    activations = np.empty((len(assignments.tokens) * term_count, record_count, RECORD_BYTES), np.int8)
    task_count = len(assignments.experts) * record_count
    w13_matrices, w2_matrices = _Matrices(w13, w13_exponents, is_transposed), _Matrices(w2, w2_exponents, is_transposed)
    _compute_activations(pool, task_count, assignments, inputs, w13_matrices, limit, term_count, activations)
    _compute_outputs(pool, inputs.shape[1], assignments, activations, w2_matrices, term_count, output)


@jit
def _multiply_strip(matrices: _Matrices, expert: int, first: int, last: int, records: Array, rows: Array) -> Array:
    exponents = matrices.exponents[expert][first:last]
    if matrices.is_transposed:
        return multiply_fp4(transpose_fp4(matrices.packed[expert], first, last), exponents, records, rows)
    return multiply_fp4(matrices.packed[expert][first:last], exponents, records, rows)


@jit
def _group_by_expert(routing_weights: Array) -> _Assignments:
    token_count, expert_count = routing_weights.shape
    experts, starts = np.empty(expert_count, np.int64), np.zeros(expert_count + 1, np.int64)
    tokens, weights = np.empty(routing_weights.size, np.int64), np.empty(routing_weights.size, np.float32)
    used_count = count = 0
    for expert in range(expert_count):
        for token in range(token_count):
            if routing_weights[token, expert]:
                tokens[count], weights[count] = token, routing_weights[token, expert]
                count += 1
        if count > starts[used_count]:
            experts[used_count], starts[used_count + 1] = expert, count
            used_count += 1
    return _Assignments(experts[:used_count], starts, tokens[:count], weights)


@parallel
def _quantize_token(token: int, x: Array, term_count: int, records: Array) -> None:
    residuals = np.empty(x.shape[1], np.float32)
    copy_vector(residuals, x[token])
    for row in range(token * term_count, (token + 1) * term_count):
        for index in range(records.shape[1]):
            quantize_record(residuals[index * RECORD_WIDTH :], records[row, index])


@parallel
def _compute_activations(
    task: int,
    assignments: _Assignments,
    inputs: Array,
    w13: _Matrices,
    limit: float,
    term_count: int,
    activations: Array,
) -> None:
    """Compute one record of an expert's activations for all its tokens. The gate and up rows of `w13` alternate."""
    group, record_index = divmod(task, activations.shape[1])
    expert, start, stop = assignments.experts[group], assignments.starts[group], assignments.starts[group + 1]
    row_indices = np.empty((stop - start) * term_count, np.int64)
    for row in range(len(row_indices)):
        row_indices[row] = assignments.tokens[start + row // term_count] * term_count + row % term_count
    first, last = 2 * RECORD_WIDTH * record_index, 2 * RECORD_WIDTH * (record_index + 1)
    products = _multiply_strip(w13, expert, first, last, inputs, row_indices)
    scratch = np.empty((3, RECORD_WIDTH), np.float32)
    gate, up, values = scratch[0], scratch[1], scratch[2]
    for row in range(0, len(products), term_count):
        for term in range(1, term_count):
            add_scaled(products[row], products[row + term], np.float32(1))
        for column in range(RECORD_WIDTH):
            gate[column], up[column] = products[row, 2 * column], products[row, 2 * column + 1]
        apply_swiglu(gate, up, limit, values)
        for term in range(term_count):
            quantize_record(values, activations[start * term_count + row + term, record_index])


@parallel
def _compute_outputs(
    task: int,
    assignments: _Assignments,
    activations: Array,
    w2: _Matrices,
    term_count: int,
    output: Array,
) -> None:
    """Compute `RECORD_WIDTH` channels of every token, so that no two tasks add to the same sum."""
    first, last = task * RECORD_WIDTH, (task + 1) * RECORD_WIDTH
    sums, row_indices = np.zeros((len(output), RECORD_WIDTH), np.float32), np.arange(len(activations))
    for group, expert in enumerate(assignments.experts):
        rows = row_indices[assignments.starts[group] * term_count : assignments.starts[group + 1] * term_count]
        products = _multiply_strip(w2, expert, first, last, activations, rows)
        for index, row in enumerate(rows):
            assignment = row // term_count
            add_scaled(sums[assignments.tokens[assignment]], products[index], assignments.routing_weights[assignment])
    for token in range(len(output)):
        copy_vector(output[token][first:last], sums[token])

"""Compares a graph's outputs and state with a reference's results, for any block."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ...runtime.format.stages import Array
from ..reference.fake_quantization import FakeQuantizedValues, QuantizationFormat
from ..reference.formulas import ReferenceValues
from ..reference.integers import QuantizedInput
from ..reference.results import Arrays, Past, Reference, Results
from ..reference.selection import Ranking, SelectionResult
from .tolerances import Tolerance

MAX_SCORING_MULTIPLICATIONS = 2**34  # per run, about a second. Above this, a sample of the tokens is scored.
MIN_SCORED_TOKENS = 8

_COMPARISON_CHUNK_SIZE = 2**22  # values compared at a time


class SequenceRun(NamedTuple):
    """The inputs, initial state and results of one batch row over consecutive tokens.

    `results` holds the outputs [tokens, ...], each cache's new rows, and every other state tensor in full.
    """

    inputs: Arrays
    past: Past
    results: Arrays


class Metric(NamedTuple):
    """One value per position. A `fault` must be 0; `error`, `excess` and `shortfall` (score gap) have tolerances.

    `kept` is the top-k recall, `own error` the end-to-end output error (the reference uses its own top-k indices), and
    `loss` the quantization error against the original weights.
    """

    check_name: str
    kind: Literal["error", "excess", "shortfall", "loss", "kept", "fault", "own error"]
    positions: Array
    values: Array


def compare_outputs(
    reference: Reference, run: SequenceRun, tolerance: Tolerance, original: Reference | None = None
) -> Iterator[Metric]:
    """Yield error metrics for `run` against `reference`, in computation order.

    The reference is evaluated with the graph's top-k indices, then with its own. If `reference` has quantized weights,
    `original` has the unquantized ones: it gives the quantization error and the reference top-k indices.
    """
    expected, reference_indices, scored_tokens = reference(run.inputs, run.past, run.results), {}, np.arange(0)
    for name, result in expected.items():
        if isinstance(result, SelectionResult):
            metrics, scored_tokens, reference_indices[name] = _compare_top_k(result)
            yield from metrics
        elif isinstance(result, FakeQuantizedValues):
            yield from _compare_rounding(result, tolerance)
        elif isinstance(result, QuantizedInput):
            yield Metric(name, "excess", result.positions, _compute_excess_error(result))
        else:
            yield Metric(name, "error", result.positions, _compute_errors(run.results[name], result, tolerance))
    if original:
        del expected, result  # logits are large
        expected = (reference := original)(run.inputs, run.past, run.results)
        yield _compute_output_errors("loss", expected, run, slice(None))
        for name, result in expected.items():
            if isinstance(result, SelectionResult):
                _, scored_tokens, reference_indices[name] = _compare_top_k(result)
    if len(scored_tokens):
        if any(
            not np.array_equal(np.sort(indices), np.sort(run.results[name]))
            for name, indices in reference_indices.items()
        ):
            expected = reference(run.inputs, run.past, {**run.results, **reference_indices})
        yield _compute_output_errors("own error", expected, run, scored_tokens)


def _compute_output_errors(
    kind: Literal["loss", "own error"], expected: Results, run: SequenceRun, tokens: Array | slice
) -> Metric:
    output = expected["output"]
    assert isinstance(output, ReferenceValues)
    errors = compute_relative_errors(run.results["output"], output.values)
    return Metric("output", kind, output.positions[tokens], errors[tokens])


def _compute_excess_error(quantized: QuantizedInput) -> Array:
    """Return each token's largest quantization error beyond half a step, divided by the RMS of its exact values."""
    excess = np.maximum(np.abs(quantized.quantized_values - quantized.scaled_values).max(1) - 0.5, 0)
    return excess / np.maximum(np.sqrt(np.mean(quantized.scaled_values**2, 1)), 1)


def compute_relative_errors(actual: Array, expected: Array, min_norm: Array | float = 0) -> Array:
    """Return each row's relative L2 error. If an `expected` row and `min_norm` are zero, `actual` must be zero too."""
    chunks = (
        np.array_split(x, expected.size // _COMPARISON_CHUNK_SIZE + 1)
        for x in (actual.reshape(expected.shape), expected)
    )
    error = np.concatenate([_compute_row_norms(x.astype(np.float64) - y) for x, y in zip(*chunks, strict=True)])
    return error / np.maximum(np.hypot(_compute_row_norms(expected), min_norm), 1e-30)


def _compute_row_norms(rows: Array) -> Array:
    return np.sqrt(np.vecdot(rows, rows))


def _compute_errors(actual: Array, expected: ReferenceValues, tolerance: Tolerance) -> Array:
    """Return relative errors, with the sensitivity to softmax logit rounding added to the tolerance in quadrature.

    A softmax turns the relative error of its logits into an absolute error, which is large for outliers.
    """
    sensitivity = 0 if expected.sensitivity is None else np.linalg.norm(expected.sensitivity, axis=-1)
    return compute_relative_errors(actual, expected.values, sensitivity * tolerance.gates / tolerance.rounding)


def _compare_rounding(result: FakeQuantizedValues, tolerance: Tolerance) -> Iterator[Metric]:
    """Yield metrics for a fake-quantized tensor. A value's tolerance scales with max(row RMS, its sensitivity)."""
    positions, expected, sensitivity = result.exact
    magnitude = np.maximum(
        np.sqrt(np.mean(expected**2, axis=-1, keepdims=True)), 0 * expected if sensitivity is None else sensitivity
    )
    actual, expected_prefix, magnitude = (x[..., : result.channel_count] for x in (result.values, expected, magnitude))
    misrounded_counts = count_misrounded_blocks(
        actual, expected_prefix, magnitude, result.quantization_format, tolerance.rounding
    )
    yield Metric(f"{result.check_name} rounding", "fault", positions, misrounded_counts)
    if result.channel_count < expected.shape[-1]:
        expected_result = ReferenceValues(
            positions, np.column_stack([actual, expected[:, result.channel_count :]]), sensitivity
        )
        yield Metric(result.check_name, "error", positions, _compute_errors(result.values, expected_result, tolerance))


def count_misrounded_blocks(
    actual: Array, expected: Array, magnitude: Array, grid: QuantizationFormat, tolerance: float
) -> Array:
    """Count each row's blocks that no value within `tolerance * magnitude` of `expected` would round to."""
    actual, expected, margin = (
        grid.split_blocks(x) for x in (actual, expected, tolerance * np.broadcast_to(magnitude, expected.shape))
    )
    is_valid = np.zeros(expected.shape[:-1], bool)
    scale, max_scale = (grid.compute_scale(np.abs(expected) + shift) for shift in (-margin, margin))
    while True:
        low, rounded_actual, high = (
            grid.round_to_nearest(x, scale) for x in (expected - margin, actual, expected + margin)
        )
        is_valid |= ((low <= actual) & (actual <= high) & (rounded_actual == actual)).all(-1)
        if (is_valid | ~(scale < max_scale)[..., 0]).all():
            break
        scale = np.minimum(grid.get_next_scale(scale), max_scale)
    return (~is_valid).sum(tuple(range(1, is_valid.ndim))).astype(float)


def _compare_top_k(selected: SelectionResult) -> tuple[list[Metric], Array, Array]:
    """Check that `selected` is a valid top-k, which need not equal the reference's.

    The score gap is the best unselected score minus the worst selected score, in units of a typical score. Return the
    metrics, the indices of the scored tokens, and `selected.values` with the reference's top-k for those tokens.
    """
    ranking, selected_indices = selected.ranking, [row[row != -1] for row in selected.values]
    is_malformed = np.array(
        [
            not len(row) == len(set(row)) == min(count, ranking.top_k) or not ranking.is_valid_selection(token, row)
            for token, (row, count) in enumerate(zip(selected_indices, ranking.choice_counts, strict=True))
        ]
    )
    tokens = _sample_scored_tokens(np.flatnonzero((ranking.choice_counts > ranking.top_k) & ~is_malformed), ranking)
    key_rms = np.sqrt(np.einsum("nd,nd", ranking.keys, ranking.keys) / max(ranking.keys.size, 1))
    reference_indices, (score_gaps, recalls) = selected.values.copy(), np.zeros((2, len(tokens)))
    for row, (token, scores) in enumerate(zip(tokens, ranking.compute_scores(tokens), strict=True)):
        weights = np.hypot(ranking.weights[token], ranking.weight_error_scale[token])
        typical_score = key_rms * np.linalg.norm(weights[:, None] * ranking.q[token])
        reference_indices[token, : ranking.top_k] = top_indices = ranking.select_best_indices(scores)
        selected_scores = scores[selected_indices[token]]
        score_gap = max(np.delete(scores, selected_indices[token]).max() - selected_scores.min(), 0)
        score_gaps[row] = score_gap / max(typical_score, 1e-30)
        recalls[row] = np.mean(selected_scores >= scores[top_indices].min())
    check_name = "candidates" if ranking.block_size else "selection"
    metrics = [
        Metric(check_name, "fault", selected.positions, is_malformed.astype(float)),
        Metric(check_name, "shortfall", selected.positions[tokens], score_gaps),
        Metric(check_name, "kept", selected.positions[tokens], recalls),
    ]
    return metrics, tokens, reference_indices


def _sample_scored_tokens(tokens: Array, ranking: Ranking) -> Array:
    max_token_count = MAX_SCORING_MULTIPLICATIONS // max(ranking.keys.size * ranking.q.shape[1], 1)
    return tokens[
        np.linspace(0, len(tokens) - 1, min(len(tokens), max(max_token_count, MIN_SCORED_TOKENS))).astype(int)
    ]

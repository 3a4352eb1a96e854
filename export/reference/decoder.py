"""The decoder's stages other than attention, computed per token."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...graphs.decoder.config import (
    EmbeddingConfig,
    ExpertConfig,
    HeadConfig,
    HyperConnectionConfig,
    InputConfig,
    MixtureConfig,
    RoutingConfig,
)
from ...runtime.format.stages import Array
from .formulas import ReferenceValues, compute_rms_norm, softmax
from .results import Arrays, Past, Results, resolve_quantized_input
from .selection import Ranking, resolve_selection

_ROWS_PER_CHUNK = 512  # rows of a matrix that are held in float64 at a time
# A selection's error is measured against the spread of the router's scores. Where they are all nearly equal, this
# fraction of their magnitude is used instead, so that the limit stays above float32's resolution.
_MIN_RELATIVE_SPREAD = 0.01


class LazyMatrix(NamedTuple):
    """A tensor that may be too large to hold in float64. `read_rows` returns a slice of its rows."""

    row_count: int
    read_rows: Callable[[slice], Array]
    quantizes_inputs: bool = False  # whether the export quantizes this matrix's inputs to uint8

    def read_all(self) -> Array:
        return self.read_rows(slice(0, self.row_count))

    def multiply_inputs(self, x: Array) -> Array:
        """Multiply `x` [tokens, in] by the transpose of this matrix [out, in]."""
        y = np.empty((len(x), self.row_count))
        for start in range(0, self.row_count, _ROWS_PER_CHUNK):
            rows = slice(start, min(start + _ROWS_PER_CHUNK, self.row_count))
            y[:, rows] = x @ self.read_rows(rows).T
        return y


Weights = Mapping[str, LazyMatrix]


def compute_embedding(
    config: EmbeddingConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    y = np.concatenate([weights["embed.weight"].read_rows(slice(token, token + 1)) for token in inputs["token_ids"]])
    stream_count = config.streams.count
    mixing_matrix = np.zeros((len(y), *config.streams.mixing_shape))
    mixing_matrix[:, :stream_count], mixing_matrix[:, stream_count + 1 :, 0] = np.eye(stream_count), 1
    return create_token_results(next_streams=np.stack([y] * stream_count, 1), next_mixing=mixing_matrix, output=y)


def compute_sublayer_input(
    config: InputConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    streams, stream_count, eps = update_residual_streams(inputs), config.streams.count, config.streams.eps
    scale = np.repeat(weights["hc_scale"].read_all(), [stream_count, stream_count, stream_count * stream_count])
    logits = _compute_stream_logits(config.streams, weights, streams, scale)
    pre, is_delayed = compute_sigmoid(logits[:, :stream_count]) + eps, config.streams.is_delayed
    x = _reduce_streams(config.streams, weights, streams, inputs["mixing"][:, -1] if is_delayed else pre)

    matrix = softmax(logits[:, 2 * stream_count :].reshape(-1, stream_count, stream_count)) + eps
    matrix /= matrix.sum(1, keepdims=True) + eps
    for _ in range(config.streams.sinkhorn_iterations - 1):
        matrix /= matrix.sum(2, keepdims=True) + eps
        matrix /= matrix.sum(1, keepdims=True) + eps
    post = 2 * compute_sigmoid(logits[:, stream_count : 2 * stream_count])
    results = create_token_results(
        next_streams=streams,
        next_mixing=np.concatenate([matrix, post[:, None], *[pre[:, None]] * is_delayed], 1),
        output=x,
    )
    return results | _route_tokens(config.routing, weights, x, inputs, overrides) if config.routing else results


def compute_expert(config: ExpertConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    x, limit = inputs["hidden_states"].astype(np.float64), config.limit or np.inf
    x, w13_results = resolve_input(weights["w1.weight"], "w13", x, overrides)
    gate = np.minimum(weights["w1.weight"].multiply_inputs(x), limit)
    up = np.clip(weights["w3.weight"].multiply_inputs(x), -limit, limit)
    activations, w2_results = resolve_input(weights["w2.weight"], "w2", gate * compute_sigmoid(gate) * up, overrides)
    return w13_results | w2_results | create_token_results(output=weights["w2.weight"].multiply_inputs(activations))


def compute_expert_mixture(
    config: MixtureConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    routing_weights, y = inputs["shares"], np.zeros(inputs["hidden_states"].shape)
    for expert_index in np.flatnonzero(routing_weights.any(0)):
        expert_weights = {name: weights[f"{expert_index}.{name}"] for name in config.get_tensor_shapes()}
        y += (
            routing_weights[:, expert_index, None]
            * compute_expert(config.expert, expert_weights, inputs, past, overrides)["output"].values
        )
    return create_token_results(output=y)


def compute_head(config: HeadConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    streams = update_residual_streams(inputs)
    if config.streams.is_delayed:
        pre = inputs["mixing"][:, -1]
    else:
        logits = _compute_stream_logits(config.streams, weights, streams, weights["hc_scale"].read_all())
        pre = compute_sigmoid(logits) + config.streams.eps
    x, input_results = resolve_input(
        weights["head.weight"], "head", _reduce_streams(config.streams, weights, streams, pre), overrides
    )
    return input_results | create_token_results(output=weights["head.weight"].multiply_inputs(x))


def resolve_input(matrix: LazyMatrix, name: str, x: Array, overrides: Arrays) -> tuple[Array, Results]:
    return resolve_quantized_input(name, x, np.arange(len(x)), overrides) if matrix.quantizes_inputs else (x, {})


def update_residual_streams(inputs: Arrays) -> Array:
    y, streams, mixing_matrix = (inputs[name].astype(np.float64) for name in ("y", "streams", "mixing"))
    sources = np.concatenate([streams, y[:, None]], 1)
    return np.einsum("tij,tih->tjh", mixing_matrix[:, : sources.shape[1]], sources)


def _compute_stream_logits(config: HyperConnectionConfig, weights: Weights, streams: Array, scale: Array) -> Array:
    normalized = compute_rms_norm(streams.reshape(len(streams), -1), config.rms_norm_eps)
    return weights["hc_fn"].multiply_inputs(normalized) * scale + weights["hc_base"].read_all()


def _reduce_streams(config: HyperConnectionConfig, weights: Weights, streams: Array, pre: Array) -> Array:
    weighted_sum = np.einsum("ti,tih->th", pre, streams)
    return compute_rms_norm(weighted_sum, config.rms_norm_eps) * weights["norm.weight"].read_all()


def _route_tokens(config: RoutingConfig, weights: Weights, x: Array, inputs: Arrays, overrides: Arrays) -> Results:
    scores, token_count = np.sqrt(np.logaddexp(0, weights["gate.weight"].multiply_inputs(x))), len(x)
    if config.vocabulary:
        expert_indices = weights["gate.tid2eid"].read_all()[inputs["token_ids"]].astype(np.int64)
        results = create_token_results(selected=expert_indices)
    else:
        # Modelled as a one-head indexer with one-hot keys. Only differences affect the ranking, and none is negative.
        biased = scores + weights["gate.bias"].read_all()
        differences = biased - biased.min(1, keepdims=True)
        spread = np.sqrt(np.mean(differences**2, 1, keepdims=True))
        offset = np.maximum(_MIN_RELATIVE_SPREAD * np.abs(biased).max(1, keepdims=True) - spread, 0)
        q, ones = (differences + offset)[:, None], np.ones((token_count, 1))
        ranking = Ranking(np.full(token_count, config.experts), config.top_k, q, ones, np.eye(config.experts), 0 * ones)
        selected = resolve_selection(np.arange(token_count), ranking, overrides.get("selected"))
        expert_indices, results = selected.values.clip(0, config.experts - 1), {"selected": selected}
    selected_scores = np.take_along_axis(scores, expert_indices, 1)
    total = selected_scores.sum(1, keepdims=True) + 1e-20 if config.normalizes_weights else 1
    return results | create_token_results(shares=config.scaling * selected_scores / total)


def compute_sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def create_token_results(**values: Array) -> Results:
    return {name: ReferenceValues(np.arange(len(x)), x.reshape(len(x), -1)) for name, x in values.items()}

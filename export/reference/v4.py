"""The DeepSeek-V4 attention layer, computed one token and one entry at a time."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graphs import V4Config
from ...runtime.format.stages import Array
from .decoder import LazyMatrix
from .fake_quantization import FakeQuantizedValues, fake_quantize_entries, fake_quantize_index
from .formulas import ReferenceValues, apply_rope, compute_base_frequencies, compute_rms_norm, softmax
from .results import Arrays, Past, Results, resolve_quantized_input
from .selection import Ranking, resolve_selection

FakeQuantizer = Callable[..., FakeQuantizedValues]
"""Takes a check name, the exact values, and an optional `override` of the quantized values."""


class V4Layer(NamedTuple):
    """`weights` is keyed by the published names. For a shard, it holds only that shard's heads and output groups.

    If `quantizes_inputs` is set, the large matrices multiply the quantized inputs in `overrides`.
    """

    config: V4Config
    weights: Arrays
    uses_fake_quantization: bool
    quantizes_inputs: bool = False

    def apply_norm(self, x: Array, name: str) -> Array:
        return compute_rms_norm(x, self.config.rms_norm_eps) * self.weights[f"{name}.weight"]

    def apply_projection(self, x: Array, name: str) -> Array:
        return _matmul_float64(x, self.weights[f"{name}.weight"])

    def resolve_input(
        self, name: str, x: Array, positions: Array, overrides: Arrays, group_count: int = 1
    ) -> tuple[Array, Results]:
        """Return the input that the matrix `name` multiplies instead of `x`, and any result to verify."""
        return resolve_quantized_input(name, x, positions, overrides, group_count) if self.quantizes_inputs else (x, {})

    def apply_rope(self, x: Array, positions: Array) -> Array:
        return apply_rope(x, positions, _compute_frequencies(self.config))


class TokenProjections(NamedTuple):
    """The hidden states `x`, their `positions`, and the number of entries visible to each token.

    `q_latent` is the low-rank query for the heads, and `index_q_latent` for the indexer. `window_rows` holds the window
    before the tokens, followed by the tokens' own rows.
    """

    x: Array
    positions: Array
    visible_counts: Array
    q_latent: Array
    index_q_latent: Array
    window_rows: Array


def compute_v4_attention(layer: V4Layer, inputs: Arrays, past: Past, overrides: Arrays) -> Results:
    config, fake_quantize_kv = layer.config, partial(fake_quantize_entries, rotary_dim=layer.config.qk_rope_head_dim)
    tokens, results = project_tokens(layer, inputs, past, overrides, fake_quantize_kv)
    x, positions = tokens.x, tokens.positions
    attended_indices: Iterable[Array] = map(np.arange, tokens.visible_counts)
    past_entries, new_entries = np.zeros((2, 0, config.head_dim))
    if config.ratio:
        results["tail"], pooled = compress_tokens(layer, "compressor", x, positions, past.state["tail"])
        results["compressed"] = entries = rotate_entries(layer, pooled)
        if layer.uses_fake_quantization:
            results["compressed"] = fake_quantize_kv("compressed", entries, override=overrides.get("compressed"))
        past_entries, new_entries = past.state["compressed"], results["compressed"].values
    if config.kind == "csa":
        results["index_tail"], pooled = compress_tokens(
            layer, "indexer.compressor", x, positions, past.state["index_tail"]
        )
        results["index_keys"] = keys = rotate_entries(layer, pooled)
        if layer.uses_fake_quantization:
            results["index_keys"] = fake_quantize_index("index_keys", keys, override=overrides.get("index_keys"))
        query_results, ranking = compute_index_ranking(
            layer, tokens, [past.state["index_keys"], results["index_keys"].values], overrides, fake_quantize_index
        )
        selected = resolve_selection(positions, ranking, overrides.get("selected"))
        results |= {**query_results, "selected": selected}
        attended_indices = selected.get_valid_entries()
    return results | compute_output(layer, tokens, past_entries, new_entries, attended_indices, overrides)


def project_tokens(
    layer: V4Layer, inputs: Arrays, past: Past, overrides: Arrays, fake_quantizer: FakeQuantizer
) -> tuple[TokenProjections, Results]:
    """Compute the low-rank queries and the sliding window."""
    config, x = layer.config, inputs["hidden_states"].astype(np.float64)
    positions = past.start + np.arange(len(x))
    q_latent = layer.apply_norm(layer.apply_projection(x, "wq_a"), "q_norm")
    wq_b_input, results = layer.resolve_input("wq_b", q_latent, positions, overrides)

    kv = layer.apply_rope(layer.apply_norm(layer.apply_projection(x, "wkv"), "kv_norm"), positions)
    if layer.uses_fake_quantization:
        results["rounded_kv"] = fake_quantizer(
            "window", ReferenceValues(positions, kv), override=overrides.get("rounded_kv")
        )
        kv = results["rounded_kv"].values
    window_rows, results["window"] = slide_window(past.state["window"], kv, positions)
    visible_counts = (positions + 1) // config.ratio if config.ratio else 0 * positions
    index_q_latent = q_latent if layer.uses_fake_quantization else wq_b_input
    return TokenProjections(x, positions, visible_counts, wq_b_input, index_q_latent, window_rows), results


def compute_output(
    layer: V4Layer,
    tokens: TokenProjections,
    past_entries: Array,
    new_entries: Array,
    attended_indices: Iterable[Array],
    overrides: Arrays,
) -> Results:
    """Attend over each token's window and its `attended_indices` into `past_entries` followed by `new_entries`."""
    positions, window_size = tokens.positions, layer.config.sliding_window

    def gather_keys(t: int, entries: Array) -> Array:
        window_keys = tokens.window_rows[window_size + t + 1 - min(window_size, positions[t] + 1) : window_size + t + 1]
        past_keys = past_entries[entries[entries < len(past_entries)]]
        new_keys = new_entries[entries[entries >= len(past_entries)] - len(past_entries)]
        return np.concatenate([window_keys, past_keys, new_keys], dtype=np.float64, casting="unsafe")

    keys = map(gather_keys, range(len(positions)), attended_indices, strict=True)
    return project_output(layer, compute_attention(layer, tokens.q_latent, positions, keys), positions, overrides)


def slide_window(state: Array, new_rows: Array, positions: Array) -> tuple[Array, ReferenceValues]:
    """Return `state` followed by `new_rows` (row i is token `positions[0] - len(state) + i`), and the next state."""
    rows = np.concatenate([state.astype(np.float64), new_rows])
    return rows, ReferenceValues(
        np.maximum(positions[-1] + 1 - len(state) + np.arange(len(state)), 0), rows[-len(state) :]
    )


def compress_tokens(
    layer: V4Layer, name: str, x: Array, positions: Array, tail: Array
) -> tuple[ReferenceValues, ReferenceValues]:
    """Return the next tail, and the groups that the tokens `x` complete: pooled and normalised, but not yet rotated."""
    ratio, ape, gain = layer.config.ratio, layer.weights.get(f"{name}.ape", 0), layer.weights[f"{name}.norm.weight"]
    rows, next_tail = slide_window(
        tail, np.column_stack([layer.apply_projection(x, f"{name}.{suffix}") for suffix in ("wkv", "wgate")]), positions
    )

    def get_group(group_index: int, channels: slice) -> Array:
        values, gates = np.split(rows[group_index * ratio - (positions[0] - len(tail)) :][:ratio], 2, axis=1)
        return np.stack([values[:, channels], (gates + ape)[:, channels]])

    group_indices = np.arange(positions[0] // ratio, (positions[-1] + 1) // ratio)
    pooled, sensitivity = np.zeros((2, len(group_indices), len(gain)))
    for row, group_index in enumerate(group_indices):
        groups = [get_group(group_index, slice(-len(gain), None))]
        if layer.config.kind == "csa" and group_index > 0:
            groups.append(get_group(group_index - 1, slice(len(gain))))
        values, logits = np.concatenate(groups, axis=1)
        probabilities = softmax(logits, axis=0)
        pooled[row] = (probabilities * values).sum(0)
        sensitivity[row] = (probabilities * np.abs(values - pooled[row])).sum(0) * np.sqrt(np.mean(logits**2))
    sensitivity *= np.abs(gain) / np.sqrt(np.mean(pooled**2, axis=1, keepdims=True) + 1e-30)
    return next_tail, ReferenceValues(
        group_indices * ratio + ratio - 1, layer.apply_norm(pooled, f"{name}.norm"), sensitivity
    )


def rotate_entries(layer: V4Layer, groups: ReferenceValues) -> ReferenceValues:
    """Apply RoPE to `groups` at each group's first position. The sensitivity of each channel pair is rotated too."""
    start_positions, sensitivity = groups.positions + 1 - layer.config.ratio, groups.sensitivity
    if sensitivity is not None:
        is_even = np.arange(sensitivity.shape[1]) % 2 == 0
        sensitivity = np.hypot(
            layer.apply_rope(sensitivity * is_even, start_positions),
            layer.apply_rope(sensitivity * ~is_even, start_positions),
        )
    return ReferenceValues(groups.positions, layer.apply_rope(groups.values, start_positions), sensitivity)


def compute_index_ranking(
    layer: V4Layer,
    tokens: TokenProjections,
    key_chunks: Sequence[Array],
    overrides: Arrays,
    fake_quantizer: FakeQuantizer,
) -> tuple[Results, Ranking]:
    """Return the indexer's queries, if they are fake-quantized, and its ranking of the concatenated `key_chunks`."""
    config, x, positions, results = layer.config, tokens.x, tokens.positions, Results()
    q = layer.apply_projection(tokens.index_q_latent, "indexer.wq_b")
    q = layer.apply_rope(q.reshape(len(x), config.index_n_heads, -1), positions)
    if layer.uses_fake_quantization:
        is_scored = tokens.visible_counts > config.max_dense_entries  # otherwise a graph may skip the queries
        override = overrides["rounded_index_q"][is_scored] if "rounded_index_q" in overrides else None
        results["rounded_index_q"] = fake_quantizer(
            "index_queries", ReferenceValues(positions[is_scored], q[is_scored]), override=override
        )
        q[is_scored] = results["rounded_index_q"].values
    projection = layer.weights["indexer.weights_proj.weight"]
    all_keys = np.concatenate(key_chunks, dtype=np.float64, casting="unsafe")
    weight_error_scale = np.sqrt(x**2 @ (projection**2).T)
    return results, Ranking(tokens.visible_counts, config.index_topk, q, x @ projection.T, all_keys, weight_error_scale)


def compute_attention(layer: V4Layer, q_latent: Array, positions: Array, keys: Iterable[Array]) -> Array:
    """Return all heads' outputs for `q_latent`. `keys` yields each token's keys, which are also its values."""
    config = layer.config
    q = layer.apply_projection(q_latent, "wq_b").reshape(len(q_latent), -1, config.head_dim)
    q = layer.apply_rope(compute_rms_norm(q, config.rms_norm_eps) if config.has_head_norm else q, positions)
    output = np.empty_like(q)
    for t, token_keys in enumerate(keys):
        logits = np.column_stack([q[t] @ token_keys.T / math.sqrt(config.head_dim), layer.weights["attn_sink"]])
        output[t] = softmax(logits)[:, :-1] @ token_keys
    return layer.apply_rope(output, -positions).reshape(len(q_latent), -1)


def project_output(layer: V4Layer, head_outputs: Array, positions: Array, overrides: Arrays) -> Results:
    wo_a = np.split(layer.weights["wo_a.weight"], len(layer.weights["wo_a.weight"]) // layer.config.o_lora_rank)
    head_outputs, wo_a_results = layer.resolve_input("wo_a", head_outputs, positions, overrides, len(wo_a))
    group_outputs = np.column_stack(
        [chunk @ matrix.T for chunk, matrix in zip(np.split(head_outputs, len(wo_a), 1), wo_a, strict=True)]
    )
    group_outputs, wo_b_results = layer.resolve_input("wo_b", group_outputs, positions, overrides)
    return (
        wo_a_results
        | wo_b_results
        | {"output": ReferenceValues(positions, layer.apply_projection(group_outputs, "wo_b"))}
    )


def _matmul_float64(x: Array, matrix: Array) -> Array:
    """Return `x @ matrix.T` in float64. A float32 `matrix` is upcast in chunks of rows."""
    return LazyMatrix(len(matrix), lambda rows: matrix[rows].astype(np.float64, copy=False)).multiply_inputs(x)


def _compute_frequencies(config: V4Config) -> Array:
    base = compute_base_frequencies(config.qk_rope_head_dim, config.rope_theta)
    if not (yarn := config.yarn):
        return base
    pair_count, rotation_count = len(base), yarn.original_max_position_embeddings / (2 * math.pi)
    low = max(math.floor(pair_count * math.log(rotation_count / yarn.beta_fast, config.rope_theta)), 0)
    high = min(math.ceil(pair_count * math.log(rotation_count / yarn.beta_slow, config.rope_theta)), 2 * pair_count - 1)
    extrapolation_factor = 1 - np.clip((np.arange(pair_count, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    return base / yarn.factor * (1 - extrapolation_factor) + base * extrapolation_factor

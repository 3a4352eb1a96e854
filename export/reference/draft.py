"""The stages that DSpark's draft layers have in addition to the decoder's."""

import math

import numpy as np

from ...graphs.decoder.draft_config import DraftAttentionConfig, DraftInputConfig, DraftKeysConfig, MarkovConfig
from ...runtime.format.stages import Array
from .decoder import Weights, create_token_results, resolve_input, update_residual_streams
from .fake_quantization import fake_quantize_entries
from .formulas import ReferenceValues, apply_rope, compute_base_frequencies, compute_rms_norm, softmax
from .results import Arrays, Past, Results, resolve_quantized_input
from .v41 import fake_quantize_window


def compute_draft_input(
    config: DraftInputConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    taps = [
        update_residual_streams({name: inputs[f"{name}_{index}"] for name in ("y", "streams", "mixing")}).mean(1)
        for index in range(config.tap_count)
    ]
    x, results = resolve_input(weights["main_proj.weight"], "main_proj", np.column_stack(taps), overrides)
    context = compute_rms_norm(weights["main_proj.weight"].multiply_inputs(x), config.streams.rms_norm_eps)
    return results | create_token_results(output=context * weights["main_norm.weight"].read_all())


def compute_draft_keys(
    config: DraftKeysConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    attention, rotary_dim = config.attention, config.attention.qk_rope_head_dim
    kv = weights["wkv.weight"].multiply_inputs(inputs["hidden_states"].astype(np.float64))
    kv = compute_rms_norm(kv, attention.rms_norm_eps) * weights["kv_norm.weight"].read_all()
    kv = apply_rope(kv, inputs["token_positions"], compute_base_frequencies(rotary_dim, attention.rope_theta))
    if not config.rounding:
        return create_token_results(output=kv)
    exact, override = ReferenceValues(np.arange(len(kv)), kv), overrides.get("output")
    if config.rounding == 4:
        rounded = fake_quantize_entries("window", exact, rotary_dim, override)
    else:
        rounded = fake_quantize_window("window", exact, override=override)
    return {"rounded_kv": rounded} | create_token_results(output=rounded.values)


def compute_draft_attention(
    config: DraftAttentionConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    """Each of the `inputs` is [blocks, ...]. The matrices take the tokens of all blocks as their rows."""
    attention, results, block_count = config.attention, Results(), len(inputs["window"])
    positions, block_indices = inputs["token_positions"].ravel(), np.arange(block_count).repeat(config.block_size)
    frequencies = compute_base_frequencies(attention.qk_rope_head_dim, attention.rope_theta)
    row_overrides = {name: x.reshape(len(positions), -1) for name, x in overrides.items()}

    def project(name: str, x: Array) -> Array:
        if weights[f"{name}.weight"].quantizes_inputs:
            x, input_results = resolve_quantized_input(name, x, block_indices, row_overrides)
            results.update(input_results)
        return weights[f"{name}.weight"].multiply_inputs(x)

    q = project("wq_a", inputs["hidden_states"].reshape(len(positions), -1).astype(np.float64))
    q = project("wq_b", compute_rms_norm(q, attention.rms_norm_eps) * weights["q_norm.weight"].read_all())
    q = q.reshape(len(positions), -1, attention.head_dim)
    q = apply_rope(
        compute_rms_norm(q, attention.rms_norm_eps) if attention.has_head_norm else q, positions, frequencies
    )
    head_outputs, sinks = np.empty_like(q), weights["attn_sink"].read_all()
    for token, block in enumerate(block_indices):
        context_keys = inputs["window"][block, max(attention.sliding_window - inputs["token_positions"][block, 0], 0) :]
        keys = np.concatenate([x.astype(np.float64) for x in (context_keys, inputs["keys"][block])])
        logits = np.column_stack([q[token] @ keys.T / math.sqrt(attention.head_dim), sinks])
        head_outputs[token] = softmax(logits)[:, :-1] @ keys
    head_outputs = apply_rope(head_outputs, -positions, frequencies).reshape(len(positions), -1)
    groups = [project(f"wo_a.{group}", x) for group, x in enumerate(np.split(head_outputs, attention.o_groups, 1))]
    output = project("wo_b", np.column_stack(groups))
    return results | create_token_results(output=output.reshape(block_count, -1))


def compute_markov_head(
    config: MarkovConfig, weights: Weights, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    x = np.concatenate([weights["embed.weight"].read_rows(slice(token, token + 1)) for token in inputs["token_ids"]])
    x, results = resolve_input(weights["head.weight"], "head", x, overrides)
    return results | create_token_results(output=weights["head.weight"].multiply_inputs(x))

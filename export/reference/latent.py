"""Ternary latent attention, directly from its formula: caches are decompressed, and no matrices are folded."""

import numpy as np

from ...graphs import LatentConfig
from .formulas import ReferenceValues, apply_rope, compute_base_frequencies, compute_rms_norm, softmax
from .results import Arrays, Past, Results


def compute_latent_attention(
    config: LatentConfig, weights: Arrays, inputs: Arrays, past: Past, overrides: Arrays
) -> Results:
    nope_dim, head_count = config.qk_nope_head_dim, config.num_attention_heads
    x, latent, key_rope = (inputs[prefix].astype(np.float64) for prefix in ("hidden_states", "latent", "key_rope"))
    positions = past.start + np.arange(len(x))
    q = (compute_rms_norm(x, config.rms_norm_eps) * weights["wq_norm.weight"]) @ weights["wq"].T
    q = q.reshape(len(x), head_count, -1)
    frequencies = compute_base_frequencies(config.qk_rope_head_dim, config.rope_theta)
    q = apply_rope(q, positions, frequencies) / np.sqrt(q.shape[-1])
    wk, wv = np.split(weights["wkv_b"].reshape(head_count, -1, config.kv_lora_rank), [nope_dim], axis=1)
    q = np.concatenate([np.einsum("thn,hnc->thc", q[..., :nope_dim], wk, optimize=True), q[..., nope_dim:]], axis=-1)

    results: Results = {}
    pooled = np.zeros((len(x), head_count, config.kv_lora_rank))
    for cache_name, prefix, stride in [
        ("main", "csa", 1),
        *([("wide", "hca", config.hca_stride)] if config.hca_dim else []),
    ]:
        identity, is_stored = np.eye(config.kv_lora_rank), positions % stride == 0
        new_rows = np.column_stack([latent @ weights.get(f"{prefix}_compress", identity).T, key_rope])[is_stored]
        results[cache_name] = ReferenceValues(positions[is_stored], new_rows)
        rows = np.concatenate([past.state[cache_name].astype(np.float64), new_rows])
        decompressed = rows[:, : -config.qk_rope_head_dim] @ weights.get(f"{prefix}_decompress", identity).T
        keys = np.column_stack([decompressed, rows[:, -config.qk_rope_head_dim :]])
        for t, visible_count in enumerate(positions // stride + 1):
            pooled[t] += softmax(q[t] @ keys[:visible_count].T) @ decompressed[:visible_count]
    y = np.einsum("thc,hvc->thv", pooled, wv, optimize=True).reshape(len(x), -1) @ weights["wo"].T
    return results | {"output": ReferenceValues(positions, y)}

"""Writes for llama.cpp a one-layer DeepSeek-V4 model whose vocabulary and feed-forward part are negligible."""

import gguf
import numpy as np

VOCAB_SIZE, EXPERT_COUNT, INTERMEDIATE_SIZE, STREAM_COUNT = 64, 2, 32, 4
GGUF_NAMES = {
    "wq_a.weight": "attn_q_a",
    "q_norm.weight": "attn_q_a_norm",
    "wq_b.weight": "attn_q_b",
    "wkv.weight": "attn_kv",
    "kv_norm.weight": "attn_kv_a_norm",
    "attn_sink": "attn_sinks",
    "wo_a.weight": "attn_output_a",
    "wo_b.weight": "attn_output_b",
    "indexer.wq_b.weight": "indexer.attn_q_b",
    "indexer.weights_proj.weight": "indexer.proj",
    **{
        f"{prefix}.{part}": f"{gguf_prefix}_{name}"
        for prefix, gguf_prefix in (("compressor", "attn_compressor"), ("indexer.compressor", "indexer_compressor"))
        for part, name in (("wkv.weight", "kv"), ("wgate.weight", "gate"), ("ape", "ape"), ("norm.weight", "norm"))
    },
}


def create_gguf_writer(path, layers, overrides):
    """Create a writer with the model's metadata, updated by `overrides`. Dimensions come from `layers[0]`."""
    config, hidden_size = layers[0], layers[0].hidden_size
    writer = gguf.GGUFWriter(path, "deepseek4")
    settings = {
        "block_count": len(layers),
        "context_length": 2**20,
        "embedding_length": hidden_size,
        "vocab_size": VOCAB_SIZE,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": 1,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.sliding_window": config.sliding_window,
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "attention.output_group_count": config.o_groups,
        "attention.output_lora_rank": config.o_lora_rank,
        "attention.compress_rope_freq_base": config.rope_theta,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.freq_base": 1e4,
        "expert_count": EXPERT_COUNT,
        "expert_used_count": 1,
        "expert_shared_count": 1,
        "expert_feed_forward_length": INTERMEDIATE_SIZE,
        "expert_gating_func": 4,  # square root of softplus
        "expert_weights_scale": 1.0,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
        "hash_layer_count": 0,
        "hyper_connection.count": STREAM_COUNT,
        "hyper_connection.sinkhorn_iterations": 1,
        "hyper_connection.epsilon": 1e-6,
    }
    for key, value in (settings | overrides).items():
        {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}[type(value)](
            f"deepseek4.{key}", value
        )
    writer.add_array("deepseek4.attention.compress_ratios", [layer.ratio for layer in layers])
    writer.add_tokenizer_model("none")
    return writer


def write_gguf(path, source, layer, matrix_type):
    """Write `layer` of `source` as a one-layer model, with matrices in `matrix_type`: F32, F16 or Q8_0."""
    config, hidden_size = source.layers[layer], source.layers[layer].hidden_size
    writer = create_gguf_writer(path, [config], {})
    mixing_size = (2 + STREAM_COUNT) * STREAM_COUNT
    shapes = {
        "token_embd": (VOCAB_SIZE, hidden_size),
        "output": (VOCAB_SIZE, hidden_size),
        "output_norm": (hidden_size,),
    }
    shapes |= {
        "output_hc_fn": (STREAM_COUNT, STREAM_COUNT * hidden_size),
        "output_hc_base": (STREAM_COUNT,),
        "output_hc_scale": (1,),
    }
    for part in ("attn", "ffn"):
        shapes |= {
            f"blk.0.{part}_norm": (hidden_size,),
            f"blk.0.hc_{part}_fn": (mixing_size, STREAM_COUNT * hidden_size),
        }
        shapes |= {f"blk.0.hc_{part}_base": (mixing_size,), f"blk.0.hc_{part}_scale": (3,)}
    for part, shape in (
        ("gate", (INTERMEDIATE_SIZE, hidden_size)),
        ("up", (INTERMEDIATE_SIZE, hidden_size)),
        ("down", (hidden_size, INTERMEDIATE_SIZE)),
    ):
        shapes |= {f"blk.0.ffn_{part}_exps": (EXPERT_COUNT, *shape), f"blk.0.ffn_{part}_shexp": shape}
    shapes["blk.0.ffn_gate_inp"] = (EXPERT_COUNT, hidden_size)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = np.ones(shape, np.float32) if "norm" in name else 0.02 * rng.standard_normal(shape, np.float32)
        writer.add_tensor(f"{name}.weight", values)
    writer.add_tensor("blk.0.exp_probs_b.bias", np.zeros(EXPERT_COUNT, np.float32))

    read_tensor = source.get_layer_weights(layer).read
    for name in config.get_tensor_shapes():
        values, ggml_type = read_tensor(name).numpy(), None
        if values.ndim == 2 and not name.endswith("ape"):
            ggml_type = gguf.GGMLQuantizationType[matrix_type]
            values = gguf.quantize(values, ggml_type)
        writer.add_tensor(f"blk.0.{GGUF_NAMES[name]}.weight", values, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

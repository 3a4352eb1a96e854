"""A whole model for llama.cpp: its experts in MXFP4, and its other matrices in Q8_0."""

import gguf
import numpy as np

from .llama_layer import GGUF_NAMES, create_gguf_writer

_Q8_0, _MXFP4 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.MXFP4
_EXPERT_NAMES = {"w1.weight": "gate", "w3.weight": "up", "w2.weight": "down"}
_EMBEDDING_NAMES = {"embed.weight": "token_embd.weight", "head.weight": "output.weight"}
_ROUTER_NAMES = {
    "gate.weight": "ffn_gate_inp.weight",
    "gate.bias": "exp_probs_b.bias",
    "gate.tid2eid": "ffn_gate_tid2eid.weight",
}


def write_model(path, source):
    stages = {stage.kind: stage for stage in source.decoder.stage_specs}
    routing, streams = stages["expert_input"].config.routing, stages["head"].config.streams
    settings = {
        "vocab_size": source.decoder.vocab_size,
        "expert_count": routing.experts,
        "expert_used_count": routing.top_k,
        "expert_feed_forward_length": stages["experts"].config.width,
        "expert_weights_scale": routing.scaling,
        "hash_layer_count": source.config["num_hash_layers"],
        "hyper_connection.sinkhorn_iterations": streams.sinkhorn_iterations,
    }
    writer = create_gguf_writer(path, source.layers, settings)

    def add_tensor(name, values, quantize):
        writer.add_tensor(
            name, gguf.quantize(values, _Q8_0) if quantize else values, raw_dtype=_Q8_0 if quantize else None
        )

    for layer, config in enumerate(source.layers):
        for name, shape in config.get_tensor_shapes().items():
            values = source.get_layer_weights(layer).read(name).numpy()
            add_tensor(f"blk.{layer}.{GGUF_NAMES[name]}.weight", values, len(shape) == 2 and not name.endswith("ape"))
    for stage in source.decoder.stage_specs:
        for name in stage.config.get_tensor_shapes():
            if stage.kind == "experts":
                stacked = np.stack(
                    [_pack_mxfp4(source.get_stage_weights(stage, k).stored(name)) for k in range(stage.expert_count)]
                )
                writer.add_tensor(f"blk.{stage.layer}.ffn_{_EXPERT_NAMES[name]}_exps.weight", stacked, raw_dtype=_MXFP4)
            else:
                values = source.get_stage_weights(stage).read(name).numpy()
                values = values.astype(np.int32) if name == "gate.tid2eid" else values
                add_tensor(_get_gguf_name(stage, name), values, name in _EXPERT_NAMES or name in _EMBEDDING_NAMES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _get_gguf_name(stage, name):
    if name in _EMBEDDING_NAMES:
        return _EMBEDDING_NAMES[name]
    if stage.kind == "head":
        return f"output_{name.removesuffix('.weight')}.weight"
    if name in _EXPERT_NAMES:
        return f"blk.{stage.layer}.ffn_{_EXPERT_NAMES[name]}_shexp.weight"
    sublayer = "attn" if stage.kind == "attention_input" else "ffn"
    default_name = (
        f"{sublayer}_norm.weight" if name == "norm.weight" else f"hc_{sublayer}_{name.removeprefix('hc_')}.weight"
    )
    return f"blk.{stage.layer}.{_ROUTER_NAMES.get(name, default_name)}"


def _pack_mxfp4(tensor):
    """Repack `tensor` losslessly. Each block is an exponent byte, then 16 bytes that each hold columns i and i + 16."""
    packed = tensor.raw_values.numpy().view(np.uint8)
    nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, 2, 16)
    exponents = (np.log2(tensor.scales.numpy()) + 127).astype(np.uint8)[..., None]
    return np.concatenate([exponents, nibbles[:, :, 0] | nibbles[:, :, 1] << 4], -1).reshape(len(packed), -1)

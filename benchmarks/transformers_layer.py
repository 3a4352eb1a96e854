"""transformers' DeepseekV4Attention, called as its model calls it. The tests use it as their oracle."""

import copy

import torch
from transformers import DeepseekV4Config, DynamicCache
from transformers.masking_utils import create_compression_mask, create_sliding_window_causal_mask
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention, DeepseekV4RotaryEmbedding

from csaport.export.families.v4.tensors import to_transformers_name

# Config overrides that make everything except attention negligible.
SMALL_MODEL_OVERRIDES = {
    "vocab_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "num_hash_layers": 0,
    "hc_sinkhorn_iters": 1,
}


def create_transformers_config(config, **overrides):
    return DeepseekV4Config(**copy.deepcopy(config) | overrides, attn_implementation="eager")


def read_transformers_weights(source, layer):
    read_tensor = source.get_layer_weights(layer).read
    return {to_transformers_name(name): read_tensor(name) for name in source.layers[layer].get_tensor_shapes()}


def restore_cache(cache, state, position):
    """Load a csaport `state` [batch, rows, width] at `position` into one layer's `cache`."""
    window = state["window"][:, None, -position:]
    cache.update(window, window)
    cache.cumulative_length = position
    for name, entries, tail in (("compressor", "compressed", "tail"), ("indexer", "index_keys", "index_tail")):
        if entries in state:
            ratio = position // state[entries].shape[1]
            cache.compressed_states[name] = state[entries]
            cache.compression_tails[name] = torch.nn.functional.pad(state[tail][:, ratio:], (0, 0, 0, ratio))


class TransformersLayer:
    def __init__(self, source, layer, dtype=torch.float32, device="cpu"):
        self.device = device
        self.config, self.layer, self.dtype = create_transformers_config(source.config), layer, dtype
        self.attention = DeepseekV4Attention(self.config, layer).eval()
        self.attention.load_state_dict(read_transformers_weights(source, layer))
        for name, parameter in self.attention.named_parameters():
            if "proj" in name or name == "sinks":  # other parameters stay float32, as in from_pretrained
                parameter.data = parameter.data.to(dtype)
        self.attention.to(device)
        self.rotary = DeepseekV4RotaryEmbedding(self.config).to(device)
        self.cache = DynamicCache(config=self.config)

    def restore(self, snapshot):
        """Load a csaport `snapshot`. All its sequences must be at one position, a multiple of the compression ratio."""
        state = {
            name: torch.stack([torch.tensor(row[name].astype("float32")) for row in snapshot.rows])
            for name in snapshot.rows[0]
        }
        state, position = (
            {name: rows.to(self.device, self.dtype) for name, rows in state.items()},
            snapshot.positions[0],
        )
        self.cache = DynamicCache(config=self.config)
        restore_cache(self.cache.layers[self.layer], state, position)

    def run(self, x):
        return self.run_on_device(torch.as_tensor(x).to(self.device, self.dtype)).float().cpu().numpy()

    @torch.inference_mode()
    def run_on_device(self, x):
        """Return the output for `x`, which is on the layer's device, after synchronizing that device."""
        positions = torch.arange(x.shape[1], device=x.device)[None] + self.cache.get_seq_length(self.layer)
        mask_arguments = {"config": self.config, "inputs_embeds": x, "attention_mask": None, "cache": self.cache}
        mask_arguments |= {"position_ids": positions, "layer_idx": self.layer}
        masks = {"sliding_attention": create_sliding_window_causal_mask(**mask_arguments)}
        if self.attention.compressor is not None:
            masks["compression"] = create_compression_mask(**mask_arguments)
        layer_type = self.attention.rope_layer_type
        rotation = {layer_type: self.rotary(x, position_ids=positions, layer_type=layer_type)}
        y = self.attention(x, rotation, positions, masks, self.cache)[0]
        if y.is_cuda:
            torch.cuda.synchronize()
        return y

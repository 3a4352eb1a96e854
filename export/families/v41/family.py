"""DeepSeek-V4.1 as a family, with its presets. Its tensors are named and stored as V4's are."""

from collections.abc import Sequence

import numpy as np

from ....graphs import V41Attention, V41Config
from ....runtime.format.stages import Array
from ...checkpoints.config_fields import ConfigFields
from ...reference.v41 import compute_v41_attention
from ..base import Config
from ..v4.family import V4Family
from ..v4.quantization import read_scale_block_shape
from . import config as v41
from .decoder import V41Decoder

FP8_BLOCK_SIZE = 32
_FLASH = {
    "num_hidden_layers": 6,
    "compress_ratios": [0, 2, 2, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 4],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "hidden_size": 5120,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "rms_norm_eps": 1e-20,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "vocab_size": 129280,
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2304,
    "expert_dtype": "fp4",
    "engram_layer_ids": [1],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 1,
    # These three are not Flash's. They suit the presets' tokenizer, and keep the table small.
    "engram_compressed_vocab_size": 232,
    "engram_vocab_size": 10000,
    "engram_num_embeddings": [242682],
}
_TINY = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "index_n_heads": 8,
    "index_head_dim": 32,
    "index_topk": 16,
    "candidate_topk_blocks": 6,
    "vocab_size": 300,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_vocab_size": 100,
    "engram_num_embeddings": [660],
}


class V41Family(V4Family):
    model_types = ("deepseek_v41", "deepseek_v41_text")
    presets = {  # noqa: RUF012
        "v41-tiny": {"model_type": "deepseek_v41", "text_config": _FLASH | _TINY},
        "v41-flash": {"model_type": "deepseek_v41", "text_config": _FLASH},
    }
    default_rounding = "deepseek"  # every other implementation applies it
    block = V41Attention
    reference_function = staticmethod(compute_v41_attention)
    query_norm_range = (0.5, 1.5)  # no later norm rescales the logits to a significant magnitude

    def get_text_fields(self, fields: ConfigFields) -> ConfigFields:
        return v41.get_text_fields(fields)

    def read_layer_configs(self, fields: ConfigFields) -> list[Config]:
        self.get_scale_block_shape(fields)
        return list(v41.read_v41_layer_configs(fields))

    def get_scale_block_shape(self, fields: ConfigFields) -> tuple[int, int]:
        """Return the FP8 block shape. Reject unsupported quantization both at the top level and in `text_config`."""
        root_shape, text_shape = (
            read_scale_block_shape(section, FP8_BLOCK_SIZE) for section in (fields, self.get_text_fields(fields))
        )
        return root_shape if "quantization_config" in fields else text_shape

    def create_decoder_family(self, fields: ConfigFields) -> V41Decoder:
        return V41Decoder(fields, self.get_scale_block_shape(fields))

    def get_producer_layers(self, layers: Sequence[V41Config], layer: int) -> dict[str, int]:
        return v41.find_v41_producer_layers(layers, layer)

    def generate_shared_input(
        self, config: V41Config, port: str, positions: Array, slot_count: int, rng: np.random.Generator
    ) -> Array:
        indices = np.full((len(positions), slot_count), -1)
        for token_indices, entry_count in zip(indices, (positions + 1) // config.ratio, strict=True):
            if port == "selected":
                token_indices[:entry_count] = rng.choice(entry_count, min(entry_count, slot_count), replace=False)
            elif block_count := -(-entry_count // config.candidate_block_size):
                older_blocks = rng.choice(block_count - 1, min(block_count, slot_count) - 1, replace=False)
                token_indices[:block_count] = [*np.sort(older_blocks), block_count - 1]
        return indices

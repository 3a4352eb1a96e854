"""DeepSeek-V4 attention as a family, with its presets."""

from collections.abc import Container, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ....graphs import Settings, V4Attention, V4Config
from ....graphs.block import TensorLoader
from ....runtime.format.stage_files import StageFiles
from ....runtime.format.stages import Array
from ...checkpoints.config_fields import ConfigFields
from ...reference.formulas import load_float64_tensors
from ...reference.results import Reference
from ...reference.v4 import V4Layer, compute_v4_attention
from ...stored_weights import StoredWeights
from ..base import Family, QuantizedReferences
from ..checkpoint_tensor import CheckpointTensor
from . import tensors
from .config import read_v4_layer_configs
from .decoder import V4Decoder
from .decoder_config import DecoderVariant, build_stage_specs
from .quantization import read_scale_block_shape
from .stored_matrices import create_shard_reader, iter_stored_matrices

_FLASH = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "vocab_size": 129280,
    "num_hash_layers": 1,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "expert_dtype": "fp4",
}
_PRO = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024}
_PRO |= {"n_routed_experts": 384, "moe_intermediate_size": 3072}
_TINY = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "head_dim": 80,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "index_n_heads": 8,
    "index_head_dim": 32,
    "index_topk": 16,
    "vocab_size": 300,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
}


class V4Family(Family):
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v4", "deepseek_ref")  # the second is SGLang's name for it
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"tiny": _FLASH | _TINY, "flash": _FLASH, "pro": _FLASH | _PRO}
    block: Any = V4Attention
    query_norm_range = (0.025, 0.05)
    reference_function = staticmethod(compute_v4_attention)

    def read_layer_configs(self, fields: ConfigFields) -> list[V4Config]:
        self.get_scale_block_shape(fields)
        return read_v4_layer_configs(fields)

    def get_scale_block_shape(self, fields: ConfigFields) -> tuple[int, int]:
        return read_scale_block_shape(fields)

    def create_reference(self, config: V4Config, settings: Settings, read_weight: TensorLoader) -> Reference:
        return partial(self.reference_function, _build_reference_layer(config, settings, read_weight))

    def create_quantized_references(
        self, config: V4Config, settings: Settings, read_weight: TensorLoader, files: StageFiles
    ) -> QuantizedReferences:
        original, weights, mismatched_names = _build_reference_layer(config, settings, read_weight), {}, []
        for name, matrix in iter_stored_matrices(StoredWeights(files), config):
            if matrix.is_quantized:
                weights[name] = matrix.values  # in float32, so that two references take less memory
                mismatched_names += [] if matrix.matches_within_rounding(original.weights[name]) else [name]
        exported = original._replace(
            weights={**original.weights, **weights}, quantizes_inputs=files.stage.integer_products
        )
        return QuantizedReferences(
            partial(self.reference_function, exported), partial(self.reference_function, original), mismatched_names
        )

    def create_decoder_family(self, fields: ConfigFields) -> V4Decoder:
        return V4Decoder(fields, build_stage_specs(fields, DecoderVariant()), self.get_scale_block_shape(fields))

    def get_warnings(self, fields: ConfigFields) -> list[str]:
        if any(name.startswith(("vision_", "image_")) for name in fields):
            return ["image tokens are not supported: the exported layers treat every token as text"]
        return []

    def get_layer_index(self, key: str) -> int | None:
        return tensors.get_layer_index(key)

    def locate_tensors(
        self, checkpoint_keys: Container[str], fields: ConfigFields, config: V4Config, layer: int
    ) -> dict[str, CheckpointTensor]:
        return tensors.locate_attention_tensors(checkpoint_keys, config, layer, self.get_scale_block_shape(fields))

    def generate_tensor(self, config: V4Config, name: str, rng: np.random.Generator) -> Array:
        """Generate a tensor with the variance of real weights: norm weights of 1 and biases of 0 would hide bugs."""
        shape = config.get_tensor_shapes()[name]
        ranges = {
            "q_norm.weight": self.query_norm_range,
            "norm.weight": (-0.2, 2.3),
            "ape": (-3.4, 0.9),
            "sink": (-1.5, 2.5),
        }
        for suffix, (low, high) in ranges.items():
            if name.endswith(suffix):
                return rng.uniform(low, high, shape).astype(np.float32)
        matrix = rng.standard_normal(shape, np.float32)
        matrix *= rng.uniform(1.1, 2.1, (shape[0], 1)).astype(np.float32) * np.float32(config.hidden_size**-0.5)
        return matrix


def _build_reference_layer(config: V4Config, settings: Settings, read_weight: TensorLoader) -> V4Layer:
    weights = load_float64_tensors(create_shard_reader(read_weight, settings), config.get_tensor_shapes())
    return V4Layer(config, weights, settings.rounding == "deepseek")

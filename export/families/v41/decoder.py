"""The DeepSeek-V4.1 decoder: V4's stages with delayed input weights, and an Engram before some layers."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from ....graphs import V41Config
from ....graphs.decoder.config import (
    DelayedHyperConnectionConfig,
    EngramConfig,
    RoutingConfig,
    UnnormalizedRoutingConfig,
)
from ....graphs.decoder.engram import Engram
from ....runtime.errors import InputError
from ....runtime.format.stages import Array
from ...checkpoints.config_fields import ConfigFields
from ...checkpoints.stored_tensor import StoredTensor
from ...reference.engram import compute_engram
from ..decoder_family import DecoderStageSpec, TableSpec
from ..v4.decoder import V4Decoder
from ..v4.decoder_config import DecoderVariant, build_stage_specs
from ..v4.draft_config import DraftVariant
from ..v4.tensors import find_scale_key, find_unique_key
from .config import get_text_fields
from .engram import compute_token_map, read_ngram_spec
from .table_tensor import TableTensor


class V41Decoder(V4Decoder):
    chat_version = "v4.1"
    draft_variant = DraftVariant(4.1, V41Config, 0, {1: UnnormalizedRoutingConfig})

    def __init__(self, root_fields: ConfigFields, block_shape: tuple[int, int]) -> None:
        fields = get_text_fields(root_fields)
        routing_class = UnnormalizedRoutingConfig if fields.read_integer("num_experts_per_tok") == 1 else RoutingConfig
        specs = build_stage_specs(fields, DecoderVariant(DelayedHyperConnectionConfig, routing_class, 1e-20, 0))
        if any(spec.config.routing.vocabulary for spec in specs if spec.kind == "expert_input"):
            raise ValueError("num_hash_layers must be 0: V4.1 has no hash routing")
        super().__init__(fields.merge(root_fields), specs, block_shape)
        self.ngram_spec = read_ngram_spec(fields, specs[-1].layer + 1, self.vocab_size)
        for table in self.ngram_spec.tables if self.ngram_spec else ():
            config = EngramConfig(specs[0].config.streams, len(table.moduli) * table.width)
            index = [(spec.kind, spec.layer) for spec in specs].index(("attention_input", table.layer))
            specs.insert(index, DecoderStageSpec(table.layer, "engram", Engram, config, compute_engram))

    def compute_token_map(self, tokenizer: Any) -> Array:
        return compute_token_map(tokenizer)

    def locate_table(self, checkpoint_keys: Collection[str], table: TableSpec) -> TableTensor:
        keys = [f"{prefix}layers.{table.layer}.engram.embed.weight" for prefix in ("", "model.")]
        if (key := find_unique_key(keys, checkpoint_keys)) is None:
            raise InputError(f"tensor {keys[0]} is missing from the checkpoint")
        return TableTensor(key, find_scale_key(key, checkpoint_keys), table.row_count, table.width)

    def generate_tensor(self, spec: DecoderStageSpec, name: str, rng: np.random.Generator) -> StoredTensor:
        if name in ("q_weight", "k_weight"):
            return StoredTensor(torch.from_numpy(rng.uniform(0.5, 1.5, spec.config.get_tensor_shapes()[name])).float())
        return super().generate_tensor(spec, name, rng)

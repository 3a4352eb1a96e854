"""Ternary latent attention: config parsing, ternary matrices with their scales, and the preset."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...graphs import LatentAttention, LatentConfig, Settings
from ...graphs.block import TensorLoader
from ...graphs.parts.layers import TernaryLinear
from ...runtime.errors import InputError
from ...runtime.format.stages import Array
from ..checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from ..checkpoints.config_fields import ConfigFields
from ..checkpoints.stored_tensor import StoredTensor
from ..reference.formulas import load_float64_tensors
from ..reference.latent import compute_latent_attention
from ..reference.results import Reference
from .base import Family
from .checkpoint_tensor import CheckpointTensor

_SIZE_FIELDS = (
    "hidden_size",
    "num_attention_heads",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
_PRESET = {
    "model_type": "latent_attention",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "csa_dim": 16,
    "hca_dim": 8,
    "hca_stride": 32,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "ternary_group_size": 32,
}


class LatentFamily(Family):
    model_types = ("latent_attention",)
    presets = {"latent": _PRESET}  # noqa: RUF012
    default_context = 65536
    block = LatentAttention

    def read_layer_configs(self, fields: ConfigFields) -> list[LatentConfig]:
        for name in ("rope_scaling", "rope_parameters", "attention_bias", "sliding_window", "q_lora_rank"):
            if fields.get(name, False):
                raise ValueError(f"{name} is set, but latent attention does not support it: remove the field")
        hca_dim = fields.read_integer("hca_dim", minimum=0)
        config = LatentConfig(
            **{name: fields.read_integer(name) for name in _SIZE_FIELDS},
            csa_dim=fields.read_integer("csa_dim", minimum=0),
            hca_dim=hca_dim,
            hca_stride=fields.read_integer("hca_stride") if hca_dim else 1,
            rope_theta=fields.read_float("rope_theta", 10000, exclusive_minimum=1),
            rms_norm_eps=fields.read_float("rms_norm_eps", 1e-6),
            ternary_group_size=fields.read_integer("ternary_group_size", 0, minimum=0),
        )
        return [config]

    def create_reference(self, config: LatentConfig, settings: Settings, read_weight: TensorLoader) -> Reference:
        return partial(compute_latent_attention, config, load_float64_tensors(read_weight, config.get_tensor_shapes()))

    def get_layer_index(self, key: str) -> int | None:
        """Return None for a cache's matrices, which the checkpoint may retain when `csa_dim` or `hca_dim` is 0."""
        return None if re.fullmatch(r"(csa|hca)_(de)?compress\.(ternary|scale)", key) else 0

    def locate_tensors(
        self, checkpoint_keys: Container[str], fields: ConfigFields, config: LatentConfig, layer: int
    ) -> dict[str, CheckpointTensor]:
        tensors: dict[str, CheckpointTensor] = {}
        for name, shape in config.get_tensor_shapes().items():
            tensors[name] = (
                _TernaryMatrix(name, shape, config.ternary_group_size) if len(shape) == 2 else _NormWeight(name, shape)
            )
            for key in tensors[name].keys:
                if key not in checkpoint_keys:
                    raise InputError(f"tensor {key} is missing from the checkpoint")
        return tensors

    def generate_tensor(self, config: LatentConfig, name: str, rng: np.random.Generator) -> Array:
        shape, group_size = config.get_tensor_shapes()[name], config.ternary_group_size
        if len(shape) == 1:
            return rng.uniform(0.3, 1.7, shape).astype(np.float32)
        scale = rng.uniform(0.6, 1.8, (shape[0], -(-shape[1] // group_size))).astype(np.float32) / np.float32(
            shape[1] ** 0.5
        )
        return rng.integers(-1, 2, shape, np.int8) * scale.repeat(group_size, 1)[:, : shape[1]]

    def complete_config(self, config: LatentConfig, read_weight: TensorLoader) -> LatentConfig:
        return replace(
            config,
            wq_block=TernaryLinear.find_block_size(read_weight("wq")),
            wo_block=TernaryLinear.find_block_size(read_weight("wo")),
        )


@dataclass
class _NormWeight(CheckpointTensor):
    name: str
    shape: tuple[int, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.name,)

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint.get_header(self.name, FLOAT_DTYPES, self.shape)

    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        return StoredTensor(load_tensor(self.name))


@dataclass
class _TernaryMatrix(CheckpointTensor):
    name: str
    shape: tuple[int, ...]
    group_size: int

    @property
    def keys(self) -> tuple[str, str]:
        return f"{self.name}.ternary", f"{self.name}.scale"

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint.get_header(self.keys[0], ("I8",), self.shape)
        self._get_block_shape(checkpoint.get_header(self.keys[1], FLOAT_DTYPES).shape)

    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        values, scales = map(load_tensor, self.keys)
        for bound in values.aminmax():
            if not -1 <= bound <= 1:
                raise InputError(f"{self.keys[0]} contains {int(bound)}, expected only -1, 0 and 1")
        block_shape = self._get_block_shape(tuple(scales.shape))
        return StoredTensor(values, scales.float().reshape(self.shape[0] // block_shape[0], -1), block_shape)

    def _get_block_shape(self, scale_shape: tuple[int, ...]) -> tuple[int, int]:
        """Return the (rows, columns) block that shares one scale, for scales of shape `scale_shape`."""
        output_size, input_size = self.shape
        grouped_shape = (output_size, -(-input_size // (self.group_size or input_size)))
        if scale_shape == (output_size,) == (input_size,) and output_size > 1:
            raise InputError(
                f"{self.keys[1]} has shape [{output_size}], which is ambiguous for a square matrix "
                f"(scale by row or by column): save it as [{output_size}, 1] or [1, {input_size}]"
            )
        if scale_shape == grouped_shape:
            return 1, self.group_size or input_size
        if scale_shape == (output_size,):
            return 1, input_size
        scale_rows, scale_columns = (1, 1, *scale_shape)[-2:]
        if len(scale_shape) > 2 or scale_rows not in (1, output_size) or scale_columns not in (1, input_size):
            raise InputError(
                f"{self.keys[1]} has shape {list(scale_shape)}, expected {list(grouped_shape)} (from "
                f"ternary_group_size) or a shape that broadcasts to {list(self.shape)}"
            )
        return output_size // scale_rows, input_size // scale_columns

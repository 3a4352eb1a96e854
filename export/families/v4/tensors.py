"""DeepSeek-V4's attention tensors: their names in each scheme, and their FP8 scales."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ....graphs import V4Config
from ....graphs.block import TensorLoader
from ....runtime.errors import InputError
from ...checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from ...checkpoints.stored_tensor import StoredTensor
from ...checkpoints.tensor_file import TensorHeader
from ..checkpoint_tensor import CheckpointTensor

FP8_DTYPE, SCALE_DTYPES = "F8_E4M3", ("F8_E8M0", "U8", *FLOAT_DTYPES)
_COMPRESSOR_NAMES = {"wkv": "kv_proj", "wgate": "gate_proj", "norm": "kv_norm", "ape": "position_bias"}
_TRANSFORMERS_NAMES = {
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "q_norm": "q_a_norm",
    "kv_norm": "kv_norm",
    "attn_sink": "sinks",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    **{f"compressor.{name}": f"compressor.{hf_name}" for name, hf_name in _COMPRESSOR_NAMES.items()},
    **{f"indexer.compressor.{name}": f"compressor.indexer.{hf_name}" for name, hf_name in _COMPRESSOR_NAMES.items()},
}
_ALTERNATE_NAMES = {
    "kv_norm.weight": "attn.norm.weight",  # save_pretrained restores the published names, but renames this one too
    "indexer.weights_proj.weight": "self_attn.compressor.indexer.weights_proj.weight",  # before transformers 5.10
}
_SCALE_NAMES = ("scale", "weight_scale_inv", "weight_scale")
# Allows the key prefixes that PEFT, torch.compile and DistributedDataParallel add.
_ATTENTION_KEY_PATTERN = re.compile(
    r"(?:(?:model|base_model|language_model|module|_orig_mod)\.)*layers\.(\d{1,9})\.(?:self_)?attn\."
)


def to_transformers_name(name: str) -> str:
    stem = name.removesuffix(".weight")
    return _TRANSFORMERS_NAMES.get(stem, stem) + name[len(stem) :]


def get_layer_index(key: str) -> int | None:
    match = _ATTENTION_KEY_PATTERN.match(key)
    return int(match[1]) if match else None


def locate_attention_tensors(
    checkpoint_keys: Container[str], config: V4Config, layer: int, block_shape: tuple[int, int]
) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for name, shape in config.get_tensor_shapes().items():
        names = [f"attn.{name}", f"self_attn.{to_transformers_name(name)}", _ALTERNATE_NAMES.get(name)]
        keys = [f"{prefix}layers.{layer}.{name}" for name in names if name for prefix in ("", "model.")]
        if (key := find_unique_key(keys, checkpoint_keys)) is None:
            raise InputError(f"tensor {keys[0]} ({keys[3]}) is missing from the checkpoint")
        scale_key = find_scale_key(key, checkpoint_keys) if len(shape) == 2 else None
        tensors[name] = ScaledTensor(
            key, scale_key, shape, block_shape, config.o_groups if name == "wo_a.weight" else 1
        )
    return tensors


def find_scale_key(key: str, checkpoint_keys: Container[str]) -> str | None:
    module = key.removesuffix("_packed").removesuffix(".weight")
    return find_unique_key([f"{module}.{name}" for name in _SCALE_NAMES], checkpoint_keys)


def decode_scales(scales: Tensor) -> Tensor:
    """Return `scales` in float32. uint8 holds E8M0, from a library that has no such dtype."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def find_unique_key(keys: list[str], checkpoint_keys: Container[str]) -> str | None:
    matches = [key for key in keys if key in checkpoint_keys]
    if len(matches) > 1:
        raise InputError(f"the checkpoint has one tensor under two names, {matches[0]} and {matches[1]}: remove one")
    return matches[0] if matches else None


@dataclass
class ScaledTensor(CheckpointTensor):
    """If `group_count` > 1, the tensor may also be stored as [group_count, rows per group, columns]."""

    key: str
    scale_key: str | None
    shape: tuple[int, ...]
    block_shape: tuple[int, int]
    group_count: int = 1

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, self.scale_key) if self.scale_key else (self.key,)

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.check_headers(checkpoint.get_header)

    def check_headers(self, get_header: Callable[..., TensorHeader]) -> None:
        if self.key.endswith("tid2eid"):
            get_header(self.key, ("I64", "I32", "I16"), self.shape)
        else:
            self._check_float_headers(get_header)

    def _check_float_headers(self, get_header: Callable[..., TensorHeader]) -> None:
        grouped_shapes = (
            [(self.group_count, self.shape[0] // self.group_count, *self.shape[1:])] if self.group_count > 1 else []
        )
        dtypes = (*FLOAT_DTYPES, FP8_DTYPE) if len(self.shape) == 2 else FLOAT_DTYPES
        dtype = get_header(self.key, dtypes, self.shape, *grouped_shapes).dtype
        if self.scale_key:
            get_header(self.scale_key, SCALE_DTYPES, *self._get_block_shapes())
        elif dtype == FP8_DTYPE:
            names = ", ".join(_SCALE_NAMES)
            raise InputError(f"{self.key} is FP8, but its scale is missing: expected one of {names} in its module")

    def _get_block_shapes(self) -> dict[tuple[int, ...], tuple[int, int]]:
        """Map each valid scale shape to its block shape: the config's block, one row, or the entire matrix."""
        row_count, column_count = self.shape
        grid_shape = (-(-row_count // self.block_shape[0]), -(-column_count // self.block_shape[1]))
        other_shapes = {
            (row_count, 1): (1, column_count),
            (1,): (row_count, column_count),
            (): (row_count, column_count),
        }
        return {grid_shape: self.block_shape} | {
            shape: block_shape for shape, block_shape in other_shapes.items() if shape != grid_shape
        }

    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        return self.decode(load_tensor(self.key), load_tensor)

    def decode(self, values: Tensor, load_tensor: TensorLoader) -> StoredTensor:
        """Pair `values`, the tensor under `self.key`, with its scales."""
        values = values.reshape(self.shape)
        if not self.scale_key:
            return StoredTensor(values)
        scales = decode_scales(load_tensor(self.scale_key))
        scaled = StoredTensor(values, torch.atleast_2d(scales), self._get_block_shapes()[tuple(scales.shape)])
        if values.dtype == torch.float8_e4m3fn:
            return scaled
        if not _is_already_scaled(scaled):
            raise InputError(
                f"{self.key} is not FP8 but has the scale {self.scale_key}, and its values do not appear to "
                "include it. If they do, remove the scale; if they are unscaled FP8 values, store them as FP8"
            )
        return StoredTensor(values)


def _is_already_scaled(tensor: StoredTensor) -> bool:
    """Return whether the values are FP8 values multiplied by the scales, and cannot be unscaled FP8 values."""
    assert tensor.scales is not None
    if (tensor.scales == 1).all():
        return True
    values, unscaled_values = tensor.raw_values.float(), tensor._replace(scales=1 / tensor.scales).to_float32()
    # Both the scale and the product may have been rounded to bfloat16. FP8's spacing is 16 times that error.
    return not torch.equal(values, _round_to_fp8(values)) and torch.allclose(
        unscaled_values, _round_to_fp8(unscaled_values), 2**-7, 2**-10
    )


def _round_to_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).float()

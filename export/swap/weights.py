"""Checks that a model's attention has the weights that an exported layer was made from."""

from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from ...graphs import Settings, V4Attention, V4Config
from ...graphs.parts.layers import ConstantTensor
from ...runtime.errors import InputError
from ...runtime.format.options import Options
from ...runtime.format.stage_files import StageFiles
from ..checkpoints.config_fields import ConfigFields
from ..families.v4.quantization import read_scale_block_shape
from ..families.v4.stored_matrices import create_shard_reader, iter_stored_matrices
from ..families.v4.tensors import locate_attention_tensors
from ..options import create_block_settings
from ..source import Weights
from ..stored_weights import DequantizedMatrix, StoredWeights


def check_weights(
    attention: nn.Module, fields: ConfigFields, config: V4Config, shards: Sequence[StageFiles], options: Options
) -> None:
    """Raise InputError unless `attention` has the exported weights. Equal digests pass immediately. Otherwise the model
    may be loaded at a lower precision than the checkpoint, so each weight is compared within that rounding error."""
    layer = shards[0].stage.layer
    weights = _read_model_weights(attention, fields, config, layer)
    if weights.compute_digest() == shards[0].stage.source_digest:
        return
    for files in shards:
        settings = create_block_settings(options, files.stage.shard)
        for name, actual, expected in _iter_weight_pairs(StoredWeights(files), config, settings, weights):
            if not _matches_within_rounding(actual, expected):
                raise InputError(
                    f"layer {layer} of the export has different weights than the model: {name} differs. "
                    "Save the model, and export that"
                )


def _iter_weight_pairs(
    stored: StoredWeights, config: V4Config, settings: Settings, weights: Weights
) -> Iterator[tuple[str, DequantizedMatrix, Tensor]]:
    """Yield the name, stored matrix and model tensor of each weight that the graphs read."""
    read_shard, block = create_shard_reader(weights.read, settings), V4Attention(config, settings)
    for name, matrix in iter_stored_matrices(stored, config):
        yield name, matrix, read_shard(name)
    names = {module: name for name, module in block.named_modules()}
    for module, tensor in block.iter_checkpoint_tensors(weights.read):
        if isinstance(module, ConstantTensor) and (values := stored.get_constant(names[module])) is not None:
            yield names[module], DequantizedMatrix(values, np.zeros(())), tensor


def _read_model_weights(attention: nn.Module, fields: ConfigFields, config: V4Config, layer: int) -> Weights:
    prefix = f"layers.{layer}.self_attn."
    tensors = {prefix + name: tensor for name, tensor in attention.state_dict().items()}
    for key, tensor in tensors.items():
        if ".lora_" in key:
            raise InputError(f"the model has an adapter, {key}: merge it, then save and export the model")
        if tensor.is_meta:
            raise InputError(f"{key} is offloaded, and cannot be compared with the export: load the entire layer")
    block_shape = (
        read_scale_block_shape(fields) if any(tensor.element_size() == 1 for tensor in tensors.values()) else (1, 1)
    )
    located = locate_attention_tensors(tensors, config, layer, block_shape)
    if unused_keys := tensors.keys() - {key for tensor in located.values() for key in tensor.keys}:
        raise InputError(f"the model has {min(unused_keys)}, and the exported layer has no such tensor")
    return Weights(list(located), lambda name: located[name].load(lambda key: tensors[key].cpu()), str)


def _matches_within_rounding(actual: DequantizedMatrix, expected: Tensor) -> bool:
    """Return whether `actual` is a rounding of `expected`. The model's dtype is inferred from the values of `expected`,
    since it may have been upcast after loading."""
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    model_dtype = next(dtype for dtype in dtypes if torch.equal(expected.to(dtype).float(), expected))
    epsilon = max(torch.finfo(model_dtype).eps, float(ml_dtypes.finfo(actual.values.dtype).eps))
    upcast = actual._replace(values=actual.values.astype(np.float32, copy=False))
    return upcast.matches_within_rounding(expected.numpy(), epsilon, torch.finfo(torch.float16).tiny * epsilon)

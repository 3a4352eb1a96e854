"""Runs a transformers model's padded batches through a `Stack`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...runtime import InputError, Stack
from ...runtime.format.stages import Array


class _Packing(NamedTuple):
    """Each valid token's flat index in the model's padded batch, and in the stack's left-aligned batch."""

    lengths: Array
    model_indices: Tensor
    stack_indices: Tensor


class PaddedBatchRunner:
    """Shared by all swapped layers. Tensors on `gpu`, the stack's device, stay there and are cast to `dtype`."""

    def __init__(self, stack: Stack, gpu: torch.device | None, dtype: torch.dtype) -> None:
        self.stack, self._gpu, self._dtype = stack, gpu, dtype
        self._packing: _Packing | None = None

    def begin_pass(self, valid_token_mask: Tensor, position_ids: Tensor, is_absolute: bool) -> None:
        """Read `valid_token_mask` and `position_ids`, both [batch, tokens], once for all layers: it synchronizes the
        GPU."""
        host_position_ids, is_valid = torch.stack([position_ids.long(), valid_token_mask.long()]).cpu().numpy()
        self._check_positions(host_position_ids, is_valid := is_valid.astype(bool), is_absolute)
        self._packing, batch_size = None, self.stack.batch_size
        if len(is_valid) < batch_size or not is_valid.all():
            lengths = np.pad(is_valid.sum(1), (0, batch_size - len(is_valid)))
            packed_mask = np.arange(is_valid.shape[1]) < lengths[:, None]
            indices = (torch.from_numpy(np.flatnonzero(x)).to(valid_token_mask.device) for x in (is_valid, packed_mask))
            self._packing = _Packing(lengths, *indices)

    def run(self, layer: int, x: Tensor) -> Tensor:
        if self._packing is None:
            return self._run_packed(layer, x, None)
        model_indices = self._packing.model_indices.to(x.device)
        stack_indices = self._packing.stack_indices.to(x.device)
        y = self._run_packed(
            layer, _scatter_tokens(x, model_indices, stack_indices, self.stack.batch_size), self._packing.lengths
        )
        return _scatter_tokens(y, stack_indices, model_indices, len(x))

    def _run_packed(self, layer: int, x: Tensor, lengths: Array | None) -> Tensor:
        if x.device == self._gpu:
            return from_dlpack(self.stack.run(layer, x.to(self._dtype).contiguous(), lengths)).to(x)
        return torch.from_numpy(self.stack.run(layer, x.float().cpu().numpy(), lengths)).to(x)

    def _check_positions(self, position_ids: Array, valid_token_mask: Array, is_absolute: bool) -> None:
        """Unless `is_absolute` (a layer compresses), only distances matter, and transformers may count the padding
        too."""
        for row, start in enumerate(self.stack.positions[: len(valid_token_mask)]):
            actual_ids = position_ids[row, valid_token_mask[row]]
            if len(actual_ids) and not np.array_equal(
                actual_ids, np.arange(len(actual_ids)) + (start if is_absolute else actual_ids[0])
            ):
                raise InputError(
                    "exported attention requires position_ids that count each batch row's valid tokens from 0"
                )


def _scatter_tokens(x: Tensor, source_indices: Tensor, target_indices: Tensor, batch_size: int) -> Tensor:
    """Return [batch_size, tokens, width] with the tokens of `x` at `source_indices` copied to `target_indices`, and
    zeros elsewhere."""
    result = x.new_zeros(batch_size, *x.shape[1:])
    result.flatten(0, 1).index_copy_(0, target_indices, x.flatten(0, 1).index_select(0, source_indices))
    return result

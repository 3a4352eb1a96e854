"""An Engram table in a checkpoint."""

from dataclasses import dataclass

import torch

from ....graphs.block import TensorLoader
from ....runtime.errors import InputError
from ....runtime.format.ngrams import SCALE_BLOCK_SIZE
from ...checkpoints.checkpoint import FLOAT_DTYPES, Checkpoint
from ...checkpoints.stored_tensor import StoredTensor
from ..checkpoint_tensor import CheckpointTensor
from ..v4.tensors import FP8_DTYPE, SCALE_DTYPES, decode_scales


@dataclass
class TableTensor(CheckpointTensor):
    """In FP8, each row has its own scales, so a loader may return any range of the rows."""

    key: str
    scale_key: str | None
    row_count: int
    width: int

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, self.scale_key) if self.scale_key else (self.key,)

    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        dtype = checkpoint.get_header(self.key, (*FLOAT_DTYPES, FP8_DTYPE), (self.row_count, self.width)).dtype
        if (dtype == FP8_DTYPE) != bool(self.scale_key):
            raise InputError(f"{self.key} is {dtype}, and must have a scale if and only if it is FP8")
        if self.scale_key:
            checkpoint.get_header(self.scale_key, SCALE_DTYPES, (self.row_count, -(-self.width // SCALE_BLOCK_SIZE)))

    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        values = load_tensor(self.key)
        if not self.scale_key:
            return StoredTensor(values.float() if values.dtype == torch.float64 else values)
        return StoredTensor(values, decode_scales(load_tensor(self.scale_key)), (1, SCALE_BLOCK_SIZE))

"""The location of a tensor in a checkpoint."""

from abc import ABC, abstractmethod

from ...graphs.block import TensorLoader
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.stored_tensor import StoredTensor


class CheckpointTensor(ABC):
    """One of a layer's tensors in a checkpoint."""

    @property
    @abstractmethod
    def keys(self) -> tuple[str, ...]:
        """The checkpoint keys that the tensor is built from."""

    @abstractmethod
    def validate_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Raise InputError if a dtype or shape in `checkpoint` is invalid. Read only headers."""

    @abstractmethod
    def load(self, load_tensor: TensorLoader) -> StoredTensor:
        """Load the tensor. `load_tensor` returns a checkpoint tensor by key."""

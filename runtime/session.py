"""Runs one exported layer over sequences of any length."""

from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from .backends.providers import ExecutionConfig
from .format.files import StrPath
from .format.manifest import Manifest
from .layer_sequences import LayerSequences
from .locking import synchronized


class Session(LayerSequences):
    """A stack of one layer, in which every call is a complete pass. Calls from several threads are serialised.

    `provider` is "cpu", "cuda", "tensorrt", or any other ONNX Runtime provider's name. `layer` is optional if the
    export has one layer, and `shard` if it is not sharded. `low_memory` reads float weights on the CPU from the mapped
    file, which processes share, instead of from a faster prepacked copy. `device` is the GPU index.
    """

    def __init__(
        self,
        folder: StrPath,
        layer: int | None = None,
        provider: str = "cpu",
        threads: int | None = None,
        shard: int | None = None,
        low_memory: bool = False,
        device: int = 0,
    ) -> None:
        manifest = Manifest.load(Path(folder))
        super().__init__(
            Path(folder),
            manifest,
            [manifest.find_layer(layer, shard)],
            ExecutionConfig(provider, threads, device, low_memory),
        )

    @synchronized
    def run(self, /, x: Any = None, lengths: ArrayLike | None = None, **inputs: Any) -> Any:
        """Append `x` [batch, tokens, hidden] to each row, and return a new float32 array of the same shape.

        Row b has `lengths[b]` valid tokens and then padding, whose output is zero. `inputs` are the block's other
        inputs. A failed call leaves the state unchanged. On a GPU, a device tensor is imported through DLPack,
        and the result is a `DeviceTensor` of the export's dtype.
        """
        return self._run(self._layers[0], x, lengths, inputs)

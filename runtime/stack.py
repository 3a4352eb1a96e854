"""Runs the layers of an export with a shared state, thread pool and memory pool."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from .backends.providers import ExecutionConfig
from .errors import InputError
from .format.files import StrPath
from .format.manifest import Manifest
from .layer_sequences import LayerSequences
from .locking import synchronized


class Stack(LayerSequences):
    """All of an export's layers, or those in `layers`. Calls from several threads are serialised.

    `provider`, `threads`, `low_memory` and `device` are as for a `Session`. The shards of a sharded export are all run
    and summed, unless `shard` selects one.
    """

    def __init__(
        self,
        folder: StrPath,
        provider: str = "cpu",
        threads: int | None = None,
        *,
        layers: Iterable[int] | None = None,
        shard: int | None = None,
        low_memory: bool = False,
        device: int = 0,
    ) -> None:
        manifest = Manifest.load(Path(folder))
        layer_indices = manifest.layer_indices if layers is None else sorted(set(layers))
        if not layer_indices:
            raise InputError(f"a stack needs at least one layer, got layers={layer_indices}")
        shard_indices = range(manifest.options.shards) if shard is None else [shard]
        stages = [manifest.find_layer(layer, shard_index) for layer in layer_indices for shard_index in shard_indices]
        super().__init__(Path(folder), manifest, stages, ExecutionConfig(provider, threads, device, low_memory))

    @property
    def layers(self) -> list[int]:
        """The layer indices, in execution order."""
        return list(self._layers)

    @synchronized
    def run(self, /, layer: int, x: Any = None, lengths: ArrayLike | None = None, **inputs: Any) -> Any:
        """Run `layer`, the next of a pass, like `Session.run`. A pass runs each layer in order on the same tokens.

        Positions advance when the last layer has run. A failure, or an out-of-order call, rolls back the whole pass.
        """
        self._claim_pass(layer)
        return self._run(layer, x, lengths, inputs)

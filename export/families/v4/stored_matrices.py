"""A V4 layer's matrices by published name: one shard's slice of the checkpoint, and the exported values."""

from collections.abc import Iterator

from torch import Tensor

from ....graphs import Settings, V4Config
from ....graphs.block import TensorLoader
from ...stored_weights import DequantizedMatrix, StoredWeights

_SHARDED_AXIS = {"wq_b.weight": 0, "attn_sink": 0, "wo_a.weight": 0, "wo_b.weight": 1}


def create_shard_reader(read_weight: TensorLoader, settings: Settings) -> TensorLoader:
    def read_shard(name: str) -> Tensor:
        axis = _SHARDED_AXIS.get(name)
        return read_weight(name) if axis is None else read_weight(name).chunk(settings.shards, axis)[settings.shard]

    return read_shard


def iter_stored_matrices(stored_weights: StoredWeights, config: V4Config) -> Iterator[tuple[str, DequantizedMatrix]]:
    """Yield (published name, exported matrix). Format version 1 stores separately the matrices stacked in `wx`."""
    row_counts = config.get_hidden_projection_sizes()
    if stacked := stored_weights.read_matrix("wx"):
        yield from zip((f"{name}.weight" for name in row_counts), stacked.split(list(row_counts.values())), strict=True)
    for name in (*row_counts, "wq_b", "indexer.wq_b", "wo_a", "wo_b"):
        if matrix := stored_weights.read_matrix(name):
            yield f"{name}.weight", matrix

"""Chooses the graphs with which a GPU kernel is compared, and generates their inputs and state."""

import numpy as np

from ..format.manifest import Manifest
from ..format.stages import DTYPES, Array, Graph, Stage, Value, get_host_dtype
from ..kernels.gpu.plan import MAX_DECODE_ROWS

MAX_POSITION = 40960  # at four tokens an entry, top-k then takes two levels
GROUP_MULTIPLE = 128  # a step ends at a multiple of this, where every published compressor completes a group
NONZERO_KEY_COUNT = 4


def select_graphs(stage: Stage) -> list[Graph]:
    """Return decode and the shortest step with wide tiles, each at the shortest context and at a long one."""
    sizes, graphs = sorted({graph.tokens for graph in stage.graphs}), dict[str, Graph]()
    for size in (1, next((size for size in sizes if size > MAX_DECODE_ROWS), sizes[-1])):
        buckets = sorted((graph for graph in stage.graphs if graph.tokens == size), key=lambda graph: graph.context)
        long_graph = next((graph for graph in buckets if graph.context >= MAX_POSITION), buckets[-1])
        graphs |= {graph.path: graph for graph in (buckets[0], long_graph)}
    return list(graphs.values())


def generate_inputs(
    manifest: Manifest, stage: Stage, graph: Graph, rng: np.random.Generator, has_sparse_keys: bool
) -> dict[str, Array]:
    """With `has_sparse_keys`, most index keys are zero. Their scores tie exactly, so a selection has few near ties."""
    end_position = min(graph.context, MAX_POSITION)
    end_position = end_position // GROUP_MULTIPLE * GROUP_MULTIPLE or end_position
    length, inputs = min(graph.tokens, end_position), {}
    position = end_position - length
    for port in graph.inputs:
        inputs[port.name] = values = np.zeros(port.shape, get_host_dtype(port.dtype))
        if port.role == "control":
            values[:] = position if port.name == "positions" else length
        elif port.name == "token_ids":
            assert manifest.decoder
            values[:] = rng.integers(manifest.decoder.vocabulary, size=port.shape)
        elif port.name == "token_positions":
            values[:] = rng.integers(2 * GROUP_MULTIPLE, size=(*port.shape[:2], 1)[: values.ndim])
            values += np.arange(port.shape[2]) if values.ndim == 3 else 0
        elif port.dtype == "int64":
            _fill_selection(values, stage, port, position, rng)
        else:
            if port.role in ("cache", "borrowed"):
                buffer = manifest.buffers[stage.bindings[port.name]]
                values = values[:, 0, : buffer.count_filled_rows(position if port.role == "cache" else end_position)]
            values[:] = np.asarray(rng.standard_normal(values.shape, np.float32), DTYPES[port.dtype])
            if has_sparse_keys and port.name == "index_keys":
                values[:, rng.permutation(values.shape[1])[NONZERO_KEY_COUNT:]] = 0
    return inputs


def _fill_selection(values: Array, stage: Stage, port: Value, position: int, rng: np.random.Generator) -> None:
    """Fill [batch, tokens, slots] as an earlier layer could: ascending, and with the newest visible entry or block."""
    assert stage.kernel
    attributes, values[:] = stage.kernel.attributes, -1
    block_size = int(attributes["candidate_block_size"]) if port.name == "candidates" else 1
    for token in range(values.shape[1]):
        if count := -(-((position + token + 1) // int(attributes["ratio"])) // block_size):
            indices = [*np.sort(rng.permutation(count - 1)[: values.shape[2] - 1]), count - 1]
            values[:, token, : len(indices)] = indices

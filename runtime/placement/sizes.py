"""The device memory that each layer of a whole model needs, and the boundaries at which the layers can be split."""

import math
from collections import Counter
from typing import NamedTuple

from ..format.draft import get_window_name
from ..format.manifest import Manifest
from ..format.stages import DTYPES, Buffer
from ..format.wiring import find_producers

# An allowance for a step's scratch memory and the captured graphs, which take 1.9 GB at Flash's hidden size of 4096.
SCRATCH_BYTES_PER_CHANNEL = 2**19


class ModelSizes(NamedTuple):
    """In bytes. `dense` has each layer's weights without the routed experts, and its state. The last has the draft's.

    `experts` is by the layer of their stage, so it includes the draft layers. A range may begin at any of `boundaries`.
    """

    dense: list[int]
    experts: dict[int, int]
    scratch: int
    boundaries: list[int]

    @staticmethod
    def measure(manifest: Manifest, slot_count: int, max_context: int) -> ModelSizes:
        last_layer, dense, experts = len(manifest.layers) - 1, Counter[int](), dict[int, int]()
        extra_context = max(max_context - manifest.options.max_context, 0)
        for stage in manifest.stages:
            names = [stage.bindings[pair.input] for pair in stage.graphs[0].state]
            names += [get_window_name(stage.layer)] if stage.kind == "draft_keys" else []
            buffers = (manifest.buffers[name].resize(slot_count, extra_context) for name in names)
            dense[min(stage.layer, last_layer)] += sum(map(_count_buffer_bytes, buffers))
            dense[min(stage.layer, last_layer)] += stage.weights.bytes if stage.weights else 0
            experts |= {stage.layer: stage.records.bytes} if stage.records else {}
        if manifest.draft:  # a last device needs its own copy
            dense[last_layer] += manifest.index_stages()["embedding", 0].weights_bytes
        hidden_size = manifest.layers[0].graphs[0].get_port("output").shape[-1]
        sizes = [dense[layer] for layer in range(last_layer + 1)]
        return ModelSizes(sizes, experts, SCRATCH_BYTES_PER_CHANNEL * hidden_size, _find_boundaries(manifest))

    def select_experts(self, layers: range) -> dict[int, int]:
        return {
            layer: size for layer, size in sorted(self.experts.items()) if min(layer, len(self.dense) - 1) in layers
        }

    def count_bytes(self, layers: range, includes_experts: bool) -> int:
        expert_bytes = sum(self.select_experts(layers).values()) if includes_experts else 0
        return self.scratch + sum(self.dense[layers.start : layers.stop]) + expert_bytes


def _count_buffer_bytes(buffer: Buffer) -> int:
    """A recurrent state has a second tensor for the uncommitted step."""
    return math.prod(buffer.shape) * DTYPES[buffer.dtype].itemsize * (1 if buffer.stride else 2)


def _find_boundaries(manifest: Manifest) -> list[int]:
    """A layer must be on the same device as any cache that it reads. Token data can cross a boundary."""
    joined_layers = set[int]()
    for stage in manifest.layers:
        producers = find_producers(manifest.layers, stage)
        for port in (port for port in stage.shared_inputs if port.role == "borrowed"):
            joined_layers.update(range(producers[port.name][0].layer + 1, stage.layer + 1))
    return [layer for layer in range(len(manifest.layers)) if layer not in joined_layers]

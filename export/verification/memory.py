"""Rejects a verification that would exceed the available memory, before it allocates any."""

import math

from ...graphs import Block
from ...runtime.backends.memory import get_available_memory
from ...runtime.errors import InputError
from ..text import format_size


def check_memory(block: Block, tensor_shapes: list[tuple[int, ...]]) -> None:
    if (required_bytes := _estimate_memory_bytes(block, tensor_shapes)) > (available_bytes := get_available_memory()):
        raise InputError(
            f"verifying a {block.kind} layer needs about {format_size(required_bytes)} of memory, but only "
            f"{format_size(available_bytes)} is available: lower --batch-size, --max-context or --chunk-size, "
            "or export with --no-verify and run csaport verify on a larger machine"
        )


def _estimate_memory_bytes(block: Block, tensor_shapes: list[tuple[int, ...]]) -> int:
    settings = block.settings
    reference_count = 2 if settings.weights == "int8" else 1
    weight_bytes = reference_count * 8 * sum(map(math.prod, tensor_shapes)) + sum(
        buffer.nbytes for buffer in block.buffers()
    )
    # Rows are at least half filled, in float32, and their random initial state is kept at one byte per value.
    state_bytes = (4 + 1) * sum(math.prod(port.shape) for port in block.state()) // 2
    input_bytes = 2 * 4 * sum(math.prod(port.shape) for port in block.get_input_ports(settings.chunk_size))
    # The widest projection's output and three intermediates: for every batch row in the graph, one in the reference.
    projection_size = max((shape[0] for shape in tensor_shapes), default=0) * settings.chunk_size
    return (
        weight_bytes
        + state_bytes
        + input_bytes
        + 4 * projection_size * (4 * settings.batch_size // settings.shards + 8)
    )

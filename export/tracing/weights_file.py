"""Lays out and writes the weights file that all graphs of a layer share."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

import torch

from ...graphs import Block
from ...graphs.block import TensorLoader
from ...runtime.errors import InputError
from ...runtime.format.files import compute_content_digest
from .tensors import is_finite

WEIGHTS_FILE_NAME, EXPERT_WEIGHTS_FILE_NAME = "weights.bin", "experts.bin"
ALIGNMENT = 4096


class ByteRange(NamedTuple):
    offset: int
    length: int


def compute_weight_layout(block: Block, stack_size: int = 1) -> dict[str, ByteRange]:
    """Return each weight's byte range, which holds `stack_size` consecutive copies of the weight.

    The ranges depend only on shapes, so all layers of a kind have identical graphs.
    """
    byte_ranges, end = {}, 0
    for name, buffer in block.named_buffers():
        byte_ranges[name] = ByteRange(end + -end % ALIGNMENT, stack_size * buffer.nbytes)
        end = sum(byte_ranges[name])
    return byte_ranges


def write_weights(path: Path, block: Block, byte_ranges: Mapping[str, ByteRange], load_tensor: TensorLoader) -> None:
    with path.open("wb") as file:
        for name, tensor in pack_weights(block, load_tensor):
            file.seek(byte_ranges[name].offset)
            file.write(_get_bytes(tensor))


def write_expert_weights(
    file: IO[bytes], byte_ranges: Mapping[str, ByteRange], index: int, weights: Iterable[tuple[str, torch.Tensor]]
) -> tuple[int, str]:
    """Write one expert's `weights` at `index` of each stacked weight. Return their total size and their digest."""
    contents = {name: _get_bytes(tensor) for name, tensor in weights}
    for name, content in contents.items():
        file.seek(byte_ranges[name].offset + index * content.nbytes)
        file.write(content)
    return sum(content.nbytes for content in contents.values()), compute_content_digest(
        *(contents[name] for name in byte_ranges)
    )


def pack_weights(block: Block, load_tensor: TensorLoader) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in block.pack(load_tensor):
        assert (tensor.shape, tensor.nbytes) == (block.get_buffer(name).shape, block.get_buffer(name).nbytes), name
        if tensor.dtype in (torch.float16, torch.bfloat16) and not is_finite(tensor):
            raise InputError(f"{name} has values too large for {tensor.dtype}: export with a wider --dtype")
        yield name, tensor


def _get_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).flatten().numpy().data

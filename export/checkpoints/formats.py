"""Finds the formats in which an export for a GPU can keep a stage's matrices."""

import math
from collections.abc import Iterable, Mapping

import torch

from ...graphs.block import StoredFormat, StoredFormats
from ...graphs.parts.fp4 import FP4_BLOCK_SIZE
from .stored_tensor import StoredTensor, StoredTensorLoader

MIN_FP8_BLOCK_SIZE, MAX_FP8_BLOCK_SIZE = 16, 128
FP4_FORMAT = StoredFormat("fp4", FP4_BLOCK_SIZE)


def find_stored_formats(shapes: Mapping[str, tuple[int, ...]], loaders: Iterable[StoredTensorLoader]) -> StoredFormats:
    """Return the format of each matrix in `shapes` that has the same one in all `loaders`, one for each expert."""
    formats = {name: set[StoredFormat | None]() for name, shape in shapes.items() if len(shape) == 2}
    for load_stored in loaders:
        for name, found_formats in formats.items():
            found_formats.add(_find_format(load_stored(name), shapes[name][1]))
    return tuple(
        (name.removesuffix(".weight"), first)
        for name, (first, *others) in formats.items()
        if first is not None and not others
    )


def _find_format(tensor: StoredTensor, column_count: int) -> StoredFormat | None:
    """FP8 holds any FP8 or FP4 values exactly if their scales are powers of two."""
    if tensor.scales is None:
        return StoredFormat("bf16") if tensor.raw_values.dtype == torch.bfloat16 else None
    if tensor.get_mxfp4_scales() is not None:
        return FP4_FORMAT
    block_size = math.gcd(column_count, min(tensor.block_shape[1], column_count), MAX_FP8_BLOCK_SIZE)
    is_exact = (tensor.scales.frexp().mantissa == 0.5).all() and block_size >= MIN_FP8_BLOCK_SIZE
    return StoredFormat("fp8", block_size) if is_exact else None

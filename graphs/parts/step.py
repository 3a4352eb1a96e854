"""The position of a step in each sequence, and the updates of the two kinds of state: caches and sliding windows."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..block import Port, Settings
from .ops import write_rows

MAX_TILES = 128  # more tiles would make graphs slow to load


class Step:
    """T token slots per sequence. The first `lengths[b]` of sequence b are valid, and start at `positions[b]`."""

    def __init__(self, positions: Tensor, lengths: Tensor, token_count: int) -> None:
        self.token_count, self.device = token_count, positions.device
        self.start, self.length = positions[:, None], lengths[:, None]  # [B, 1]
        self.end = self.start + self.length
        self.position = self.start + self.arange(token_count)  # [B, T]
        self.valid_token_mask = self.position < self.end

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def mask_padding(self, x: Tensor) -> Tensor:
        """Return `x` [B, T, D] with zeros at padding tokens. It uses `where`, because multiplication propagates NaN."""
        return torch.where(self.valid_token_mask[..., None], x, 0.0)


def count_complete_groups(token_count: Tensor, group_size: int) -> Tensor:
    """Return `token_count // group_size`. Counts are non-negative, so this can be ONNX's single truncating Div node."""
    return token_count.div(group_size, rounding_mode="trunc")


def create_step_ports(settings: Settings, token_count: int, **widths: int) -> list[Port]:
    """Return the input ports of a stateful block: one per-token input for each of `widths`, then the control inputs."""
    batch_size = settings.batch_size
    ports = [Port(name, (batch_size, token_count, width), settings.dtype) for name, width in widths.items()]
    return [*ports, *(Port(name, (batch_size,), torch.int64, "control") for name in ("positions", "lengths"))]


def create_cache_port(
    name: str, settings: Settings, width: int, stride: int, offset: int = 0, block_size: int = 1
) -> Port:
    """Return a cache port in the only layout that TensorRT writes in place.

    Padding rows keep the write of a full step in bounds, and make the row count a multiple of `block_size`.
    """
    row_count = (settings.max_context + stride - 1 - offset) // stride + -(-settings.chunk_size // stride)
    row_count += -row_count % block_size
    return Port(name, (settings.batch_size, 1, row_count, width), settings.dtype, "cache", stride, offset)


def append_to_cache(cache: Tensor, rows: Tensor, start: Tensor, write_mask: Tensor) -> Tensor:
    """Write `rows` [B, G, D] at `start` [B, 1]. Rows outside `write_mask` [B, G] are zero, like unused rows."""
    rows = torch.where(write_mask[..., None], rows, 0.0).to(cache.dtype)
    return write_rows(cache, rows[:, None], start.reshape(-1))


def slide_window(window: Tensor, new_rows: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Return the concatenation of `window` [B, W, D] and `new_rows` [B, T, D], and its last W rows before padding."""
    concatenated = torch.cat([window, new_rows], 1)
    return concatenated, take_rows(concatenated, step.length + step.arange(window.shape[1]))


def take_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return the rows [B, ..., D] of `table` [B, N, D] at each sequence's `index` [B, ...], as a single gather."""
    batch_size, row_count, width = table.shape
    if batch_size != 1:
        offsets = torch.arange(batch_size, device=index.device) * row_count
        index = index + offsets.reshape(batch_size, *[1] * (index.dim() - 1))
    return F.embedding(index, table.reshape(batch_size * row_count, width))


def split_into_tiles(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into equal slices of at most `max_size`, or larger ones to stay within `MAX_TILES`."""
    tile_count = min(-(-count // max(max_size, 1)), MAX_TILES)
    tile_size = -(-count // tile_count)
    return [slice(start, min(start + tile_size, count)) for start in range(0, count, tile_size)]


def map_tiles(
    function: Callable[[Tensor, slice], Tensor], x: Tensor, tiles: Sequence[slice], settings: Settings
) -> Tensor:
    """Call `function` on each of the token `tiles` of `x` [B, T, ...], and concatenate the results.

    TensorRT merges matmuls that share an operand, which undoes the tiling. So for GPUs, each tile gets a data
    dependency on the previous result, through a condition that only a NaN or an infinity in that result can change.
    """
    results: list[Tensor] = []
    for tile in tiles:
        tile_input = x[:, tile]
        if results and settings.tune == "gpu":
            first_element = results[-1][(slice(None), *[slice(1)] * (results[-1].dim() - 1))]
            tile_input = torch.where(first_element.float().reshape(-1, *[1] * (x.dim() - 1)) > -math.inf, tile_input, 0)
        results.append(function(tile_input, tile))
    return torch.cat(results, 1)

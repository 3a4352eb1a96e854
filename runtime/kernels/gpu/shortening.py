"""Discards a step's last tokens from all the state in one launch, as `StateStore.shorten_pass` does with copies."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from ...format.stages import Buffer
from .compilation import Launch
from .plan import INT32, Workspace

MAX_TOKEN_COUNT = 8
_ROW_TILE, _COLUMN_TILE = tl.constexpr(MAX_TOKEN_COUNT), tl.constexpr(256)


class StepShortener:
    """`states` has each buffer with its committed and its next tensor, which for a cache are the same."""

    def __init__(self, workspace: Workspace, states: Sequence[tuple[Buffer, DeviceTensor, DeviceTensor]]) -> None:
        table = np.array(
            [
                (
                    current.pointer,
                    updated.pointer,
                    x.shape[-2],
                    x.shape[-1] * current.dtype.itemsize // 2,
                    x.stride or 0,
                    x.offset,
                )
                for x, current, updated in states
            ]
        )
        self._workspace, self._table = workspace, DeviceTensor.from_array(workspace.gpu, table)
        self._tile_count = triton.cdiv(int(table[:, 3].max()), _COLUMN_TILE.value)

    def shorten_steps(self, steps: Sequence[tuple[int, int, int, int]]) -> None:
        """Each of `steps` has a slot, its position, its token count of at most `MAX_TOKEN_COUNT`, and those to keep."""
        (table := self._workspace.get_scratch("shortened_steps", (len(steps), 4), INT32)).copy_from(np.array(steps))
        grid = self._table.shape[0], self._tile_count, len(steps)
        self._workspace.launcher.run(Launch(_shorten, grid, (self._table, table)))


@triton.jit
def _shorten(buffers: tl.tensor, steps: tl.tensor) -> None:
    """Rows are copied as 16-bit words. A program owns some columns of all rows, so no other overwrites its source."""
    entry, step = buffers + 6 * tl.program_id(0), steps + 4 * tl.program_id(2)
    row_count, width, stride = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)
    position, token_count, kept_count = tl.load(step + 1), tl.load(step + 2), tl.load(step + 3)
    row, column = (
        tl.arange(0, _ROW_TILE)[:, None],
        tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)[None, :],
    )
    offsets = (tl.load(step) * row_count + row) * width + column
    current = tl.load(entry).to(tl.pointer_type(tl.int16)) + offsets
    updated = tl.load(entry + 1).to(tl.pointer_type(tl.int16)) + offsets
    if stride > 0:
        rounded_position = position + stride - 1 - tl.load(entry + 5)
        first_row, stop_row = (rounded_position + kept_count) // stride, (rounded_position + token_count) // stride
        tl.store(updated + first_row * width, 0, (row < stop_row - first_row) & (column < width))
    else:
        is_kept = (row < kept_count) & (column < width)
        kept_rows = tl.load(updated + (row_count - token_count) * width, is_kept)
        tl.debug_barrier()
        tl.store(updated + (row_count - kept_count) * width, kept_rows, is_kept)
        for start in range(0, row_count - kept_count, _ROW_TILE):
            mask = (start + row < row_count - kept_count) & (column < width)
            tl.store(updated + start * width, tl.load(current + (start + kept_count) * width, mask), mask)

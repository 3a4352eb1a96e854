"""The launches around a step's stages: describing its rows, checking its results, and committing its state."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .compilation import Launch
from .functions import load_floats, load_token, report_overflow
from .plan import Plan, Step, Workspace

_TILE = tl.constexpr(2048)
_ROW_TILE = tl.constexpr(128)
_COPY_PROGRAMS = 32  # for each buffer


def add_batch_description(plan: Plan, step: Step, positions: DeviceTensor, lengths: DeviceTensor) -> None:
    """Fill the tables of `step` for a padded batch, whose sequence i is in slot i."""
    batch_size = step.sequences.shape[0]
    token_count = step.tokens.shape[0] // batch_size
    grid = batch_size, triton.cdiv(token_count, _ROW_TILE.value)
    plan.add_launch(_describe_batch, grid, positions, lengths, step.tokens, step.sequences, np.int32(token_count))


def add_overflow_check(plan: Plan, step: Step, values: DeviceTensor, row_indices: DeviceTensor | None = None) -> None:
    """Report `values` [rows, width] that are not finite. `row_indices` has their rows of the step, if not all."""
    grid = values.shape[0], triton.cdiv(values.shape[1], _TILE.value)
    plan.add_launch(_check_finite, grid, step.tokens, step.checksums, values, row_indices, values.shape[1])


class SlotCopier:
    """Copies slots of many tensors in one launch. `pairs` has each destination and its source, [slots, ...]."""

    def __init__(self, workspace: Workspace, pairs: Sequence[tuple[DeviceTensor, DeviceTensor]]) -> None:
        table = np.array([(target.pointer, source.pointer, target.row_bytes // 4) for target, source in pairs])
        self._launcher, self._table = workspace.launcher, DeviceTensor.from_array(workspace.gpu, table)

    def copy_slots(self, sequences: DeviceTensor, count: int) -> None:
        """Copy the slots of the first `count` entries of a `Step`'s `sequences`."""
        self._launcher.run(Launch(_copy_slots, (self._table.shape[0], _COPY_PROGRAMS, count), (self._table, sequences)))


@triton.jit
def _describe_batch(
    positions: tl.tensor, lengths: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, token_count: tl.tensor
) -> None:
    slot, index = tl.program_id(0), tl.program_id(1) * _ROW_TILE + tl.arange(0, _ROW_TILE)
    rows, length = tokens + 4 * (slot * token_count + index), tl.load(lengths + slot)
    tl.store(rows, slot, index < token_count)
    tl.store(rows + 1, tl.load(positions + slot), index < token_count)
    tl.store(rows + 2, index, index < token_count)
    tl.store(rows + 3, length, index < token_count)
    tl.store(sequences + 2 * slot, slot)
    tl.store(sequences + 2 * slot + 1, length)


@triton.jit
def _check_finite(
    tokens: tl.tensor, checksums: tl.tensor, values: tl.tensor, row_indices: tl.tensor | None, width: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    token = load_token(tokens, row if row_indices is None else tl.load(row_indices + row))
    tile = load_floats(values + row * width + column, token.is_valid & (column < width))
    report_overflow(tile, checksums + token.slot)


@triton.jit
def _copy_slots(table: tl.tensor, sequences: tl.tensor) -> None:
    entry = table + 3 * tl.program_id(0)
    target, source = tl.load(entry).to(tl.pointer_type(tl.int32)), tl.load(entry + 1).to(tl.pointer_type(tl.int32))
    slot_size = tl.load(entry + 2)
    offset = tl.load(sequences + 2 * tl.program_id(2)) * slot_size
    for start in range(tl.program_id(1) * _TILE, slot_size, tl.num_programs(1) * _TILE):
        index = start + tl.arange(0, _TILE)
        tl.store(target + offset + index, tl.load(source + offset + index, index < slot_size), index < slot_size)

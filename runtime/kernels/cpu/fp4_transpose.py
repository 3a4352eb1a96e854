"""Converts a strip of an FP4 matrix from CUDA's layout, [in, out / 2], to the published one, [out, in / 2]."""

import numpy as np

from ...format.stages import Array
from .compilation import jit
from .fp4_matmul import BLOCK_SIZE, RECORD_WIDTH
from .simd import INT8, INT16, Emitter, Value, microkernel

_TILE_OUTPUTS, _LINE_BYTES = 64, RECORD_WIDTH // 2  # a tile is one vector wide, and gives each output a cache line
_PREFETCH_ROWS = 64  # the row stride is too large for the hardware's prefetcher


@microkernel
def _transpose_tile(
    emitter: Emitter, source: Value, source_stride: Value, lines: Value, target: Value, target_stride: Value
) -> None:
    """Transpose `RECORD_WIDTH` inputs. The strides are powers of two, so whole `lines` are assembled before storing."""
    with emitter.loop(RECORD_WIDTH // BLOCK_SIZE) as block:
        rows = [source + (block * BLOCK_SIZE + row) * source_stride for row in range(BLOCK_SIZE)]
        for row in rows:
            emitter.prefetch(row + source_stride * _PREFETCH_ROWS)
        for parity in range(2):
            vectors = [_pack_inputs(rows[row].load(32), rows[row + 1].load(32), parity) for row in range(0, 32, 2)]
            for _ in range(4):  # transposes the 16 x 16 bytes in each half
                vectors = [vectors[row].interleave(vectors[row + 8], half) for row in range(8) for half in range(2)]
            for column in range(32):
                values = vectors[column % 16].shuffle(range(column // 16 * 16, column // 16 * 16 + 16))
                (lines + (block * 16 + (2 * column + parity) * _LINE_BYTES)).store(values)
    with emitter.loop(_TILE_OUTPUTS) as output:
        (target + output * target_stride).store((lines + output * _LINE_BYTES).load(_LINE_BYTES))


def _pack_inputs(even_input: Value, odd_input: Value, parity: int) -> Value:
    """Return the nibbles of two inputs in one byte, for the even or the odd outputs."""
    low = (even_input.reinterpret(INT16) >> 4 * parity) & 0x0F0F
    return (low + ((odd_input.reinterpret(INT16) << 4 - 4 * parity) & -0x0F10)).reinterpret(INT8)


@jit
def transpose_fp4(packed: Array, first_output: int, stop_output: int) -> Array:
    """Return the rows of these outputs. Their count and the input count are multiples of `RECORD_WIDTH`."""
    rows = np.empty((stop_output - first_output, len(packed) // 2), np.uint8)
    lines = np.empty((_TILE_OUTPUTS, _LINE_BYTES), np.uint8)
    for start in range(0, len(packed), RECORD_WIDTH):
        for output in range(0, len(rows), _TILE_OUTPUTS):
            source, target = packed[start][(first_output + output) // 2 :], rows[output][start // 2 :]
            _transpose_tile(source, packed.shape[1], lines, target, rows.shape[1])
    return rows

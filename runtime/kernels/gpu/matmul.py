"""Multiplies by a matrix in its stored format. A library does that where it can, and a Triton kernel otherwise."""

import math
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .functions import load_floats, transform_hadamard
from .plan import MAX_DECODE_ROWS, Plan
from .weights import Matrix

MIN_FP8_CAPABILITY = 89  # from which Triton converts E4M3 in hardware
HADAMARD_INNER_SIZE, HADAMARD_OUTER_SIZE = 64, 8


class Tile(NamedTuple):
    """A program computes `rows` by `outputs`, from `inputs` columns at a time."""

    rows: int
    outputs: int
    inputs: int
    has_fp8_conversion: bool


def select_tile(plan: Plan, matrix: Matrix, row_tile: int, output_tile: int, x: DeviceTensor) -> Tile:
    """Each FP8 tile has one scale for each output. The tiles of three stages fit the smallest shared memory, 99 KB."""
    input_tile = (128 if row_tile <= MAX_DECODE_ROWS else 64) // (x.dtype.itemsize // 2)
    input_tile = min(input_tile, matrix.block_size) if matrix.format == "fp8" else input_tile
    return Tile(row_tile, output_tile, input_tile, plan.workspace.gpu.capability >= MIN_FP8_CAPABILITY)


def add_projection(plan: Plan, name: str, x: DeviceTensor, matrix: Matrix) -> DeviceTensor:
    """`add_matmul` into the scratch tensor `name`, which is returned."""
    y = plan.get_scratch(name, (x.shape[0], x.shape[1] // matrix.input_size * matrix.output_size), x.dtype)
    add_matmul(plan, x, matrix, y)
    return y


def add_matmul(plan: Plan, x: DeviceTensor, matrix: Matrix, y: DeviceTensor) -> None:
    """`x` is [rows, groups * inputs], and `y` is [rows, groups * outputs]."""
    row_count, group_count = x.shape[0], x.shape[1] // matrix.input_size
    if group_count == 1 and plan.try_add_library_matmul(x, matrix, y):
        return
    is_decode = row_count <= MAX_DECODE_ROWS
    tile = select_tile(plan, matrix, *((MAX_DECODE_ROWS, 32) if is_decode else (64, 128)), x)
    grid = triton.cdiv(row_count, tile.rows), triton.cdiv(matrix.output_size, tile.outputs), group_count
    x = add_input_transform(plan, x, matrix)
    arguments = x, matrix, y, np.int32(row_count), group_count, tile
    plan.add_launch(_multiply, grid, *arguments, stage_count=5 if is_decode else 3)


def add_input_transform(plan: Plan, x: DeviceTensor, matrix: Matrix) -> DeviceTensor:
    """Return the input that `matrix` expects: an int8 one is Hadamard-transformed."""
    if matrix.format != "int8":
        return x
    width, result = matrix.input_size, plan.get_scratch("transformed", x.shape, x.dtype)
    inner_size = math.gcd(width, HADAMARD_INNER_SIZE)
    outer_size = math.gcd(width // inner_size, HADAMARD_OUTER_SIZE)
    grid = math.prod(x.shape) // width, width // (inner_size * outer_size)
    plan.add_launch(_transform_input, grid, x, result, width, inner_size, outer_size)
    return result


@triton.jit
def _multiply(
    x: tl.tensor, matrix: Matrix, y: tl.tensor, row_count: tl.tensor, group_count: tl.constexpr, tile: Tile
) -> None:
    row, group = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)[:, None], tl.program_id(2)
    grouped_row, first_output = row.to(tl.int64) * group_count + group, tl.program_id(1) * tile.outputs
    output = first_output + tl.arange(0, tile.outputs)[None, :]
    result = multiply_tile(x + grouped_row * matrix.input_size, row < row_count, matrix, group, first_output, tile)
    tl.store(y + grouped_row * matrix.output_size + output, result, (row < row_count) & (output < matrix.output_size))


@triton.jit
def multiply_tile(
    rows: tl.tensor, row_mask: tl.tensor, matrix: Matrix, matrix_index: tl.tensor, first_output: tl.tensor, tile: Tile
) -> tl.tensor:
    """Return float32 [rows, outputs] for the row pointers `rows` [rows, 1], from the output `first_output` on."""
    data, output = (
        matrix.data + matrix_index.to(tl.int64) * matrix.data_stride,
        first_output + tl.arange(0, tile.outputs),
    )
    if matrix.scales is not None:
        scales = matrix.scales + matrix_index.to(tl.int64) * matrix.scales_stride
    is_output, total = output < matrix.output_size, tl.zeros((tile.rows, tile.outputs), tl.float32)
    for start in range(0, matrix.input_size, tile.inputs):
        column = tl.multiple_of(start, tile.inputs) + tl.arange(0, tile.inputs)
        x = tl.load(rows + column[None, :], row_mask & (column[None, :] < matrix.input_size), 0.0)
        is_input, row_major_offsets = (
            column[:, None] < matrix.input_size,
            output.to(tl.int64) * matrix.input_size + column[:, None],
        )
        if matrix.format == "fp4":
            pair = tl.multiple_of(first_output // 2, tile.outputs // 2) + tl.arange(0, tile.outputs // 2)
            weights = tl.load(
                data + column[:, None] * (matrix.output_size // 2) + pair,
                is_input & (pair < matrix.output_size // 2),
                0,
            )
            block_count: tl.constexpr = matrix.input_size // matrix.block_size
            block = start // matrix.block_size + tl.arange(0, tile.inputs // matrix.block_size)
            exponents = tl.load(
                scales + output[:, None] * block_count + block, is_output[:, None] & (block < block_count), 0
            )
            total = _multiply_narrow_weights(x, weights, exponents, total)
        elif matrix.format == "fp8":
            weights = _decode_fp8(tl.load(data + row_major_offsets, is_input & is_output, 0), tile).to(x.dtype)
            scale = tl.load(
                scales + output * (matrix.input_size // matrix.block_size) + start // matrix.block_size, is_output, 0.0
            )
            total += tl.dot(x, weights, None, "ieee") * scale
        elif matrix.format == "int8":
            weights = tl.load(
                data + column[:, None].to(tl.int64) * matrix.output_size + output, is_input & is_output, 0
            )
            total = tl.dot(x, weights.to(tl.float32).to(x.dtype), total, "ieee")
        else:
            weights = tl.load(data + row_major_offsets, is_input & is_output, 0.0)
            if x.dtype == weights.dtype:
                total = tl.dot(x, weights, total, "ieee")
            else:
                total = _multiply_narrow_weights(x, weights, None, total)
    if matrix.format == "int8":
        total *= load_floats(scales + output, is_output)
    return total


@triton.jit
def _multiply_narrow_weights(
    x: tl.tensor, weights: tl.tensor, exponents: tl.tensor | None, total: tl.tensor
) -> tl.tensor:
    """Add the product with bf16 weights, or with FP4 ones and their `exponents`. Float32 `x` is two bf16 terms."""
    for _ in tl.static_range(2 if x.dtype == tl.float32 else 1):
        term = x.to(tl.bfloat16) if x.dtype == tl.float32 else x
        if exponents is None:
            total = tl.dot(term, weights, total)
        else:
            total = tl.dot_scaled(
                term,
                None,
                "fp16" if x.dtype == tl.float16 else "bf16",
                weights,
                exponents,
                "e2m1",
                total,
                fast_math=True,
                rhs_k_pack=False,
            )
        if x.dtype == tl.float32:
            x -= term.to(tl.float32)
    return total


@triton.jit
def _decode_fp8(data: tl.tensor, tile: Tile) -> tl.tensor:
    """Without the hardware's conversion, the bits are those of a float16 that is 2^8 times smaller."""
    if tile.has_fp8_conversion:
        values = data.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        values = (((data.to(tl.int16) << 8) >> 1) & -0x4080).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def _transform_input(
    x: tl.tensor, y: tl.tensor, width: tl.constexpr, inner_size: tl.constexpr, outer_size: tl.constexpr
) -> None:
    """`graphs.parts.hadamard.apply_hadamard_transform`."""
    inner, outer = tl.arange(0, inner_size)[None, :], tl.arange(0, outer_size)[:, None]
    offsets = tl.program_id(0).to(tl.int64) * width + outer * (width // outer_size) + tl.program_id(1) * inner_size
    tile = tl.load(x + offsets + inner).to(tl.float32) * _compute_signs(inner) * _compute_signs(outer)
    tl.store(y + offsets + inner, tl.trans(transform_hadamard(tl.trans(transform_hadamard(tile)))))


@triton.jit
def _compute_signs(index: tl.tensor) -> tl.tensor:
    """Return the Rudin-Shapiro sequence at indices below 256."""
    bits = index & (index >> 1)
    for level in tl.static_range(3):
        bits ^= bits >> (4 >> level)
    return 1 - 2 * (bits & 1)

"""Signed int8 matrices that represent FP4 exactly, and are fast to multiply directly from a memory-mapped file."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..block import Settings
from .hadamard import apply_hadamard_transform
from .integer import compute_quantization_scale
from .layers import Projection, compute_exact_matmul, create_meta_buffer, get_scale_dtype
from .ops import dequantize_int8, matmul_integer

# Twice an FP4 value is an integer up to 12, so this represents a row whose scales differ by a factor of up to 2^3.
MAX_QUANTIZED_WEIGHT = 96
# A quantized input is at most twice this, and the sum of two products fits 16 bits, so no CPU saturates.
INPUT_ZERO_POINT = 85
TILE_WIDTH = 64  # output channels that are stored contiguously, so that ONNX Runtime reads them sequentially
_ROWS_PER_CHUNK = 64  # rows packed at a time, to fit in the CPU cache


class ResidualRowCapacity(NamedTuple):
    """Capacity for int8 quantization residuals: `row_count` extra rows in total, at most `level_count` per output."""

    row_count: int = 0
    level_count: int = 0

    @staticmethod
    def from_scales(*scales: Tensor) -> ResidualRowCapacity:
        """Return the capacity for stacked FP4 matrices with power-of-two `scales` [out, blocks].

        Each residual row adds 7 bits.
        """
        exponent_range = torch.cat([matrix.amax(1).log2() - matrix.amin(1).log2() for matrix in scales])
        level_counts = ((exponent_range - 3) / 7).ceil().clamp(min=0)
        return ResidualRowCapacity(int(level_counts.sum()), int(level_counts.max()))


class SignedInt8Linear(Projection):
    """With `residual_capacity`, stores FP4 values exactly. Otherwise, Hadamard-transforms and quantizes any matrix.

    On a CPU the matmul is in integers. Each input row is then decomposed into three uint8 rows, which is nearly float32
    precision, or into two with int8 weights.
    """

    def __init__(
        self, in_features: int, out_features: int, settings: Settings, residual_capacity: ResidualRowCapacity | None
    ) -> None:
        super().__init__(in_features, out_features, settings)
        self.residual_capacity, self.uses_integer_matmul = residual_capacity, settings.is_cpu_float32
        self.input_term_count = 2 if settings.weights == "int8" else 3
        self.row_count = out_features + (
            residual_capacity.row_count + 1 if residual_capacity and residual_capacity.level_count else 0
        )  # the last residual row stays zero
        if self.uses_integer_matmul:
            self.row_count += -self.row_count % TILE_WIDTH
        shape = (
            (self.row_count // TILE_WIDTH, in_features, TILE_WIDTH)
            if self.uses_integer_matmul
            else (in_features, self.row_count)
        )
        self.codes = create_meta_buffer(shape, torch.int8)
        self.scale = create_meta_buffer((self.row_count,), get_scale_dtype(settings))
        if residual_capacity and residual_capacity.level_count:
            self.rest = create_meta_buffer((residual_capacity.level_count, out_features), torch.int64)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        quantized, scale = torch.zeros(self.row_count, self.in_features, dtype=torch.int8), torch.ones(self.row_count)
        buffers = (
            self._pack_lossless(tensor, quantized, scale)
            if self.residual_capacity
            else self._pack_lossy(tensor, quantized, scale)
        )
        stored_values = quantized.unflatten(0, (-1, TILE_WIDTH)).mT if self.uses_integer_matmul else quantized.T
        return {"codes": stored_values, "scale": scale.to(self.scale.dtype), **buffers}

    def _pack_lossy(self, tensor: Tensor, quantized: Tensor, scale: Tensor) -> dict[str, Tensor]:
        limits = torch.finfo(self.scale.dtype)
        for start in range(0, self.out_features, _ROWS_PER_CHUNK):
            chunk = apply_hadamard_transform(tensor[start : start + _ROWS_PER_CHUNK])
            chunk_scale = compute_quantization_scale(chunk, MAX_QUANTIZED_WEIGHT).clamp(min=limits.tiny * limits.eps)
            chunk_scale = chunk_scale.to(self.scale.dtype).float()
            scale[start : start + len(chunk)] = chunk_scale
            quantized[start : start + len(chunk)] = (
                (chunk / chunk_scale[:, None]).round_().clamp_(-MAX_QUANTIZED_WEIGHT, MAX_QUANTIZED_WEIGHT)
            )
        return {}

    def _pack_lossless(self, tensor: Tensor, quantized: Tensor, scale: Tensor) -> dict[str, Tensor]:
        """Quantize each row to integer multiples of its scale, and store the remainder in a residual row."""
        assert self.residual_capacity
        output_indices = torch.arange(self.out_features)
        start = 0
        residual_indices = torch.full((self.residual_capacity.level_count, self.out_features), -1)
        for level in range(self.residual_capacity.level_count + 1):
            rows = slice(start, start + len(output_indices))
            if level:
                residual_indices[level - 1, output_indices] = torch.arange(rows.start, rows.stop)
            chunks = zip(
                *(x.split(_ROWS_PER_CHUNK) for x in (tensor, quantized[rows], scale[rows], output_indices)), strict=True
            )
            tensor, output_indices = map(torch.cat, zip(*itertools.starmap(_quantize_chunk, chunks), strict=True))
            start = rows.stop
        if len(output_indices):
            raise ValueError(f"an FP4 matrix has {len(output_indices)} rows with values too small for float32")
        return {"rest": residual_indices % self.row_count} if self.residual_capacity.level_count else {}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.scale.dtype)
        rows = rows if self.residual_capacity else apply_hadamard_transform(rows)
        y = (
            self._compute_integer_matmul(rows)
            if self.uses_integer_matmul
            else compute_exact_matmul(rows, dequantize_int8(self.codes, self.scale))
        )
        if self.residual_capacity and self.residual_capacity.level_count:
            return y[:, : self.out_features] + F.embedding(self.rest, y.mT).sum(0).mT
        return y[:, : self.out_features]

    def _compute_integer_matmul(self, rows: Tensor) -> Tensor:
        radix, device = 2 * INPUT_ZERO_POINT, rows.device
        input_scale = compute_quantization_scale(rows, INPUT_ZERO_POINT)[:, None]
        residual, terms = rows / input_scale, []
        for _ in range(self.input_term_count):
            terms.append(residual.round())
            residual = (residual - terms[-1]) * radix
        quantized = (torch.cat(terms) + INPUT_ZERO_POINT).to(torch.uint8)
        sums = matmul_integer(quantized, self.codes, torch.zeros((), dtype=torch.int8, device=device), INPUT_ZERO_POINT)
        term_weights = torch.tensor(
            [[1 / radix**term_index for term_index in range(self.input_term_count)]], device=device
        )
        tiles = (term_weights @ sums.float().reshape(len(sums), self.input_term_count, -1)).reshape(
            len(sums), -1, TILE_WIDTH
        )
        return tiles.transpose(0, 1).reshape(-1, self.row_count) * input_scale * self.scale


def _quantize_chunk(chunk: Tensor, quantized: Tensor, scale: Tensor, output_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `quantized`, and `scale` with powers of two. Return the nonzero residual rows and their `output_indices`."""
    amax = chunk.abs().amax(1).double()
    scale[:] = (amax / MAX_QUANTIZED_WEIGHT).log2().ceil().exp2().float().clamp(min=torch.finfo(torch.float32).tiny)
    scale[amax == 0] = 1
    scaled = chunk / scale[:, None]
    quantized[:] = rounded = scaled.round()
    is_inexact = scaled.sub_(rounded).abs().amax(1) > 0
    return scaled[is_inexact] * scale[is_inexact, None], output_indices[is_inexact]

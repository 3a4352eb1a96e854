"""Matrix multiplication in 8-bit integers, for CPUs.

Both operands are unsigned. Without VNNI, x86 sums pairs of uint8 x int8 products in 16 bits, which saturates.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..block import Settings
from .hadamard import apply_hadamard_transform
from .layers import Projection, create_meta_buffer
from .ops import UINT8_ZERO_POINT, matmul_integer, quantize

MAX_IN_FEATURES = 2**31 // 255**2  # so that no accumulator overflows 32 bits
RESIDUAL_SCALE_RATIO = 254  # a second byte covers residuals of up to half a quantization step in either direction
MIN_SCALE = 1e-30  # the scale of an all-zero row
_ROWS_PER_CHUNK = 1024


def compute_quantization_scale(rows: Tensor, max_quantized: int = 127) -> Tensor:
    """Return the scale [M] that maps the largest magnitude in each of `rows` [M, K] to `max_quantized`."""
    return (rows.abs().amax(1) / max_quantized).clamp(min=MIN_SCALE)


class QuantizedMatrix(NamedTuple):
    """A matrix [out, in] as `(quantized_values - zero_point) * scale`, with a zero point and a scale per row."""

    quantized_values: Tensor
    zero_point: Tensor
    scale: Tensor

    @staticmethod
    def from_float(matrix: Tensor) -> QuantizedMatrix:
        low, high = matrix.amin(1, keepdim=True).clamp(max=0), matrix.amax(1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 255).clamp(min=MIN_SCALE)
        zero_point = (-low / scale).round()
        return QuantizedMatrix((matrix / scale).round_().add_(zero_point).clamp_(0, 255), zero_point, scale)


class IntegerLinear(Projection):
    """Quantizes Hadamard-transformed rows to uint8. Each of `group_count` groups has its own inputs and outputs."""

    uses_integer_matmul = True

    def __init__(self, in_features: int, out_features: int, settings: Settings, group_count: int = 1) -> None:
        super().__init__(in_features, out_features, settings, group_count)
        group_in_features, group_out_features = in_features // group_count, out_features // group_count
        if group_in_features > MAX_IN_FEATURES:
            raise ValueError(
                f"int8 on a CPU supports matrices of up to {MAX_IN_FEATURES} inputs, got {group_in_features}"
            )
        for group in range(group_count):
            setattr(self, f"codes_{group}", create_meta_buffer((group_in_features, group_out_features), torch.uint8))
            setattr(self, f"zero_{group}", create_meta_buffer((group_out_features,), torch.uint8))
        self.scale = create_meta_buffer((out_features,), torch.float32)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        """Quantize `tensor` in chunks of rows, because the head is too large for a second floating-point copy."""
        quantized = torch.empty(tensor.shape[::-1], dtype=torch.uint8).T
        matrix = QuantizedMatrix(quantized, torch.empty(len(quantized), 1), torch.empty(len(quantized), 1))
        for start in range(0, len(tensor), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            matrix.quantized_values[rows], matrix.zero_point[rows], matrix.scale[rows] = QuantizedMatrix.from_float(
                apply_hadamard_transform(tensor[rows])
            )
        return self._to_buffers(matrix)

    def _to_buffers(self, matrix: QuantizedMatrix) -> dict[str, Tensor]:
        buffers = {"scale": matrix.scale.flatten()}
        for name, values in (("codes", matrix.quantized_values), ("zero", matrix.zero_point.flatten())):
            chunks = values.to(torch.uint8).chunk(self.group_count)
            buffers |= {f"{name}_{group}": chunk.t() for group, chunk in enumerate(chunks)}
        return buffers

    def quantize_input(self, x: Tensor) -> Tensor:
        """Return the uint8 values that represent `x` in the matmul."""
        return quantize(*self._transform_rows(x.reshape(-1, self.in_features))).reshape(x.shape)

    def compute_matmul(self, rows: Tensor) -> Tensor:
        transformed, input_scale = self._transform_rows(rows)
        group_inputs = quantize(transformed, input_scale).reshape(rows.shape).chunk(self.group_count, 1)
        sums = torch.cat([self._multiply_group(quantized, group) for group, quantized in enumerate(group_inputs)], 1)
        return (sums.float().reshape(input_scale.shape[0], -1) * input_scale[:, None]).reshape(sums.shape) * self.scale

    def _transform_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return one Hadamard-transformed row per token and group, and its quantization scale."""
        transformed = apply_hadamard_transform(rows.reshape(-1, self.in_features // self.group_count))
        return transformed, compute_quantization_scale(transformed)

    def _multiply_group(self, quantized: Tensor, group: int = 0) -> Tensor:
        return matmul_integer(quantized, getattr(self, f"codes_{group}"), getattr(self, f"zero_{group}"))


class ResidualIntegerLinear(IntegerLinear):
    """Adds a second row for each input row's quantization residual.

    The first `residual_count` outputs also have residual weights, in the buffer `fine`.
    """

    def __init__(self, in_features: int, out_features: int, settings: Settings, residual_count: int) -> None:
        super().__init__(in_features, out_features, settings)
        self.fine = create_meta_buffer((in_features, residual_count), torch.uint8)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        transformed = apply_hadamard_transform(tensor)
        matrix = QuantizedMatrix.from_float(transformed)
        residual = (transformed / matrix.scale + matrix.zero_point - matrix.quantized_values)[: self.fine.shape[1]]
        return self._to_buffers(matrix) | {
            "fine": quantize(residual, torch.full((len(residual),), 1 / RESIDUAL_SCALE_RATIO)).T
        }

    def compute_matmul(self, rows: Tensor) -> Tensor:
        (row_count, _), device = rows.shape, rows.device
        transformed, input_scale = self._transform_rows(rows)
        scaled = transformed / input_scale[:, None]
        rounded = scaled.round()
        quantized = quantize(
            torch.cat([rounded, (scaled - rounded) * RESIDUAL_SCALE_RATIO]), torch.ones(2 * row_count, device=device)
        )
        # The product of the two residuals is omitted: it would contribute 1 part in 10,000.
        residual_sums = matmul_integer(
            quantized[:row_count], self.fine, torch.tensor(UINT8_ZERO_POINT, dtype=torch.uint8, device=device)
        )
        zero = torch.zeros((), dtype=residual_sums.dtype, device=device)
        zero_padding = zero.expand(row_count, self.out_features - residual_sums.shape[1])
        sums = torch.cat([self._multiply_group(quantized), torch.cat([residual_sums, zero_padding], 1)]).float()
        term_weights = torch.tensor([[1, 1 / RESIDUAL_SCALE_RATIO, 1 / RESIDUAL_SCALE_RATIO]], device=device)
        total = term_weights @ sums.reshape(3, -1)
        return total.reshape(row_count, -1) * input_scale[:, None] * self.scale

"""Projections that keep a checkpoint's FP8, FP4 or bf16 matrix at its size, with exactly its values.

The values are bytes that a table decodes, because runtimes differ in which 8-bit and 4-bit float types they accept.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..block import Settings
from .fp4 import FP4_BLOCK_SIZE, FP4_PAIRS, FP4_VALUES
from .layers import Projection, create_meta_buffer
from .symbolic import fusable

E8M0_BIAS = 127
_BYTES = torch.arange(256, dtype=torch.uint8)
# No stored weight is NaN, and a NaN constant would keep a graph from equalling itself.
_FP8_VALUES, _E8M0_VALUES = (
    _BYTES.view(dtype).float().nan_to_num(0)[:, None] for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu)
)
_FP4_CODES = torch.zeros(256, dtype=torch.uint8)  # indexed by twice the value, as an int8
_FP4_CODES[(2 * FP4_VALUES).long()[1:]] = _BYTES[1:16]
_FP4_CODES[0] = 0


class Bf16Linear(Projection):
    """bf16 weights, multiplied in float32."""

    def __init__(self, in_features: int, out_features: int, settings: Settings) -> None:
        super().__init__(in_features, out_features, settings)
        self.weight = create_meta_buffer((out_features, in_features), torch.bfloat16)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        return {"weight": tensor.bfloat16()}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        return F.linear(rows.float(), self.weight.float())


class Fp8Linear(Projection):
    """E4M3 values [out, in], with a float32 scale for each `block_size` inputs of each output."""

    def __init__(self, in_features: int, out_features: int, settings: Settings, block_size: int) -> None:
        super().__init__(in_features, out_features, settings)
        self.fp8 = create_meta_buffer((out_features, in_features), torch.uint8)
        self.scale = create_meta_buffer((out_features, in_features // block_size), torch.float32)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        blocks = tensor.reshape(*self.scale.shape, -1)
        scale = _find_exponents(blocks, torch.finfo(torch.float8_e4m3fn).max).exp2()
        values = (blocks / scale[..., None]).to(torch.float8_e4m3fn)
        return {"fp8": values.view(torch.uint8).flatten(1), "scale": scale}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        return multiply_fp8(rows.to(self.settings.dtype), self.fp8, self.scale)


class Fp4Linear(Projection):
    """E2M1 values [in, out / 2] and E8M0 `exponents` [out, in / 32], the layout of ONNX Runtime's QMoE on CUDA.

    A byte's low nibble is the even output. With `interleaves_halves`, the two halves of the outputs are stored
    alternately, as QMoE requires of the gate and up projections.
    """

    def __init__(self, in_features: int, out_features: int, settings: Settings, interleaves_halves: bool) -> None:
        super().__init__(in_features, out_features, settings)
        self.interleaves_halves = interleaves_halves
        self.fp4 = create_meta_buffer((in_features, out_features // 2), torch.uint8)
        self.exponents = create_meta_buffer((out_features, in_features // FP4_BLOCK_SIZE), torch.uint8)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        blocks = tensor.reshape(*self.exponents.shape, -1)
        exponents = _find_exponents(blocks, float(FP4_VALUES.max()))
        doubled_values = (blocks * (1 - exponents).exp2()[..., None]).to(torch.int8).view(torch.uint8)
        codes = _FP4_CODES.index_select(0, doubled_values.flatten().int()).reshape(tensor.shape)
        (even, odd), exponents = self._split_pairs(codes), torch.stack(self._split_pairs(exponents), 1).flatten(0, 1)
        return {"fp4": (even | odd << 4).T, "exponents": (exponents + E8M0_BIAS).to(torch.uint8)}

    def _split_pairs(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.chunk(2) if self.interleaves_halves else (rows[0::2], rows[1::2])

    def compute_matmul(self, rows: Tensor) -> Tensor:
        blocks = _decode_bytes(self.fp4, FP4_PAIRS).reshape(-1, FP4_BLOCK_SIZE, self.out_features)
        scales = _decode_bytes(self.exponents, _E8M0_VALUES).flatten(1).mT
        dtype = self.settings.dtype
        y = rows.to(dtype) @ (blocks * scales[:, None]).flatten(0, 1).to(dtype)
        return y.reshape(-1, self.out_features // 2, 2).mT.flatten(1) if self.interleaves_halves else y


@fusable
def multiply_fp8(rows: Tensor, values: Tensor, scale: Tensor) -> Tensor:
    blocks = _decode_bytes(values, _FP8_VALUES).reshape(*scale.shape, -1)
    return F.linear(rows, (blocks * scale[..., None]).flatten(1).to(rows.dtype))


def _decode_bytes(data: Tensor, table: Tensor) -> Tensor:
    """TensorRT casts uint8 only to floats."""
    return F.embedding(data.float().to(torch.int32), table.to(device=data.device))


def _find_exponents(blocks: Tensor, max_value: float) -> Tensor:
    """Return the smallest power of two that scales each block to at most `max_value`.

    It is at most the checkpoint's scale, and multiplying a value by a power of two within the range keeps it exact.
    """
    amax = torch.maximum(blocks.amax(-1), -blocks.amin(-1)).double()
    return (amax / max_value).log2().ceil().clamp(min=1 - E8M0_BIAS).float()

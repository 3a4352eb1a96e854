"""The modules that store weights: matrices in each storage format, norms and constant tensors."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..block import Cost, Settings, WeightModule
from .hadamard import apply_hadamard_transform
from .ops import dequantize_int4, dequantize_int8


def create_meta_buffer(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return nn.Buffer(torch.empty(shape, dtype=dtype, device="meta"))


class ConstantTensor(WeightModule):
    """A tensor that is stored unchanged, except for its dtype."""

    def __init__(self, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.weight = create_meta_buffer(shape, dtype)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        return {"weight": tensor.to(self.weight.dtype)}


class Norm(ConstantTensor):
    """RMS norm, computed and returned in float32."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)


class Projection(WeightModule):
    """Maps `x` [..., in_features] to [..., out_features]. Packed from [out_features, in_features / group_count]."""

    uses_integer_matmul = False

    def __init__(self, in_features: int, out_features: int, settings: Settings, group_count: int = 1) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.settings, self.group_count = settings, group_count

    def forward(self, x: Tensor) -> Tensor:
        y = self.compute_matmul(x.reshape(-1, self.in_features))
        return y.to(self.settings.dtype).reshape(*x.shape[:-1], self.out_features)

    def compute_matmul(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class Linear(Projection):
    def __init__(self, in_features: int, out_features: int, settings: Settings) -> None:
        super().__init__(in_features, out_features, settings)
        self.weight = create_meta_buffer((out_features, in_features), settings.dtype)

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        return {"weight": tensor.to(self.weight.dtype)}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        return F.linear(rows.to(self.weight.dtype), self.weight)


def get_scale_dtype(settings: Settings) -> torch.dtype:
    # ONNX Runtime's CUDA provider cannot dequantize to bfloat16, and with a later Cast TensorRT stores float weights.
    return torch.float32 if settings.dtype == torch.bfloat16 else settings.dtype


class Int8Linear(Projection):
    """Hadamard-transformed symmetric int8 weights, with a scale per output channel. The matmul is in floating point."""

    def __init__(self, in_features: int, out_features: int, settings: Settings) -> None:
        super().__init__(in_features, out_features, settings)
        self.codes = create_meta_buffer((in_features, out_features), torch.int8)
        self.scale = create_meta_buffer((out_features,), get_scale_dtype(settings))

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        tensor = apply_hadamard_transform(tensor)
        amax = torch.maximum(tensor.amax(1), -tensor.amin(1))
        limits = torch.finfo(self.scale.dtype)
        scale = (amax / 127).clamp(min=limits.tiny * (limits.eps if limits.bits < 32 else 1)).to(self.scale.dtype)
        values = (tensor / scale.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        return {"codes": values.T, "scale": scale}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        return compute_exact_matmul(
            apply_hadamard_transform(rows.to(self.scale.dtype)), dequantize_int8(self.codes, self.scale)
        )


class TernaryLinear(Projection):
    """Exact ternary weights as int4, with a scale per `block_size` inputs. Inputs are padded to a multiple of that."""

    def __init__(self, in_features: int, out_features: int, settings: Settings, block_size: int) -> None:
        super().__init__(in_features, out_features, settings)
        self.block_size, self.padding = block_size, -in_features % block_size
        self.weight = create_meta_buffer(((in_features + self.padding) * out_features // 2,), torch.uint8)
        self.scale = create_meta_buffer(
            ((in_features + self.padding) // block_size, out_features), get_scale_dtype(settings)
        )

    @staticmethod
    def find_block_size(matrix: Tensor) -> int | None:
        """Return the largest block size that runtimes support with one magnitude per block of `matrix`, or None."""
        for block_size in (128, 64, 32, 16):
            if -matrix.shape[1] % block_size < 16:
                magnitudes = _split_blocks(matrix, block_size).abs()
                if ((magnitudes == magnitudes.amax(-1, keepdim=True)) | (magnitudes == 0)).all():
                    return block_size
        return None

    def pack(self, tensor: Tensor) -> dict[str, Tensor]:
        blocks = _split_blocks(tensor, self.block_size)
        scale = blocks.abs().amax(-1)
        scale[scale == 0] = 1  # TensorRT requires positive scales
        nibbles = blocks.sign().to(torch.int8).flatten(1).T.flatten().view(torch.uint8) & 15
        return {"weight": nibbles[0::2] | nibbles[1::2] << 4, "scale": scale.T.to(self.scale.dtype)}

    def compute_matmul(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.scale.dtype)
        if self.padding:
            rows = torch.cat([rows, torch.zeros(rows.shape[0], self.padding, dtype=rows.dtype, device=rows.device)], 1)
        return compute_exact_matmul(rows, dequantize_int4(self.weight, self.scale, self.block_size))


def compute_exact_matmul(rows: Tensor, dequantized: Tensor) -> Tensor:
    """Return `rows @ dequantized`, plus a zero bias that makes ONNX Runtime use an exact Gemm.

    By default it fuses a MatMul with no bias into a kernel that quantizes `rows` to int8. For int4, the export's
    session options re-enable the fast kernel, in its exact mode.
    """
    return rows @ dequantized + torch.zeros(1, dequantized.shape[1], dtype=rows.dtype, device=rows.device)


def _split_blocks(matrix: Tensor, block_size: int) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[1] % block_size)).unflatten(1, (-1, block_size))


def estimate_projection_cost(modules: Iterable[nn.Module], row_count: int) -> Cost:
    """Return the cost of the projections in `modules`: each is read once and multiplies `row_count` rows."""
    projections = [module for module in modules if isinstance(module, Projection)]
    flops = {
        module: 2 * row_count * module.in_features * module.out_features // module.group_count for module in projections
    }
    return Cost(
        flops=sum(flops.values()),
        bytes=sum(buffer.nbytes for module in projections for buffer in module.buffers()),
        integer_flops=sum(count for module, count in flops.items() if module.uses_integer_matmul),
    )

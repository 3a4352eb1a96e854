"""The same tensor types in PyTorch, NumPy and ONNX."""

import torch
from onnx_ir import DataType
from torch import Tensor

from ...runtime.format.stages import DTYPES, Array

ONNX_TYPES = {
    torch.float32: DataType.FLOAT,
    torch.float16: DataType.FLOAT16,
    torch.bfloat16: DataType.BFLOAT16,
    torch.float8_e8m0fnu: DataType.FLOAT8E8M0,
    torch.int64: DataType.INT64,
    torch.int32: DataType.INT32,
    torch.int8: DataType.INT8,
    torch.uint8: DataType.UINT8,
    torch.bool: DataType.BOOL,
}


def to_numpy(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy()


def is_finite(tensor: Tensor) -> bool:
    """Return whether all values are finite, in one pass and with no copy: a NaN propagates to `aminmax`."""
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())

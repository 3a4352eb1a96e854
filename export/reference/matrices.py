"""A checkpoint's tensors, read in float64 in chunks of rows."""

import ml_dtypes
import numpy as np

from ...runtime.format.stages import Array
from ..checkpoints.stored_tensor import StoredTensor
from .decoder import LazyMatrix

_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
_FP4_PAIRS = np.stack([_FP4_VALUES[np.arange(256) % 16], _FP4_VALUES[np.arange(256) // 16]], 1)


def decode_fp4(packed: Array, scales: Array) -> Array:
    """Decode the bytes `packed` [out, in / 2] with `scales` [out, blocks] to [out, in], in the dtype of `scales`.

    This is independent of the exporter's decoding, so that verification detects a fault in it.
    """
    values = _FP4_PAIRS.astype(scales.dtype).take(packed.view(np.uint8), 0).reshape(*scales.shape, -1)
    values *= scales[..., None]
    return values.reshape(len(packed), -1)


def open_checkpoint_matrix(tensor: StoredTensor) -> LazyMatrix:
    def read_rows(rows: slice) -> Array:
        if tensor.scales is None:
            return tensor.raw_values[rows].double().numpy()
        block_height, block_width = tensor.block_shape
        scales = tensor.scales.numpy()[np.arange(rows.start, rows.stop) // block_height].astype(np.float64)
        if tensor.is_fp4:
            return decode_fp4(tensor.raw_values[rows].numpy(), scales)
        values = tensor.raw_values[rows].double().numpy()
        return values * scales.repeat(block_width, 1)[:, : values.shape[1]]

    return LazyMatrix(len(tensor.raw_values), read_rows)

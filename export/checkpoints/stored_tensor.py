"""A tensor in its checkpoint storage format."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...graphs.parts.fp4 import FP4_BLOCK_SIZE, dequantize_fp4

FP4_BLOCK = (1, FP4_BLOCK_SIZE)


class StoredTensor(NamedTuple):
    """Unscaled values, or a quantized matrix with one float32 scale per block. Edge blocks may be partial.

    If `is_fp4`, each byte of `raw_values` packs two columns.
    """

    raw_values: Tensor
    scales: Tensor | None = None
    block_shape: tuple[int, int] = (1, 1)
    is_fp4: bool = False

    def slice_rows(self, rows: slice) -> StoredTensor:
        if self.scales is None:
            return StoredTensor(self.to_float32()[rows])
        scales = self.scales[torch.arange(rows.start, rows.stop) // self.block_shape[0]]
        return self._replace(raw_values=self.raw_values[rows], scales=scales, block_shape=(1, self.block_shape[1]))

    def get_fp4_scales(self) -> Tensor | None:
        """Return the scales if the tensor is FP4 and every scale is a power of two, otherwise None."""
        if self.is_fp4 and self.scales is not None and (self.scales.frexp().mantissa == 0.5).all():
            return self.scales
        return None

    def get_mxfp4_scales(self) -> Tensor | None:
        """Return one power-of-two scale for each 32 columns, or None if the tensor has no such form."""
        scales, group_size = self.get_fp4_scales(), FP4_BLOCK_SIZE // self.block_shape[1]
        if scales is None or scales.shape[1] % group_size:
            return None
        groups = scales.unflatten(1, (-1, group_size))
        return groups[..., 0] if (groups == groups[..., :1]).all() else None

    def to_float32(self) -> Tensor:
        """Return the dequantized values in float32."""
        if self.scales is None:
            return self.raw_values.float()
        if self.is_fp4:
            return dequantize_fp4(self.raw_values, self.scales)
        (row_count, column_count), (block_rows, block_columns) = self.raw_values.shape, self.block_shape
        result = torch.empty(row_count, column_count)
        scale_columns = torch.arange(column_count) // block_columns
        # Process chunks of rows, so that the scales are never expanded to the full matrix.
        chunk_rows = block_rows if block_rows > 1 else 128
        for start in range(0, row_count, chunk_rows):
            scales = self.scales[start // block_rows : (start + chunk_rows) // block_rows, scale_columns]
            result[start : start + chunk_rows].copy_(self.raw_values[start : start + chunk_rows]).mul_(scales)
        return result


StoredTensorLoader = Callable[[str], StoredTensor]
"""Returns the tensor with the specified name."""

"""FP4 matrices in DeepSeek's published format: two columns per byte, and one scale per block of a row."""

import torch
from torch import Tensor

FP4_BLOCK_SIZE = 32
# Indexed by the sign bit, then by the other three bits.
FP4_VALUES = (torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6]]) * torch.tensor([[1], [-1]])).flatten()
# Indexed by byte. The low nibble is the even column.
FP4_PAIRS = torch.cartesian_prod(FP4_VALUES, FP4_VALUES).flip(1).contiguous()


def dequantize_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    """Dequantize the bytes `packed` [out, in / 2] with `scales` [out, blocks] to float32 [out, in]."""
    pairs = FP4_PAIRS.view(torch.int64).flatten().index_select(0, packed.view(torch.uint8).flatten().int())
    return pairs.view(torch.float32).reshape(*scales.shape, -1).mul_(scales.float()[..., None]).flatten(1)

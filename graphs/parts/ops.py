"""Functions that each lower to one ONNX operator, where tracing their PyTorch bodies would produce many."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .fp4 import dequantize_fp4

UINT8_ZERO_POINT = 128  # the zero point of a quantized row


def primitive[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Make a `TorchFunctionMode` intercept `function` as a single call."""

    @functools.wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        tensors = tuple(arg for arg in args if isinstance(arg, Tensor))
        if has_torch_function(tensors):
            return handle_torch_function(dispatch, tensors, *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch


@primitive
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs of the last R channels of `x`, [B, T, D] or [B, T, H, D], by `cos`, `sin` [B, T, R / 2]."""
    if x.dim() == 4:
        cos, sin = cos[:, :, None], sin[:, :, None]
    nope_dim = x.shape[-1] - 2 * cos.shape[-1]
    even, odd = x[..., nope_dim::2], x[..., nope_dim + 1 :: 2]
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return torch.cat([x[..., :nope_dim], rotated.flatten(-2)], -1)


@primitive
def select_top_indices(scores: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` largest `scores` along the last axis, in descending order of score.

    Ties go to the lower index, which `torch.topk` does not guarantee.
    """
    if torch.onnx.is_in_onnx_export():  # ONNX's TopK guarantees it, and ONNX cannot bit-cast a float
        return scores.topk(k).indices
    bits = (scores.float() + 0.0).view(torch.int32).long()  # adding zero converts -0.0 to 0.0
    sort_keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # integers with the same order as the floats
    return (sort_keys * 2**32 - torch.arange(scores.shape[-1], device=scores.device)).topk(k).indices


@primitive
def write_rows(cache: Tensor, rows: Tensor, start: Tensor) -> Tensor:
    """Write `rows` [B, 1, G, D] into `cache` [B, 1, N, D] in place, beginning at row `start` [B]."""
    index = start[:, None] + torch.arange(rows.shape[2], device=rows.device)
    return cache.scatter_(2, index[:, None, :, None].expand_as(rows), rows)


@primitive
def quantize(rows: Tensor, scale: Tensor) -> Tensor:
    """Quantize `rows` [M, K] to uint8 with `scale` [M] and the zero point `UINT8_ZERO_POINT`."""
    return ((rows / scale[:, None]).round() + UINT8_ZERO_POINT).clamp(0, 255).to(torch.uint8)


@primitive
def matmul_integer(
    rows: Tensor, matrix: Tensor, matrix_zero_point: Tensor, rows_zero_point: int = UINT8_ZERO_POINT
) -> Tensor:
    """Multiply uint8 `rows` [..., M, K] by the 8-bit `matrix` [..., K, N], after subtracting their zero points.

    `matrix_zero_point` is a scalar or [N]. If `matrix` is signed, no product of two elements may exceed 2^14: without
    VNNI, x86 sums pairs of products in 16 bits.
    """
    return ((rows.double() - rows_zero_point) @ (matrix.double() - matrix_zero_point)).to(torch.int32)


@primitive
def dequantize_int8(values: Tensor, scale: Tensor) -> Tensor:
    """Return `values` [in, out] multiplied by `scale` [out]."""
    return values.to(scale.dtype) * scale


@primitive
def dequantize_int4(packed: Tensor, scale: Tensor, block_size: int) -> Tensor:
    """Unpack [in, out] signed nibbles, low nibble first, and multiply by `scale` [in / block_size, out]."""
    nibbles = torch.stack([packed & 15, packed >> 4], -1).to(torch.int8)
    values = ((nibbles ^ 8) - 8).reshape(-1, block_size, scale.shape[1])
    return (values.to(scale.dtype) * scale[:, None]).flatten(0, 1)


@primitive
def apply_fp4_experts(
    x: Tensor,
    routing_weights: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    top_k: int,
    limit: float,
) -> Tensor:
    """Return the weighted sum of the `top_k` experts by `routing_weights` [M, experts], applied to `x` [M, hidden]."""
    y = torch.zeros_like(x)
    if x.is_meta:
        return y
    expert_indices, bound = routing_weights.topk(top_k).indices, limit or torch.inf
    for expert_index in expert_indices.unique().tolist():
        is_routed = (expert_indices == expert_index).any(1)
        gate, up = (
            (x[is_routed] @ dequantize_fp4(w13[expert_index], w13_scale[expert_index]).T)
            .unflatten(1, (-1, 2))
            .unbind(2)
        )
        activations = torch.nn.functional.silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
        y[is_routed] += routing_weights[is_routed, expert_index, None] * (
            activations @ dequantize_fp4(w2[expert_index], w2_scale[expert_index]).T
        )
    return y

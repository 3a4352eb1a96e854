"""Fallback lowerings for the operators that opset 18 lacks."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ....graphs.parts.symbolic import is_symbolic
from ....runtime.errors import InputError
from .call import Call


def lower_rms_norm(call: Call, x: Tensor, axes: Sequence[int], weight: Tensor, eps: float) -> ir.Value:
    """Decompose RMSNorm into exactly the pattern that ONNX Runtime fuses."""
    graph, dtype = call.graph, call.result.dtype
    mean = graph.add_node("ReduceMean", call.add_node("Pow", x, 2), graph.add_int64(axes), keepdims=1)
    rms = graph.add_node("Sqrt", graph.add_node("Add", mean, call.to_value(eps, dtype)))
    return graph.add_node("Mul", graph.add_node("Div", call.to_value(x, dtype), rms), call.to_value(weight, dtype))


def lower_rotate(call: Call, x: Tensor, cos: Tensor, sin: Tensor) -> ir.Value:
    """Swap each pair by a matmul with a signed permutation matrix, which is exact and faster than strided slices."""
    graph, pair_count = call.graph, cos.shape[-1]
    unrotated, rotated = [], call.to_value(x)
    if x.shape[-1] > 2 * pair_count:
        sizes = graph.add_int64([x.shape[-1] - 2 * pair_count, 2 * pair_count])
        *unrotated, rotated = graph.add_multi_output_node("Split", [rotated, sizes], 2, axis=-1)
    swapped = graph.add_node(
        "MatMul", rotated, graph.add_constant(np.kron(np.eye(pair_count), [[0, 1], [-1, 0]]).astype(np.float32))
    )
    pair_indices = graph.add_constant(np.arange(2 * pair_count).reshape([1] * (x.dim() - 3) + [-1]) // 2)
    tables = (graph.add_node("Gather", call.to_value(table), pair_indices, axis=2) for table in (cos, sin))
    result = graph.add_node(
        "Add", *(graph.add_node("Mul", *operands) for operands in zip((rotated, swapped), tables, strict=True))
    )
    return graph.add_node("Concat", *unrotated, result, axis=-1) if unrotated else result


def lower_write_rows(call: Call, cache: Tensor, rows: Tensor, start: Tensor) -> ir.Value:
    graph, (batch_size, _, row_count, _) = call.graph, call.get_shape(rows)

    def create_offsets(size: int, shape: Sequence[int], axis: Sequence[int]) -> ir.Value:
        """arange(size) in `shape`, times the unit vector `axis` of an index triple."""
        if is_symbolic(size):
            return graph.add_node("Mul", graph.add_reshape(graph.add_range(size), shape), graph.add_int64(axis))
        return graph.add_constant(np.arange(size).reshape(shape) * axis)

    starts = graph.add_node(
        "Mul", graph.add_reshape(call.to_value(start), (batch_size, 1, 1, 1)), graph.add_int64([0, 0, 1])
    )
    if batch_size != 1:
        starts = graph.add_node("Add", starts, create_offsets(batch_size, (-1, 1, 1, 1), [1, 0, 0]))
    indices = graph.add_node("Add", starts, create_offsets(row_count, (-1, 1), [0, 0, 1]))
    return graph.add_node("ScatterND", call.to_value(cache), indices, call.to_value(rows))


def lower_dequantize_int8(call: Call, values: Tensor, scale: Tensor) -> ir.Value:
    """Opset 18 requires a float32 scale. The product is exact in float32, so a cast afterwards gives the same
    result."""
    dequantized = call.graph.add_node(
        "DequantizeLinear", call.to_value(values), call.to_value(scale, torch.float32), axis=1
    )
    return dequantized if scale.dtype == torch.float32 else call.cast(dequantized, scale.dtype)


def raise_int4_unsupported(call: Call) -> None:
    raise InputError(
        f"--opset 18 cannot express the ternary matrix {call.graph.scope}: its int4 values in blocks need opset 21. "
        "Export without --opset"
    )

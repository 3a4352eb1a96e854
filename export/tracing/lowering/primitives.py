"""Lowering rules for the functions of graphs/parts/ops.py."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ....graphs.parts import fp4
from ....graphs.parts.ops import UINT8_ZERO_POINT
from ....graphs.parts.symbolic import is_symbolic
from . import opset_18
from .call import Call, register_rule


@register_rule("rotate")
def _lower_rotate(call: Call, x: Tensor, cos: Tensor, sin: Tensor) -> ir.Value:
    """RotaryEmbedding rotates the first channels, not the last. So rotate all in one pass, the first by angle 0."""
    call.require(x.dtype == cos.dtype == sin.dtype == torch.float32, "unless all operands are float32")
    call.require(
        x.shape[:2] == cos.shape[:2] == sin.shape[:2] and x.shape[-1] % 2 == 0, "by broadcasting, or an odd width"
    )
    if call.graph.opset == 18:
        return opset_18.lower_rotate(call, x, cos, sin)
    graph, (batch_size, token_count, pair_count) = call.graph, call.get_shape(cos)
    tables = [call.to_value(cos), call.to_value(sin)]
    if unrotated_pair_count := x.shape[-1] // 2 - pair_count:
        shape = graph.add_int64([batch_size, token_count, unrotated_pair_count])
        identity_tables = (
            graph.add_node("Expand", graph.add_constant(np.array(fill, np.float32)), shape) for fill in (1, 0)
        )
        tables = [
            graph.add_node("Concat", *operands, axis=-1) for operands in zip(identity_tables, tables, strict=True)
        ]
    head_count = x.shape[2] if x.dim() == 4 else 1
    flat_shape = (batch_size, token_count, head_count * x.shape[-1])
    flat = call.to_value(x) if x.dim() == 3 else graph.add_reshape(call.to_value(x), flat_shape)
    return call.reshape_to_result(
        graph.add_node("RotaryEmbedding", flat, *tables, interleaved=1, num_heads=head_count), flat_shape
    )


@register_rule("select_top_indices")
def _lower_top_k(call: Call, scores: Tensor, k: int) -> ir.Value:
    return call.graph.add_multi_output_node(
        "TopK", [call.to_value(scores), call.graph.add_int64([k])], 2, axis=-1, sorted=1
    )[1]


@register_rule("write_rows")
def _lower_write_rows(call: Call, cache: Tensor, rows: Tensor, start: Tensor) -> ir.Value:
    """Require an unread `cache`: a runtime writes in place, and nothing orders the write after an earlier read."""
    value = call.to_value(cache)
    is_unread = value.is_graph_input() and all(use.node.op_type == "Shape" for use in value.uses())
    call.require(is_unread, "unless the cache is an input that nothing has read yet")
    if not call.graph.uses_tensor_scatter:
        return opset_18.lower_write_rows(call, cache, rows, start)
    return call.graph.add_node(
        "TensorScatter", value, call.to_value(rows), call.to_value(start), axis=-2, mode="linear"
    )


@register_rule("quantize")
def _lower_quantize(call: Call, rows: Tensor, scale: Tensor) -> ir.Value:
    call.require(rows.dtype == scale.dtype == torch.float32, "unless all operands are float32")
    if is_symbolic(row_count := call.get_shape(scale)[0]):
        zero_point = call.graph.add_node(
            "Expand", call.to_value(UINT8_ZERO_POINT, torch.uint8), call.graph.add_int64([row_count])
        )
    else:
        zero_point = call.graph.add_constant(np.full(scale.shape, UINT8_ZERO_POINT, np.uint8))
    return call.graph.add_node("QuantizeLinear", call.to_value(rows), call.to_value(scale), zero_point, axis=0)


@register_rule("matmul_integer")
def _lower_integer_matmul(
    call: Call, rows: Tensor, matrix: Tensor, zero_point: Tensor, row_zero_point: int = UINT8_ZERO_POINT
) -> ir.Value:
    call.require(
        rows.dtype == torch.uint8 and matrix.dtype == zero_point.dtype,
        "for signed rows, or a zero point of another dtype",
    )
    zero_points = call.to_value(row_zero_point, torch.uint8), call.to_value(zero_point)
    return call.graph.add_node("MatMulInteger", call.to_value(rows), call.to_value(matrix), *zero_points)


@register_rule("dequantize_int8")
def _lower_dequantize_int8(call: Call, values: Tensor, scale: Tensor) -> ir.Value:
    if call.graph.opset == 18:
        return opset_18.lower_dequantize_int8(call, values, scale)
    return call.graph.add_node("DequantizeLinear", call.to_value(values), call.to_value(scale), axis=1)


@register_rule("dequantize_int4")
def _lower_dequantize_int4(call: Call, packed: Tensor, scale: Tensor, block_size: int) -> ir.Value:
    """Reinterpret `packed` as int4. PyTorch has no int4 dtype, but the bytes already have ONNX's layout."""
    if call.graph.opset == 18:
        opset_18.raise_int4_unsupported(call)
    value = call.to_value(packed)
    call.require(isinstance(stored := value.const_value, ir.ExternalTensor), "for anything but a weight")
    assert isinstance(stored, ir.ExternalTensor)
    file_range, shape = (stored.location, stored.offset, stored.length), ir.Shape(call.result.shape)
    value.const_value = ir.ExternalTensor(*file_range, ir.DataType.INT4, shape=shape, name=stored.name)
    return call.graph.add_node("DequantizeLinear", value, call.to_value(scale), axis=0, block_size=block_size)


@register_rule("apply_fp4_experts")
def _lower_qmoe(
    call: Call,
    x: Tensor,
    routing_weights: Tensor,
    w13: Tensor,
    scale13: Tensor,
    w2: Tensor,
    scale2: Tensor,
    k: int,
    limit: float,
) -> ir.Value:
    """`routing_weights` both select and weight the experts. A CPU requires FP4 as `weights_prepacked`: row-major."""
    call.require(x.dtype == routing_weights.dtype == torch.float32, "unless all operands are float32")
    ones = torch.ones(len(w13))
    operands = (x, routing_weights, w13, scale13, None, w2, scale2, *[None] * 7, routing_weights, ones, ones)
    return call.graph.add_custom_node(
        "com.microsoft",
        "QMoE",
        [None if tensor is None else call.to_value(tensor) for tensor in operands],
        k=k,
        normalize_routing_weights=0,
        quant_type="fp4",
        expert_weight_bits=4,
        block_size=fp4.FP4_BLOCK_SIZE,
        weights_prepacked=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        swiglu_limit=float(limit or np.inf),
        activation_alpha=1.0,
        activation_beta=0.0,
    )

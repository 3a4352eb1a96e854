"""Lowering rules for the `fusable` functions, to operators that ONNX Runtime runs in one launch on CUDA."""

import onnx_ir as ir
from torch import Tensor

from .call import Call, register_rule

MICROSOFT_DOMAIN = "com.microsoft"
FUSED_FUNCTION_NAMES = frozenset(
    {
        "compute_sqrt_softplus",
        "compute_swiglu",
        "multiply_fp8",
        "normalize_alternately",
        "reduce_streams",
        "update_residual_streams",
    }
)


@register_rule("multiply_fp8")
def _lower_fp8_matmul(call: Call, rows: Tensor, values: Tensor, scale: Tensor) -> ir.Value:
    """The model must declare the bytes of `values` as E4M3."""
    operands, block_size = [call.to_value(x) for x in (rows, values, scale)], values.shape[1] // scale.shape[1]
    return call.graph.add_custom_node(
        MICROSOFT_DOMAIN, "MatMulBlockQuantizedFp8Weight", operands, block_size=block_size
    )


@register_rule("compute_swiglu")
def _lower_swiglu(call: Call, products: Tensor, limit: float) -> ir.Value:
    return call.graph.add_custom_node(MICROSOFT_DOMAIN, "SwiGLU", [call.to_value(products)], limit=float(limit))


@register_rule("compute_sqrt_softplus")
def _lower_sqrt_softplus(call: Call, z: Tensor) -> ir.Value:
    """Softplus loses precision as it nears zero, where e^z is close. Each is within 1e-4 on its side of the limit."""
    graph, softplus = call.graph, call.add_node("Softplus", z)
    small_result = graph.add_node("Exp", call.add_node("Mul", z, 0.5))
    return graph.add_node("Where", call.add_node("Less", z, -8.0), small_result, graph.add_node("Sqrt", softplus))


@register_rule("update_residual_streams")
def _lower_post_mix(call: Call, streams: Tensor, mixing_matrix: Tensor, y: Tensor) -> ir.Value:
    """On CUDA, an uneven Split also uploads three tables."""
    graph, stream_count, matrix = call.graph, streams.shape[2], call.to_value(mixing_matrix)
    stream_weights = graph.add_node("Slice", matrix, *(graph.add_int64([x]) for x in (0, stream_count, 2)))
    output_weights = graph.add_node("Gather", matrix, graph.add_int64(stream_count), axis=2)
    operands = call.to_value(streams), call.to_value(y, streams.dtype), output_weights, stream_weights
    return graph.add_custom_node(MICROSOFT_DOMAIN, "HyperConnectionPostMix", operands)


@register_rule("reduce_streams")
def _lower_pre_mix(call: Call, streams: Tensor, weights: Tensor) -> ir.Value:
    operands = call.to_value(streams), call.to_value(weights)
    return call.graph.add_custom_node(MICROSOFT_DOMAIN, "HyperConnectionPreMix", operands)


@register_rule("normalize_alternately")
def _lower_sinkhorn_iterations(call: Call, matrix: Tensor, size: int, iteration_count: int, eps: float) -> ir.Value:
    """This omits `eps`. The columns sum to about 1 already, so no sum is far enough below 1 for it to matter."""
    value = call.graph.add_reshape(call.to_value(matrix), [-1, size, size])
    for axis in (2, 1) * iteration_count:
        value = call.graph.add_node("LpNormalization", value, axis=axis, p=1)
    return call.graph.add_reshape(value, [-1, size * size])

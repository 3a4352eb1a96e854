"""Lowering rules for matmuls, normalization and softmax."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor

from . import opset_18
from .call import Call, register_rule


@register_rule("matmul")
def _lower_matmul(call: Call, a: Tensor, b: Tensor) -> ir.Value:
    return call.add_node("MatMul", a, b)


@register_rule("linear")
def _lower_linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> ir.Value:
    call.require(x.dim() == weight.dim() == 2, "unless its input and weight are matrices")
    return call.add_node("Gemm", x, weight, *([] if bias is None else [bias]), transB=1)


@register_rule("softmax")
def _lower_softmax(call: Call, x: Tensor, dim: int) -> ir.Value:
    return call.add_node("Softmax", x, axis=dim)


@register_rule("rms_norm")
def _lower_rms_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> ir.Value:
    call.require(weight is not None and eps is not None, "without a weight and an eps")
    assert weight is not None and eps is not None
    if call.graph.opset == 18:
        return opset_18.lower_rms_norm(call, x, range(-len(shape), 0), weight, eps)
    return call.add_node("RMSNormalization", x, weight, axis=-len(shape), epsilon=float(eps))

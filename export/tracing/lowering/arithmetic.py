"""Lowering rules for elementwise operations and reductions."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from .call import RULES, Call, Operand, Rule, register_rule


def _lower_arithmetic(call: Call, operator: str, a: Operand, b: Operand) -> ir.Value:
    dtype = call.result.dtype
    call.require(dtype != torch.bool, "on booleans")
    if dtype in (torch.float16, torch.bfloat16) and not (_is_representable(a, dtype) and _is_representable(b, dtype)):
        # PyTorch keeps such a scalar in float32. In float16, 1e-8 would underflow to zero.
        return call.cast(
            call.graph.add_node(operator, call.to_value(a, torch.float32), call.to_value(b, torch.float32)), dtype
        )
    return call.add_node(operator, a, b)


def _is_representable(x: Operand, dtype: torch.dtype) -> bool:
    return x.dtype == dtype or x.dim() > 0 if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype).item() == x


def _create_binary_rule(operator: str, is_reflected: bool = False) -> Rule:
    return lambda call, a, b: _lower_arithmetic(call, operator, *((b, a) if is_reflected else (a, b)))


def _create_unary_rule(operator: str) -> Rule:
    return lambda call, x: call.add_node(operator, x)


def _create_rounding_rule(operator: str) -> Rule:
    return lambda call, x: call.add_node(operator, x) if x.is_floating_point() else call.to_value(x)


def _create_comparison_rule(operator: str) -> Rule:
    def lower_comparison(call: Call, a: Tensor, b: Operand) -> ir.Value:
        call.require((common_dtype := torch.result_type(a, b)) != torch.bool, "on booleans")
        return call.graph.add_node(operator, call.to_value(a, common_dtype), call.to_value(b, common_dtype))

    return lower_comparison


RULES |= {name: _create_binary_rule(name.capitalize()) for name in ("add", "sub", "mul")}
RULES |= {
    "__rsub__": _create_binary_rule("Sub", is_reflected=True),
    "__rdiv__": _create_binary_rule("Div", is_reflected=True),
}
RULES |= {
    name: _create_unary_rule(name.capitalize())
    for name in ("neg", "abs", "sin", "cos", "log", "exp", "sqrt", "sigmoid")
}
RULES |= {name: _create_rounding_rule(name.capitalize()) for name in ("floor", "ceil", "round")}
RULES |= {"lt": _create_comparison_rule("Less"), "le": _create_comparison_rule("LessOrEqual")}
RULES |= {"gt": _create_comparison_rule("Greater"), "ge": _create_comparison_rule("GreaterOrEqual")}


@register_rule("relu")
def _lower_relu(call: Call, x: Tensor, inplace: bool = False) -> ir.Value:
    call.require(x.is_floating_point() and not inplace, "on integers, or in place")
    return call.add_node("Relu", x)


@register_rule("pow")
def _lower_pow(call: Call, base: Operand, exponent: Operand) -> ir.Value:
    call.require(call.result.is_floating_point(), "on integers")
    return _lower_arithmetic(call, "Pow", base, exponent)


@register_rule("div")
def _lower_div(call: Call, a: Tensor, b: Operand, *, rounding_mode: str | None = None) -> ir.Value:
    if rounding_mode is None:
        return _lower_arithmetic(call, "Div", a, b)
    call.require(not call.result.is_floating_point(), "for floats with rounding")
    graph, quotient = call.graph, call.add_node("Div", a, b)  # ONNX rounds towards zero
    if rounding_mode == "trunc":
        return quotient
    # The truncated quotient is too large by 1 where the remainder and the divisor have opposite signs.
    dividend, divisor, zero = (call.to_value(x, call.result.dtype) for x in (a, b, 0))
    remainder = graph.add_node("Sub", dividend, graph.add_node("Mul", quotient, divisor))
    signed_remainder = graph.add_node(
        "Where", graph.add_node("Less", divisor, zero), graph.add_node("Neg", remainder), remainder
    )
    return graph.add_node("Sub", quotient, call.cast(graph.add_node("Less", signed_remainder, zero), call.result.dtype))


@register_rule("__floordiv__", "floor_divide")
def _lower_floor_divide(call: Call, a: Tensor, b: Operand) -> ir.Value | Sequence[ir.Value]:
    return _lower_div(call, a, b, rounding_mode="floor")


@register_rule("__and__")
def _lower_and(call: Call, a: Tensor, b: Tensor) -> ir.Value:
    call.require(call.result.dtype == torch.bool, "on integers")
    return call.add_node("And", a, b)


@register_rule("to", "float")
def _lower_cast(call: Call, x: Tensor, dtype: torch.dtype = torch.float32) -> ir.Value:
    call.require(isinstance(dtype, torch.dtype), "for anything but a dtype")
    return call.to_value(x, dtype)


@register_rule("where")
def _lower_where(call: Call, condition: Tensor, input: Operand, other: Operand) -> ir.Value:
    return call.graph.add_node(
        "Where", call.to_value(condition), *(call.to_value(x, call.result.dtype) for x in (input, other))
    )


@register_rule("clamp")
def _lower_clamp(call: Call, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> ir.Value:
    value = call.to_value(x, call.result.dtype)
    for operator, bound in (("Max", min), ("Min", max)):
        if bound is not None:
            value = call.graph.add_node(operator, value, call.to_value(bound, call.result.dtype))
    return value


def _create_reduction_rule(operator: str) -> Rule:
    def lower_reduction(
        call: Call, x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False
    ) -> ir.Value:
        axes = [dim] if isinstance(dim, int) else list(dim or range(x.dim()))
        return call.graph.add_node(
            operator, call.to_value(x, call.result.dtype), call.graph.add_int64(axes), keepdims=int(keepdim)
        )

    return lower_reduction


RULES |= {"sum": _create_reduction_rule("ReduceSum"), "amax": _create_reduction_rule("ReduceMax")}

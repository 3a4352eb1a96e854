"""The context that a lowering rule receives, and the registry of rules."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ....graphs.parts.symbolic import SymbolicSize
from ..recorder import Recorder
from ..tensors import ONNX_TYPES, to_numpy

Operand = Tensor | float


@dataclass
class Call:
    """`results` are meta tensors, which have the shapes and dtypes that PyTorch infers.

    A size that goes into the graph must come from `get_shape`, since it may be symbolic.
    """

    name: str
    graph: Recorder
    get_value: Callable[[Tensor], ir.Value]
    results: Sequence[Tensor]
    get_shape: Callable[[Tensor], Sequence[int]] = lambda tensor: tensor.shape

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def require(self, condition: object, unsupported_case: str) -> None:
        if not condition:
            raise NotImplementedError(f"{self.name} has no ONNX form here {unsupported_case}")

    def to_value(self, x: Operand, dtype: torch.dtype | None = None) -> ir.Value:
        """Return `x` as a graph value, cast to `dtype` if that is set."""
        if isinstance(x, SymbolicSize):
            value = self.graph.add_size_operand(x)
            return value if dtype in (None, torch.int64) else self.cast(value, dtype)
        if not isinstance(x, Tensor):
            return self.graph.add_constant(to_numpy(torch.tensor(x, dtype=dtype)))
        return self.get_value(x) if dtype in (None, x.dtype) else self.cast(self.get_value(x), dtype or x.dtype)

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.graph.add_node("Cast", value, to=int(ONNX_TYPES[dtype]))

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Add a node, with all `operands` cast to the result's dtype."""
        return self.graph.add_node(operator, *(self.to_value(x, self.result.dtype) for x in operands), **attributes)

    def reshape_to_result(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshape `value` from `shape` to the result's shape, unless they are equal."""
        return (
            value if tuple(shape) == self.result.shape else self.graph.add_reshape(value, self.get_shape(self.result))
        )


Rule = Callable[..., ir.Value | Sequence[ir.Value]]
RULES: dict[str, Rule] = {}


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def lower_call(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[ir.Value]:
    try:
        values = RULES[call.name](call, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(RULES[call.name]).bind(call, *args, **kwargs)
        except TypeError as mismatch:
            call.require(False, f"with these arguments: {mismatch}")
        raise
    return [values] if isinstance(values, ir.Value) else values

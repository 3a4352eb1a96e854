"""The ONNX lowering rule of each PyTorch function that a block may use.

A rule receives the `Call` and the function's arguments, and returns the result's value. It accepts only the arguments
that it implements, and raises NotImplementedError where it cannot reproduce PyTorch's result.
"""

from . import arithmetic, fused, layers, primitives, shapes
from .call import RULES, Call, lower_call

__all__ = ["RULES", "Call", "arithmetic", "fused", "layers", "lower_call", "primitives", "shapes"]

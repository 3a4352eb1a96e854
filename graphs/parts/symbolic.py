"""What a block needs to be traced with symbolic sizes, and into ONNX functions. Neither affects it in PyTorch."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import NoReturn

from torch import Tensor

from .ops import primitive

Samples = tuple[int, int]


class SymbolicSize(int):
    """A size that is known only at run time: the ONNX `operator_name` applied to `operands`.

    A block is traced at two assignments of large, unrelated values to its input sizes, and `samples` are this size's
    values under them. Sizes with equal samples are the same size, and one whose two samples are equal is a plain `int`.
    The `int` value is the first sample. Ordering raises, because a branch on it would hold only for the samples.
    """

    samples: Samples
    operator_name: str
    operands: tuple[object, ...]

    def __add__(self, other: int) -> int:
        return _apply("Add", operator.add, self, other)

    def __mul__(self, other: int) -> int:
        return _apply("Mul", operator.mul, self, other)

    def __sub__(self, other: int) -> int:
        return _apply("Sub", operator.sub, self, other)

    def __rsub__(self, other: int) -> int:
        return _apply("Sub", operator.sub, other, self)

    def __neg__(self) -> int:
        return 0 - self

    def __floordiv__(self, other: int) -> int:
        if self.samples[0] < 0:  # as in -(-size // divisor). ONNX's Div rounds towards zero.
            return -((-self + (other - 1)) // other)
        return _apply("Div", operator.floordiv, self, other)

    def _raise_unsupported(self, other: object) -> NoReturn:
        raise TypeError("a symbolic size supports only +, -, *, // and clamp_size: test is_symbolic(size) first")

    __radd__, __rmul__ = __add__, __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __rmod__ = __rfloordiv__ = __truediv__ = _raise_unsupported
    __rtruediv__ = __pow__ = _raise_unsupported  # type: ignore[assignment]


def create_size(samples: Samples, operator_name: str, *operands: object) -> int:
    if samples[0] == samples[1]:
        return samples[0]
    size = SymbolicSize(samples[0])
    size.samples, size.operator_name, size.operands = samples, operator_name, operands
    return size


def get_samples(size: int) -> Samples:
    return size.samples if isinstance(size, SymbolicSize) else (size, size)


def _apply(operator_name: str, function: Callable[[int, int], int], left: int, right: int) -> int:
    if not (isinstance(left, int) and isinstance(right, int)):
        return NotImplemented
    first, second = map(function, get_samples(left), get_samples(right), strict=True)
    return create_size((first, second), operator_name, left, right)


def is_symbolic(size: int) -> bool:
    return isinstance(size, SymbolicSize)


def clamp_size(size: int, *, minimum: int | None = None, maximum: int | None = None) -> int:
    for operator_name, function, bound in (("Max", max, minimum), ("Min", min, maximum)):
        if bound is not None and isinstance(size, SymbolicSize):
            # The result may be either operand, so it gets samples of its own. They stay below those of `size`.
            offset = 2 * bound + (function is min)
            first, second = size.samples
            size = create_size((first - offset - 1, second - 2 * offset - 3), operator_name, size, bound)
        elif bound is not None:
            size = function(size, bound)
    return size


function_scope = ContextVar[Callable[[str], AbstractContextManager[object]]]("function_scope", default=nullcontext)
"""A tracer sets this to learn where each call of an `onnx_function` starts and ends."""


def onnx_function[**P, R](name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """In model.onnx, the decorated function's operators become a model-local function called `name`."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call_in_scope(*arguments: P.args, **options: P.kwargs) -> R:
            with function_scope.get()(name):
                return function(*arguments, **options)

        return call_in_scope

    return decorate


fused_function_names = ContextVar[frozenset[str]]("fused_function_names", default=frozenset())


def fusable[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """A tracer records `function` as one call while `fused_function_names` has its name, and otherwise its body."""
    fused_function = primitive(function)

    @functools.wraps(function)
    def dispatch(*arguments: P.args, **options: P.kwargs) -> Tensor:
        is_fused = function.__name__ in fused_function_names.get()
        return (fused_function if is_fused else function)(*arguments, **options)

    return dispatch

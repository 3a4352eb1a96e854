"""The input and output types of a reference.

A reference is a pure function of one sequence's `inputs` [tokens, ...], its `past` state, and `overrides`. It returns
results keyed by the names of the graph's outputs and state, in computation order. Top-k and quantization are
discontinuous, so two correct implementations can differ there: a reference continues from the value of such an
operation in `overrides`, and computes its own only if there is none.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...runtime.format.stages import Array
from .fake_quantization import FakeQuantizedValues
from .formulas import ReferenceValues
from .integers import QuantizedInput, decode_quantized_input
from .selection import SelectionResult

Arrays = Mapping[str, Array]


class Past(NamedTuple):
    """The valid rows [rows, width] of each state tensor after `start` tokens."""

    start: int
    state: Arrays


Results = dict[str, ReferenceValues | FakeQuantizedValues | SelectionResult | QuantizedInput]
Reference = Callable[[Arrays, Past, Arrays], Results]


def resolve_quantized_input(
    name: str, x: Array, positions: Array, overrides: Arrays, group_count: int = 1
) -> tuple[Array, Results]:
    """Return the dequantized input that the integer matrix `name` multiplies instead of `x`, and its result entry.

    Without an override the input has 16 bits, as in a kernel, and is returned unchanged.
    """
    if f"{name}_input" not in overrides:
        return x, {}
    quantized_input = decode_quantized_input(positions, x, group_count, overrides[f"{name}_input"])
    return quantized_input.values, {f"{name}_input": quantized_input}

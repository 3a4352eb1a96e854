"""The interface of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from ...format.stages import Array

type Tensors = Mapping[str, Array]


class KernelContext(NamedTuple):
    """`weights` are read-only views of the stage's mapped file, by their module's names.

    With `has_int8_weights` and `rounds_inputs`, a kernel may round inputs to int8 although the graphs do not.
    """

    attributes: Mapping[str, float]
    weights: Tensors
    cpu_features: frozenset[str]
    has_int8_weights: bool
    rounds_inputs: bool


class Kernel(ABC):
    """Computes what a stage's graphs do, on the same ports, for any number of tokens. It fills no check output."""

    @abstractmethod
    def __init__(self, context: KernelContext) -> None: ...

    @staticmethod
    @abstractmethod
    def is_applicable(context: KernelContext) -> bool:
        """Return whether this supports the stage's sizes, and is faster than its graphs on this CPU."""

    @abstractmethod
    def get_call(self, tensors: Tensors) -> tuple[object, ...]:
        """Return the arguments of `ThreadPool.run` that fill the outputs among the contiguous `tensors`.

        They refer to `tensors` and copy nothing from them, so the call can be repeated on new contents.
        """

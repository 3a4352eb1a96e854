"""A step as a list of launches at fixed addresses, which is built once and then captured as a CUDA graph."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...backends.gpu.capture import CudaGraphRunner
from ...backends.gpu.device import Device
from ...backends.gpu.tensors import DeviceTensor
from .compilation import Launch
from .launcher import Launcher
from .weights import MatmulBinder, Matrix, StageWeights

Tensors = Mapping[str, DeviceTensor]
FLOAT32, INT32, INT64 = map(np.dtype, (np.float32, np.int32, np.int64))
MAX_DECODE_ROWS = 16  # up to this, a step is bound by memory, and its kernels use narrow tiles


class Step(NamedTuple):
    """Describes the rows of a step. A sequence's rows are consecutive, and a row whose index is not below its length
    is padding.

    `tokens` is int32 [rows, 4]: the slot, the sequence's position before the step, the index and the length.
    `sequences` is int32 [sequences, 2]: the slot, or -1 for padding, and the length. No sequence exceeds `context`.
    A kernel makes a slot's entry of `checksums` infinite if it writes a value to its state that is not finite.
    """

    tokens: DeviceTensor
    sequences: DeviceTensor
    context: int
    checksums: DeviceTensor


class Workspace:
    """What all the plans on a GPU share. They run in turn on one stream, so they can reuse scratch memory."""

    def __init__(self, gpu: Device, bind_matmul: MatmulBinder) -> None:
        self.gpu, self.launcher, self.bind_matmul = gpu, Launcher(gpu), bind_matmul
        self._scratch: dict[str, DeviceTensor] = {}

    def get_scratch(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        """A plan that has a smaller tensor of this `name` keeps it."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._scratch or self._scratch[name].nbytes < size:
            self._scratch[name] = DeviceTensor.zeros(self.gpu, (size,), np.dtype(np.uint8))
        return self._scratch[name].view(0, shape, dtype)


class Plan:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.get_scratch = workspace, workspace.get_scratch
        self._calls: list[Callable[[], object]] = []
        self._segments: list[Callable[[], None]] = []
        self._operands: list[object] = []  # keeps their memory allocated

    def add_launch(
        self, function: Any, grid: tuple[int, ...], *arguments: Any, warp_count: int = 4, stage_count: int = 3
    ) -> None:
        self._operands.append(launch := Launch(function, grid, arguments, warp_count, stage_count))
        self._calls.append(self.workspace.launcher.bind(launch, self.workspace.gpu.capture_stream))

    def try_add_library_matmul(self, x: DeviceTensor, matrix: Matrix, y: DeviceTensor) -> bool:
        if call := self.workspace.bind_matmul(x, matrix, y):
            self._operands.append((x, matrix, y))
            self._calls.append(call)
        return call is not None

    def add_clear(self, tensor: DeviceTensor) -> None:
        gpu = self.workspace.gpu
        self._operands.append(tensor)
        self._calls.append(lambda: gpu.wrap_pointer(tensor.pointer, tensor.nbytes).fill(0, stream=gpu.capture_stream))

    def add_host_call(self, call: Callable[[], None]) -> None:
        """Run `call` between the launches before and after it, which are captured separately."""
        self._end_segment()
        self._segments.append(call)

    def create_runner(self) -> Callable[[], None]:
        self._end_segment()
        return partial(_call_in_order, self._segments, None)

    def _end_segment(self) -> None:
        if self._calls:
            self._segments.append(
                CudaGraphRunner(self.workspace.gpu, partial(_call_in_order, self._calls, self._operands))
            )
            self._calls = []


def _call_in_order(calls: Sequence[Callable[[], object]], operands: object) -> None:
    """`operands` are only kept alive."""
    for call in calls:
        call()


class GpuKernel(ABC):
    """Computes what a stage's graphs do, on the same ports. Each token port is [rows, ...], without a batch axis."""

    @abstractmethod
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None: ...

    @abstractmethod
    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        """Add the launches that fill the outputs among `tensors`."""

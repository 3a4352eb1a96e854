"""Captures a step as a CUDA graph, and replays it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...errors import ProviderError
from .device import Device

MAX_CAPTURE_ATTEMPTS = 3  # a device-wide synchronisation by another thread invalidates a capture

EnqueueFunction = Callable[[], None]
"""Enqueues a step on the device's capture stream, with the same buffer addresses on every call."""


class CudaGraphRunner:
    """The first call runs `enqueue` eagerly, so that its library can allocate, and then captures it for later calls.

    ONNX Runtime's own capture forbids allocation in all other threads while active, and is repeated per thread.
    """

    def __init__(self, gpu: Device, enqueue: EnqueueFunction, capturable: bool = True) -> None:
        self._gpu, self._enqueue, self._remaining_attempts = gpu, enqueue, MAX_CAPTURE_ATTEMPTS if capturable else 0
        self._graph: Any = None

    def __call__(self) -> None:
        if self._graph is None:
            self._gpu.run_on_worker_thread(self._run_and_capture)
        else:
            with self._gpu:
                self._graph.launch(self._gpu.stream)

    def _run_and_capture(self) -> None:
        gpu = self._gpu
        gpu.capture_stream.wait(gpu.stream)
        try:
            self._enqueue()
        finally:
            gpu.stream.wait(gpu.capture_stream)
        if self._remaining_attempts:
            self._remaining_attempts -= 1
            with suppress(ProviderError, gpu.core.CUDAError):  # the step has run, so a failure only costs speed
                self._graph = self._capture()

    def _capture(self) -> Any:
        builder = self._gpu.capture_stream.create_graph_builder().begin_building("relaxed")
        try:
            self._enqueue()
        finally:
            builder.end_building()
        return builder.complete()

"""Loads compiled kernels on a GPU, and launches them through the driver."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backends.gpu.device import Device
from ...backends.gpu.tensors import DeviceTensor
from ...errors import ProviderError
from .compilation import WARP_SIZE, Launch, Specialization, compile_kernel, iter_leaves

_SCRATCH_POINTER_COUNT = 2  # Triton appends parameters for scratch memory, which these kernels do not use


class Launcher:
    def __init__(self, gpu: Device) -> None:
        self._gpu, self._functions = gpu, dict[Specialization, tuple[Any, int]]()

    def bind(self, launch: Launch, stream: Any) -> Callable[[], object]:
        """Return a function that queues `launch` on `stream`, while the GPU is current."""
        if (specialization := launch.get_specialization()) not in self._functions:
            self._functions[specialization] = self._load_function(specialization)
        function, shared_bytes = self._functions[specialization]
        parameters = [
            (x.pointer, ctypes.c_void_p) if isinstance(x, DeviceTensor) else (int(x), ctypes.c_int32)
            for _, x in iter_leaves(launch.arguments)
            if isinstance(x, DeviceTensor | np.int32)
        ]
        parameters += [(0, ctypes.c_void_p)] * _SCRATCH_POINTER_COUNT
        grid, block = (*launch.grid, 1, 1)[:3], (WARP_SIZE * launch.warp_count, 1, 1)
        arguments = function, *grid, *block, shared_bytes, stream.handle, tuple(zip(*parameters, strict=True)), 0
        return lambda: self._call_driver("cuLaunchKernel", *arguments)

    def run(self, launch: Launch) -> None:
        """Queue `launch` on the GPU's main stream."""
        enqueue = self.bind(launch, self._gpu.stream)
        with self._gpu:
            enqueue()

    def _load_function(self, specialization: Specialization) -> tuple[Any, int]:
        """Return the function's handle and its bytes of shared memory."""
        kernel = compile_kernel(specialization, self._gpu.capability)
        attribute = self._gpu.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

        def load() -> Any:
            (module,) = self._call_driver("cuModuleLoadData", kernel.asm["cubin"])
            (function,) = self._call_driver("cuModuleGetFunction", module, kernel.metadata.name.encode())
            self._call_driver("cuFuncSetAttribute", function, attribute, kernel.metadata.shared)
            return function

        return self._gpu.run_on_worker_thread(load), kernel.metadata.shared

    def _call_driver(self, name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._gpu.driver, name)(*arguments)
        if status:
            raise ProviderError(f"{name} failed on device {self._gpu.index}: {status.name}")
        return results

"""Loads TensorRT engines, and creates their execution contexts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...format.stages import Engine
from .cache_file import CacheFile
from .device import Device
from .engine_files import create_engine_error, read_engine
from .tensorrt_library import load_tensorrt_library


class EnginePool:
    """Equal engines are loaded once, and all contexts share one scratch buffer."""

    def __init__(self, export_directory: Path, gpu: Device, backend: str, engines: Iterable[Engine]) -> None:
        self._directory, self.gpu = export_directory, gpu
        self.library, self.is_rtx = load_tensorrt_library(backend), backend == "tensorrt-rtx"
        self._runtime = gpu.run_on_worker_thread(lambda: self.library.api.Runtime(self.library.logger))
        distinct_engines = {engine.digest: engine for engine in reversed(list(engines))}
        self._engines = gpu.run_on_worker_thread(
            lambda: {digest: self._load_engine(engine) for digest, engine in distinct_engines.items()}
        )
        self._scratch = gpu.allocate(max((x.device_memory_size_v2 for x in self._engines.values()), default=0))
        self._kernels_file = CacheFile(f"{backend} {self.library.api.__version__} engines on {gpu.name}", "kernels")
        self._compiled_digests, self._configs = set[str](), list[Any]()
        self._kernel_cache: Any = None

    def _load_engine(self, engine: Engine) -> Any:
        cuda_engine = self._runtime.deserialize_cuda_engine(read_engine(self._directory, engine))
        if cuda_engine is None:
            raise create_engine_error(
                self._directory, engine, f"does not load here ({self.library.pop_error_messages()})", self.gpu.target
            )
        return cuda_engine

    def get_tensor_names(self, engine: Engine) -> list[str]:
        cuda_engine = self._engines[engine.digest]
        return [cuda_engine.get_tensor_name(index) for index in range(cuda_engine.num_io_tensors)]

    def create_context(self, engine: Engine) -> Any:
        """Call this on the GPU's worker thread."""
        cuda_engine, strategy = (
            self._engines[engine.digest],
            self.library.api.ExecutionContextAllocationStrategy.USER_MANAGED,
        )
        context = cuda_engine.create_execution_context(
            self._create_rtx_config(cuda_engine, strategy) if self.is_rtx else strategy
        )
        if context is None:
            raise create_engine_error(
                self._directory, engine, f"does not run here ({self.library.pop_error_messages()})", self.gpu.target
            )
        if self._kernel_cache is not None and engine.digest not in self._compiled_digests:
            self._compiled_digests.add(engine.digest)
            self._kernels_file.write(self._kernel_cache.serialize())
        context.set_device_memory(int(self._scratch.handle), self._scratch.size)
        return context

    def _create_rtx_config(self, cuda_engine: Any, strategy: Any) -> Any:
        """TensorRT-RTX compiles kernels when it creates a context, and validates a saved kernel cache."""
        self._configs.append(config := cuda_engine.create_runtime_config())  # a context only points to its config
        config.set_execution_context_allocation_strategy(strategy)
        if self._kernel_cache is None:
            self._kernel_cache = kernel_cache = config.create_runtime_cache()
            if saved_cache := self._kernels_file.read():
                kernel_cache.deserialize(saved_cache)
                self.library.errors.clear()
        config.set_runtime_cache(self._kernel_cache)
        return config

"""Runs the engines that `csaport build` made, with TensorRT or TensorRT-RTX."""

import itertools
from collections.abc import Collection, Sequence

from ...errors import ProviderError
from ...format.costs import specialize_stage_for_gpu
from ...format.manifest import Manifest
from ...format.stage_files import StageFiles
from ...format.stages import Graph
from ...kernels.gpu.weights import MatmulBinder
from ...kernels.registry import KernelMode
from .backend import DeviceTensors, GpuBackend
from .capture import CudaGraphRunner
from .device import Device
from .engine_files import check_engine_target, get_validated_engine, read_engine, validate_engine
from .engine_pool import EnginePool
from .tensorrt_matmul import TensorrtMatmuls, list_matmul_shapes


class TensorrtBackend(GpuBackend):
    """Each captured step has a context of its own. A stage that has a kernel uses only the matmul engines."""

    def __init__(self, stages: Sequence[StageFiles], manifest: Manifest, device: int, kernel_mode: KernelMode) -> None:
        directory, options = stages[0].export_directory, manifest.options
        gpu_stages = [specialize_stage_for_gpu(files.stage, options.tune) for files in stages]
        engines_by_stage = [[get_validated_engine(directory, x, graph) for graph in x.graphs] for x in gpu_stages]
        self._matmul_shapes = list_matmul_shapes(gpu_stages, options)
        self._matmul_engines = {
            x.name: validate_engine(directory, f"the {x.name} matmul", manifest.matmul_engines.get(x.name), x.name)
            for x in self._matmul_shapes
        }
        all_engines = [*itertools.chain(*engines_by_stage), *self._matmul_engines.values()]
        distinct_engines, first_engine = {x.digest: x for x in reversed(all_engines)}.values(), all_engines[0]
        for engine in distinct_engines:
            read_engine(directory, engine)
        super().__init__(stages, options, Device(first_engine.backend, device), kernel_mode)
        self.method = f"{first_engine.backend} {first_engine.version} engines on {self.gpu.name}"
        for engine in distinct_engines:
            check_engine_target(directory, engine, first_engine, self.gpu.target)
        engines = [x for index, engines in enumerate(engines_by_stage) if not self.has_kernel(index) for x in engines]
        engines += self._matmul_engines.values() if self.kernel_indices else ()
        self._pool = EnginePool(directory, self.gpu, first_engine.backend, engines)
        # Only TensorScatter is written in place. An output of ScatterND must not alias its input.
        caches = [
            graph.get_port(pair.output)
            for graph, *_ in (stage.graphs for index, stage in enumerate(gpu_stages) if not self.has_kernel(index))
            for pair in graph.state
            if pair.stride
        ]
        distinct_caches = {(value.name, value.shape): value for value in caches if options.opset == 18}
        self._cache_outputs = {key: self.allocate(value.shape, value.dtype) for key, value in distinct_caches.items()}

    def create_matmul_binder(self) -> MatmulBinder:
        engines = {shape: self._matmul_engines[shape.name] for shape in self._matmul_shapes}
        return TensorrtMatmuls(self._pool, engines, self.options).bind

    def get_port_names(self, stage_index: int, graph: Graph) -> Collection[str]:
        """An engine with embedded weights has no inputs for them, and may have no checksum."""
        assert graph.engine
        return self._pool.get_tensor_names(graph.engine)

    def bind(self, stage_index: int, graph: Graph, tensors: DeviceTensors) -> CudaGraphRunner:
        assert graph.engine
        context, pop_errors = self._pool.create_context(graph.engine), self._pool.library.pop_error_messages
        cache_outputs = {
            name: self._cache_outputs[name, x.shape]
            for name, x in tensors.items()
            if (name, x.shape) in self._cache_outputs
        }
        for name in self.get_port_names(stage_index, graph):
            if not context.set_tensor_address(name, cache_outputs.get(name, tensors[name]).pointer):
                raise ProviderError(f"{graph.engine.path} does not take {name}: {pop_errors()}")
        wrap, stream = self.gpu.wrap_pointer, self.gpu.capture_stream
        copies = [
            (wrap(tensors[name].pointer, x.nbytes), wrap(x.pointer, x.nbytes)) for name, x in cache_outputs.items()
        ]

        def enqueue() -> None:
            if not context.execute_async_v3(int(stream.handle)):
                raise ProviderError(f"the engine of {graph.path} failed: {pop_errors()}")
            for cache, written in copies:
                cache.copy_from(written, stream=stream)

        return CudaGraphRunner(
            self.gpu, enqueue, not self._pool.is_rtx or context.is_stream_capturable(int(stream.handle))
        )

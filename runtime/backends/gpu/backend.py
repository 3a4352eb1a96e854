"""What the CUDA provider and TensorRT share: the state and one copy of the weights on the device, under CUDA graphs."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ...format.costs import specialize_stage_for_gpu
from ...format.options import Options
from ...format.stage_files import StageFiles
from ...format.stages import DTYPES, Array, Graph, Stage
from ...kernels.gpu.host_experts import HostExperts
from ...kernels.gpu.weights import MatmulBinder
from ...kernels.registry import KernelMode, find_gpu_kernels
from ..base import Backend, Executable
from .capture import CudaGraphRunner
from .device import Device
from .kernel_steps import describe_kernel_steps
from .program import FINITE_CHECK_OUTPUT
from .tensors import DeviceTensor, Tensor, is_cuda_tensor

if TYPE_CHECKING:
    from ...kernels.gpu.stage_kernels import GpuKernels

RESERVED_BYTES = 2**31  # stay free for captures, scratch memory and the caller
DeviceTensors = Mapping[str, DeviceTensor]


class GpuBackend(Backend):
    """A step only queues its work, so the caller decides when to synchronize."""

    on_device = True
    max_resident_graphs = math.inf  # an executable is only a captured graph

    def __init__(self, stages: Sequence[StageFiles], options: Options, gpu: Device, kernel_mode: KernelMode) -> None:
        super().__init__(stages)
        self.options, self.gpu = options, gpu
        weakref.finalize(self, gpu.release_resources, vars(self)).atexit = False
        self.host_experts: dict[int, HostExperts] = {}  # by layer, set before any kernel loads
        self._weights: list[dict[str, DeviceTensor]] = [{} for _ in stages]
        self._checksum = self.allocate((max(files.stage.batch_size for files in stages),), "float32")
        self.kernel_indices = find_gpu_kernels([files.stage for files in stages], options, kernel_mode, gpu.capability)

    @cached_property
    def kernels(self) -> GpuKernels:
        from ...kernels.gpu.stage_kernels import GpuKernels  # imports Triton

        return GpuKernels(self.gpu, self.stages, self.create_matmul_binder(), self.host_experts)

    def has_kernel(self, stage_index: int) -> bool:
        return stage_index in self.kernel_indices

    def get_session_group(self, stage_index: int) -> list[int]:
        return [index for index in super().get_session_group(stage_index) if not self.has_kernel(index)]

    def get_supported_stage(self, stage_index: int) -> Stage:
        stage = specialize_stage_for_gpu(self.stages[stage_index].stage, self.options.tune)
        return describe_kernel_steps(stage) if self.has_kernel(stage_index) else stage

    def allocate(self, shape: tuple[int, ...], dtype: str) -> DeviceTensor:
        return DeviceTensor.zeros(self.gpu, shape, DTYPES[dtype])

    def import_dlpack_tensor(self, name: str, tensor: Any) -> DeviceTensor | None:
        self.check_process()
        return DeviceTensor.from_dlpack(self.gpu, name, tensor) if is_cuda_tensor(tensor) else None

    def allocate_result(self, shape: tuple[int, ...], dtype: str, on_device: bool) -> Tensor:
        return self.allocate(shape, dtype) if on_device else super().allocate_result(shape, dtype, False)

    def stage_input(self, buffer: Tensor, values: Tensor) -> Tensor:
        """Captured graphs read the address of `buffer`. Padding keeps its previous content, which may be anything."""
        assert isinstance(buffer, DeviceTensor)
        (buffer if values.shape == buffer.shape else buffer[:, : values.shape[1]]).copy_from(values)
        return buffer

    def has_free_memory(self, size: int) -> bool:
        return self.gpu.get_free_bytes() - size > RESERVED_BYTES

    def to_device(self, values: Array) -> Tensor:
        return DeviceTensor.from_array(self.gpu, values)

    def synchronize(self) -> None:
        self.gpu.synchronize_stream()

    def load(self, stage_index: int, graph: Graph) -> Executable:
        if self.has_kernel(stage_index):
            return self.kernels.create_executable(stage_index, graph)
        port_names = self.get_port_names(stage_index, graph)
        fixed_tensors = self._upload_weights(stage_index, graph, port_names)
        if FINITE_CHECK_OUTPUT in port_names:
            fixed_tensors[FINITE_CHECK_OUTPUT] = self._checksum[: self.stages[stage_index].stage.batch_size]
        return _CapturedStep(self, stage_index, graph, fixed_tensors)

    def _upload_weights(self, stage_index: int, graph: Graph, port_names: Collection[str]) -> dict[str, DeviceTensor]:
        weights, files = self._weights[stage_index], self.stages[stage_index]
        for tensor in files.load_onnx_model(graph).graph.initializer:
            if tensor.name in port_names and tensor.name not in weights:
                weights[tensor.name] = DeviceTensor.from_array(self.gpu, files.get_weight_array(tensor))
        files.release_pages()
        return {name: tensor for name, tensor in weights.items() if name in port_names}

    @abstractmethod
    def create_matmul_binder(self) -> MatmulBinder:
        """The result must not refer to this back end, which is freed when its last reference goes."""

    @abstractmethod
    def get_port_names(self, stage_index: int, graph: Graph) -> Collection[str]:
        """Return the inputs and outputs of `graph` as it is loaded."""

    @abstractmethod
    def bind(self, stage_index: int, graph: Graph, tensors: DeviceTensors) -> CudaGraphRunner:
        """This is called on the device's worker thread."""


class _CapturedStep:
    """Has one CUDA graph for each set of addresses that it is called with, which is one for each range of slots."""

    def __init__(self, backend: GpuBackend, stage_index: int, graph: Graph, fixed_tensors: DeviceTensors) -> None:
        self._backend, self._stage_index, self._graph = weakref.proxy(backend), stage_index, graph
        self._fixed_tensors, self._runners = fixed_tensors, dict[tuple[int, ...], CudaGraphRunner]()

    def __call__(self, tensors: Mapping[str, Any]) -> Array | None:
        backend, pointers = self._backend, tuple(tensor.pointer for tensor in tensors.values())
        if pointers not in self._runners:
            all_tensors = {**tensors, **self._fixed_tensors}
            self._runners[pointers] = backend.gpu.run_on_worker_thread(
                lambda: backend.bind(self._stage_index, self._graph, all_tensors)
            )
        self._runners[pointers]()
        if (checksum := self._fixed_tensors.get(FINITE_CHECK_OUTPUT)) is None:
            return None
        checksum.queue_download(host_checksum := np.empty(checksum.shape, checksum.dtype))
        return host_checksum

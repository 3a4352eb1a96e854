"""The kernels of a back end's stages on one GPU, and their use in place of a single stage's graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...backends.gpu.device import Device
from ...backends.gpu.tensors import DeviceTensor
from ...format.expert_weights import ExpertWeightFile
from ...format.stage_files import StageFiles
from ...format.stages import Array, Graph, Stage, StoredWeight
from ..registry import get_kernel_class, wrap_spec_errors
from .host_experts import HostExperts, HostExpertsKernel
from .plan import FLOAT32, INT32, GpuKernel, Plan, Step, Workspace
from .steps import add_batch_description, add_overflow_check
from .weights import MatmulBinder, StageWeights


class GpuKernels:
    """A stage's weights file is uploaded as it is, when its kernel is first used. `host_experts` are by layer."""

    def __init__(
        self,
        gpu: Device,
        stages: Sequence[StageFiles],
        bind_matmul: MatmulBinder,
        host_experts: Mapping[int, HostExperts],
    ) -> None:
        self.workspace, self._stages, self._host_experts = Workspace(gpu, bind_matmul), stages, host_experts
        self._kernels: dict[int, GpuKernel | HostExpertsKernel] = {}

    def get_kernel(self, stage_index: int) -> GpuKernel | HostExpertsKernel:
        if stage_index not in self._kernels:
            self._kernels[stage_index] = self._load_kernel(self._stages[stage_index])
        return self._kernels[stage_index]

    def create_executable(self, stage_index: int, graph: Graph) -> _KernelExecutable:
        return _KernelExecutable(self.get_kernel(stage_index), self.workspace, graph)

    def _load_kernel(self, files: StageFiles) -> GpuKernel | HostExpertsKernel:
        stage = files.stage
        if stage.records and stage.layer in self._host_experts:
            return HostExpertsKernel(stage, self._host_experts[stage.layer], partial(_create_kernel, stage))
        expert_file = ExpertWeightFile(files.export_directory, stage) if stage.records else None
        content = DeviceTensor.from_array(
            self.workspace.gpu, expert_file.read_verified_bytes() if expert_file else files.weights
        )
        (expert_file or files).release_pages()
        return _create_kernel(stage, content)


def _create_kernel(stage: Stage, content: DeviceTensor) -> GpuKernel:
    """`content` holds the stage's weights file, or its experts' file."""
    assert stage.kernel
    attributes, layout = stage.kernel.attributes, stage.kernel.weights
    with wrap_spec_errors(stage):
        if records := stage.records:
            ports = (port for port in stage.graphs[0].inputs if port.role == "weight")
            layout = {port.name: StoredWeight(records.offsets[port.name], port.dtype, port.shape) for port in ports}
            attributes = attributes | {"expert_count": len(records.digests)}
        return get_kernel_class("gpu", stage.kernel.name)(attributes, StageWeights(content, layout))


class _KernelExecutable:
    """Runs a kernel on the ports of `graph`, with one CUDA graph for each set of addresses."""

    def __init__(self, kernel: GpuKernel | HostExpertsKernel, workspace: Workspace, graph: Graph) -> None:
        self._kernel, self._workspace, self._graph = kernel, workspace, graph
        self._runners: dict[tuple[int, ...], tuple[Callable[[], None], Step]] = {}

    def __call__(self, tensors: Mapping[str, Any]) -> Array | None:
        if (pointers := tuple(tensor.pointer for tensor in tensors.values())) not in self._runners:
            self._runners[pointers] = self._plan_step(tensors)
        runner, step = self._runners[pointers]
        runner()
        if not self._graph.state:
            return None
        step.checksums.queue_download(checksums := np.empty(step.checksums.shape, FLOAT32))
        return checksums

    def _plan_step(self, tensors: Mapping[str, DeviceTensor]) -> tuple[Callable[[], None], Step]:
        plan, graph, (batch_size, token_count, _) = Plan(self._workspace), self._graph, tensors["output"].shape
        step = Step(
            plan.get_scratch("batch_tokens", (batch_size * token_count, 4), INT32),
            plan.get_scratch("batch_sequences", (batch_size, 2), INT32),
            graph.context,
            plan.get_scratch("batch_checksums", (batch_size,), FLOAT32),
        )
        token_ports = {port.name for port in (*graph.inputs, *graph.outputs) if port.role in ("token", "check")}
        rows = {
            name: x.reshape((batch_size * token_count, *x.shape[2:])) if name in token_ports else x
            for name, x in tensors.items()
        }
        if "positions" in tensors:
            plan.add_clear(step.checksums)
            add_batch_description(plan, step, tensors["positions"], tensors["lengths"])
        self._kernel.add_launches(plan, step, rows)
        if graph.state:
            add_overflow_check(plan, step, rows["output"])
        return plan.create_runner(), step

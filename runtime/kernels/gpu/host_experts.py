"""Routed experts whose weights stay in host memory, within a GPU's step. Importing this does not import Triton."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ...backends.gpu.tensors import DeviceTensor, download_tensors
from ...format.costs import CPU, CPU_CORE_COUNT, GPU, HOST_TO_GPU_BYTES_PER_SECOND
from ...format.expert_weights import ExpertWeightFile
from ...format.program import EXPERT_INPUT_PORTS
from ...format.stages import Array, Stage

if TYPE_CHECKING:
    from .plan import GpuKernel, Plan, Step, Tensors


class HostExperts(NamedTuple):
    """`compute_sum` is that of `decoder.experts.Experts` on the CPU. With `can_stream`, `file` fits in GPU memory."""

    compute_sum: Callable[[Array, Array, Array, Array, Array], None]
    file: ExpertWeightFile
    thread_count: int
    can_stream: bool


def is_streaming_faster(stage: Stage, assignment_count: int, thread_count: int) -> bool:
    """Compare uploading all the experts of `stage` with running them on the CPU, for evenly spread assignments."""
    assert stage.records
    graph, expert_count = stage.graphs[0], len(stage.records.digests)
    flops, used_fraction = graph.flops / graph.tokens * assignment_count, 1 - (1 - 1 / expert_count) ** assignment_count
    read_bytes = int(used_fraction * stage.records.bytes)
    cpu_seconds = CPU.estimate_compute_seconds(flops * CPU_CORE_COUNT / thread_count, read_bytes)
    return (
        stage.records.bytes / HOST_TO_GPU_BYTES_PER_SECOND + GPU.estimate_step_seconds(flops, read_bytes) < cpu_seconds
    )


class HostExpertsKernel:
    """`create_kernel` returns the GPU's kernel of `stage`, for a tensor that will hold the experts' file."""

    def __init__(self, stage: Stage, experts: HostExperts, create_kernel: Callable[[DeviceTensor], GpuKernel]) -> None:
        self._stage, self._experts, self._create_kernel = stage, experts, create_kernel

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        (row_count, top_k), experts = tensors["selected"].shape, self._experts
        if not (experts.can_stream and is_streaming_faster(self._stage, row_count * top_k, experts.thread_count)):
            plan.add_host_call(partial(_run_on_cpu, experts, step.tokens, tensors))
            return
        buffer = plan.get_scratch("streamed_experts", (self._stage.weights_bytes,), np.dtype(np.uint8))
        plan.add_host_call(partial(_upload_experts, experts.file, buffer))
        self._create_kernel(buffer).add_launches(plan, step, tensors)


def _run_on_cpu(experts: HostExperts, tokens: DeviceTensor, tensors: Tensors) -> None:
    """A row of `tokens` is padding unless its index is below its length."""
    table, *inputs = download_tensors([tokens, *(tensors[port] for port in EXPERT_INPUT_PORTS)])
    is_valid, output = table[:, 2] < table[:, 3], np.zeros_like(inputs[-1])
    x, selected, routing_weights, shared_output = (values[is_valid] for values in inputs)
    experts.file.invalidate_if_modified()
    experts.compute_sum(x, selected, routing_weights, shared_output, sums := np.empty_like(shared_output))
    output[is_valid] = sums
    tensors["output"].copy_from(output)


def _upload_experts(file: ExpertWeightFile, buffer: DeviceTensor) -> None:
    file.invalidate_if_modified()
    buffer.copy_from(file.read_verified_bytes())

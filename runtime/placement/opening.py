"""Opens a back end for each device of a model, after checking that the model fits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..backends.base import Backend
from ..backends.gpu.backend import GpuBackend
from ..backends.gpu.device import Device
from ..backends.providers import ExecutionConfig
from ..decoder.experts import Experts
from ..decoder.program_analysis import ProgramPart
from ..format.manifest import Manifest
from ..format.stages import raise_if_cpu_only
from ..kernels.gpu.host_experts import HostExperts
from ..kernels.registry import MIN_GPU_CAPABILITY
from ..steps.loading import check_backend, open_stage_backend, open_stages
from .planner import DevicePlan, plan_device, plan_devices, raise_if_too_large
from .sizes import ModelSizes


class PlacedModel(NamedTuple):
    """Each back end has the stages of its entry of `parts`, and then that part's draft stages."""

    parts: list[ProgramPart]
    backends: list[Backend]
    host_experts: dict[int, Experts]


def open_placed_model(
    export_directory: Path,
    manifest: Manifest,
    config: ExecutionConfig,
    layers: range,
    slot_count: int,
    max_context: int,
) -> PlacedModel:
    """Raise InputError before any upload if `layers` do not fit with state for `slot_count` and `max_context`."""
    ranges, sizes = [layers], ModelSizes.measure(manifest, slot_count, max_context)
    if len(config.devices) > 1:
        raise_if_cpu_only(manifest.stages, config.provider)
        gpus = [Device("cuda", index) for index in config.devices]
        ranges = [x.layers for x in plan_devices(sizes, layers, get_free_bytes(gpus), config.expert_device == "cpu")]
        if min(gpu.capability for gpu in gpus) < MIN_GPU_CAPABILITY:  # a step runs on kernels everywhere or nowhere
            config = replace(config, kernels="none")
    parts, backends = [ProgramPart.select(manifest, own_layers) for own_layers in ranges], []
    for part, index in zip(parts, config.devices, strict=True):
        part.check_borrowed_caches()
        stages, own_config = [*part.stages, *part.draft_stages], replace(config, device=index, devices=(index,))
        backends.append(open_stage_backend(export_directory, manifest, stages, own_config))
    host_experts = {}
    if gpu_backends := [backend for backend in backends if isinstance(backend, GpuBackend)]:
        # Without kernels, an expert that does not fit is uploaded for each use.
        allows_host_experts = config.expert_device == "cpu" or not all(x.runs_whole_steps for x in gpu_backends)
        free_bytes = get_free_bytes([backend.gpu for backend in gpu_backends])
        plans = [
            plan_device(sizes, name, x, free_bytes[name], allows_host_experts)
            for name, x in zip(free_bytes, ranges, strict=True)
        ]
        raise_if_too_large(sizes, plans)
        if config.expert_device == "cpu":
            host_experts = _open_host_experts(export_directory, manifest, config, gpu_backends, plans)
    for backend in backends:
        check_backend(backend, manifest)
    return PlacedModel(parts, backends, host_experts)


def get_free_bytes(gpus: Sequence[Device]) -> dict[str, int]:
    return {f"GPU {gpu.index}": gpu.get_free_bytes() for gpu in gpus}


def _open_host_experts(
    export_directory: Path,
    manifest: Manifest,
    config: ExecutionConfig,
    backends: Sequence[GpuBackend],
    plans: Sequence[DevicePlan],
) -> dict[int, Experts]:
    stages = [manifest.index_stages()["experts", layer] for plan in plans for layer in plan.host_expert_layers]
    cpu_config = ExecutionConfig(threads=config.threads, kernels=config.kernels)
    runners = open_stages(export_directory, manifest, stages, cpu_config) if stages else []
    experts = {runner.stage.layer: Experts(runner, streams_weights=False) for runner in runners}
    for backend, plan in zip(backends, plans, strict=True):
        backend.host_experts |= {
            layer: HostExperts(
                experts[layer].compute_sum, experts[layer].file, cpu_config.thread_count, plan.streams_experts
            )
            for layer in plan.host_expert_layers
        }
    return experts

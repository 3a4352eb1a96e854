"""Describes how a whole model would be placed on GPUs, for `inspect`."""

import math
from pathlib import Path
from typing import Any

from ..runtime.backends.gpu.device import Device
from ..runtime.backends.providers import ExecutionConfig
from ..runtime.errors import InputError
from ..runtime.format.manifest import Manifest
from ..runtime.format.options import MAX_BATCH_SIZE, validate_integer
from ..runtime.format.stages import raise_if_cpu_only
from ..runtime.placement.opening import get_free_bytes
from ..runtime.placement.planner import format_plan, plan_devices, suggest_placements
from ..runtime.placement.sizes import ModelSizes


def describe_placement(
    export_directory: Path,
    manifest: Manifest,
    *,
    devices: list[int] | None = None,
    device_memory: list[float] | None = None,
    expert_device: str | None = None,
    max_context: int | None = None,
    max_sequences: int | None = None,
) -> dict[str, Any]:
    """Plan for this machine's `devices`, or for GPUs with `device_memory` gigabytes free, as `Model` does."""
    manifest.require_decoder(export_directory)
    raise_if_cpu_only(manifest.stages, "a GPU")
    config = ExecutionConfig("cuda", devices=devices or (), expert_device=expert_device)
    if bool(devices) == bool(device_memory):
        raise InputError("a placement needs exactly one of --devices and --device-memory")
    if device_memory and not all(0 < size < math.inf for size in device_memory):
        raise InputError(f"--device-memory must be positive numbers of gigabytes, got {device_memory}")
    slot_count = manifest.options.batch_size if max_sequences is None else max_sequences
    slot_count = validate_integer("--max-sequences", slot_count, 1, MAX_BATCH_SIZE)
    sizes = ModelSizes.measure(manifest, slot_count, manifest.resolve_max_context(max_context))
    if device_memory:
        free_bytes = {f"GPU {index}": int(size * 1e9) for index, size in enumerate(device_memory)}
    else:
        free_bytes = get_free_bytes([Device("cuda", index) for index in config.devices])
    plans = plan_devices(sizes, range(len(manifest.layers)), free_bytes, expert_device == "cpu")
    fits = all(plan.fits for plan in plans)
    return {
        "fits": fits,
        "devices": [plan._asdict() | {"layers": list(plan.layers)} for plan in plans],
        "summary": [
            *map(format_plan, plans),
            "It fits." if fits else f"It does not fit. {suggest_placements(sizes, plans)}.",
        ],
    }

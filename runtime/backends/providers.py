"""Selects the back end for a provider name."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..format.manifest import Manifest
from ..format.options import validate_integer
from ..format.stage_files import StageFiles
from ..format.stages import raise_if_cpu_only
from ..kernels.registry import CpuKernels, KernelMode
from .base import Backend
from .cpu.backend import CpuBackend, StreamingCpuBackend
from .gpu.cuda import CUDA, CudaBackend
from .gpu.tensorrt import TensorrtBackend
from .ort import OrtBackend
from .ort_library import (
    CPU,
    TESTED_ORT_VERSION,
    check_version,
    get_default_thread_count,
    require_version,
    warn_if_qmoe_is_slow,
)

MAX_THREADS = MAX_DEVICES = 1024
GPU_PROVIDERS = ("cuda", CUDA, "tensorrt")


@dataclass(frozen=True)
class ExecutionConfig:
    """Where and how graphs run. With `streams_weights`, the CPU back end keeps no weights resident between steps.

    The fields from `devices` on are for a whole model. `devices` defaults to `device`, which becomes its first.
    """

    provider: str = "cpu"
    threads: int | None = None
    device: int = 0
    low_memory: bool = False
    streams_weights: bool = False
    kernels: KernelMode = "fast"
    devices: Sequence[int] = ()
    expert_device: str | None = None
    ray_address: str | None = None
    pipeline_size: int | None = None

    @property
    def thread_count(self) -> int:
        return self.threads or get_default_thread_count()

    @property
    def gpu_count(self) -> int:
        return len(self.devices) if self.provider in GPU_PROVIDERS else 0

    def __post_init__(self) -> None:
        threads, device = self.threads, self.device
        if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS):
            raise InputError(f"threads must be an integer from 1 to {MAX_THREADS}, got {threads!r}")
        object.__setattr__(self, "device", validate_integer("device", device, 0, MAX_DEVICES))
        if device and self.provider in ("cpu", CPU):
            raise InputError(
                f"device={device} requires provider='cuda' or provider='tensorrt', got provider={self.provider!r}"
            )
        self._resolve_devices()
        self._check_placement()

    def _resolve_devices(self) -> None:
        if not isinstance(self.devices, list | tuple | range):
            raise InputError(f"devices must be a list of GPU indices, got {self.devices!r}")
        devices = tuple(validate_integer("each of devices", x, 0, MAX_DEVICES) for x in self.devices) or (self.device,)
        if len(set(devices)) < len(devices):
            raise InputError(f"devices must be distinct, got {list(devices)}")
        if self.device not in (0, devices[0]):
            raise InputError(f"device={self.device} contradicts devices={list(devices)}: give only one of them")
        if devices != (self.device,) and self.provider not in GPU_PROVIDERS:
            raise InputError(
                f"devices={list(devices)} requires provider='cuda' or 'tensorrt', got provider={self.provider!r}"
            )
        object.__setattr__(self, "devices", devices)
        object.__setattr__(self, "device", devices[0])

    def _check_placement(self) -> None:
        if self.expert_device not in (None, "cpu"):
            raise InputError(f"expert_device must be 'cpu' or None, got {self.expert_device!r}")
        if self.ray_address is not None and not (isinstance(self.ray_address, str) and self.ray_address):
            raise InputError(f"ray_address must be a string such as '127.0.0.1:6379', got {self.ray_address!r}")
        if self.pipeline_size is not None:
            object.__setattr__(
                self, "pipeline_size", validate_integer("pipeline_size", self.pipeline_size, 1, MAX_DEVICES)
            )
            if self.ray_address is None:
                raise InputError(f"pipeline_size={self.pipeline_size} requires a ray_address")


def open_backend(stages: Sequence[StageFiles], manifest: Manifest, execution_config: ExecutionConfig) -> Backend:
    provider, options = execution_config.provider, manifest.options
    if provider in GPU_PROVIDERS:
        raise_if_cpu_only((files.stage for files in stages), provider)
    if provider == "tensorrt":
        return TensorrtBackend(stages, manifest, execution_config.device, execution_config.kernels)
    check_version(options.opset)
    if any(files.stage.uses_qmoe for files in stages):
        require_version(TESTED_ORT_VERSION, "an export made with --qmoe")
    if provider in ("cpu", CPU):
        thread_count, kernel_mode = execution_config.thread_count, execution_config.kernels
        kernels = CpuKernels(stages, options, kernel_mode, thread_count)
        runs_qmoe = any(files.stage.uses_qmoe and not kernels.has_kernel(index) for index, files in enumerate(stages))
        if runs_qmoe and kernel_mode == "fast":
            warn_if_qmoe_is_slow()
        backend_class = StreamingCpuBackend if execution_config.streams_weights else CpuBackend
        return backend_class(
            stages, manifest.session_options, options.dtype, thread_count, execution_config.low_memory, kernels
        )
    if provider in ("cuda", CUDA):
        return CudaBackend(stages, manifest, execution_config.device, execution_config.kernels)
    return OrtBackend(stages, manifest.session_options, provider, execution_config.device)

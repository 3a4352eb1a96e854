"""Finds the kernel that each stage names in the manifest, where its compiler is installed and it is faster."""

import importlib.util
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np

from ..errors import CorruptExportError
from ..format.options import Options
from ..format.stage_files import StageFiles
from ..format.stages import DTYPES, KernelSpec, Stage
from .cpu.base import Kernel, KernelContext

type KernelMode = Literal["none", "exact", "fast"]
"""In "exact" mode, which verification uses, no kernel rounds inputs to int8."""

KERNELS = {
    "attention": {"cpu": "attention:AttentionKernel", "gpu": "attention:AttentionKernel"},
    "draft_attention": {"gpu": "draft_stages:DraftAttentionKernel"},
    "draft_input": {"gpu": "draft_stages:DraftInputKernel"},
    "draft_keys": {"gpu": "draft_stages:DraftKeysKernel"},
    "draft_markov": {"gpu": "draft_stages:MarkovKernel"},
    "embedding": {"gpu": "stages:EmbeddingKernel"},
    "engram": {"gpu": "engram:EngramKernel"},
    "experts": {"cpu": "experts:CudaLayoutExpertKernel", "gpu": "experts:ExpertsKernel"},
    "fp4_experts": {"cpu": "experts:Fp4ExpertsKernel"},
    "head": {"cpu": "projections:HeadKernel", "gpu": "stages:HeadKernel"},
    "shared_expert": {"cpu": "projections:SharedExpertKernel", "gpu": "stages:SharedExpertKernel"},
    "sublayer_input": {"cpu": "hyper_connection:SublayerInputKernel", "gpu": "stages:SublayerInputKernel"},
}
"""By name and device. A kernel reads the formats of an export that is tuned for its device, and the experts' any."""
MIN_GPU_CAPABILITY = 80


def _resolve_name(device: str, name: str) -> Any:
    """The kernels' modules import Numba or Triton, which are large and are not in the slim install."""
    return pkgutil.resolve_name(f"{__package__}.{device}.{name}")


def get_kernel_class(device: str, name: str) -> Any:
    return _resolve_name(device, KERNELS[name][device])


def _names_kernel(stage: Stage, device: str, options: Options) -> bool:
    name = stage.kernel.name if stage.kernel else ""
    return device in KERNELS.get(name, ()) and (options.tune == device or name == "experts")


@contextmanager
def wrap_spec_errors(stage: Stage) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError, StopIteration) as error:
        raise CorruptExportError(
            f"the manifest's kernel for {stage.kind} of layer {stage.layer} is invalid: {error!r}"
        ) from None


def find_gpu_kernels(stages: Sequence[Stage], options: Options, mode: KernelMode, capability: int) -> list[int]:
    """Return the indices of the stages whose kernels run. The experts' kernel needs its router's, in a whole step."""
    is_disabled = mode == "none" or os.environ.get("CSAPORT_GPU_KERNELS") == "0"
    if is_disabled or capability < MIN_GPU_CAPABILITY or not importlib.util.find_spec("triton"):
        return []
    indices = [index for index, stage in enumerate(stages) if _names_kernel(stage, "gpu", options)]
    return indices if len(indices) == len(stages) > 1 else [index for index in indices if not stages[index].records]


def find_cpu_features() -> frozenset[str] | None:
    """Return the instruction set extensions that the kernels are compiled for, or None if they cannot run."""
    if sys.platform == "win32" or not importlib.util.find_spec("numba"):  # the thread pool needs sched_yield
        return None
    return _resolve_name("cpu", "compilation:get_target_features")()


class CpuKernels:
    """The applicable kernels, by the index of their stage. A loaded kernel holds a copy of its dense weights."""

    def __init__(self, stages: Sequence[StageFiles], options: Options, mode: KernelMode, thread_count: int) -> None:
        self._stages, self._thread_count, self._pool = stages, thread_count, None
        self._definitions: dict[int, tuple[type[Kernel], KernelContext]] = {}
        self._kernels: dict[int, Kernel] = {}
        for index, files in enumerate(stages):
            spec, is_named = files.stage.kernel, mode != "none" and _names_kernel(files.stage, "cpu", options)
            if not spec or not is_named or (features := find_cpu_features()) is None:
                continue
            kernel_class: type[Kernel] = get_kernel_class("cpu", spec.name)
            with wrap_spec_errors(files.stage):
                weights = _view_weights(files, spec)
                context = KernelContext(spec.attributes, weights, features, options.weights == "int8", mode == "fast")
                if kernel_class.is_applicable(context):
                    self._definitions[index] = kernel_class, context

    def has_kernel(self, stage_index: int) -> bool:
        return stage_index in self._definitions

    def load_kernel(self, stage_index: int) -> Kernel:
        if stage_index not in self._kernels:
            files, (kernel_class, context) = self._stages[stage_index], self._definitions[stage_index]
            with wrap_spec_errors(files.stage):
                self._kernels[stage_index] = kernel_class(context)
            files.release_pages()
        return self._kernels[stage_index]

    def unload_kernel(self, stage_index: int) -> None:
        self._kernels.pop(stage_index, None)

    def run_kernel(self, kernel: Kernel, tensors: Mapping[str, Any]) -> None:
        self._run_call(*kernel.get_call(tensors))

    def bind_kernel(self, stage_index: int, tensors: Mapping[str, Any]) -> Callable[[], None]:
        """Return a function that runs the stage's kernel on the current contents of `tensors`."""
        return partial(self._run_call, *self.load_kernel(stage_index).get_call(tensors))

    def _run_call(self, *arguments: Any) -> None:
        self._pool = self._pool or _resolve_name("cpu", "thread_pool:ThreadPool")(self._thread_count)
        assert self._pool
        self._pool.run(*arguments)

    def discard_threads(self) -> None:
        self._pool = None


def _view_weights(files: StageFiles, spec: KernelSpec) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(files.weights, DTYPES[x.dtype], math.prod(x.shape), x.offset).reshape(x.shape)
        for name, x in spec.weights.items()
    }

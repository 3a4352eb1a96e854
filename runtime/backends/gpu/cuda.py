"""ONNX Runtime's CUDA provider.

Each session has its own scratch memory, so a group of stages has one session, in which each distinct graph is the
branch of an If node. A capture records only the branch that is taken, and has no control flow.
"""

import functools
import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ...errors import ProviderError
from ...format.manifest import Manifest
from ...format.stage_files import StageFiles
from ...format.stages import Array, Graph
from ...kernels.gpu.weights import MatmulBinder
from ...kernels.registry import KernelMode
from ..binding import BoundSession
from ..branches import (
    Branch,
    Slots,
    add_switch,
    collect_opsets,
    create_empty_tensor,
    create_switched_model,
    get_condition_name,
    get_element_type,
    prefix_output_names,
    strip_output_prefix,
)
from ..ort import create_provider_session
from ..ort_library import TESTED_ORT_VERSION, create_session_options, ort, require_version
from .backend import DeviceTensors, GpuBackend
from .capture import CudaGraphRunner
from .cuda_matmul import CudaMatmuls
from .device import Device
from .program import build_device_model, has_embedded_weights
from .tensors import Tensor

CUDA = "CUDAExecutionProvider"
_INSTALL_HINT = "run pip install '.[cuda]' in csaport"


class _Program(NamedTuple):
    """The `conditions` that select a branch, its other inputs, and the session's name for each of its outputs."""

    conditions: dict[str, Array]
    inputs: list[str]
    outputs: dict[str, str]


class CudaBackend(GpuBackend):
    def __init__(self, stages: Sequence[StageFiles], manifest: Manifest, device: int, kernel_mode: KernelMode) -> None:
        super().__init__(stages, manifest.options, Device("cuda", device), kernel_mode)
        self._entries, self._programs = manifest.session_options, dict[tuple[int, str], _Program]()
        self._sessions: dict[int, ort.InferenceSession] = {}  # by stage index
        self.method = f"ONNX Runtime {ort.__version__}, {CUDA} on {self.gpu.name}"
        _load_libraries()

    def get_port_names(self, stage_index: int, graph: Graph) -> Collection[str]:
        program = self._get_program(stage_index, graph)
        return {*program.inputs, *program.outputs}

    def bind(self, stage_index: int, graph: Graph, tensors: DeviceTensors) -> CudaGraphRunner:
        program, options = self._get_program(stage_index, graph), _create_run_options()
        inputs: dict[str, Tensor] = {**tensors, **program.conditions}
        session = BoundSession(self._sessions[stage_index], inputs, program.outputs, run_options=options)
        return CudaGraphRunner(self.gpu, lambda: session({}))

    def _get_program(self, stage_index: int, graph: Graph) -> _Program:
        if stage_index not in self._sessions:
            self._load_group(self.get_session_group(stage_index))
        return self._programs[stage_index, graph.path]

    def _load_group(self, stage_indices: Sequence[int]) -> None:
        models, indices_by_digest, model_indices = list[onnx.ModelProto](), dict[str, int](), {}
        for index in stage_indices:
            for graph in self.get_supported_stage(index).graphs:
                model_indices[index, graph.path] = indices_by_digest.get(graph.digest, len(models))
                if graph.digest not in indices_by_digest:
                    models.append(build_device_model(self.stages[index], graph))
                    if not has_embedded_weights(models[-1]):
                        indices_by_digest[graph.digest] = len(models) - 1
        model, programs = _merge_models(models)
        self._programs |= {key: programs[index] for key, index in model_indices.items()}
        self._sessions |= dict.fromkeys(stage_indices, _open_session(self.gpu, self._entries, model))

    def create_matmul_binder(self) -> MatmulBinder:
        return CudaMatmuls(functools.partial(_open_session, self.gpu, {}), _create_run_options()).bind


def _open_session(gpu: Device, export_entries: Mapping[str, str], model: onnx.ModelProto) -> ort.InferenceSession:
    entries = {"session.disable_cpu_ep_fallback": "1", "session.use_device_allocator_for_initializers": "1"}
    options = create_session_options({**entries, **export_entries}, 1)
    options.enable_mem_pattern = False  # one block for each graph would never be reused by another
    provider = {
        "user_compute_stream": str(int(gpu.capture_stream.handle)),
        "use_tf32": "0",
        "arena_extend_strategy": "kSameAsRequested",
    }
    if gpu.index:  # naming the default makes ONNX Runtime print a warning
        provider["device_id"] = str(gpu.index)
    return gpu.run_on_worker_thread(
        lambda: create_provider_session(CUDA, "the export", model, options, [(CUDA, provider)], _INSTALL_HINT)
    )


def _create_run_options() -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _merge_models(models: Sequence[onnx.ModelProto]) -> tuple[onnx.ModelProto, list[_Program]]:
    """The conditions are inputs on the host: an If would have to synchronize for one that the GPU computes."""
    branches, slots, programs = [], Slots(), []
    conditions = {get_condition_name(bound): bound for bound in range(1, len(models) + 1)}
    input_types: dict[str, int] = dict.fromkeys(conditions, TensorProto.BOOL)
    for index, graph in enumerate(model.graph for model in models):
        prefix_output_names(graph)
        input_types |= {value.name: get_element_type(value) for value in graph.input}
        outputs = {f"#slot{value.name}": value for value in graph.output}
        slots |= {slot: create_empty_tensor(slot, get_element_type(value)) for slot, value in outputs.items()}
        branches.append(Branch(graph.node, {slot: value.name for slot, value in outputs.items()}, graph.initializer))
        output_names = {strip_output_prefix(value.name): slot for slot, value in outputs.items()}
        condition_values = {name: np.array([index < bound]) for name, bound in conditions.items()}
        programs.append(_Program(condition_values, [value.name for value in graph.input], output_names))
    add_switch(body := onnx.GraphProto(name="stack"), None, branches, slots, "#switch")
    return create_switched_model(body, input_types, slots, collect_opsets(models)), programs


@functools.cache
def _load_libraries() -> None:
    if CUDA not in ort.get_available_providers():
        raise ProviderError(f"this ONNX Runtime has no {CUDA}: uninstall onnxruntime, and {_INSTALL_HINT}")
    require_version(TESTED_ORT_VERSION, CUDA)  # earlier ones reuse host memory that a captured graph still reads
    pathfinder = importlib.import_module("cuda.pathfinder")
    try:
        pathfinder.load_nvidia_dynamic_lib("cudnn")
    except pathfinder.DynamicLibNotFoundError:
        raise ProviderError(f"cuDNN 9 is missing, and {CUDA} needs it for every block: {_INSTALL_HINT}") from None
    ort.preload_dlls()

"""The interface of a back end: it allocates tensors, and turns graphs into callables."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ..errors import ProviderError
from ..format.stage_files import StageFiles
from ..format.stages import DTYPES, Array, Graph, Stage, get_host_dtype
from .casts import cast
from .gpu.tensors import DeviceTensor, Tensor
from .memory import allocate_on_host

Executable = Callable[[Mapping[str, Tensor]], Array | None]
"""Runs a graph on a contiguous tensor for each of its inputs and outputs.

A GPU only queues the graph, and may return its checksum for each batch row, which is valid after `Backend.synchronize`.
"""
MAX_COPIED_INPUT_BYTES = 2**17  # binding a larger input in place is faster than copying it


class Backend(ABC):
    """Executes all the stages of a stack or a model, which are identified by their index in `stages`."""

    method: str
    """A description of how graphs are executed, for reports."""
    on_device = False
    """Whether its tensors are on a GPU."""
    supports_dynamic_graphs = False
    uses_dynamic_graphs = False
    """Set this before the first load if any stage's `dynamic_graph` will run."""
    max_resident_graphs: float = 8
    """The number of graphs to keep loaded for each stage."""
    profile_directory: Path | None = None
    """A directory in which ONNX Runtime writes a profile when a graph is unloaded."""

    def __init__(self, stages: Sequence[StageFiles]) -> None:
        self.stages, self._process_id = stages, os.getpid()
        self._executables: list[dict[str, Executable]] = [{} for _ in stages]

    def get_supported_stage(self, stage_index: int) -> Stage:
        """Return the stage with only the static graphs that this back end runs."""
        return replace(self.stages[stage_index].stage, row_graphs=[])

    def has_kernel(self, stage_index: int) -> bool:
        """Return whether a kernel replaces the stage's graphs."""
        return False

    @property
    def runs_whole_steps(self) -> bool:
        """Whether it has a whole model's stages, which all run on GPU kernels, for any slots and any context."""
        has_experts = any(files.stage.records for files in self.stages)
        return self.on_device and has_experts and all(map(self.has_kernel, range(len(self.stages))))

    def get_session_group(self, stage_index: int) -> list[int]:
        """Return the indices of the stages that share a session with this one: all attention, or all of its kind.

        A step pays for every branch and packed matrix of its session, so unrelated stages are kept in separate ones.
        """
        keys = [x.stage.is_attention or (x.stage.kind, x.stage.is_draft) for x in self.stages]
        return [index for index, key in enumerate(keys) if key == keys[stage_index]]

    def import_dlpack_tensor(self, name: str, tensor: Any) -> DeviceTensor | None:
        """Return a view of the caller's `tensor`, if it is on this back end's kind of device."""
        return None

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Return zeros at a fixed address, to which a graph's port of type `dtype` can be bound."""
        return allocate_on_host(shape, DTYPES[dtype])

    def allocate_result(self, shape: tuple[int, ...], dtype: str, on_device: bool) -> Tensor:
        """Return zeros for a call's output. On the host, half precision is held in float32."""
        return np.zeros(shape, get_host_dtype(dtype))

    def stage_input(self, buffer: Tensor, values: Tensor) -> Tensor:
        """Return a tensor like `buffer` with `values`, which may have fewer tokens on axis 1. It may be `buffer`."""
        assert isinstance(buffer, np.ndarray) and isinstance(values, np.ndarray)
        if values.shape != buffer.shape:
            buffer[:, : values.shape[1]], buffer[:, values.shape[1] :] = cast(values, buffer.dtype), 0
        elif values.nbytes > MAX_COPIED_INPUT_BYTES or values.dtype != buffer.dtype:
            return np.require(cast(values, buffer.dtype), requirements=["C", "A"])
        else:
            buffer[...] = values
        return buffer

    def has_free_memory(self, size: int) -> bool:
        """Return whether there is a device on which `size` more bytes can stay allocated."""
        return False

    def to_device(self, values: Array) -> Tensor:
        return values

    def synchronize(self) -> None:
        """Block until all queued work is complete."""
        return

    def get_executable(self, stage_index: int, graph: Graph) -> Executable:
        """Load `graph` if necessary, and evict the stage's least recently used graph beyond `max_resident_graphs`."""
        self.check_process()
        executables = self._executables[stage_index]
        if (executable := executables.pop(graph.path, None)) is None:
            if len(executables) >= self.max_resident_graphs:
                del executables[next(iter(executables))]
            executable = self.load(stage_index, graph)
        executables[graph.path] = executable
        return executable

    def check_process(self) -> None:
        if self._process_id != os.getpid():
            self.handle_fork()
            self._process_id = os.getpid()

    def handle_fork(self) -> None:
        raise ProviderError("a session on this provider cannot be used after a fork: use multiprocessing's spawn")

    @abstractmethod
    def load(self, stage_index: int, graph: Graph) -> Executable: ...

"""Loads each group of stages into one ONNX Runtime session, and binds each stage's weights to it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto

from ...errors import CorruptExportError, ProviderError
from ...format.costs import CPU as COSTS
from ...format.stage_files import StageFiles
from ...format.stages import Array, Graph, Stage, get_host_dtype
from ...kernels.registry import CpuKernels
from ..base import Backend, Executable
from ..binding import BoundSession
from ..gpu.tensors import Tensor
from ..memory import allocate_on_host, get_available_memory
from ..ort_library import CPU, create_session_options, get_upgrade_hint, ort
from .matmuls import PrepackingPolicy, find_weight_matmuls
from .merged import PROGRAM, STAGE
from .pages import trim_heap
from .session import GraphsByDigest, LoadedGraph, load_session

# A session cannot gain a graph, so it is recreated when a sequence outgrows its graphs. Growing the context by this
# factor each time keeps the total loading time within 4/3 of the last load's.
CONTEXT_GROWTH_FACTOR = 4
MIN_LOADED_CONTEXT = 256  # nearly every sequence reaches this, so a smaller load would soon be repeated
MIN_PACKED_CONTEXT = 8192  # prepacking takes longer than loading all the graphs up to the default context
# Packed weights cannot be paged out as mapped ones can, so they must leave memory for the caches and the caller.
MAX_PACKED_MEMORY_FRACTION = 0.8
# Waking a thread and passing the branches of a shared session take longer than this much work, in nominal seconds.
LOW_COST_SECONDS = 1e-4
_MINIMAL_PACKING = PrepackingPolicy(floats=False, integers=False)


class CpuBackend(Backend):
    """Layers of a kind have the same graphs, which are loaded once. Each weight is held once: packed, or mapped."""

    max_resident_graphs = math.inf  # an executable is only an I/O binding
    supports_dynamic_graphs = True

    def __init__(
        self,
        stages: Sequence[StageFiles],
        entries: Mapping[str, str],
        dtype: str,
        threads: int,
        low_memory: bool,
        kernels: CpuKernels,
    ) -> None:
        super().__init__(stages)
        self.kernels = kernels
        self._entries, self._thread_count, self._is_half_precision = dict(entries), threads, dtype != "fp32"
        self.method = f"ONNX Runtime {ort.__version__}, {CPU}"
        if self._is_half_precision:
            self.method += f", on a float32 copy of each graph that keeps every {dtype} rounding"
        size = sum(files.weights.size for files in stages if files.stage.is_attention)
        self._packs_floats = not low_memory and size < MAX_PACKED_MEMORY_FRACTION * get_available_memory()
        self._weights: list[dict[str, Array]] = [{} for _ in stages]
        self._graphs: dict[str, LoadedGraph] = {}  # by digest

    def get_supported_stage(self, stage_index: int) -> Stage:
        stage = self.stages[stage_index].stage
        return _describe_kernel_steps(stage) if self.has_kernel(stage_index) else stage

    def has_kernel(self, stage_index: int) -> bool:
        return self.kernels.has_kernel(stage_index)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return allocate_on_host(shape, get_host_dtype(dtype))

    def handle_fork(self) -> None:
        self._unload(range(len(self.stages)))  # the sessions' threads were not inherited
        self.kernels.discard_threads()

    def _unload(self, stage_indices: Sequence[int]) -> None:
        for index in stage_indices:
            self._executables[index].clear()
            for graph in self.stages[index].stage.loadable_graphs:
                self._graphs.pop(graph.digest, None)

    def load(self, stage_index: int, graph: Graph) -> Executable:
        if self.has_kernel(stage_index):
            return functools.partial(self.kernels.run_kernel, self.kernels.load_kernel(stage_index))
        if graph.digest not in self._graphs:
            self._create_session(stage_index, graph)
        session, program_index, weights, output_names, is_packed = self._graphs[graph.digest]
        index_in_session = self.get_session_group(stage_index).index(stage_index)
        fixed_inputs = {PROGRAM: np.array([program_index]), STAGE: np.array([index_in_session])}
        fixed_inputs |= {tensor.name: self._get_weight(stage_index, tensor, is_packed) for tensor in weights}
        int4_shapes = {tensor.name: tuple(tensor.dims) for tensor in weights if tensor.data_type == TensorProto.INT4}
        return BoundSession(session, fixed_inputs, output_names, int4_shapes=int4_shapes)

    def _get_packing(self, stage: Stage) -> PrepackingPolicy:
        """Outside attention, a float matrix such as the head gains too little from packing to justify the memory."""
        return PrepackingPolicy(floats=self._packs_floats and stage.is_attention)

    def _create_session(self, stage_index: int, graph: Graph) -> None:
        files, group = self.stages[stage_index], self.get_session_group(stage_index)
        packing, group_files = self._get_packing(files.stage), [self.stages[index] for index in group]
        is_packed = bool(find_weight_matmuls(files.load_onnx_model(graph).graph, packing))
        if is_low_cost_graph(files, graph) or (self._thread_count == 1 and not is_packed):  # it shares nothing
            self._graphs |= self._load_session(group_files, {graph.digest: (files, graph)}, 1, _MINIMAL_PACKING)
            return
        self._unload(group)
        first_context = next(first for other, first in self._iter_graphs(files.stage) if other.path == graph.path)
        max_context = CONTEXT_GROWTH_FACTOR * max(
            first_context, MIN_PACKED_CONTEXT if is_packed else MIN_LOADED_CONTEXT
        )
        graphs = self._select_graphs(group_files, max_context)
        shared_graphs = {digest: pair for digest, pair in graphs.items() if not is_low_cost_graph(*pair)}
        self._graphs |= self._load_session(group_files, shared_graphs, self._thread_count, packing)
        trim_heap()

    def _get_weight(self, stage_index: int, tensor: TensorProto, is_packed: bool) -> Array:
        """If `is_packed`, the weight is copied: reading its mapping would page in the packed matrices around it."""
        weights, files = self._weights[stage_index], self.stages[stage_index]
        if tensor.name not in weights:
            values = (
                files.get_weight_bytes(tensor)
                if tensor.data_type == TensorProto.INT4
                else files.get_weight_array(tensor)
            )
            if is_packed or self._is_half_precision:
                values = values.astype(get_host_dtype(values.dtype.name))
                files.release_pages()
            weights[tensor.name] = values
        return weights[tensor.name]

    def _select_graphs(self, stages: Sequence[StageFiles], max_context: int) -> GraphsByDigest:
        """Return every graph of `stages` that a sequence needs up to `max_context`."""
        return {
            graph.digest: (files, graph)
            for files in stages
            for graph, first_context in self._iter_graphs(files.stage)
            if first_context <= max_context
        }

    def _iter_graphs(self, stage: Stage) -> Iterator[tuple[Graph, int]]:
        """Yield each graph with the first context that no smaller graph of the same step size covers."""
        for graphs in (stage.graphs, stage.row_graphs):
            covered_contexts: dict[int, int] = {}
            for graph in sorted(graphs, key=lambda graph: graph.context):
                yield graph, covered_contexts.get(graph.tokens, 0) + 1
                covered_contexts[graph.tokens] = graph.context
        if self.uses_dynamic_graphs and stage.dynamic_graph:
            yield stage.dynamic_graph, 1

    def _load_session(
        self, stages: Sequence[StageFiles], graphs: GraphsByDigest, thread_count: int, packing: PrepackingPolicy
    ) -> dict[str, LoadedGraph]:
        _register_shared_arena()
        entries = {"session.use_env_allocators": "1", "session.use_device_allocator_for_initializers": "1"}
        options = create_session_options(entries | self._entries, thread_count, self.profile_directory)
        options.enable_mem_pattern = False  # one block for each graph would never be reused by the next, larger one
        try:
            return load_session(stages, graphs, self._is_half_precision, packing, options)
        except CorruptExportError, OSError, MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no other base
            for files in stages:
                files.verify_checksums()
            advice = get_upgrade_hint() or "its files are as they were exported"
            raise ProviderError(f"ONNX Runtime cannot load the export; {advice}. It reported: {error}") from None


class StreamingCpuBackend(CpuBackend):
    """Packs nothing, and releases a stage's weights after each step, so its memory does not grow with the layers."""

    def _get_packing(self, stage: Stage) -> PrepackingPolicy:
        return _MINIMAL_PACKING

    def get_executable(self, stage_index: int, graph: Graph) -> Executable:
        def execute(tensors: Mapping[str, Tensor]) -> None:
            self.load(stage_index, graph)(tensors)
            self._weights[stage_index].clear()
            self.kernels.unload_kernel(stage_index)
            self.stages[stage_index].release_pages()

        return execute


def _describe_kernel_steps(stage: Stage) -> Stage:
    """Keep one graph of each step size, for the shapes of its ports. A kernel skips padding and idle sequences, so all
    steps get the same cost, with which the fewest are chosen."""

    def describe_steps(graphs: list[Graph]) -> list[Graph]:
        return [
            replace(graph, cost=cost, outputs=[port for port in graph.outputs if port.role != "check"])
            for graph in graphs
            if graph.context == stage.capacity
        ]

    cost, dynamic_graph = COSTS.estimate_step_seconds(0, stage.weights_bytes), stage.dynamic_graph
    graphs, row_graphs = describe_steps(stage.graphs), describe_steps(stage.row_graphs)
    dynamic_graph = dynamic_graph and replace(dynamic_graph, outputs=graphs[0].outputs)
    return replace(stage, graphs=graphs, row_graphs=row_graphs, dynamic_graph=dynamic_graph)


def is_low_cost_graph(files: StageFiles, graph: Graph) -> bool:
    is_short = COSTS.estimate_compute_seconds(graph.flops, graph.bytes_read) < LOW_COST_SECONDS
    return is_short and not find_weight_matmuls(files.load_onnx_model(graph).graph, _MINIMAL_PACKING)


@functools.cache
def _register_shared_arena() -> None:
    """Use one pool of scratch memory for all the sessions of a process, since few of them run at a time."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(memory, None)
    except ort.capi.onnxruntime_pybind11_state.InvalidArgument:
        return  # the application has registered its own

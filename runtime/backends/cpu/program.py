"""Prepares a graph for sharing between stages: its weights become inputs, and its large matmuls are extracted."""

import graphlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto

from ..binding import weights_to_inputs
from ..branches import prefix_output_names
from .matmuls import PrepackingPolicy, WeightMatMul, find_other_node_inputs, find_weight_matmuls, remove_matmuls
from .upcast import upcast_to_float32

# A phase also ends after the top-k selection. The remaining nodes are the same at every context, and load once.
TOP_K_BOUNDARY = "#selection"


class Program(NamedTuple):
    """`weights` locates the weight inputs in a stage's file. `value_infos` types the values that cross phases."""

    graph: GraphProto
    weights: list[TensorProto]
    matmuls: dict[str, WeightMatMul]
    value_infos: dict[str, ValueInfoProto]

    @property
    def boundaries(self) -> list[tuple[str, str]]:
        """Each phase boundary (a weight name or `TOP_K_BOUNDARY`), with a value that must be computed before it."""
        matmul_inputs = [(name, matmul.input_name) for name, matmul in self.matmuls.items()]
        return matmul_inputs + [(TOP_K_BOUNDARY, name) for name in _find_top_k_outputs(self.graph)]


def _find_top_k_outputs(graph: GraphProto) -> list[str]:
    indices = [value.name for value in graph.output if value.type.tensor_type.elem_type == TensorProto.INT64]
    return indices if any(node.op_type == "TopK" for node in graph.node) else []


def prepare_programs(
    models: Sequence[onnx.ModelProto], is_half_precision: bool, policy: PrepackingPolicy
) -> list[Program]:
    for model in models:
        prefix_output_names(model.graph)
    candidates = [find_weight_matmuls(model.graph, policy) for model in models]
    excluded_names: set[str] = set()
    for model, matmuls in zip(models, candidates, strict=True) if any(candidates) else ():
        excluded_names |= find_other_node_inputs(model.graph, matmuls.values())
    prepacked_matmuls = [
        {name: matmul for name, matmul in matmuls.items() if name not in excluded_names} for matmuls in candidates
    ]
    return [
        _create_program(model, matmuls, is_half_precision)
        for model, matmuls in zip(models, prepacked_matmuls, strict=True)
    ]


def _create_program(model: onnx.ModelProto, matmuls: dict[str, WeightMatMul], is_half_precision: bool) -> Program:
    graph = model.graph
    if matmuls:
        remove_matmuls(graph, matmuls.values())
    weights = weights_to_inputs(graph, lambda tensor: True)
    # Add the matmul outputs as temporary inputs, so that the graph is valid for type inference.
    input_count = len(graph.input)
    for matmul in matmuls.values():
        graph.input.append(onnx.helper.make_tensor_value_info(matmul.output_name, matmul.dtypes[1], None))
    if is_half_precision:
        upcast_to_float32(model)
    intermediates = (
        onnx.shape_inference.infer_shapes(model).graph.value_info if matmuls or _find_top_k_outputs(graph) else ()
    )
    value_infos = {value.name: value for value in (*intermediates, *graph.input, *graph.output)}
    del graph.input[input_count:]
    return Program(graph, weights, matmuls, value_infos)


def compute_phase_depths(programs: Collection[Program]) -> dict[str, int]:
    """Return each phase boundary's depth: 1 more than the deepest boundary that it depends on in any of `programs`."""
    dependencies: dict[str, set[str]] = {}
    for program in programs:
        if boundaries := program.boundaries:
            upstream = {matmul.output_name: {name} for name, matmul in program.matmuls.items()}
            for node in program.graph.node:
                input_dependencies = [upstream[name] for name in node.input if name in upstream]
                if input_dependencies := input_dependencies + [{TOP_K_BOUNDARY}] * (node.op_type == "TopK"):
                    upstream |= dict.fromkeys(node.output, set().union(*input_dependencies))
            for name, value in boundaries:
                dependencies[name] = dependencies.get(name, set()) | upstream.get(value, set()) - {name}
    depths: dict[str, int] = {}
    for name in graphlib.TopologicalSorter(dependencies).static_order():
        depths[name] = 1 + max((depths[dependency] for dependency in dependencies[name]), default=0)
    return depths


def partition_into_phases(program: Program, depths: Mapping[str, int]) -> Sequence[Sequence[NodeProto]]:
    """Return the nodes of each phase. Phase i follows the matmuls of depth i; a node runs as late as possible."""
    last_phase = max(depths.values(), default=0)
    if not (boundaries := program.boundaries):
        return [*[[]] * last_phase, program.graph.node]
    first_use_phases: dict[str, int] = {}
    for name, value in boundaries:
        first_use_phases[value] = min(depths[name] - 1, first_use_phases.get(value, last_phase))
    nodes: list[list[NodeProto]] = [[] for _ in range(last_phase + 1)]
    for node in reversed(program.graph.node):
        phase = min(first_use_phases.get(name, last_phase) for name in node.output)
        nodes[phase].append(node)
        for name in node.input:
            first_use_phases[name] = min(phase, first_use_phases.get(name, last_phase))
    return [phase[::-1] for phase in nodes]

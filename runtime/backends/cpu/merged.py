"""Merges many programs into one ONNX model, with two inputs that select between them.

An ONNX Runtime session has its own threads. They can be shared only through a process-wide pool, which makes every
other session in the process fail unless it opts in. So a stack has a single session, and each program is a branch.

    phase 0 of the PROGRAM, matmuls of depth 1 of the STAGE, phase 1 of the PROGRAM, ...

With no prepacked weights and no top-k selection there is one phase.
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from ..branches import (
    Branch,
    Slots,
    add_switch,
    create_empty_tensor,
    create_switched_model,
    get_element_type,
    strip_output_prefix,
)
from .matmuls import WeightMatMul
from .program import Program, compute_phase_depths, partition_into_phases

PROGRAM, STAGE = "#program", "#stage"


class MergedModel(NamedTuple):
    """`outputs` maps, for each program, its output port names to the model's output names."""

    model: ModelProto
    outputs: list[dict[str, str]]


def merge_programs(
    programs: Sequence[Program],
    frequencies: Sequence[float],
    stages: Sequence[Mapping[str, WeightMatMul]],
    opsets: Mapping[str, int],
) -> MergedModel:
    """`frequencies` are the relative execution frequencies of `programs`, and `stages` has each stage's matmuls."""
    depths, slots = compute_phase_depths(programs), Slots()
    partitions = [_partition_program(program, depths, slots) for program in programs]
    graph = GraphProto(name="stack")
    for phase in range(max(depths.values(), default=0) + 1):
        if phase:
            names = [name for name, depth in depths.items() if depth == phase]
            branches = [
                _create_matmul_branch({name: stage[name] for name in names if name in stage}) for stage in stages
            ]
            if len(branches) > 1:
                add_switch(graph, STAGE, branches, slots, f"#products{phase}")
            else:
                _inline_branch(graph, branches[0])
        branches = [
            by_phase[phase]._replace(frequency=frequency)
            for (by_phase, _), frequency in zip(partitions, frequencies, strict=True)
        ]
        add_switch(graph, PROGRAM, branches, slots, f"#phase{phase}")

    input_types = {value.name: get_element_type(value) for program in programs for value in program.graph.input}
    input_types |= {PROGRAM: TensorProto.INT64, STAGE: TensorProto.INT64}
    outputs = [names for _, names in partitions]
    output_slots = {slot: slots[slot] for names in outputs for slot in names.values()}
    return MergedModel(create_switched_model(graph, input_types, output_slots, opsets), outputs)


def _get_input_slot(weight_name: str) -> str:
    return f"#rows:{weight_name}"


def _get_output_slot(weight_name: str) -> str:
    return f"#result:{weight_name}"


def _partition_program(
    program: Program, depths: Mapping[str, int], slots: Slots
) -> tuple[list[Branch], dict[str, str]]:
    """Return the branch of `program` for each phase, and the slot of each of its outputs."""
    phase_nodes, output_names = partition_into_phases(program, depths), [value.name for value in program.graph.output]
    phase_inputs = [{name for node in nodes for name in node.input} for nodes in phase_nodes]
    slots_by_value = {
        matmul.output_name: _get_output_slot(weight_name) for weight_name, matmul in program.matmuls.items()
    }
    branches = []
    for phase, nodes in enumerate(phase_nodes):
        # A value from an earlier phase is read from its slot.
        for node in nodes if slots_by_value else ():
            node.input[:] = [slots_by_value.get(name, name) for name in node.input]
        # The matmuls after this phase read their inputs from dedicated slots.
        slot_values, live_values = {}, set(output_names).union(*phase_inputs[phase + 1 :])
        for weight_name, matmul in program.matmuls.items():
            if depths[weight_name] == phase + 1:
                slot_values[_get_input_slot(weight_name)] = slots_by_value.get(matmul.input_name, matmul.input_name)
                slots[_get_input_slot(weight_name)] = create_empty_tensor(
                    weight_name, matmul.dtypes[0], matmul.input_width
                )
                slots[_get_output_slot(weight_name)] = create_empty_tensor(weight_name, matmul.dtypes[1])
            elif depths[weight_name] > phase + 1:
                live_values.add(matmul.input_name)
        # Every other value that a later phase uses takes this phase's next free slot of its dtype.
        slot_counts = Counter[int]()
        for name in [name for node in nodes for name in node.output if name in live_values]:
            dtype = get_element_type(program.value_infos[name])
            slot = slots_by_value[name] = f"#slot:{phase}.{dtype}.{slot_counts[dtype]}"
            slot_values[slot], slots[slot] = name, create_empty_tensor(slot, dtype)
            slot_counts[dtype] += 1
        constants = [tensor for tensor in program.graph.initializer if tensor.name in phase_inputs[phase]]
        branches.append(Branch(nodes, slot_values, constants))
    return branches, {strip_output_prefix(name): slots_by_value[name] for name in output_names}


def _create_matmul_branch(matmuls: Mapping[str, WeightMatMul]) -> Branch:
    """A program that does not use a weight leaves its input slot empty, so that matmul has zero rows."""
    nodes, constants = [], []
    for name, matmul in matmuls.items():
        # The value names come from one of the programs, and may collide with another's.
        new_names = {tensor.name: f"{name}.weight{index}" for index, tensor in enumerate(matmul.weights)}
        new_names |= {node.output[0]: f"{name}.matrix" for node in matmul.nodes[:-1]}
        new_names |= {matmul.input_name: _get_input_slot(name), matmul.output_name: f"{name}.product"}
        for node in map(copy.deepcopy, matmul.nodes):
            node.input[:], node.output[:] = [new_names[value] for value in node.input], [new_names[node.output[0]]]
            node.name = node.output[0]
            nodes.append(node)
        for tensor in map(copy.deepcopy, {tensor.name: tensor for tensor in matmul.weights}.values()):
            tensor.name = new_names[tensor.name]
            constants.append(tensor)
    return Branch(nodes, {_get_output_slot(name): f"{name}.product" for name in matmuls}, constants)


def _inline_branch(graph: GraphProto, branch: Branch) -> None:
    slots_by_value = {name: slot for slot, name in branch.slot_values.items()}
    for node in branch.nodes:
        node.output[0] = slots_by_value.get(node.output[0], node.output[0])
    graph.node.extend(branch.nodes)
    graph.initializer.extend(branch.constants)

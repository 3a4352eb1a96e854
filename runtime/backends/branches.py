"""A multi-way switch between lists of nodes, as a binary tree of If nodes.

An If costs about 25 microseconds once a layer's weights have evicted the CPU caches. So adjacent equivalent branches
are merged, and the most frequent ones are nearest the root. So are the largest, since each level holds a copy of them.
"""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

_OUTPUT_PREFIX = "#output:"
Slots = dict[str, TensorProto]
"""The outputs that sibling branches share. Each maps to the empty tensor that a branch returns by default."""


class Branch(NamedTuple):
    """`slot_values` maps each slot to a value name. `frequency` is how often it runs, relative to its siblings."""

    nodes: Sequence[NodeProto]
    slot_values: Mapping[str, str]
    constants: Sequence[TensorProto] = ()
    frequency: float = 1


class _BranchRange(NamedTuple):
    """The branch for the selector values from `first_index` up to that of the next range."""

    first_index: int
    branch: Branch
    weight: float


def prefix_output_names(graph: GraphProto) -> None:
    """Prefix `graph`'s output names. No branch value may shadow a model input, and stages' outputs are inputs too."""
    prefixed_names = {value.name: _OUTPUT_PREFIX + value.name for value in graph.output}
    for node in graph.node:
        for names in (node.input, node.output):
            if not prefixed_names.keys().isdisjoint(names):
                names[:] = [prefixed_names.get(name, name) for name in names]
    for value in graph.output:
        value.name = prefixed_names[value.name]


def strip_output_prefix(output: str) -> str:
    return output.removeprefix(_OUTPUT_PREFIX)


def get_condition_name(bound: int) -> str:
    return f"#below{bound}"


def add_switch(graph: GraphProto, selector: str | None, branches: Sequence[Branch], slots: Slots, label: str) -> None:
    """Append nodes to `graph` that run the branch whose index is the value of `selector`.

    With no `selector`, each If reads a boolean input instead: `get_condition_name(k)` says that the index is below k.
    """
    slot_names = sorted({slot for branch in branches for slot in branch.slot_values})

    def add_if_tree(parent: GraphProto, ranges: Sequence[_BranchRange], output_names: Iterable[str]) -> None:
        split_index, scope = _find_balanced_split(ranges), f"{label}.{ranges[0].first_index}-{ranges[-1].first_index}"
        condition = get_condition_name(bound := ranges[split_index].first_index)
        if selector:
            parent.initializer.append(numpy_helper.from_array(np.array([bound]), f"{scope}.bound"))
            parent.node.append(helper.make_node("Less", [selector, f"{scope}.bound"], [condition := f"{scope}.below"]))
        node = parent.node.add(op_type="If", input=[condition], output=output_names)
        for key, subranges in (("then_branch", ranges[:split_index]), ("else_branch", ranges[split_index:])):
            body = node.attribute.add(name=key, type=AttributeProto.GRAPH).g
            body.name = f"{scope}.{key}"
            if len(subranges) > 1:
                add_if_tree(body, subranges, body_outputs := [f"{body.name}.{slot}" for slot in slot_names])
            else:
                body_outputs = _populate_body(body, subranges[0].branch, slot_names, slots)
            body.output.extend(
                _create_unshaped_value_info(name, slots[slot].data_type)
                for name, slot in zip(body_outputs, slot_names, strict=True)
            )

    if slot_names:
        ranges = _group_branches(branches)
        add_if_tree(
            graph, ranges if len(ranges) > 1 else [*ranges, _BranchRange(len(branches), Branch((), {}), 0)], slot_names
        )


def create_switched_model(
    graph: GraphProto, input_types: Mapping[str, int], output_slots: Slots, opsets: Mapping[str, int]
) -> ModelProto:
    """Complete `graph`. Every input has an empty default, so that a run binds only those of the branches it takes."""
    for name, dtype in input_types.items():
        graph.input.append(_create_unshaped_value_info(name, dtype))
        graph.initializer.append(create_empty_tensor(name, dtype))
    graph.output.extend(
        _create_unshaped_value_info(slot, output_slots[slot].data_type) for slot in sorted(output_slots)
    )
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def collect_opsets(models: Sequence[ModelProto]) -> dict[str, int]:
    return {opset.domain: opset.version for model in models for opset in model.opset_import}


def get_element_type(value: ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _group_branches(branches: Sequence[Branch]) -> list[_BranchRange]:
    groups = itertools.groupby(range(len(branches)), lambda index: _canonicalize_branch(branches[index]))
    index_groups = [list(indices) for _, indices in groups]
    frequencies = np.array([sum(branches[index].frequency for index in indices) for indices in index_groups])
    node_counts = np.array([len(branches[indices[0]].nodes) + 1 for indices in index_groups])
    weights = frequencies / frequencies.sum() + node_counts / node_counts.sum()
    return [
        _BranchRange(indices[0], branches[indices[0]], weight)
        for indices, weight in zip(index_groups, weights, strict=True)
    ]


def _canonicalize_branch(branch: Branch) -> object:
    """Return a comparable form of `branch` that is independent of its local value names."""
    canonical_values: dict[str, object] = {}
    for tensor in branch.constants:
        canonical_values[tensor.name] = unnamed = copy.deepcopy(tensor)
        unnamed.name = ""
    operations = []
    for index, node in enumerate(branch.nodes):
        operations.append((node.op_type, node.attribute, [canonical_values.get(name, name) for name in node.input]))
        canonical_values |= {name: (index, output_index) for output_index, name in enumerate(node.output)}
    return operations, {slot: canonical_values.get(name, name) for slot, name in branch.slot_values.items()}


def _find_balanced_split(ranges: Sequence[_BranchRange]) -> int:
    cumulative_weights = list(itertools.accumulate(branch_range.weight for branch_range in ranges))
    return min(
        range(1, len(ranges)),
        key=lambda split_index: abs(cumulative_weights[split_index - 1] - cumulative_weights[-1] / 2),
    )


def _populate_body(body: GraphProto, branch: Branch, slot_names: Sequence[str], slots: Slots) -> list[str]:
    """Add `branch` to `body`, and return the value name for each slot. Each must be a distinct node output."""
    body.node.extend(branch.nodes)
    body.initializer.extend(branch.constants)
    unused_outputs, output_names = {name for node in branch.nodes for name in node.output}, []
    for slot in slot_names:
        if (name := branch.slot_values.get(slot)) is None:
            body.initializer.append(slots[slot])
            body.initializer[-1].name = name = f"{body.name}.{slot}.unused"
        if name in unused_outputs:
            unused_outputs.remove(name)
            output_names.append(name)
        else:
            output_names.append(f"{body.name}.{slot}")
            body.node.append(helper.make_node("Identity", [name], output_names[-1:]))
    return output_names


def _create_unshaped_value_info(name: str, dtype: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, None)


def create_empty_tensor(name: str, dtype: int, *widths: int) -> TensorProto:
    return TensorProto(name=name, data_type=dtype, dims=[0, *widths])

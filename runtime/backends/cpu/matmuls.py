"""Matmuls with large weight matrices, which are fastest on a copy that ONNX Runtime has prepacked.

A session prepacks a constant once for every node that uses it. So these matmuls are extracted from the graphs, and
emitted once per stage for all of its graphs.
"""

import copy
import math
from collections.abc import Collection, MutableSequence
from pathlib import Path
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

# A smaller float matrix gains too little: an extracted matmul costs about 20 microseconds per step.
MIN_PREPACK_BYTES = 2**22


class PrepackingPolicy(NamedTuple):
    """Which weight types to prepack. Inputs of DequantizeLinear are always prepacked."""

    floats: bool
    integers: bool = True


class WeightMatMul(NamedTuple):
    """The last node multiplies an input [M, input_width] by a matrix: a weight, or the previous node's output."""

    nodes: tuple[NodeProto, ...]
    weights: tuple[TensorProto, ...]
    input_width: int

    @property
    def is_integer(self) -> bool:
        return self.nodes[-1].op_type == "MatMulInteger"

    @property
    def dtypes(self) -> tuple[int, int]:
        """The element types of its input and output."""
        return (TensorProto.UINT8, TensorProto.INT32) if self.is_integer else (TensorProto.FLOAT, TensorProto.FLOAT)

    @property
    def input_name(self) -> str:
        return self.nodes[-1].input[0]

    @property
    def output_name(self) -> str:
        return self.nodes[-1].output[0]


def relocate_external_data(tensor: TensorProto, file: Path) -> TensorProto:
    """Return a copy of `tensor` whose external data location, if any, is `file` relative to the file system root."""
    relocated = copy.deepcopy(tensor)
    for entry in relocated.external_data:
        if entry.key == "location":
            entry.value = file.relative_to(file.anchor).as_posix()
    return relocated


def find_weight_matmuls(graph: GraphProto, policy: PrepackingPolicy) -> dict[str, WeightMatMul]:
    """Return the matmuls of `graph` to prepack under `policy`, by weight name.

    A matmul with half-precision scales is excluded, since each of its weights is rounded. So is an int8 one with a
    bias, whose purpose is to avoid the prepacked kernel, which quantises its input.

    """
    external_tensors = {tensor.name: tensor for tensor in graph.initializer if tensor.data_location == tensor.EXTERNAL}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    dequantize_nodes, matmuls = dict[str, NodeProto](), dict[str, WeightMatMul]()
    biased_values = {node.input[0] for node in graph.node if node.op_type == "Add"}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[1] in external_tensors:
            dequantize_nodes |= (
                {node.output[0]: node} if external_tensors[node.input[1]].data_type == TensorProto.FLOAT else {}
            )
        elif node.op_type == "MatMul" and (dequantize_node := dequantize_nodes.get(node.input[1])) is not None:
            quantized_values, scales = (external_tensors[name] for name in dequantize_node.input)
            if quantized_values.data_type == TensorProto.INT4 or node.output[0] not in biased_values:
                matmuls[quantized_values.name] = WeightMatMul(
                    (dequantize_node, node), (quantized_values, scales), quantized_values.dims[0]
                )
        elif policy.integers and node.op_type == "MatMulInteger" and node.input[1] in external_tensors:
            quantized_values, *zero_points = (initializers[name] for name in node.input[1:])
            if len(quantized_values.dims) == 2:
                matmuls[quantized_values.name] = WeightMatMul(
                    (node,), (quantized_values, *zero_points), quantized_values.dims[0]
                )
        elif policy.floats and node.op_type == "Gemm" and len(node.input) == 2 and node.input[1] in external_tensors:
            matrix = external_tensors[node.input[1]]
            if matrix.data_type == TensorProto.FLOAT and 4 * math.prod(matrix.dims) >= MIN_PREPACK_BYTES:
                matmuls[matrix.name] = WeightMatMul((node,), (matrix,), matrix.dims[1])
    return matmuls


def find_other_node_inputs(graph: GraphProto, matmuls: Collection[WeightMatMul]) -> set[str]:
    """Return the inputs of all nodes outside `matmuls`. Prepacking such a weight would keep two copies in memory."""
    output_names = {node.output[0] for matmul in matmuls for node in matmul.nodes}
    return {name for node in graph.node if node.output[0] not in output_names for name in node.input}


def remove_matmuls(graph: GraphProto, matmuls: Collection[WeightMatMul]) -> None:
    output_names = {node.output[0] for matmul in matmuls for node in matmul.nodes}
    _remove_items(graph.node, [node.output[0] in output_names for node in graph.node])
    weights = {tensor.name for matmul in matmuls for tensor in matmul.weights if tensor.external_data}
    _remove_items(graph.initializer, [tensor.name in weights for tensor in graph.initializer])


def _remove_items(items: MutableSequence[Any], removal_mask: list[bool]) -> None:
    for index in reversed(range(len(removal_mask))):
        if removal_mask[index]:
            del items[index]

"""Rewrites a half-precision graph in float32 with explicit rounding, so that a CPU reproduces its numerics.

ONNX Runtime's CPU provider cannot load bfloat16, and runs float16 without the roundings between nodes, which hides
overflow. Here each half-precision node output is cast to its declared type and back to float32.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

HALF_PRECISION_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# These operators only copy values that are already rounded.
_DATA_MOVEMENT_OPS = {"Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Transpose", "Where"}
_DATA_MOVEMENT_OPS |= {"ScatterND", "TensorScatter"}


def upcast_to_float32(model: onnx.ModelProto) -> None:
    """Rewrite `model` in place. Its weights must be graph inputs."""
    graph = model.graph
    del graph.value_info[:]  # infer the types from the operators, and ignore the file's annotations
    inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*inferred.value_info, *inferred.output)}

    nodes = []
    for node in graph.node:
        nodes.append(node)
        output_type = types.get(node.output[0])
        if output_type not in HALF_PRECISION_TYPES or node.op_type in _DATA_MOVEMENT_OPS:
            continue
        if node.op_type == "Cast":
            next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT
        output_name = node.output[0]
        node.output[0] = f"{output_name}.unrounded"
        nodes.append(helper.make_node("Cast", [node.output[0]], [f"{output_name}.rounded"], to=output_type))
        nodes.append(helper.make_node("Cast", [f"{output_name}.rounded"], [output_name], to=TensorProto.FLOAT))
    graph.ClearField("node")
    graph.node.extend(nodes)

    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in HALF_PRECISION_TYPES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        if tensor.data_type in HALF_PRECISION_TYPES:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name)
            )

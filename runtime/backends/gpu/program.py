"""Prepares a graph for a GPU: it serves any layer of its kind, and reports whether its results are finite."""

import functools

import onnx
from onnx import TensorProto, helper

from ...format.stage_files import StageFiles
from ...format.stages import Graph
from ..binding import weights_to_inputs

FINITE_CHECK_OUTPUT = "checksum"
"""The added output: for each batch row, the float32 sum of all values that the step wrote."""
_UPDATES_INPUT_INDEX = {"TensorScatter": 1, "ScatterND": 2}  # the index of the input with the new cache rows


def build_device_model(files: StageFiles, graph: Graph) -> onnx.ModelProto:
    """Load `graph` with its weights as inputs, so that all graphs share one copy.

    Ternary weights remain initializers, since only constants get int4 kernels.
    """
    model = files.load_onnx_model(graph)
    weights_to_inputs(model.graph, lambda tensor: tensor.data_type != TensorProto.INT4)
    for tensor in model.graph.initializer:
        if tensor.external_data:
            tensor.CopyFrom(
                helper.make_tensor(
                    tensor.name, tensor.data_type, tensor.dims, files.get_weight_bytes(tensor).tobytes(), True
                )
            )
    if files.stage.has_token_inputs:
        _add_finite_check_output(model.graph, graph)
    return model


def has_embedded_weights(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == TensorProto.INT4 for tensor in model.graph.initializer)


def _add_finite_check_output(body: onnx.GraphProto, graph: Graph) -> None:
    """NaN or infinity in a valid token propagates to the output or the state, so this checks the inputs too."""
    float_outputs = [value for value in graph.outputs if value.role in ("token", "carried") and "float" in value.dtype]
    written_names = [value.name for value in float_outputs]
    written_names += [
        node.input[_UPDATES_INPUT_INDEX[node.op_type]] for node in body.node if node.op_type in _UPDATES_INPUT_INDEX
    ]
    batch_size = float_outputs[0].shape[0]

    def add_node(operator: str, *inputs: str, **attributes: int) -> str:
        name = f"{FINITE_CHECK_OUTPUT}/{operator}_{len(body.node)}"
        body.node.append(helper.make_node(operator, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def add_constant(name: str, *values: int) -> str:
        body.initializer.append(
            helper.make_tensor(f"{FINITE_CHECK_OUTPUT}/{name}", TensorProto.INT64, [len(values)], values)
        )
        return body.initializer[-1].name

    # Each tensor is summed separately: TensorRT-RTX 1.7's builder crashes on some graphs that concatenate them.
    flat_shape, axes = add_constant("rows", batch_size, -1), add_constant("axes", 1)
    float32_values = (
        add_node("Reshape", add_node("Cast", name, to=TensorProto.FLOAT), flat_shape) for name in written_names
    )
    functools.reduce(
        functools.partial(add_node, "Add"), [add_node("ReduceSum", x, axes, keepdims=0) for x in float32_values]
    )
    body.node[-1].output[0] = FINITE_CHECK_OUTPUT
    body.output.append(helper.make_tensor_value_info(FINITE_CHECK_OUTPUT, TensorProto.FLOAT, [batch_size]))

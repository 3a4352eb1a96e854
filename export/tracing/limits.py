"""Checks the graph constraints of TensorRT and ONNX Runtime's CUDA provider that a build alone would not report."""

import math

import onnx
from onnx import TensorProto

from ...runtime.errors import InputError

MAX_ELEMENTS = 2**31 - 1
MAX_TOP_K = 3840

_FP32_FP16_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16}
_FLOAT_TYPES = _FP32_FP16_TYPES | {TensorProto.BFLOAT16}
_NUMERIC_TYPES = _FLOAT_TYPES | {TensorProto.INT64}
_NUMERIC_TYPES_WITHOUT_BF16 = _FP32_FP16_TYPES | {TensorProto.INT64}
_ALL_TYPES = _NUMERIC_TYPES | {TensorProto.BOOL, TensorProto.INT32}
# The operators that both support, with the types that the CUDA provider has kernels for.
KERNELS = {
    operator: types
    for operators, types in (
        ("Concat Expand Gather Identity Reshape Slice Split Transpose", _ALL_TYPES),
        ("ScatterElements ScatterND TensorScatter", _ALL_TYPES),
        ("Abs Add Div Max Min Mul Neg Pow ReduceSum Sub TopK Where", _NUMERIC_TYPES),
        ("Cos Gemm MatMul Relu RMSNormalization RotaryEmbedding Sin Softmax", _FLOAT_TYPES),
        ("Greater GreaterOrEqual Less LessOrEqual Range ReduceMax", _NUMERIC_TYPES_WITHOUT_BF16),
        ("Ceil DequantizeLinear Exp Floor Log ReduceMean Round Sigmoid Sqrt", _FP32_FP16_TYPES),
        ("Cast", _ALL_TYPES | {TensorProto.UINT8}),
        ("And", {TensorProto.BOOL}),
    )
    for operator in operators.split()
}
# A graph with integer matmuls is CPU-only. Its shapes must still be static.
_CPU_KERNELS = {operator: types | {TensorProto.UINT8, TensorProto.INT8} for operator, types in KERNELS.items()}
_CPU_KERNELS |= {"MatMulInteger": {TensorProto.UINT8}, "QuantizeLinear": {TensorProto.FLOAT}}
_TYPED_BY_SECOND_INPUT = {"Where", "DequantizeLinear"}
# Index of an operator's first shape-determining input. Non-constant ones would need profiles, and prevent CUDA graphs.
_FIRST_CONSTANT_INPUT = {"Expand": 1, "Range": 0, "Reshape": 1, "Slice": 1, "Split": 1, "TopK": 1}


def check_volume(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"{name} would have shape {list(shape)}, but TensorRT requires fewer than 2^31 elements in a tensor: "
            "lower --max-context, --batch-size or --chunk-size"
        )


def check_limits(model: onnx.ModelProto, cpu_only: bool = False) -> None:
    """Raise InputError, naming the node, at the first constraint that `model` violates."""
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    kernels = _CPU_KERNELS if cpu_only else KERNELS
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {name: tensor.data_type for name, tensor in constants.items()}
    for node in graph.node:
        if node.domain or node.op_type not in kernels:
            raise InputError(f"{node.name}: {node.op_type} is not among the operators known to run on GPUs")
        if any(
            name not in constants for name in node.input[_FIRST_CONSTANT_INPUT.get(node.op_type, len(node.input)) :]
        ):
            raise InputError(f"{node.name}: the shape of {node.op_type}'s result is known only at run time")
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            raise InputError(f"{value.name} has no fixed shape")
        check_volume(value.name, tuple(dim.dim_value for dim in tensor.shape.dim))
        types[value.name] = tensor.elem_type

    inputs, outputs = ({value.name: value for value in values} for values in (graph.input, graph.output))
    for node in graph.node:
        dtype = types[node.input[node.op_type in _TYPED_BY_SECOND_INPUT]]
        if dtype not in kernels[node.op_type]:
            dtype_name = TensorProto.DataType.Name(dtype).lower()
            raise InputError(f"{node.name}: ONNX Runtime's CUDA provider has no {node.op_type} for {dtype_name}")
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "TopK":
            k = onnx.numpy_helper.to_array(constants[node.input[1]]).item()
            if k > MAX_TOP_K and not cpu_only:
                raise InputError(f"{node.name}: top-k is {k}, but TensorRT supports at most {MAX_TOP_K}")
            if not attributes.get("sorted", 1):
                raise InputError(f"{node.name}: TensorRT's TopK must be sorted")
        if attributes.get("reduction", b"none") != b"none":
            raise InputError(f"{node.name}: TensorRT does not support a scatter with a reduction")
        if node.op_type == "TensorScatter":
            cache = inputs.get(node.input[0])
            if cache is None or len(cache.type.tensor_type.shape.dim) != 4 or node.output[0] not in outputs:
                raise InputError(f"{node.name}: TensorRT updates only a 4-D cache, from an input to an output")

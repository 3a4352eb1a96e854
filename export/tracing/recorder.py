"""Records the nodes of one ONNX graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...graphs.parts.symbolic import SymbolicSize, is_symbolic
from ...runtime.format.stages import Array

IR_VERSIONS = {24: 11, 18: 9}  # by opset
IR_VERSION_OF_E8M0 = 12
FUNCTION_CALL_KEY = "function_call"  # in a node's `meta`: None, or a function's name and a number for its call


class Recorder:
    """Names each node after `scope`, the path of the running module, for error messages and profiles."""

    resolve_size: Callable[[SymbolicSize], ir.Value]
    """Set by a tracer with symbolic sizes. Returns a size as an int64 value of shape [1]."""

    def __init__(self, name: str, opset: int) -> None:
        self.scope, self.opset = "", opset
        self.graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": opset})
        self.uses_tensor_scatter = opset >= 24
        self.keeps_sizes_on_host = False
        self._node_count = 0
        self._function_call: tuple[str, int] | None = None
        self._constants: dict[object, ir.Value] = {}

    @contextmanager
    def record_function_call(self, name: str) -> Iterator[None]:
        if self._function_call:
            raise NotImplementedError(f"the ONNX function {name} is nested in {self._function_call[0]}")
        self._function_call = name, self._node_count
        yield
        self._function_call = None

    def add_node(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.add_multi_output_node(operator, inputs, 1, **attributes)[0]

    def add_custom_node(
        self, domain: str, operator: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Add a node whose `operator` belongs to the custom `domain`."""
        (result,) = self.add_multi_output_node(operator, inputs, 1, **attributes)
        self.graph[-1].domain, self.graph.opset_imports[domain] = domain, 1
        return result

    def add_multi_output_node(
        self, operator: str, inputs: Sequence[ir.Value | None], output_count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        self._node_count += 1
        name = f"{self.scope}/{operator}_{self._node_count}".lstrip("/")
        outputs = [ir.Value(name=f"{name}:{index}") for index in range(output_count)]
        self.graph.append(ir.node(operator, inputs, attributes, outputs=outputs, name=name))
        self.graph[-1].meta[FUNCTION_CALL_KEY] = self._function_call
        return outputs

    def add_constant(self, values: Array) -> ir.Value:
        if (key := (values.dtype, values.shape, values.tobytes())) not in self._constants:
            self._constants[key] = self.add_initializer(ir.Tensor(values, name=f"constant_{len(self._constants)}"))
        return self._constants[key]

    def add_initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=tensor.name, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_int64(self, values: int | Sequence[int]) -> ir.Value:
        """Return `values` as an int64 scalar or vector, which is a constant unless it has a symbolic size."""
        if isinstance(values, SymbolicSize):
            return self.add_node("Squeeze", self.resolve_size(values))
        if isinstance(values, int) or not any(map(is_symbolic, values)):
            return self.add_constant(np.array(values, np.int64))
        parts = [self.resolve_size(x) if isinstance(x, SymbolicSize) else self.add_int64([x]) for x in values]
        return self.add_node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def add_size_operand(self, size: SymbolicSize) -> ir.Value:
        """Return `size` as a scalar for arithmetic with tensors.

        A GPU provider computes sizes on the host, and a copy from there prevents CUDA graphs. Range needs no copy.
        """
        if not self.keeps_sizes_on_host:
            return self.add_int64(size)
        return self.add_node("Squeeze", self.add_node("Range", *map(self.add_int64, (size, size + 1, 1))))

    def add_range(self, count: int) -> ir.Value:
        return self.add_node("Range", *map(self.add_int64, (0, count, 1)))

    def add_reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshape infers one symbolic size: the only one, or the one that no operand has."""
        source, producer = value, value.producer()
        if (
            producer is not None
            and producer.op_type == "Reshape"
            and producer.meta[FUNCTION_CALL_KEY] == self._function_call
        ):
            source = producer.inputs[0] or value
        symbolic_sizes = {axis: size for axis, size in enumerate(shape) if isinstance(size, SymbolicSize)}
        inferred_axes = [
            axis for axis, size in symbolic_sizes.items() if len(symbolic_sizes) == 1 or size.operator_name == "Unknown"
        ]
        shape = [-1 if axis in inferred_axes[:1] else size for axis, size in enumerate(shape)]
        return self.add_node("Reshape", source, self.add_int64(shape), **({} if all(shape) else {"allowzero": 1}))

    def create_model(self, results: Mapping[str, tuple[ir.Value, ir.DataType, Sequence[int]]]) -> ir.Model:
        """Return the model with the outputs `results`, without common subexpressions or unused nodes."""
        for name, (value, dtype, shape) in results.items():
            output = self.add_node("Identity", value) if value.producer() is None or value.is_graph_output() else value
            output.name, output.dtype, output.shape = name, dtype, ir.Shape(shape)
            self.graph.outputs.append(output)
        has_e8m0 = any(value.dtype == ir.DataType.FLOAT8E8M0 for value in self.graph.inputs)
        version = IR_VERSION_OF_E8M0 if has_e8m0 else IR_VERSIONS[self.opset]
        model = ir.Model(self.graph, ir_version=version, producer_name="csaport")
        passes.RemoveUnusedNodesPass()(model)
        passes.CommonSubexpressionEliminationPass()(model)
        return model

"""The model-local functions of model.onnx: one for each kind of stage, and one for each `onnx_function` within."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx.parser
import onnx_ir as ir
from onnx_ir.passes import common as passes

from .recorder import FUNCTION_CALL_KEY

DOMAIN = "csaport"


class StageFunction(NamedTuple):
    """A function's `name` in the library, and the names of its inputs and outputs, in order."""

    name: str
    input_names: list[str]
    output_names: list[str]


class FunctionLibrary:
    """Stores equal functions once. A different function with an existing name gets a numeric suffix."""

    def __init__(self, opset: int) -> None:
        self.functions: list[ir.Function] = []
        self.opset_imports = {"": opset, DOMAIN: 1}
        self._names_by_content: dict[bytes, str] = {}

    def add_text(self, text: str) -> StageFunction:
        """Add a function in ONNX's text syntax, without its header."""
        imports = ", ".join(f'"{domain}": {version}' for domain, version in self.opset_imports.items())
        parsed = onnx.parser.parse_function(f'<domain: "{DOMAIN}", opset_import: [{imports}]> {text}')
        return StageFunction(
            self._add_function(ir.serde.deserialize_function(parsed)), list(parsed.input), list(parsed.output)
        )

    def add_stage(self, name: str, graph: ir.Graph) -> StageFunction:
        """Add a traced `graph`, after moving the nodes of each recorded function call into a function."""
        self.opset_imports |= graph.opset_imports
        passes.RemoveUnusedNodesPass()(ir.Model(graph, ir_version=10))
        calls = itertools.groupby(graph, lambda node: node.meta.get(FUNCTION_CALL_KEY))
        for function_name, nodes in [(call[0], list(nodes)) for call, nodes in calls if call]:
            members = set(nodes)
            outputs = [x for node in nodes for x in node.outputs if any(use.node not in members for use in x.uses())]
            function_name, inputs = self._extract_function(function_name, nodes, outputs)
            call_node = ir.node(function_name, inputs, domain=DOMAIN, num_outputs=len(outputs))
            graph.insert_after(nodes[-1], call_node)
            ir.convenience.replace_all_uses_with(outputs, call_node.outputs)
            graph.remove(nodes)
        name, inputs = self._extract_function(name, list(graph), graph.outputs)
        return StageFunction(name, [str(value.name) for value in inputs], [str(value.name) for value in graph.outputs])

    def _extract_function(
        self, name: str, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]
    ) -> tuple[str, list[ir.Value]]:
        """Add a copy of `nodes`, with each distinct computation once. Return its name, and the values that it reads."""
        body = ir.Graph([], [], nodes=[], name=name, opset_imports=dict(self.opset_imports))
        copies, inputs, results = dict[ir.Value, ir.Value](), list[ir.Value](), dict[object, Sequence[ir.Value]]()

        def append_node(template: ir.Node, operands: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
            values = [
                ir.Value(name=f"{template.op_type}_{len(body)}_{index}") for index in range(len(template.outputs))
            ]
            body.append(
                ir.Node(template.domain, template.op_type, operands, template.attributes.values(), outputs=values)
            )
            return values

        def copy_operand(value: ir.Value) -> ir.Value:
            if value not in copies and (tensor := value.const_value) is not None:
                constant = ir.node("Constant", [], {"value": ir.Tensor(tensor.numpy(), tensor.dtype)})
                (copies[value],) = append_node(constant, [])
            elif value not in copies:
                copies[value] = ir.Value(name=value.name if value.is_graph_input() else f"input_{len(inputs)}")
                body.inputs.append(copies[value])
                inputs.append(value)
            return copies[value]

        for node in nodes:
            operands = tuple(value and copy_operand(value) for value in node.inputs)
            key = node.op_type, operands, repr(node.attributes)
            if key not in results or not set(node.outputs).isdisjoint(outputs):  # each output needs its own node
                results[key] = append_node(node, operands)
            copies.update(zip(node.outputs, results[key], strict=True))
        for value in outputs:
            body.outputs.append(copies[value])
            copies[value].name = value.name if value.is_graph_output() else copies[value].name
        return self._add_function(ir.Function(DOMAIN, name, graph=body, attributes=[])), inputs

    def _add_function(self, function: ir.Function) -> str:
        content = ir.serde.serialize_function(function).SerializeToString()
        if content not in self._names_by_content:
            if count := sum(other.name.partition("_")[0] == function.name for other in self.functions):
                function.name = f"{function.name}_{count + 1}"
            self._names_by_content[content] = function.name
            self.functions.append(function)
        return self._names_by_content[content]

"""Builds a graph of function calls, in which each stage is a function traced with symbolic sizes."""

import functools
from collections.abc import Mapping

import onnx_ir as ir

from ...graphs import Block
from ...graphs.parts.symbolic import fused_function_names
from ...runtime.format.options import MAX_CONTEXT
from ...runtime.format.stages import DTYPES, Stage
from ..tracing.functions import DOMAIN, FunctionLibrary, StageFunction
from ..tracing.lowering.fused import FUSED_FUNCTION_NAMES, MICROSOFT_DOMAIN
from ..tracing.recorder import IR_VERSIONS
from ..tracing.symbolic_tracer import trace_function
from ..tracing.tensors import ONNX_TYPES
from ..tracing.weights_file import compute_weight_layout
from . import dispatch

Values = Mapping[str, ir.Value]
# The standard bodies read these buffers as bytes.
_FUSED_TYPES, _FUSED_EXPERT_TYPES = {"fp8": ir.DataType.FLOAT8E4M3FN}, {"exponents": ir.DataType.FLOAT8E8M0}


class StageLibrary:
    """The functions of an export. `blocks` has the block of each stage, by its kind and layer.

    With `fuses_operators`, the functions use ONNX Runtime's operators for CUDA.
    """

    def __init__(self, blocks: Mapping[tuple[str, int], Block], opset: int, fuses_operators: bool = False) -> None:
        self.fuses_operators = fuses_operators
        self._blocks, self.library, self.opset = blocks, FunctionLibrary(opset), opset
        self.library.opset_imports |= {MICROSOFT_DOMAIN: 1} if fuses_operators else {}
        self.add_text = functools.cache(self.library.add_text)
        self._traced_functions: dict[object, StageFunction] = {}

    def trace_stage(self, stage: Stage) -> StageFunction:
        block = self._blocks[stage.kind, stage.layer]
        if (key := (type(block), block.config, block.settings.stored_formats)) not in self._traced_functions:
            name = {"experts": "QmoeExperts" if stage.uses_qmoe else "Expert"}.get(stage.kind, stage.kind.title())
            name = name.replace("_", "") + "Attention" * stage.is_attention
            # RoPE's range reduction depends on max_context, and these functions have no capacity.
            block, shares_sizes = (
                block.with_settings(max_context=MAX_CONTEXT),
                self.fuses_operators and stage.kind not in ("head", "experts"),
            )
            is_fused = self.fuses_operators and not stage.records  # only FP4 experts are fused, and not traced
            with fused_function_names.set(FUSED_FUNCTION_NAMES if is_fused else frozenset()):
                self._traced_functions[key] = trace_function(block, name, self.library, shares_sizes)
        return self._traced_functions[key]

    def create_weights(self, stage: Stage, location: str, name_prefix: str = "") -> dict[str, ir.Value]:
        """Return the stage's weights, as external data in the file at the relative path `location`."""
        block, weights = self._blocks[stage.kind, stage.layer], {}
        stack_size = [len(stage.records.digests)] if stage.records and not stage.uses_qmoe else []
        fused_types = (_FUSED_EXPERT_TYPES if stage.records else _FUSED_TYPES) if self.fuses_operators else {}
        for key, byte_range in compute_weight_layout(block, *stack_size).items():
            buffer, name = block.get_buffer(key), name_prefix + key
            shape = ir.Shape([*stack_size, *buffer.shape])
            dtype = fused_types.get(key.rpartition(".")[2])
            tensor = ir.ExternalTensor(location, *byte_range, dtype or ONNX_TYPES[buffer.dtype], shape=shape, name=name)
            weights[key] = ir.Value(name=name, const_value=tensor)
        return weights


class GraphBuilder:
    """Any function may take the `step_values` by name."""

    def __init__(self, stage_library: StageLibrary, name: str) -> None:
        self._stage_library, self.graph = stage_library, ir.Graph([], [], nodes=[], name=name)
        self.step_values: dict[str, ir.Value] = {}

    def add_input(self, name: str, dtype: str, shape: list[int | str]) -> ir.Value:
        self.graph.inputs.append(value := ir.val(name, get_onnx_type(dtype), shape))
        return value

    def add_step_inputs(self) -> None:
        self.step_values |= {name: self.add_input(name, "int64", ["batch"]) for name in ("positions", "lengths")}

    def add_state_inputs(self, stage: Stage, name_prefix: str = "") -> dict[str, ir.Value]:
        inputs = {}
        for pair in stage.graphs[0].state:
            port = stage.graphs[0].get_port(pair.input)
            shape: list[int | str] = ["batch", *port.shape[1:]]
            if pair.stride:
                shape[2] = f"cache_rows_{pair.stride}"
            inputs[pair.input] = self.add_input(name_prefix + pair.input, port.dtype, shape)
        return inputs

    def add_output(self, value: ir.Value, name: str, dtype: ir.DataType | None, shape: ir.Shape | None) -> None:
        assert dtype
        value.name, value.dtype, value.shape = name, dtype, shape
        self.graph.outputs.append(value)

    def add_call(self, function: StageFunction | str, name: str, inputs: Values) -> dict[str, ir.Value]:
        """Append a call of `function`, which may be ONNX text. Return its outputs by name."""
        if isinstance(function, str):
            function = self._stage_library.add_text(function)
        if "context" in function.input_names and "context" not in self.step_values:
            self.step_values |= self.add_call(dispatch.LONGEST_CONTEXT, "longest", {})
        operands = [{**self.step_values, **inputs}[port] for port in function.input_names]
        for operand in operands:
            if operand.const_value is not None:
                self.graph.register_initializer(operand)
        outputs = {port: ir.Value(name=f"{name}.{port}") for port in function.output_names}
        self.graph.append(ir.node(function.name, operands, domain=DOMAIN, outputs=list(outputs.values()), name=name))
        return outputs

    def create_model(self) -> ir.Model:
        """The model has copies of the library's functions, which a pass may change."""
        library = self._stage_library.library
        self.graph.opset_imports.update(library.opset_imports)
        functions, version = [x.clone() for x in library.functions], IR_VERSIONS[self._stage_library.opset]
        return ir.Model(self.graph, ir_version=version, producer_name="csaport", functions=functions)


def get_onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.from_numpy(DTYPES[dtype])

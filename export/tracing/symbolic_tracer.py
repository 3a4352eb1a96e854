"""Traces a block with symbolic batch, token and cache sizes, into an ONNX function whose weights are inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs import Block
from ...graphs.parts.symbolic import Samples, SymbolicSize, create_size, function_scope, get_samples, is_symbolic
from .functions import FunctionLibrary, StageFunction
from .lowering import Call
from .tensors import ONNX_TYPES
from .tracer import Tracer, create_meta_tensor, infer_results, iter_tensors, map_leaves

# Any expression of these primes is unlikely to have the samples of another.
BATCH_SAMPLES, TOKEN_SAMPLES = (101, 211), (100_003, 170_003)
CONTEXT_SAMPLES, CACHE_ROW_SAMPLES = (3_000_017, 5_000_011), (7_000_003, 9_000_011)
SELECTION_SAMPLES = (50_021, 90_001)


def trace_function(block: Block, name: str, library: FunctionLibrary, shares_sizes: bool = False) -> StageFunction:
    """Add `block` to `library`. On a CPU, a block with a cache also takes `context` [1], the end of the longest
    sequence, and reads no rows past it. On a GPU it reads all cache rows, so that no shape depends on device data.

    With `shares_sizes`, it takes `batch_size` and `token_count` [1] instead of reading them from its own tensors. A
    runtime can then compute the positions and masks once for all layers.
    """
    tracer = SymbolicTracer(name, block.settings.opset)
    is_for_cpu = block.settings.tune == "cpu"
    # Without I/O binding, ONNX Runtime's TensorScatter logs a warning at every step. ScatterND is as fast on a CPU.
    tracer.graph.uses_tensor_scatter &= not is_for_cpu
    tracer.graph.keeps_sizes_on_host = not is_for_cpu
    batch, tokens = create_size(BATCH_SAMPLES, "Input"), create_size(TOKEN_SAMPLES, "Input")
    if shares_sizes:
        sizes = tracer.add_size_input("batch_size", BATCH_SAMPLES), tracer.add_size_input("token_count", TOKEN_SAMPLES)
        tracer.shared_sizes = {get_samples(size): size for size in (*sizes, sizes[0] * sizes[1])}
    inputs, context = {}, None
    for port in (*block.get_input_ports(1), *block.state()):
        shape = [batch, *port.shape[1:]]
        if port.role == "token":
            shape[1] = tokens
            if port.dtype == torch.int64 and len(shape) == 3:  # an earlier layer's selection, which follows the context
                shape[2] = create_size(SELECTION_SAMPLES, "Input")
        elif port.stride:
            shape[2] = create_size(CACHE_ROW_SAMPLES, "Input")
        inputs[port.name] = tracer.add_input(port.name, shape, port.dtype)
        if port.stride and context is None:
            context = tracer.add_size_input("context", CONTEXT_SAMPLES) if is_for_cpu else shape[2] * port.stride
    for key, buffer in block.named_buffers():
        tracer.add_weight(key, buffer, None)
    with function_scope.set(tracer.enter_function), tracer:
        outputs = block(context=context, **inputs)
    return library.add_stage(name, tracer.finish_graph(outputs))


class SymbolicTracer(Tracer):
    """A meta tensor has the first sample of each size, and `_second_shapes` has the second."""

    def __init__(self, name: str, opset: int) -> None:
        super().__init__(name, opset)
        self.graph.resolve_size = self._resolve_size
        self._second_shapes: dict[int, Sequence[int]] = {}  # by tensor id
        self._input_sizes: dict[Samples, int] = {}
        self.shared_sizes: dict[Samples, int] = {}
        self._begin_scope()

    def _begin_scope(self) -> None:
        """Each function computes the sizes that it needs from its own tensors."""
        self._size_values: dict[Samples, ir.Value] = {}
        self._known_sizes: dict[Samples, int] = {}

    @contextmanager
    def enter_function(self, name: str) -> Iterator[None]:
        outer_scope = self._size_values, self._known_sizes
        self._begin_scope()
        with self.graph.record_function_call(name):
            yield
        self._size_values, self._known_sizes = outer_scope

    def add_input(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.graph.graph.inputs.append(value := ir.val(name, ONNX_TYPES[dtype]))
        tensor = self._bind_result([get_samples(size) for size in shape], dtype, value)
        self._input_sizes = self._find_sizes(tensor) | self._input_sizes
        return tensor

    def add_size_input(self, name: str, samples: Samples) -> int:
        self.graph.graph.inputs.append(value := ir.val(name, ir.DataType.INT64, [1]))
        return create_size(samples, "Value", value)

    def _bind_result(self, shape: Sequence[Samples], dtype: torch.dtype, value: ir.Value) -> Tensor:
        tensor = self._bind_value(create_meta_tensor([first for first, _ in shape], dtype), value)
        self._second_shapes[id(tensor)] = [second for _, second in shape]
        return tensor

    def finish_graph(self, outputs: dict[str, Tensor]) -> ir.Graph:
        for name, tensor in outputs.items():
            self.graph.graph.outputs.append(output := self.graph.add_node("Identity", self._get_value(tensor)))
            output.name = name
        return self.graph.graph

    def _get_shape_samples(self, tensor: Tensor) -> list[Samples]:
        return list(zip(tensor.shape, self._second_shapes.get(id(tensor), tensor.shape), strict=True))

    def _get_shape(self, tensor: Tensor) -> tuple[int, ...]:
        """A size of a result that has no value yet is "Unknown", unless an operand of this scope has it too."""
        value = self._values[id(tensor)][0] if id(tensor) in self._values else None
        return tuple(
            self._known_sizes.get(samples) or create_size(samples, "Shape" if value else "Unknown", value, axis)
            for axis, samples in enumerate(self._get_shape_samples(tensor))
        )

    def _find_sizes(self, tensor: Tensor) -> dict[Samples, int]:
        return {get_samples(size): size for size in self._get_shape(tensor) if is_symbolic(size)}

    def _resolve_size(self, size: SymbolicSize) -> ir.Value:
        """Return an int64 value of shape [1]."""
        if size.samples not in self._size_values:
            fallback = self._input_sizes.get(size.samples, size)
            source = self._find_shared_size(size) or self._known_sizes.get(size.samples, fallback)
            self._size_values[size.samples] = self._emit_size(source)
        return self._size_values[size.samples]

    def _find_shared_size(self, size: SymbolicSize) -> int | None:
        """Return `size` in terms of the shared sizes where possible, and not as the shape of a tensor."""
        if not self.shared_sizes or size.samples in self.shared_sizes:
            return self.shared_sizes.get(size.samples)
        factor, remainder = divmod(size.samples[1] - size.samples[0], TOKEN_SAMPLES[1] - TOKEN_SAMPLES[0])
        if not remainder and (offset := size.samples[0] - factor * TOKEN_SAMPLES[0]) >= -factor:
            token_count = self.shared_sizes[TOKEN_SAMPLES]
            product = token_count * factor if factor > 1 else token_count
            return product + offset if offset else product
        return size if size.operator_name not in ("Input", "Shape", "Unknown") else None

    def _emit_size(self, size: Any) -> ir.Value:
        match size.operator_name, size.operands:
            case "Value", (value,):
                return value
            case "Shape", (value, axis):
                return self.graph.add_node("Shape", value, start=axis, end=axis + 1)
            case "Unknown", _:
                raise NotImplementedError("a symbolic size of this result is not the size of any operand or argument")
        return self.graph.add_node(size.operator_name, *(self.graph.add_int64([operand]) for operand in size.operands))

    def _query_metadata(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        shape = self._get_shape(args[0])
        if name == "shape":
            return shape
        if any(map(is_symbolic, {"__len__": shape[:1], "size": shape, "numel": shape}.get(name, ()))):
            raise NotImplementedError(f"{name} would lose a symbolic size: read it from the tensor's shape")
        return function(*args)

    def _is_constant(self, arguments: Sequence[Any]) -> bool:
        sizes: list[bool] = []
        map_leaves(arguments, lambda leaf: sizes.append(isinstance(leaf, SymbolicSize)))
        return super()._is_constant(arguments) and not any(sizes)

    def _create_call(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, bool]:
        for tensor in iter_tensors([*args, *kwargs.values()]):
            self._known_sizes = self._find_sizes(tensor) | self._known_sizes
        (is_tuple, first), (_, second) = (
            infer_results(function, *self._substitute_sample([args, kwargs], index)) for index in range(2)
        )
        results = [create_meta_tensor(shape, dtype) for shape, dtype in first]
        self._second_shapes |= {id(result): shape for result, (shape, _) in zip(results, second, strict=True)}
        return Call(name, self.graph, self._get_value, results, self._get_shape), is_tuple

    def _substitute_sample(self, arguments: Any, index: int) -> Any:
        def substitute(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return create_meta_tensor([samples[index] for samples in self._get_shape_samples(leaf)], leaf.dtype)
            return leaf.samples[index] if isinstance(leaf, SymbolicSize) else leaf

        return map_leaves(arguments, substitute)

"""Converts a block's step into an ONNX graph, by running it on meta tensors and recording each call.

No weight is read, so a graph takes a fraction of a second, which makes many graphs per layer affordable.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...graphs import Block
from .lowering import RULES, Call, lower_call
from .recorder import Recorder
from .tensors import ONNX_TYPES, to_numpy
from .weights_file import WEIGHTS_FILE_NAME, ByteRange

MAX_CONSTANT_RANGE_LENGTH = 1024
_METADATA_QUERIES = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "is_meta",
    "dim",
    "numel",
    "size",
    "is_floating_point",
    "__len__",
}
_IN_PLACE_FUNCTIONS = {"write_rows"}


def trace_block(
    block: Block, byte_ranges: Mapping[str, ByteRange], name: str, token_count: int, context: int
) -> ir.Model:
    tracer = Tracer(name, block.settings.opset)
    inputs = {port.name: tracer.add_input(*port[:3]) for port in (*block.get_input_ports(token_count), *block.state())}
    for key, buffer in block.named_buffers():
        tracer.add_weight(key, buffer, None if block.weights_are_inputs else byte_ranges[key])
    with ExitStack() as hooks:
        for path, module in block.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(tracer.create_scope_hook(path)))
            hooks.enter_context(module.register_forward_hook(tracer.exit_scope))
        with tracer:
            outputs = block(context=context, **inputs)
    return tracer.finish_model(outputs)


class Tracer(TorchFunctionMode):
    """Meta tensors represent the graph's values. Other tensors are constants, and are evaluated eagerly."""

    def __init__(self, name: str, opset: int) -> None:
        super().__init__()
        self.graph = Recorder(name, opset)
        self._values: dict[int, tuple[ir.Value, Tensor]] = {}  # holding the tensor keeps its id from being reused
        self._scopes: list[str] = []

    def add_input(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.graph.graph.inputs.append(value := ir.val(name, ONNX_TYPES[dtype], shape))
        return self._bind_value(create_meta_tensor(shape, dtype), value)

    def add_weight(self, name: str, buffer: Tensor, byte_range: ByteRange | None) -> None:
        """Bind `buffer` to an external initializer at `byte_range`, or to a graph input if `byte_range` is None."""
        if byte_range is None:
            self._bind_value(buffer, self._get_value(self.add_input(name, buffer.shape, buffer.dtype)))
            return
        external_tensor = ir.ExternalTensor(
            WEIGHTS_FILE_NAME, *byte_range, ONNX_TYPES[buffer.dtype], shape=ir.Shape(buffer.shape), name=name
        )
        self._bind_value(buffer, self.graph.add_initializer(external_tensor))

    def finish_model(self, outputs: Mapping[str, Tensor]) -> ir.Model:
        return self.graph.create_model(
            {name: (self._get_value(x), ONNX_TYPES[x.dtype], x.shape) for name, x in outputs.items()}
        )

    def _bind_value(self, tensor: Tensor, value: ir.Value) -> Tensor:
        self._values[id(tensor)] = value, tensor
        return tensor

    def _get_value(self, tensor: Tensor) -> ir.Value:
        return self._values[id(tensor)][0] if tensor.is_meta else self.graph.add_constant(to_numpy(tensor))

    def create_scope_hook(self, path: str) -> Callable[..., None]:
        def enter_scope(*_: object) -> None:
            self._scopes.append(self.graph.scope)
            self.graph.scope = path

        return enter_scope

    def exit_scope(self, *_: object) -> None:
        self.graph.scope = self._scopes.pop()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Reading an attribute, such as `x.mT`, arrives as its descriptor's `__get__`.
        name, kwargs = (func.__self__ if func.__name__ == "__get__" else func).__name__, kwargs or {}  # type: ignore[attr-defined]
        if name in _METADATA_QUERIES:
            return self._query_metadata(name, partial(func, **kwargs), args)
        # Large constants are computed at run time, so that they are not stored in the file.
        is_large = name == "expand" or (
            name == "arange" and len(args) == 1 and int(args[0]) > MAX_CONSTANT_RANGE_LENGTH
        )
        if not is_large and self._is_constant([*args, *kwargs.values()]):
            return func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
        if name not in RULES:
            raise NotImplementedError(f"{name} has no ONNX form: add a rule for it in export/tracing/lowering")
        if func is Tensor.where:  # the method takes its condition second
            func, args = torch.where, (*args[1:2], args[0], *args[2:])
        call, is_tuple = self._create_call(name, func, args, kwargs)
        values = lower_call(call, args, kwargs)
        for result, value in zip(call.results, values, strict=True):
            self._bind_value(result, value)
        if name in _IN_PLACE_FUNCTIONS:
            self._bind_value(args[0], values[0])
        return tuple(call.results) if is_tuple else call.result

    def _query_metadata(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return function(*args)

    def _is_constant(self, arguments: Sequence[Any]) -> bool:
        return not any(tensor.is_meta for tensor in iter_tensors(arguments))

    def _create_call(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, bool]:
        """Also return whether `function` returns a tuple."""
        is_tuple, result_types = infer_results(function, args, kwargs)
        return Call(name, self.graph, self._get_value, [create_meta_tensor(*x) for x in result_types]), is_tuple


_ResultTypes = tuple[bool, list[tuple[torch.Size, torch.dtype]]]
_result_type_cache: dict[tuple[object, str], _ResultTypes] = {}


def infer_results(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> _ResultTypes:
    """Return whether a call returns a tuple, and its results' shapes and dtypes. The answer is cached, since PyTorch's
    inference is slow and tiles repeat the same calls."""
    key = func, repr(map_leaves([args, kwargs], lambda x: (x.shape, x.dtype) if isinstance(x, Tensor) else x))
    if key not in _result_type_cache:
        args, kwargs = map_leaves(
            [args, kwargs], lambda x: create_meta_tensor(x.shape, x.dtype) if isinstance(x, Tensor) else x
        )
        result = func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)
        _result_type_cache[key] = (
            not isinstance(result, Tensor),
            [(tensor.shape, tensor.dtype) for tensor in iter_tensors([result])],
        )
    return _result_type_cache[key]


def map_leaves(item: Any, transform: Callable[[Any], object]) -> Any:
    if isinstance(item, dict):
        return {key: map_leaves(child, transform) for key, child in item.items()}
    if isinstance(item, slice):
        return slice(transform(item.start), transform(item.stop), item.step)
    return (
        type(item)(map_leaves(child, transform) for child in item) if type(item) in (list, tuple) else transform(item)
    )


def iter_tensors(items: Sequence[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from iter_tensors(item)


def create_meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")

"""Lowering rules for shape and data movement operations."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ....graphs.parts.symbolic import is_symbolic
from .call import Call, register_rule

_SLICE_TO_END = 2**63 - 1


@register_rule("reshape", "flatten")
def _lower_reshape(call: Call, x: Tensor, *_: object, **_kwargs: object) -> ir.Value:
    """Ignore the other arguments: they only determine the result's shape, which is already inferred."""
    return call.reshape_to_result(call.to_value(x), x.shape)


@register_rule("expand")
def _lower_expand(call: Call, x: Tensor, *sizes: int | Sequence[int]) -> ir.Value:
    if x.numel() == call.result.numel():
        return call.reshape_to_result(call.to_value(x), x.shape)
    requested = zip(_unpack_sizes(sizes), call.get_shape(call.result), strict=True)
    return call.graph.add_node(
        "Expand", call.to_value(x), call.graph.add_int64([y if x == -1 else x for x, y in requested])
    )


@register_rule("zeros", "ones")
def _lower_fill(call: Call, *sizes: int | Sequence[int], dtype: object = None, device: object = None) -> ir.Value:
    """Lower a tensor with a symbolic size. Any other is a constant, and never reaches this rule."""
    value = call.to_value(int(call.name == "ones"), call.result.dtype)
    return call.graph.add_node("Expand", value, call.graph.add_int64(_unpack_sizes(sizes)))


def _unpack_sizes(sizes: Sequence[Any]) -> Sequence[int]:
    """PyTorch takes sizes as separate arguments, or as one sequence."""
    return sizes if isinstance(sizes[0], int) else sizes[0]


@register_rule("arange")
def _lower_arange(call: Call, count: int, *, device: torch.device | None = None) -> ir.Value:
    return call.graph.add_range(count)


@register_rule("__getitem__")
def _lower_slice(call: Call, x: Tensor, index: Any) -> ir.Value:
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    call.require(all(type(item) in (int, slice) or item is Ellipsis for item in items), "for a tensor, list or boolean")
    if Ellipsis in items:
        ellipsis_index = items.index(Ellipsis)
        items[ellipsis_index : ellipsis_index + 1] = [slice(None)] * (x.dim() - len(items) + 1)
    shape, slices = list(x.shape), []
    for axis, item in enumerate(items):
        indices = range(shape[axis])[slice(item, item + 1 or None) if isinstance(item, int) else item]
        call.require(indices.step == 1, "for a slice with a step")
        has_symbolic_axis = is_symbolic(call.get_shape(x)[axis])
        has_symbolic_bound = any(map(is_symbolic, (item.start, item.stop) if isinstance(item, slice) else (item,)))
        call.require(has_symbolic_axis or not has_symbolic_bound, "for a symbolic index on an axis of fixed size")
        if len(indices) == shape[axis]:
            continue
        shape[axis] = len(indices)
        if has_symbolic_axis:  # the bounds stay as they are written, and Slice resolves them
            bounds = slice(item, item + 1 or None) if isinstance(item, int) else item
            slices.append((bounds.start or 0, _SLICE_TO_END if bounds.stop is None else bounds.stop, axis))
        else:
            slices.append((indices.start, indices.stop, axis))
    value = call.to_value(x)
    if slices:
        value = call.graph.add_node("Slice", value, *map(call.graph.add_int64, zip(*slices, strict=True)))
    return call.reshape_to_result(value, shape)


@register_rule("transpose", "mT")
def _lower_transpose(call: Call, x: Tensor, dim0: int = -2, dim1: int = -1) -> ir.Value:
    permutation = list(range(x.dim()))
    permutation[dim0], permutation[dim1] = permutation[dim1], permutation[dim0]
    non_unit_axes = [axis for axis in permutation if x.shape[axis] > 1]
    if non_unit_axes == sorted(non_unit_axes):
        return call.reshape_to_result(call.to_value(x), x.shape)
    return call.add_node("Transpose", x, perm=permutation)


@register_rule("cat")
def _lower_concat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
    return call.add_node("Concat", *tensors, axis=dim) if len(tensors) > 1 else call.to_value(tensors[0])


@register_rule("split", "chunk")
def _lower_split(call: Call, x: Tensor, sections: int | Sequence[int], dim: int = 0) -> Sequence[ir.Value]:
    sizes = [call.get_shape(piece)[dim] for piece in call.results] if isinstance(sections, int) else sections
    if len(sizes) == 1:
        return [call.to_value(x)]
    return call.graph.add_multi_output_node(
        "Split", [call.to_value(x), call.graph.add_int64(sizes)], len(sizes), axis=dim
    )


@register_rule("embedding")
def _lower_embedding(call: Call, index: Tensor, table: Tensor, max_norm: float | None = None, **_: object) -> ir.Value:
    """Ignore the other keyword arguments, which affect only gradients or `max_norm`."""
    call.require(max_norm is None, "with max_norm")
    return call.graph.add_node("Gather", call.to_value(table), call.to_value(index), axis=0)


@register_rule("scatter")
def _lower_scatter(call: Call, x: Tensor, dim: int, index: Tensor, src: Tensor) -> ir.Value:
    call.require(isinstance(src, Tensor) and src.shape == index.shape, "unless its source has its index's shape")
    return call.graph.add_node("ScatterElements", call.to_value(x), call.to_value(index), call.to_value(src), axis=dim)

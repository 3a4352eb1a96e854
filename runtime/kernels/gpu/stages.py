"""The kernels for the stages that `graphs.decoder.stages` defines, except the routed experts."""

from collections.abc import Mapping

import triton
import triton.language as tl

from .functions import compute_swiglu, load_floats
from .hyper_connection import add_hyper_connection, read_hyper_connection
from .matmul import add_matmul, add_projection
from .plan import FLOAT32, GpuKernel, Plan, Step, Tensors
from .router import add_router
from .weights import StageWeights

_COLUMN_TILE = tl.constexpr(512)


class EmbeddingKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._table = weights["embed"]

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        row_count, stream_count, width = tensors["next_streams"].shape
        ports = (tensors[name] for name in ("token_ids", "output", "next_streams", "next_mixing"))
        grid = row_count, triton.cdiv(width, _COLUMN_TILE.value)
        plan.add_launch(_embed, grid, self._table, *ports, stream_count, width, tensors["next_mixing"].shape[1])


class SublayerInputKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._connection, self._weights = read_hyper_connection(attributes, weights), weights
        self._attributes = attributes

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        output = tensors["output"]
        x = plan.get_scratch("router_input", output.shape, FLOAT32) if "router" in self._weights else None
        add_hyper_connection(plan, self._connection, tensors, output, x)
        if x:
            add_router(plan, self._weights, self._attributes, x, tensors)


class SharedExpertKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._w13, self._w2, self._limit = weights.read_matrix("w13"), weights.read_matrix("w2"), attributes["limit"]

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        products, width = add_projection(plan, "products", tensors["hidden_states"], self._w13), self._w2.input_size
        activations = plan.get_scratch("activations", (products.shape[0], width), products.dtype)
        grid = products.shape[0], triton.cdiv(width, _COLUMN_TILE.value)
        plan.add_launch(_activate, grid, products, activations, width, self._limit)
        add_matmul(plan, activations, self._w2, tensors["output"])


class HeadKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._connection, self._head = read_hyper_connection(attributes, weights), weights.read_matrix("head")

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        x = plan.get_scratch("head_input", (tensors["output"].shape[0], self._head.input_size), FLOAT32)
        add_hyper_connection(plan, self._connection, tensors, None, x)
        add_matmul(plan, x, self._head, tensors["output"])


@triton.jit
def _embed(
    table: tl.tensor,
    token_ids: tl.tensor,
    y: tl.tensor,
    streams: tl.tensor,
    mixing: tl.tensor,
    stream_count: tl.constexpr,
    width: tl.constexpr,
    mixing_rows: tl.constexpr,
) -> None:
    """A row of delayed input weights, after that for `y`, selects the first stream."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    values = load_floats(table + tl.load(token_ids + row) * width + column, column < width)
    tl.store(y + row * width + column, values, column < width)
    for stream in range(stream_count):
        tl.store(streams + (row * stream_count + stream) * width + column, values, column < width)
    mixing_size: tl.constexpr = mixing_rows * stream_count
    identity = tl.where(column // stream_count % (stream_count + 1) == column % stream_count, 1.0, 0.0)
    tl.store(mixing + row * mixing_size + column, identity, column < mixing_size)


@triton.jit
def _activate(products: tl.tensor, activations: tl.tensor, width: tl.constexpr, limit: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    gate = load_floats(products + 2 * row * width + column, column < width)
    up = load_floats(products + (2 * row + 1) * width + column, column < width)
    tl.store(activations + row * width + column, compute_swiglu(gate, up, limit), column < width)

"""The kernels for the stages that `graphs.decoder.draft` defines."""

from collections.abc import Mapping

import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .fake_quantization import QUANTIZERS_BY_VERSION, Quantizer, fake_quantize
from .functions import load_floats, normalize_rows
from .matmul import add_matmul, add_projection
from .plan import FLOAT32, INT32, GpuKernel, Plan, Step, Tensors
from .rope import Rope, rotate_by_position, store_rotation
from .sparse_attention import Heads, add_sparse_attention
from .state_update import RecurrentState
from .weights import StageWeights

_COLUMN_TILE = tl.constexpr(512)


class DraftInputKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._matrix, self._gain, self._eps = weights.read_matrix("main_proj"), weights["main_norm"], attributes["eps"]

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        output, input_size = tensors["output"], self._matrix.input_size
        (row_count, width), (_, mixing_rows, stream_count) = output.shape, tensors["mixing_0"].shape
        taps = plan.get_scratch("taps", (row_count, input_size), output.dtype)
        for index in range(input_size // width):
            ports = (tensors[f"{name}_{index}"] for name in ("y", "streams", "mixing"))
            arguments = *ports, taps[:, index * width :], input_size, stream_count, mixing_rows, width
            plan.add_launch(_average_streams, (row_count, triton.cdiv(width, _COLUMN_TILE.value)), *arguments)
        projected = add_projection(plan, "projected_taps", taps, self._matrix)
        plan.add_launch(_normalize, (row_count,), projected, self._gain, output, width, self._eps, warp_count=8)


class DraftKeysKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._wkv, self._gain, self._eps = weights.read_matrix("wkv"), weights["kv_norm"], attributes["eps"]
        self._quantizer, frequencies = QUANTIZERS_BY_VERSION[attributes["rounding"]].window, weights["rope"]
        self._rope = Rope(frequencies, frequencies, frequencies.shape[0])  # it needs no table

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        products, output = add_projection(plan, "kv", tensors["hidden_states"], self._wkv), tensors["output"]
        arguments = products, tensors["token_positions"], self._gain, self._rope, self._quantizer, output
        plan.add_launch(_finish_keys, output.shape[:1], *arguments, output.shape[1], self._eps)


class DraftAttentionKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._weights, self._eps = weights, attributes["eps"]

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        weights, window, (block_count, block_size, head_dim) = self._weights, tensors["window"], tensors["keys"].shape
        row_count, sinks, (pair_count,) = block_count * block_size, weights["attn_sink"], weights["rope"].shape
        x, output = (_flatten_blocks(tensors[name]) for name in ("hidden_states", "output"))
        products = add_projection(plan, "wx_0", x, weights.read_matrix("wq_a"))
        q_latent = plan.get_scratch("q_latent", products.shape, products.dtype)
        rope = Rope(weights["rope"], plan.get_scratch("rope", (row_count, 2, pair_count), FLOAT32), pair_count)
        step = step._replace(tokens=plan.get_scratch("block_tokens", (row_count, 4), INT32))
        arguments = products, weights["q_norm"], q_latent, tensors["token_positions"], step.tokens, rope
        plan.add_launch(_prepare_queries, (row_count,), *arguments, products.shape[1], block_size, self._eps)
        q = add_projection(plan, "queries", q_latent, weights.read_matrix("wq_b"))
        heads = Heads(sinks.shape[0], head_dim, weights.get("head_norm"), sinks, self._eps, is_causal=0)
        state = RecurrentState(window, window, *window.shape[1:])
        head_outputs = add_sparse_attention(plan, step, heads, rope, q, tensors["keys"], state, None)
        groups = add_projection(plan, "groups", head_outputs, weights.read_grouped_matrix("wo_a"))
        add_matmul(plan, groups, weights.read_matrix("wo_b"), output)


class MarkovKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._table, self._head = weights["embed"], weights.read_matrix("head")

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        x = plan.get_scratch("markov_rows", (tensors["output"].shape[0], self._head.input_size), FLOAT32)
        plan.add_launch(_gather_rows, x.shape[:1], self._table, tensors["token_ids"], x, x.shape[1])
        add_matmul(plan, x, self._head, tensors["output"])


def _flatten_blocks(tensor: DeviceTensor) -> DeviceTensor:
    return tensor.reshape((tensor.shape[0] * tensor.shape[1], tensor.shape[2]))


@triton.jit
def _average_streams(
    y: tl.tensor,
    streams: tl.tensor,
    mixing: tl.tensor,
    output: tl.tensor,
    output_stride: tl.constexpr,
    count: tl.constexpr,
    mixing_rows: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """In the mean of the next streams, a source has the mean of its row of the mixing matrix as its weight."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMN_TILE + tl.arange(0, _COLUMN_TILE)
    target = tl.arange(0, triton.next_power_of_2(count))
    weights = mixing + row * mixing_rows * count + target
    total = load_floats(y + row * width + column, column < width)
    total *= tl.sum(load_floats(weights + count * count, target < count))
    for source in tl.static_range(count):
        values = load_floats(streams + (row * count + source) * width + column, column < width)
        total += values * tl.sum(load_floats(weights + source * count, target < count))
    tl.store(output + row * output_stride + column, total / count, column < width)


@triton.jit
def _normalize(x: tl.tensor, gain: tl.tensor, output: tl.tensor, width: tl.constexpr, eps: tl.constexpr) -> None:
    column = tl.arange(0, triton.next_power_of_2(width))[None, :]
    offsets = tl.program_id(0).to(tl.int64) * width + column
    tl.store(
        output + offsets, normalize_rows(load_floats(x + offsets, column < width), gain, width, eps), column < width
    )


@triton.jit
def _finish_keys(
    products: tl.tensor,
    positions: tl.tensor,
    gain: tl.tensor,
    rope: Rope,
    quantizer: Quantizer | None,
    output: tl.tensor,
    width: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(width))[None, :]
    kv = normalize_rows(load_floats(products + row * width + column, column < width), gain, width, eps)
    kv = rotate_by_position(kv, width, rope, tl.load(positions + row))
    tl.store(output + row * width + column, fake_quantize(kv, quantizer, width - 2 * rope.pair_count), column < width)


@triton.jit
def _prepare_queries(
    products: tl.tensor,
    gain: tl.tensor,
    q_latent: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    rope: Rope,
    rank: tl.constexpr,
    block_size: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    """Also describe each block as a sequence of a step, whose slot is the block's index."""
    row = tl.program_id(0)
    _normalize(products, gain, q_latent, rank, eps)
    store_rotation(rope, row, tl.load(positions + row))
    tl.store(tokens + 4 * row, row // block_size)
    tl.store(tokens + 4 * row + 1, tl.load(positions + row - row % block_size))
    tl.store(tokens + 4 * row + 2, row % block_size)
    tl.store(tokens + 4 * row + 3, block_size)


@triton.jit
def _gather_rows(table: tl.tensor, token_ids: tl.tensor, output: tl.tensor, width: tl.constexpr) -> None:
    row, column = tl.program_id(0), tl.arange(0, triton.next_power_of_2(width))
    values = load_floats(table + tl.load(token_ids + row) * width + column, column < width)
    tl.store(output + row * width + column, values, column < width)

"""The Engram's gates, as `graphs.decoder.engram` defines them."""

from collections.abc import Mapping

import triton
import triton.language as tl

from .functions import load_floats
from .hyper_connection import add_stream_update, describe_plain_update
from .matmul import add_projection
from .plan import GpuKernel, Plan, Step, Tensors
from .weights import StageWeights


class EngramKernel(GpuKernel):
    def __init__(self, attributes: Mapping[str, float], weights: StageWeights) -> None:
        self._wkv, self._score, self._eps = weights.read_matrix("wkv"), weights["score"], attributes["rms_norm_eps"]
        self._connection = describe_plain_update(weights["norm"], self._score.shape[0], self._eps)

    def add_launches(self, plan: Plan, step: Step, tensors: Tensors) -> None:
        row_count, stream_count, width = tensors["next_streams"].shape
        add_stream_update(plan, self._connection, tensors)
        blocks = add_projection(plan, "engram_blocks", tensors["rows"], self._wkv)
        ports = (tensors[name] for name in ("next_streams", "mixing", "output", "next_mixing"))
        arguments = blocks, self._score, *ports, stream_count, width, self._eps
        plan.add_launch(_compute_gates, (row_count, stream_count + 1), *arguments, warp_count=8)


@triton.jit
def _compute_gates(
    blocks: tl.tensor,
    score_weights: tl.tensor,
    streams: tl.tensor,
    mixing: tl.tensor,
    output: tl.tensor,
    next_mixing: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    eps: tl.constexpr,
) -> None:
    """A program takes one of a row's `blocks`: a stream's key, or last the value."""
    row, stream, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, triton.next_power_of_2(width))
    block = load_floats(blocks + (row * (count + 1) + stream) * width + column, column < width)
    if stream == count:
        tl.store(output + row * width + column, block, column < width)
    else:
        x = load_floats(streams + (row * count + stream) * width + column, column < width)
        score = tl.sum(x * block * load_floats(score_weights + stream * width + column, column < width))
        score *= tl.rsqrt(tl.sum(x * x) / width + eps) * tl.rsqrt(tl.sum(block * block) / width + eps)
        magnitude = tl.sqrt(tl.where(tl.abs(score) < 1e-6, 1e-6, tl.abs(score)))
        gate = tl.sigmoid(tl.where(score < 0, -magnitude, magnitude))
        source, start = tl.arange(0, triton.next_power_of_2(count + 2)), row * (count + 2) * count + stream
        input_weight = tl.load(mixing + start + (count + 1) * count)
        weights = tl.where(
            source == count, gate, tl.where(source > count, input_weight, (source == stream).to(tl.float32))
        )
        tl.store(next_mixing + start + source * count, weights, source < count + 2)

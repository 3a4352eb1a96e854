"""Chooses tokens from logits on the GPU, with the distribution that `text.sampling` defines."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from ...text.sampling import Draw
from .compilation import Launch
from .plan import INT64, Workspace

_TILE = tl.constexpr(8192)
_ONE_BITS = tl.constexpr(0x3F800000)  # no weight exceeds 1.0
_REQUEST = np.dtype(
    [("logits", np.int64), *((name, np.float32) for name in ("temperature", "top_p", "uniform", "padding"))]
)


def sample_tokens(workspace: Workspace, logits: Sequence[DeviceTensor], draws: Sequence[Draw]) -> DeviceTensor:
    """Queue the choice of one id for each of the finite `logits` [vocab_size]. The next call overwrites the result."""
    requests = np.array([(row.pointer, *draw, 0) for row, draw in zip(logits, draws, strict=True)], _REQUEST)
    table = workspace.get_scratch("sampling_requests", (len(requests), 3), INT64)
    table.copy_from(requests.view(np.int64).reshape(table.shape))
    token_ids = workspace.get_scratch("sampled_ids", (len(requests),), INT64)
    workspace.launcher.run(Launch(_sample, token_ids.shape, (table, token_ids, logits[0].shape[0]), warp_count=16))
    return token_ids


@triton.jit
def _sample(requests: tl.tensor, token_ids: tl.tensor, vocab_size: tl.constexpr) -> None:
    request = requests + 3 * tl.program_id(0)
    logits, parameters = tl.load(request).to(tl.pointer_type(tl.float32)), (request + 1).to(tl.pointer_type(tl.float32))
    largest, token_id = tl.full((), -float("inf"), tl.float32), 0
    for start in range(0, vocab_size, _TILE):
        index = start + tl.arange(0, _TILE)
        values = tl.load(logits + index, index < vocab_size, -float("inf"))
        tile_largest = tl.max(values)
        token_id = tl.where(
            tile_largest > largest, tl.min(tl.where(values == tile_largest, index, vocab_size)), token_id
        )
        largest = tl.maximum(largest, tile_largest)
    temperature = tl.load(parameters)
    if temperature > 0:
        top_p, uniform = tl.load(parameters + 1), tl.load(parameters + 2)
        token_id = _sample_nucleus(logits, largest, temperature, top_p, uniform, token_id, vocab_size)
    tl.store(token_ids + tl.program_id(0), token_id)


@triton.jit
def _sample_nucleus(
    logits: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    uniform: tl.tensor,
    token_id: tl.tensor,
    vocab_size: tl.constexpr,
) -> tl.tensor:
    """Bisection finds the nucleus's smallest weight. Of the tokens with exactly that weight, the first are kept."""
    total = _sum_weights_above(logits, largest, temperature, tl.zeros((), tl.float32), vocab_size)
    low, high = 0, tl.where(top_p < 1, _ONE_BITS, 0)
    mass_above = tl.where(top_p < 1, 0.0, total)
    while high - low > 1:
        middle = (low + high) // 2
        mass = _sum_weights_above(logits, largest, temperature, middle.to(tl.float32, bitcast=True), vocab_size)
        is_enough = mass >= top_p * total
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
        mass_above = tl.where(is_enough, mass_above, mass)
    threshold = high.to(tl.float32, bitcast=True)
    tie_capacity = tl.where(top_p < 1, tl.ceil((top_p * total - mass_above) / threshold), 0.0)
    remaining = uniform * (mass_above + tie_capacity * threshold)
    for start in range(0, vocab_size, _TILE):
        index = start + tl.arange(0, _TILE)
        weights = _load_weights(logits, largest, temperature, index, vocab_size)
        is_tied = weights == threshold
        is_kept = (weights > threshold) | (is_tied & (tl.cumsum(is_tied.to(tl.float32), 0) <= tie_capacity))
        weights = tl.where(is_kept, weights, 0.0)
        # The last kept token whose interval starts at or before the draw, which exists whatever the rounding.
        candidate = tl.max(tl.where((weights > 0) & (tl.cumsum(weights, 0) - weights <= remaining), index, -1))
        token_id = tl.where(candidate >= 0, candidate, token_id)
        remaining, tie_capacity = remaining - tl.sum(weights), tie_capacity - tl.sum(is_tied.to(tl.float32))
    return token_id


@triton.jit
def _load_weights(
    logits: tl.tensor, largest: tl.tensor, temperature: tl.tensor, index: tl.tensor, vocab_size: tl.constexpr
) -> tl.tensor:
    return tl.exp((tl.load(logits + index, index < vocab_size, -float("inf")) - largest) / temperature)


@triton.jit
def _sum_weights_above(
    logits: tl.tensor, largest: tl.tensor, temperature: tl.tensor, threshold: tl.tensor, vocab_size: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((_TILE,), tl.float32)
    for start in range(0, vocab_size, _TILE):
        weights = _load_weights(logits, largest, temperature, start + tl.arange(0, _TILE), vocab_size)
        sums += tl.where(weights > threshold, weights, 0.0)
    return tl.sum(sums)

"""Selects each token's experts, as `graphs.decoder.router` defines it."""

from collections.abc import Mapping

import triton
import triton.language as tl

from ...backends.gpu.tensors import DeviceTensor
from .functions import load_floats
from .matmul import add_projection
from .plan import Plan, Tensors
from .weights import StageWeights


def add_router(
    plan: Plan, weights: StageWeights, attributes: Mapping[str, float], x: DeviceTensor, tensors: Tensors
) -> None:
    logits, selected = add_projection(plan, "router_logits", x, weights.read_matrix("router.gate")), tensors["selected"]
    inputs = logits, weights.get("router.bias"), weights.get("router.table"), tensors.get("token_ids")
    arguments = (
        *inputs,
        selected,
        tensors["shares"],
        logits.shape[1],
        selected.shape[1],
        attributes["scaling"],
        "is_unnormalized" not in attributes,
    )
    plan.add_launch(_route, (x.shape[0],), *arguments, warp_count=1)


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    table: tl.tensor | None,
    token_ids: tl.tensor | None,
    selected: tl.tensor,
    routing_weights: tl.tensor,
    expert_count: tl.constexpr,
    top_k: tl.constexpr,
    scaling: tl.constexpr,
    normalizes_weights: tl.constexpr,
) -> None:
    """Ties go to the lower index. Every index is valid, also for scores that are NaN."""
    row, slot = tl.program_id(0), tl.arange(0, triton.next_power_of_2(top_k))
    row_logits = logits + row.to(tl.int64) * expert_count
    if table is not None:
        experts = tl.load(table + tl.load(token_ids + row) * top_k + slot, slot < top_k, 0).to(tl.int32)
    else:
        expert = tl.arange(0, triton.next_power_of_2(expert_count))
        ranks = _compute_sqrt_softplus(load_floats(row_logits + expert, expert < expert_count))
        ranks = tl.where(
            expert < expert_count, ranks + load_floats(bias + expert, expert < expert_count), -float("inf")
        )
        experts = tl.zeros_like(slot)
        for rank in range(top_k):
            best = tl.min(tl.where(ranks == tl.max(ranks), expert, expert_count - 1))
            experts = tl.where(slot == rank, tl.minimum(best, expert_count - 1), experts)
            ranks = tl.where(expert == best, -float("inf"), ranks)
    scores = tl.where(slot < top_k, _compute_sqrt_softplus(tl.load(row_logits + experts)), 0.0)
    tl.store(selected + row * top_k + slot, experts, slot < top_k)
    if normalizes_weights:
        scores /= tl.sum(scores) + 1e-20
    tl.store(routing_weights + row * top_k + slot, scaling * scores, slot < top_k)


@triton.jit
def _compute_sqrt_softplus(z: tl.tensor) -> tl.tensor:
    sqrt_exp = tl.exp(-0.5 * tl.abs(z))
    exp_term = sqrt_exp * sqrt_exp
    series = sqrt_exp * tl.sqrt(1 - exp_term * (0.5 - exp_term / 3))
    return tl.where(z < -4.0, series, tl.sqrt(tl.maximum(z, 0.0) + tl.log(1 + exp_term)))

"""Selects each token's experts and computes their routing weights."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..block import TensorLoader, WeightModule
from ..parts.layers import ConstantTensor
from ..parts.ops import select_top_indices
from ..parts.step import take_rows
from ..parts.symbolic import fusable, onnx_function
from .config import RoutingConfig

# At this z, rounding the sum in log(1 + e^z) causes an error of 3e-6, and the three-term series has half that error.
SERIES_THRESHOLD = -4.0


class Router(nn.Module):
    def __init__(self, config: RoutingConfig, hidden_size: int) -> None:
        super().__init__()
        self.config, self.gate = config, ConstantTensor(config.experts, hidden_size)
        if config.vocabulary:
            self.table = ConstantTensor(config.vocabulary, config.top_k, dtype=torch.int64)
        else:
            self.bias = ConstantTensor(config.experts)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.gate, load_tensor("gate.weight")
        if not self.config.vocabulary:
            yield self.bias, load_tensor("gate.bias")
            return
        table = load_tensor("gate.tid2eid")
        if table.min() < 0 or table.max() >= self.config.experts or not torch.equal(table, table.round()):
            raise ValueError(
                f"gate.tid2eid has expert indices that are not integers or are outside 0 to {self.config.experts - 1}"
            )
        yield self.table, table

    @onnx_function("Router")
    def forward(self, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the expert indices and routing weights, each [B, T, K], for float32 `x` [B, T, hidden]."""
        scores = compute_sqrt_softplus(F.linear(x.flatten(0, 1), self.gate.weight))
        if token_ids is None:
            expert_indices = select_top_indices(scores + self.bias.weight, self.config.top_k)
        else:
            expert_indices = F.embedding(token_ids.flatten(), self.table.weight)
        selected_scores = take_rows(scores[..., None], expert_indices).flatten(1)
        routing_weights = self.config.scaling * selected_scores
        if self.config.normalizes_weights:
            routing_weights = routing_weights / (selected_scores.sum(-1, keepdim=True) + 1e-20)
        return expert_indices.reshape(*x.shape[:2], -1), routing_weights.reshape(*x.shape[:2], -1)


@fusable
def compute_sqrt_softplus(z: Tensor) -> Tensor:
    """Return sqrt(softplus(z)), without overflow or underflow wherever e^(z/2) has none.

    Runtimes differ in where their Softplus operator overflows or underflows to zero.
    """
    sqrt_exp = (z.abs() * -0.5).exp()
    exp_term = sqrt_exp * sqrt_exp
    series = sqrt_exp * (1 - exp_term * (0.5 - exp_term / 3)).sqrt()
    return torch.where(z < SERIES_THRESHOLD, series, (z.relu() + (1 + exp_term).log()).sqrt())

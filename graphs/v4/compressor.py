"""DeepSeek-V4's compressor: pools each group of tokens into one cache entry."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..block import Port, Settings, TensorLoader, WeightModule
from ..parts.attention import create_additive_mask
from ..parts.fake_quantization import FakeQuantizer
from ..parts.layers import ConstantTensor, Norm
from ..parts.rope import Rope, RopeRotation
from ..parts.step import Step, append_to_cache, count_complete_groups, create_cache_port, slide_window, take_rows
from ..parts.symbolic import onnx_function
from .config import V4Config


class PooledGroups(NamedTuple):
    """The groups that a step can complete.

    `values` [B, G, D] are normalised and not yet rotated by `rotation`. `first_row` [B, 1] is the cache row of the
    first group, and `is_complete` [B, G] marks the groups that the step does complete.
    """

    values: Tensor
    rotation: RopeRotation
    first_row: Tensor
    is_complete: Tensor

    def append_to_cache(self, cache: Tensor, fake_quantizer: FakeQuantizer) -> Tensor:
        return append_to_cache(
            cache, fake_quantizer(self.rotation.apply(self.values)), self.first_row, self.is_complete
        )


class Compressor(nn.Module):
    """Its state is the cache and a tail: the projections of the last tokens, oldest first.

    An entry pools `pooled_length` tokens.
    """

    def __init__(
        self, config: V4Config, settings: Settings, width: int, fake_quantizer: FakeQuantizer, min_tail_length: int = 0
    ) -> None:
        super().__init__()
        self.settings, self.width, self.fake_quantizer = settings, width, fake_quantizer
        self.ratio, self.groups_per_entry = config.ratio, config.groups_per_entry
        self.pooled_length = self.groups_per_entry * self.ratio
        self.tail_length = max(self.pooled_length, min_tail_length)
        self.ape = ConstantTensor(self.pooled_length, width) if config.has_gate_bias else None
        self.norm = Norm(width, config.rms_norm_eps)

    def create_state_ports(self, cache_name: str, tail_name: str) -> list[Port]:
        shape = (self.settings.batch_size, self.tail_length, 2 * self.groups_per_entry * self.width)
        return [
            create_cache_port(cache_name, self.settings, self.width, self.ratio, self.ratio - 1),
            Port(tail_name, shape, self.settings.dtype, "carried"),
        ]

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader, prefix: str) -> Iterator[tuple[WeightModule, Tensor]]:
        if self.ape:
            # One row for each pooled token.
            yield self.ape, torch.cat(load_tensor(f"{prefix}.ape").split(self.width, 1))
        yield self.norm, load_tensor(f"{prefix}.norm.weight")

    @onnx_function("Compressor")
    def forward(
        self, projections: Tensor, step: Step, rope: Rope, cache: Tensor, tail: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Append the entries completed by `projections` [B, T, ...] of values and gates. Return the cache and tail."""
        groups, tail = self.pool_groups(projections, step, rope, tail)
        return groups.append_to_cache(cache, self.fake_quantizer), tail

    def pool_groups(self, projections: Tensor, step: Step, rope: Rope, tail: Tensor) -> tuple[PooledGroups, Tensor]:
        ratio, tail_length, pooled_length = self.ratio, self.tail_length, self.pooled_length
        rows, tail = slide_window(tail, projections, step)

        start_row = count_complete_groups(step.start, ratio)
        group_starts = (start_row + step.arange(-(-step.token_count // ratio))) * ratio  # [B, G]
        positions = group_starts[..., None] + (step.arange(pooled_length) - (pooled_length - ratio))  # [B, G, pooled]
        row_indices = (positions - (step.start[..., None] - tail_length)).clamp(max=tail_length + step.token_count - 1)
        # A row consists of equal-width chunks: the halves of the values, then of the gates. With overlap, the previous
        # group's tokens contribute their first half, and the current group's tokens their second half.
        chunks = rows.float().reshape(rows.shape[0], -1, self.width)
        chunk_indices = row_indices * (2 * self.groups_per_entry) + step.arange(pooled_length) // ratio
        logits = take_rows(chunks, chunk_indices + self.groups_per_entry)
        if self.ape:
            logits = logits + self.ape.weight
        if self.groups_per_entry > 1:
            logits = logits + create_additive_mask(positions >= 0)[..., None]
        pooled = (logits.softmax(2) * take_rows(chunks, chunk_indices)).sum(2)
        return PooledGroups(self.norm(pooled), rope(group_starts), start_row, group_starts + ratio <= step.end), tail

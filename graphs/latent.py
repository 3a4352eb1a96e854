"""Ternary latent attention: multi-head latent attention whose caches are compressed across channels."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .block import Block, Cost, Port, Settings, TensorLoader, WeightModule
from .parts.attention import KeyValueSegment, compute_attention
from .parts.layers import ConstantTensor, Linear, Norm, Projection, TernaryLinear, estimate_projection_cost
from .parts.rope import Rope, compute_rope_frequencies
from .parts.selection import select_first_entries
from .parts.step import (
    Step,
    append_to_cache,
    count_complete_groups,
    create_cache_port,
    create_step_ports,
    map_tiles,
    split_into_tiles,
    take_rows,
)


@dataclass(frozen=True)
class LatentConfig:
    """`wq_block` and `wo_block` are the input channels per scale in `wq` and `wo`; None stores the matrix dense."""

    hidden_size: int
    num_attention_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    csa_dim: int
    hca_dim: int
    hca_stride: int
    rope_theta: float
    rms_norm_eps: float
    ternary_group_size: int
    wq_block: int | None = 32
    wo_block: int | None = 32

    def __post_init__(self) -> None:
        if min(self.csa_dim, self.hca_dim) < 0 or self.hca_stride < 1:
            raise ValueError(
                "csa_dim and hca_dim must be at least 0, and hca_stride at least 1, "
                f"got csa_dim={self.csa_dim}, hca_dim={self.hca_dim}, hca_stride={self.hca_stride}"
            )
        if self.csa_dim >= self.kv_lora_rank:
            raise ValueError(f"csa_dim ({self.csa_dim}) must be below kv_lora_rank ({self.kv_lora_rank})")
        bound_name = "csa_dim" if self.csa_dim else "kv_lora_rank"
        if self.hca_dim >= getattr(self, bound_name):
            raise ValueError(f"hca_dim ({self.hca_dim}) must be below {bound_name} ({getattr(self, bound_name)})")
        for name in ("qk_nope_head_dim", "qk_rope_head_dim"):
            if getattr(self, name) % 2:
                raise ValueError(f"{name} ({getattr(self, name)}) must be even")

    def get_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the layer's tensors by name. Matrices are loaded already multiplied by their scales."""
        head_count, rank = self.num_attention_heads, self.kv_lora_rank
        shapes: dict[str, tuple[int, ...]] = {
            "wq_norm.weight": (self.hidden_size,),
            "wq": (head_count * (self.qk_nope_head_dim + self.qk_rope_head_dim), self.hidden_size),
            "wkv_b": (head_count * (self.qk_nope_head_dim + self.v_head_dim), rank),
            "wo": (self.hidden_size, head_count * self.v_head_dim),
        }
        for name, width in (("csa", self.csa_dim), ("hca", self.hca_dim)):
            if width:
                shapes |= {f"{name}_compress": (width, rank), f"{name}_decompress": (rank, width)}
        return shapes


class _Branch(nn.Module):
    """One cache with its own softmax. Each row is the compressed latent followed by the rotated key.

    The decompressor and `wkv_b` are folded into two small matrices per head, so rows are never decompressed.
    """

    def __init__(self, config: LatentConfig, settings: Settings, prefix: str, width: int, stride: int) -> None:
        super().__init__()
        self.config, self.settings, self.prefix, self.stride = config, settings, prefix, stride
        self.width = width or config.kv_lora_rank
        head_count = config.num_attention_heads
        self.compress = Linear(config.kv_lora_rank, width, settings) if width else None
        self.query = ConstantTensor(head_count, config.qk_nope_head_dim, self.width, dtype=settings.dtype)
        self.value = ConstantTensor(head_count, self.width, config.v_head_dim, dtype=settings.dtype)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        folded = load_tensor("wkv_b").double()
        if self.compress:
            yield self.compress, load_tensor(f"{self.prefix}_compress")
            folded = folded @ load_tensor(f"{self.prefix}_decompress").double()
        folded = folded.unflatten(0, (self.config.num_attention_heads, -1))
        yield self.query, folded[:, : self.config.qk_nope_head_dim]
        yield self.value, folded[:, self.config.qk_nope_head_dim :].transpose(1, 2)

    def count_rows(self, context: int) -> int:
        return -(-context // self.stride)

    def forward(
        self, q: Tensor, latent: Tensor, key_rope: Tensor, step: Step, cache: Tensor, context: int
    ) -> tuple[Tensor, Tensor]:
        """Return the attention output [B, T, H, Dv] for the scaled queries `q` [B, T, H, D], and the updated cache."""
        stride, row_count = self.stride, self.count_rows(context)
        new_rows = torch.cat([self.compress(latent) if self.compress else latent, key_rope], -1)
        start_row, write_mask = step.start, step.valid_token_mask
        if stride > 1:
            start_row = count_complete_groups(step.start + (stride - 1), stride)
            token_positions = (start_row + step.arange(self.count_rows(step.token_count))) * stride
            new_rows = take_rows(new_rows, (token_positions - step.start).clamp(max=step.token_count - 1))
            write_mask = token_positions < step.end
        cache = append_to_cache(cache, new_rows, start_row, write_mask)

        q_nope, q_rope = q.split([self.config.qk_nope_head_dim, self.config.qk_rope_head_dim], -1)
        q = torch.cat([_matmul_per_head(q_nope, self.query.weight), q_rope], -1)
        keys, values = cache[:, :, :row_count].flatten(1, 2), cache[:, :, :row_count, : self.width].flatten(1, 2)
        visible_counts = count_complete_groups(step.position, stride) + 1
        max_tile_tokens = self.settings.tile_elements // (q.shape[0] * q.shape[2] * row_count)

        def attend_tile(q: Tensor, tile: slice) -> Tensor:
            visible = select_first_entries(visible_counts[:, tile], row_count).valid[:, :, None]
            return compute_attention(q, [KeyValueSegment(keys, values, visible)])

        output = map_tiles(attend_tile, q, split_into_tiles(step.token_count, max_tile_tokens), self.settings)
        return _matmul_per_head(output, self.value.weight), cache


def _matmul_per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `x` [B, T, H, in] by one matrix per head, `matrices` [H, in, out]."""
    return (x.flatten(0, 1).transpose(0, 1) @ matrices).transpose(0, 1).reshape(*x.shape[:-1], -1)


class LatentAttention(Block):
    supported_options = frozenset({"max_context", "chunk_size"})
    kind = "latent"
    config: LatentConfig

    def __init__(self, config: LatentConfig, settings: Settings) -> None:
        super().__init__(settings)
        self.config = config
        shapes = config.get_tensor_shapes()

        def create_projection(name: str, block_size: int | None) -> Projection:
            out_features, in_features = shapes[name]
            return (
                TernaryLinear(in_features, out_features, settings, block_size)
                if block_size
                else Linear(in_features, out_features, settings)
            )

        self.rope = Rope(config.qk_rope_head_dim // 2, settings)
        self.wq_norm = Norm(config.hidden_size, config.rms_norm_eps)
        self.wq = create_projection("wq", config.wq_block)
        self.wo = create_projection("wo", config.wo_block)
        self.branches = {"main": _Branch(config, settings, "csa", config.csa_dim, 1)}
        if config.hca_dim:
            self.branches["wide"] = _Branch(config, settings, "hca", config.hca_dim, config.hca_stride)
        for name, branch in self.branches.items():
            self.add_module(name, branch)

    def forward(
        self,
        hidden_states: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        positions: Tensor,
        lengths: Tensor,
        context: int | None = None,
        **state: Tensor,
    ) -> dict[str, Tensor]:
        """`hidden_states`, `latent` and `key_rope` are [B, T, width]. Caches are updated in place."""
        step = Step(positions, lengths, hidden_states.shape[1])
        q = self.wq(self.wq_norm(step.mask_padding(hidden_states)))
        q = self.rope(step.position).apply(q.reshape(*q.shape[:2], self.config.num_attention_heads, -1))
        q = (q * q.shape[-1] ** -0.5).to(hidden_states.dtype)
        values, outputs = [], {}
        for name, branch in self.branches.items():
            value, outputs[f"next_{name}"] = branch(
                q, latent, key_rope, step, state[name], context or self.settings.max_context
            )
            values.append(value)
        return {"output": step.mask_padding(self.wo(sum(values[1:], values[0]).flatten(2))), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        config = self.config
        widths = {"latent": config.kv_lora_rank, "key_rope": config.qk_rope_head_dim}
        return create_step_ports(self.settings, token_count, hidden_states=config.hidden_size, **widths)

    def state(self) -> list[Port]:
        return [
            create_cache_port(name, self.settings, branch.width + self.config.qk_rope_head_dim, branch.stride)
            for name, branch in self.branches.items()
        ]

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        batch_size, rope_dim = self.settings.batch_size, self.config.qk_rope_head_dim
        flops, byte_count, _ = estimate_projection_cost(self.modules(), batch_size * token_count)
        for branch in self.branches.values():
            row_count = batch_size * branch.count_rows(context)
            flops += 2 * token_count * self.config.num_attention_heads * row_count * (2 * branch.width + rope_dim)
            byte_count += row_count * (branch.width + rope_dim) * self.settings.dtype.itemsize
        return Cost(flops, byte_count)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.rope, compute_rope_frequencies(self.config.qk_rope_head_dim, self.config.rope_theta)
        yield self.wq_norm, load_tensor("wq_norm.weight")
        yield self.wq, load_tensor("wq")
        yield self.wo, load_tensor("wo")
        for branch in self.branches.values():
            yield from branch.iter_checkpoint_tensors(load_tensor)

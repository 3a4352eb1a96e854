"""The stages that DSpark's draft layers have in addition to the decoder's. The runtime holds their windows.

A draft layer attends over the keys of the last positions of the context, and over those of all the block's tokens.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...runtime.format.options import MAX_CONTEXT
from ..block import KernelDescription, Port, Settings, TensorLoader, WeightModule
from ..parts.attention import KeyValueSegment, compute_attention
from ..parts.fake_quantization import fake_quantize_entries
from ..parts.layers import ConstantTensor, Norm
from ..parts.projections import apply_projection, create_exact_projection
from ..parts.rope import Rope, compute_rope_frequencies
from ..v4.config import V4Config
from ..v4.windowed import MAX_KERNEL_HEAD_DIM
from ..v41.layer import fake_quantize_window
from .draft_config import DraftAttentionConfig, DraftInputConfig, DraftKeysConfig, MarkovConfig
from .hyper_connections import update_residual_streams
from .stages import Outputs, StatelessBlock


class DraftInput(StatelessBlock):
    """Computes the context from the residual state at each tap, whose ports end with the tap's index."""

    kind = "draft_input"
    debug_output_names = frozenset({"main_proj_input"})
    config: DraftInputConfig

    def __init__(self, config: DraftInputConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        width = config.streams.hidden_size
        self.main_proj = self._create_projection(config.tap_count * width, width, settings, ("main_proj",))
        self.main_norm = Norm(width, config.streams.rms_norm_eps)

    def forward(self, context: int | None = None, **inputs: Tensor) -> Outputs:
        stream_count, taps, outputs = self.config.streams.count, [], Outputs()
        for index in range(self.config.tap_count):
            y, streams, mixing = (inputs[f"{name}_{index}"] for name in ("y", "streams", "mixing"))
            taps.append(update_residual_streams(streams, mixing[:, :, : stream_count + 1], y).sum(2) / stream_count)
        projected = apply_projection(self, "main_proj", torch.cat(taps, -1).to(self.settings.dtype), outputs)
        return {"output": self.main_norm(projected).to(self.settings.dtype), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        ports = self._create_residual_ports(self.config.streams, token_count)
        return [x._replace(name=f"{x.name}_{index}") for index in range(self.config.tap_count) for x in ports]

    def describe_kernel(self) -> KernelDescription | None:
        return ("draft_input", {"eps": self.config.streams.rms_norm_eps}) if self.settings.tune == "gpu" else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.main_proj, load_tensor("main_proj.weight")
        yield self.main_norm, load_tensor("main_norm.weight")


def _create_rope(config: V4Config, settings: Settings) -> Rope:
    """A stateless stage has no capacity, so any position must be valid."""
    return Rope(config.qk_rope_head_dim // 2, replace(settings, max_context=MAX_CONTEXT))


class DraftKeys(StatelessBlock):
    """Computes a draft layer's key of each token, which is of the context or of a block. A key is also the value."""

    kind = "draft_keys"
    config: DraftKeysConfig

    def __init__(self, config: DraftKeysConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        attention = config.attention
        self.wkv = create_exact_projection(attention.hidden_size, attention.head_dim, settings, "wkv")
        self.kv_norm, self.rope = Norm(attention.head_dim, attention.rms_norm_eps), _create_rope(attention, settings)

    def forward(self, hidden_states: Tensor, token_positions: Tensor, context: int | None = None) -> Outputs:
        kv = self.rope(token_positions).apply(self.kv_norm(self.wkv(hidden_states)))
        if self.config.rounding == 4:
            kv = fake_quantize_entries(kv, self.config.attention.qk_rope_head_dim)
        elif self.config.rounding:
            kv = fake_quantize_window(kv)
        return {"output": kv.to(self.settings.dtype)}

    def get_input_ports(self, token_count: int) -> list[Port]:
        return [
            self._create_port("hidden_states", token_count, self.config.attention.hidden_size),
            self._create_port("token_positions", token_count, dtype=torch.int64),
        ]

    def describe_kernel(self) -> KernelDescription | None:
        attributes = {"eps": self.config.attention.rms_norm_eps, "rounding": self.config.rounding}
        return ("draft_keys", attributes) if self.settings.tune == "gpu" else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        attention = self.config.attention
        yield self.wkv, load_tensor("wkv.weight")
        yield self.kv_norm, load_tensor("kv_norm.weight")
        yield self.rope, compute_rope_frequencies(attention.qk_rope_head_dim, attention.rope_theta)


class DraftAttention(StatelessBlock):
    """Its token axis counts blocks: `hidden_states` is [1, blocks, block_size, hidden]."""

    kind = "draft_attention"
    max_step_size = 8
    config: DraftAttentionConfig

    def __init__(self, config: DraftAttentionConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        attention, shapes = config.attention, config.get_tensor_shapes()
        group_names = tuple(f"wo_a.{group}" for group in range(attention.o_groups))  # which must have one format
        names = ["wq_a", "wq_b", *group_names, "wo_b"]
        self.wq_a, self.wq_b, *groups, self.wo_b = (
            self._create_projection(in_features, out_features, settings, group_names if x in group_names else (x,))
            for x in names
            for out_features, in_features in [shapes[f"{x}.weight"]]
        )
        self.wo_a, self.rope = nn.ModuleList(groups), _create_rope(attention, settings)
        self.q_norm = Norm(attention.q_lora_rank, attention.rms_norm_eps)
        self.head_norm = Norm(attention.head_dim, attention.rms_norm_eps) if attention.has_head_norm else None
        self.attn_sink = ConstantTensor(attention.num_attention_heads, 1)
        self.debug_output_names = frozenset(f"{name}_input" for name in names)
        self._projection_names = names

    def forward(
        self, hidden_states: Tensor, keys: Tensor, window: Tensor, token_positions: Tensor, context: int | None = None
    ) -> Outputs:
        """`keys` are the block's own. `window` has those of the context, with the position before the block last."""
        attention, outputs = self.config.attention, Outputs()
        (_, block_count, block_size, _), window_size = hidden_states.shape, attention.sliding_window
        positions = token_positions.reshape(block_count, block_size)
        q_latent = self.q_norm(apply_projection(self, "wq_a", hidden_states, outputs))
        q = apply_projection(self, "wq_b", q_latent, outputs).reshape(block_count, block_size, -1, attention.head_dim)
        rotation, all_keys = self.rope(positions), torch.cat([window, keys], 2).flatten(0, 1)
        scaled_q = self.head_norm(q) if self.head_norm else q.float() * attention.head_dim**-0.5
        is_visible = torch.arange(window_size + block_size, device=q.device) + positions[:, :1] >= window_size
        segment = KeyValueSegment(all_keys, all_keys, is_visible[:, None, None])
        head_outputs = compute_attention(rotation.apply(scaled_q).to(q.dtype), [segment], self.attn_sink.weight)
        head_outputs = rotation.inverse().apply(head_outputs).to(q.dtype).reshape(1, block_count, block_size, -1)
        groups = [
            apply_projection(self, f"wo_a.{group}", x, outputs)
            for group, x in enumerate(head_outputs.chunk(attention.o_groups, -1))
        ]
        return {"output": apply_projection(self, "wo_b", torch.cat(groups, -1), outputs), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        attention, block_size = self.config.attention, self.config.block_size
        return [
            self._create_port("hidden_states", token_count, block_size, attention.hidden_size),
            self._create_port("keys", token_count, block_size, attention.head_dim),
            self._create_port("window", token_count, attention.sliding_window, attention.head_dim),
            self._create_port("token_positions", token_count, block_size, dtype=torch.int64),
        ]

    def describe_kernel(self) -> KernelDescription | None:
        has_kernel = self.settings.tune == "gpu" and self.config.attention.head_dim <= MAX_KERNEL_HEAD_DIM
        return ("draft_attention", {"eps": self.config.attention.rms_norm_eps}) if has_kernel else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        attention = self.config.attention
        for name in (*self._projection_names, "q_norm"):
            yield cast(WeightModule, self.get_submodule(name)), load_tensor(f"{name}.weight")
        if self.head_norm:
            yield self.head_norm, torch.full((attention.head_dim,), attention.head_dim**-0.5)
        yield self.attn_sink, load_tensor("attn_sink")[:, None]
        yield self.rope, compute_rope_frequencies(attention.qk_rope_head_dim, attention.rope_theta)


class MarkovHead(StatelessBlock):
    """Computes the term that a token adds to the draft logits of the token after it."""

    kind = "draft_markov"
    debug_output_names = frozenset({"head_input"})
    config: MarkovConfig

    def __init__(self, config: MarkovConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.embed = ConstantTensor(config.vocabulary, config.rank)
        self.head = self._create_logit_projection(config.rank, config.vocabulary)

    def forward(self, token_ids: Tensor, context: int | None = None) -> Outputs:
        outputs = Outputs()
        return {"output": apply_projection(self, "head", F.embedding(token_ids, self.embed.weight), outputs), **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        return [self._create_port("token_ids", token_count, dtype=torch.int64)]

    def describe_kernel(self) -> KernelDescription | None:
        return ("draft_markov", {}) if self.settings.tune == "gpu" else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.embed, load_tensor("embed.weight")
        yield self.head, load_tensor("head.weight")

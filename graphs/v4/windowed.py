"""The base class of V4 and V4.1 attention layers. Subclasses provide the compressed entries and their selection."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..block import Block, Cost, KernelDescription, Port, Settings, TensorLoader, WeightModule
from ..parts.attention import compute_attention, concatenate_segments
from ..parts.fake_quantization import FakeQuantizer, skip_fake_quantization
from ..parts.integer import ResidualIntegerLinear
from ..parts.layers import ConstantTensor, Norm, estimate_projection_cost
from ..parts.projections import StackedProjection, apply_projection, create_large_projection, create_stacked_projection
from ..parts.rope import Rope, RopeRotation, compute_rope_frequencies
from ..parts.selection import Selection, select_first_entries
from ..parts.step import Step, count_complete_groups, create_step_ports, map_tiles, slide_window, split_into_tiles
from ..parts.symbolic import clamp_size, is_symbolic, onnx_function
from .config import V4Config
from .indexer import Indexer, Query
from .keys import AllEntries, GatheredEntries, Keys, MaskedEntries, Window

Outputs = dict[str, Tensor]
RESIDUAL_MATRIX_COUNT = 3  # the first projections of the hidden states: 8% of the weights, half of int8's squared error
FP8_MATRIX_COUNT = 2  # of those projections, in the published checkpoints
# With larger heads, the tiles of the GPU kernels would not fit in shared memory.
MAX_KERNEL_HEAD_DIM, MAX_KERNEL_INDEX_HEAD_DIM, MAX_KERNEL_INDEX_HEADS = 512, 128, 64


class TokenProjections(NamedTuple):
    """A step's projections of the hidden states by name, its low-rank queries `q_latent`, and its RoPE rotation.

    A compressor's projection has its values and then its gates.
    """

    step: Step
    projected: Mapping[str, Tensor]
    q_latent: Tensor
    rotation: RopeRotation


class WindowedAttention(Block):
    supported_options = frozenset({"max_context", "chunk_size", "weights", "form", "rounding", "shards"})
    debug_output_names = frozenset({"rounded_kv", "rounded_index_q", "wq_b_input", "wo_a_input", "wo_b_input"})
    model_version: ClassVar[float]
    config: V4Config
    indexer: Indexer | None

    def __init__(self, config: V4Config, settings: Settings, window_fake_quantizer: FakeQuantizer) -> None:
        super().__init__(settings)
        if config.o_groups % settings.shards:
            raise ValueError(f"shards ({settings.shards}) must divide o_groups ({config.o_groups})")
        self.config, self.kind = config, config.kind
        hidden_size, head_dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.head_count = config.num_attention_heads // settings.shards
        group_count = config.o_groups // settings.shards
        self.uses_fake_quantization = settings.rounding == "deepseek"
        self.window_fake_quantizer = self._resolve_fake_quantizer(window_fake_quantizer)
        output_sizes = config.get_hidden_projection_sizes()

        self.rope = Rope(config.qk_rope_head_dim // 2, settings)
        # The errors of `wx` persist in the caches, whose fake quantization would amplify int8's into full steps.
        if settings.uses_integer_matmul and not self.uses_fake_quantization:
            sizes = list(output_sizes.values())
            self.wx: WeightModule = ResidualIntegerLinear(
                hidden_size, sum(sizes), settings, sum(sizes[:RESIDUAL_MATRIX_COUNT])
            )
        else:
            self.wx = create_stacked_projection(hidden_size, output_sizes, settings, FP8_MATRIX_COUNT)
        self.q_norm = Norm(config.q_lora_rank, eps)
        self.wq_b = create_large_projection(config.q_lora_rank, self.head_count * head_dim, settings, "wq_b")
        # The head norm has no learned gain, so its weight holds the softmax scale.
        self.head_norm = Norm(head_dim, eps) if config.has_head_norm else None
        self.kv_norm = Norm(head_dim, eps)
        self.attn_sink = ConstantTensor(self.head_count, 1)
        self.wo_a = create_large_projection(
            self.head_count * head_dim, group_count * config.o_lora_rank, settings, "wo_a", group_count
        )
        self.wo_b = create_large_projection(group_count * config.o_lora_rank, hidden_size, settings, "wo_b")

    def forward(
        self, hidden_states: Tensor, positions: Tensor, lengths: Tensor, context: int | None = None, **state: Tensor
    ) -> Outputs:
        """`hidden_states` is [B, T, hidden]; `positions` and `lengths` are [B]. Caches are updated in place.

        `state` also holds the shared inputs that earlier layers produce.
        """
        step = Step(positions, lengths, hidden_states.shape[1])
        tokens = self.project_tokens(step.mask_padding(hidden_states), step)
        row_count, outputs = self._count_entries(context or self.settings.max_context), Outputs()

        keys: list[Keys] = [self.update_window(tokens, state, outputs)]
        if self.config.ratio:
            entries = self.update_compressed_cache(tokens, state, outputs)
            keys.append(
                self._create_entry_keys(
                    entries, row_count, tokens, self.select_entries(tokens, row_count, state, outputs)
                )
            )
        head_outputs = self.compute_attention(apply_projection(self, "wq_b", tokens.q_latent, outputs), tokens, keys)
        y = apply_projection(self, "wo_b", apply_projection(self, "wo_a", head_outputs.flatten(2), outputs), outputs)
        selected = {"selected": outputs.pop("selected")} if "selected" in outputs else {}  # must be the second output
        return {"output": step.mask_padding(y), **selected, **outputs}

    def project_tokens(self, x: Tensor, step: Step) -> TokenProjections:
        output_sizes = Counter[str]()
        for name, size in self.config.get_hidden_projection_sizes().items():
            output_sizes[name.rpartition(".")[0] if "compressor" in name else name] += size
        sizes = list(output_sizes.values())
        pieces = self.wx(x, sizes) if isinstance(self.wx, StackedProjection) else self.wx(x).split(sizes, -1)
        projected = dict(zip(output_sizes, pieces, strict=True))
        return TokenProjections(step, projected, self.q_norm(projected["wq_a"]), self.rope(step.position))

    def update_window(self, tokens: TokenProjections, state: Outputs, outputs: Outputs) -> Window:
        kv = tokens.rotation.apply(self.kv_norm(tokens.projected["wkv"]))
        kv = self.window_fake_quantizer(kv).to(self.settings.dtype)
        self._record_debug_output("rounded_kv", kv, tokens, outputs)
        window_rows, outputs["next_window"] = slide_window(state["window"], kv, tokens.step)
        return Window(window_rows, tokens.step, self.settings.form == "mask" and self.settings.tune == "gpu")

    def update_compressed_cache(self, tokens: TokenProjections, state: Outputs, outputs: Outputs) -> Tensor:
        """Append the entries that this step completes, and return the compressed cache."""
        raise NotImplementedError

    def select_entries(
        self, tokens: TokenProjections, row_count: int, state: Outputs, outputs: Outputs
    ) -> Selection | None:
        """Select each token's top-k of the first `row_count` entries. Return None to attend to all visible entries."""
        raise NotImplementedError

    @onnx_function("SparseAttention")
    def compute_attention(self, q: Tensor, tokens: TokenProjections, keys: list[Keys]) -> Tensor:
        """Return the per-head outputs [B, T, H, D], computed in token tiles so that the logits stay in the cache."""

        def attend_tile(q: Tensor, tile: slice) -> Tensor:
            rotation, segments = tokens.rotation.slice_tokens(tile), [key_set.get_segment(tile) for key_set in keys]
            segments = [concatenate_segments(segments)] if self.settings.form == "mask" else segments
            scaled_q = self.head_norm(q) if self.head_norm else q.float() * self.config.head_dim**-0.5
            output = compute_attention(rotation.apply(scaled_q).to(q.dtype), segments, self.attn_sink.weight)
            return rotation.inverse().apply(output).to(q.dtype)

        token_count = tokens.step.token_count
        tiles = (
            [slice(0, token_count)]
            if is_symbolic(token_count)
            else split_into_tiles(token_count, self._get_max_tile_tokens(keys))
        )
        return map_tiles(attend_tile, q.reshape(*q.shape[:2], self.head_count, -1), tiles, self.settings)

    def _resolve_fake_quantizer(self, fake_quantizer: FakeQuantizer) -> FakeQuantizer:
        return fake_quantizer if self.uses_fake_quantization else skip_fake_quantization

    def _compute_index_query(self, tokens: TokenProjections, outputs: Outputs) -> Query:
        assert self.indexer
        query: Query = self.indexer(tokens.q_latent, tokens.projected["indexer.weights_proj"], tokens.rotation)
        self._record_debug_output("rounded_index_q", query.q.flatten(2), tokens, outputs)
        return query

    def _select_all_entries(self, tokens: TokenProjections) -> Selection:
        return select_first_entries(self._count_visible_entries(tokens), self._get_slot_count())

    def _get_slot_count(self) -> int:
        """Return the number of slots in a selection."""
        return min(self.config.index_topk, self._count_entries(self.settings.max_context))

    def _record_debug_output(self, name: str, values: Tensor, tokens: TokenProjections, outputs: Outputs) -> None:
        """Add the fake-quantized `values` to `outputs`, because verification needs each value's rounding direction."""
        if self.uses_fake_quantization:
            outputs[name] = tokens.step.mask_padding(values)

    def _create_entry_keys(
        self, cache: Tensor, row_count: int, tokens: TokenProjections, selection: Selection | None
    ) -> Keys:
        if selection is None:
            return AllEntries(cache, row_count, self._count_visible_entries(tokens))
        return (
            GatheredEntries(cache, selection)
            if self.settings.form == "gather"
            else MaskedEntries(cache, row_count, selection)
        )

    def _count_visible_entries(self, tokens: TokenProjections) -> Tensor:
        """Return the number of entries visible to each token, [B, T]."""
        return torch.where(
            tokens.step.valid_token_mask, count_complete_groups(tokens.step.position + 1, self.config.ratio), 0
        )

    def _count_entries(self, context: int) -> int:
        """Return the maximum number of entries for `context` tokens."""
        if not self.config.ratio:
            return 0
        is_cache_size = is_symbolic(context) and self.settings.tune == "gpu"  # which a clamp would hide from the tracer
        return clamp_size(context // self.config.ratio, minimum=None if is_cache_size else 1)

    def _can_discard_entries(self, row_count: int) -> bool:
        """Return whether top-k can discard any of `row_count` entries. If not, the indexer's scores are not needed."""
        return self.config.max_dense_entries > 0 and (
            is_symbolic(row_count) or self.config.max_dense_entries < row_count
        )

    def _get_max_tile_tokens(self, keys: list[Keys]) -> int:
        key_count, is_gathered = sum(key_set.key_count for key_set in keys), isinstance(keys[-1], GatheredEntries)
        elements_per_token = (
            self.head_count * 2 * (key_count + self.config.head_dim) + is_gathered * key_count * self.config.head_dim
        )
        min_tokens = 2 if is_gathered else 8  # a CPU repacks shared keys for each tile's matmul
        min_tokens = min_tokens if self.settings.tune == "cpu" else 1
        return max(self.settings.tile_elements // (self.settings.batch_size * elements_per_token), min_tokens)

    def describe_kernel(self) -> KernelDescription | None:
        """The CPU's kernel has integer matmuls and no fake quantization, and the GPU's has every other format."""
        config = self.config
        attributes = {"eps": config.rms_norm_eps, "ratio": config.ratio, "top_k": config.max_dense_entries}
        if self.settings.tune == "gpu":
            fits_tiles = config.head_dim <= MAX_KERNEL_HEAD_DIM and not (
                self.indexer
                and (config.index_head_dim > MAX_KERNEL_INDEX_HEAD_DIM or config.index_n_heads > MAX_KERNEL_INDEX_HEADS)
            )
            return ("attention", attributes | self._get_gpu_kernel_attributes()) if fits_tiles else None
        return ("attention", attributes) if self._has_cpu_kernel() else None

    def _has_cpu_kernel(self) -> bool:
        return False

    def _get_gpu_kernel_attributes(self) -> dict[str, float]:
        """`rounding` is the DeepSeek version whose fake quantization applies, or 0 for none."""
        return {"top_k": self.config.index_topk, "rounding": self.model_version * self.uses_fake_quantization}

    def get_input_ports(self, token_count: int) -> list[Port]:
        return create_step_ports(self.settings, token_count, hidden_states=self.config.hidden_size)

    def state(self) -> list[Port]:
        shape = (self.settings.batch_size, self.config.sliding_window, self.config.head_dim)
        return [Port("window", shape, self.settings.dtype, "carried")]

    def get_context_thresholds(self) -> list[int]:
        return [self._get_max_context(self.config.max_dense_entries)] if self.config.max_dense_entries else []

    def _get_max_context(self, entry_count: int) -> int:
        """Return the longest context that has at most `entry_count` entries."""
        return (entry_count + 1) * self.config.ratio - 1

    def _count_scored_keys(self, row_count: int, token_count: int) -> tuple[int, int]:
        """Return the number of keys scored per token, and the number read per step."""
        return (row_count, row_count) if self.indexer and self._can_discard_entries(row_count) else (0, 0)

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        config, batch_size, entry_count = self.config, self.settings.batch_size, self._count_entries(context)
        scored_count, read_count = self._count_scored_keys(entry_count, token_count)
        unused_modules = (self.indexer.wq_b,) if self.indexer and not scored_count else ()
        weight_cost = estimate_projection_cost(
            (module for module in self.modules() if module not in unused_modules), batch_size * token_count
        )
        is_gathered = self._can_discard_entries(entry_count) and self.settings.form == "gather"
        key_count = config.sliding_window + (config.index_topk if is_gathered else entry_count)
        flops = (
            4 * self.head_count * config.head_dim * key_count
            + 2 * config.index_n_heads * config.index_head_dim * scored_count
        )
        cache_bytes = (key_count * config.head_dim + read_count * config.index_head_dim) * self.settings.dtype.itemsize
        return Cost(
            weight_cost.flops + batch_size * token_count * flops,
            weight_cost.bytes + batch_size * cache_bytes,
            weight_cost.integer_flops,
        )

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        config = self.config

        def load_shard(name: str, axis: int = 0) -> Tensor:
            return load_tensor(name).chunk(self.settings.shards, axis)[self.settings.shard]

        yield self.rope, compute_rope_frequencies(config.qk_rope_head_dim, config.rope_theta, config.yarn)
        yield self.wx, torch.cat([load_tensor(f"{name}.weight") for name in config.get_hidden_projection_sizes()])
        yield self.q_norm, load_tensor("q_norm.weight")
        yield self.wq_b, load_shard("wq_b.weight")
        if self.head_norm:
            yield self.head_norm, torch.full((config.head_dim,), config.head_dim**-0.5)
        yield self.kv_norm, load_tensor("kv_norm.weight")
        yield self.attn_sink, load_shard("attn_sink")[:, None]
        yield self.wo_a, load_shard("wo_a.weight")
        yield self.wo_b, load_shard("wo_b.weight", 1)

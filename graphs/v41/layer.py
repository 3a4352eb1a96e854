"""The DeepSeek-V4.1 attention layer in its four modes: window, full, reindex and reuse."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..block import Port, Settings, TensorLoader, WeightModule
from ..parts.fake_quantization import FP4, FP8, fake_quantize_blocks, fake_quantize_with_fp8_scales
from ..parts.layers import Linear, Norm
from ..parts.selection import Selection
from ..parts.step import create_cache_port
from ..parts.symbolic import is_symbolic
from ..v4.compressor import Compressor, PooledGroups
from ..v4.windowed import Outputs, TokenProjections, WindowedAttention
from .candidates import CandidateIndexer
from .config import V41Config

MAX_BLOCK_SIZE = 32  # the largest block of channels that any fake quantizer uses
fake_quantize_window = partial(fake_quantize_blocks, float_format=FP8._replace(block_size=MAX_BLOCK_SIZE))
fake_quantize_index = partial(fake_quantize_blocks, float_format=FP4)
fake_quantize_entries = partial(
    fake_quantize_with_fp8_scales, float_format=FP4._replace(block_size=16, min_amax=6 * 2.0**-9)
)


class V41Attention(WindowedAttention):
    """A shared input has the same port name as in the earlier layer that produces it."""

    model_version = 4.1
    config: V41Config
    indexer: CandidateIndexer | None

    def __init__(self, config: V41Config, settings: Settings) -> None:
        super().__init__(config, settings, fake_quantize_window)
        for name in ("head_dim", "index_head_dim") if config.has_indexer else ("head_dim",):
            if self.uses_fake_quantization and (width := getattr(config, name)) % MAX_BLOCK_SIZE:
                raise ValueError(f"deepseek rounding needs {name} ({width}) to be a multiple of {MAX_BLOCK_SIZE}")
        self.indexer = (
            CandidateIndexer(config, settings, self._resolve_fake_quantizer(fake_quantize_index))
            if config.has_indexer
            else None
        )
        if config.kind == "full":
            self.compressor = Compressor(
                config,
                settings,
                config.head_dim,
                self._resolve_fake_quantizer(fake_quantize_entries),
                settings.min_tail_length,
            )
            self.wk = Linear(config.head_dim, config.index_head_dim, settings)
            self.k_norm = Norm(config.index_head_dim, config.rms_norm_eps)

    def update_compressed_cache(self, tokens: TokenProjections, state: Outputs, outputs: Outputs) -> Tensor:
        """Append the completed entries. Each index key is computed from its entry before RoPE and fake quantization."""
        if self.kind != "full":
            return state["compressed"]
        assert self.indexer
        step, projections = tokens.step, tokens.projected["compressor"]
        if self.config.ratio == 1:
            groups = PooledGroups(self.compressor.norm(projections), tokens.rotation, step.start, step.valid_token_mask)
        else:
            groups, outputs["next_tail"] = self.compressor.pool_groups(projections, step, self.rope, state["tail"])
        keys = groups._replace(values=self.k_norm(self.wk(groups.values)))
        outputs["next_index_keys"] = keys.append_to_cache(state["index_keys"], self.indexer.fake_quantizer)
        outputs["next_compressed"] = groups.append_to_cache(state["compressed"], self.compressor.fake_quantizer)
        return outputs["next_compressed"]

    def select_entries(
        self, tokens: TokenProjections, row_count: int, state: Outputs, outputs: Outputs
    ) -> Selection | None:
        config, indexer, visible_counts = self.config, self.indexer, self._count_visible_entries(tokens)
        if not indexer:
            return (
                Selection.from_ranked(state["selected"], visible_counts)
                if self._can_discard_entries(row_count)
                else None
            )
        if config.candidates == "made" and not is_symbolic(row_count):
            outputs["candidates"] = indexer.select_all_blocks(visible_counts, self._get_candidate_slot_count())
        if not self._can_discard_entries(row_count):
            outputs["selected"] = self._select_all_entries(tokens).to_output_indices()
            return None

        query = self._compute_index_query(tokens, outputs)
        keys = outputs.get("next_index_keys", state["index_keys"]).flatten(1, 2)
        if is_symbolic(row_count) and config.candidates != "none":
            scores = indexer.compute_all_scores(query, keys, row_count)
            if config.candidates == "made":
                selection, outputs["candidates"] = indexer.select_scored_entries_and_blocks(scores, visible_counts)
            else:
                selection = indexer.select_scored_candidates(scores, state["candidates"], visible_counts)
        elif config.candidates == "none" or row_count <= config.candidate_entry_count:
            selection = indexer.select_top_entries(query, keys, row_count, visible_counts)
        elif config.candidates == "made":
            selection, outputs["candidates"] = indexer.select_entries_and_candidates(
                query, keys, row_count, visible_counts
            )
        else:
            selection = indexer.select_from_candidates(query, keys, state["candidates"], visible_counts)
        indices = selection.to_output_indices()
        outputs["selected"] = indices if is_symbolic(row_count) else _pad_selection(indices, self._get_slot_count())
        return selection

    def _get_gpu_kernel_attributes(self) -> dict[str, float]:
        return super()._get_gpu_kernel_attributes() | {
            "candidate_block_size": self.config.candidate_block_size,
            "makes_candidates": self.config.candidates == "made",
        }

    def _get_candidate_slot_count(self) -> int:
        config = self.config
        return min(
            config.candidate_topk_blocks,
            -(-self._count_entries(self.settings.max_context) // config.candidate_block_size),
        )

    def _create_cache_port(self, name: str) -> Port:
        """The index keys need whole blocks, and a function with symbolic sizes needs equal rows in both caches."""
        config = self.config
        width = config.head_dim if name == "compressed" else config.index_head_dim
        return create_cache_port(
            name, self.settings, width, config.ratio, config.ratio - 1, config.candidate_block_size
        )

    def get_input_ports(self, token_count: int) -> list[Port]:
        def create_shared_port(name: str) -> Port:
            if name in ("compressed", "index_keys"):
                return self._create_cache_port(name)._replace(role="borrowed")
            slot_count = self._get_slot_count() if name == "selected" else self._get_candidate_slot_count()
            return Port(name, (self.settings.batch_size, token_count, slot_count), torch.int64)

        return [*super().get_input_ports(token_count), *map(create_shared_port, self.config.takes())]

    def state(self) -> list[Port]:
        if self.kind != "full":
            return super().state()
        _, tail_port = self.compressor.create_state_ports("compressed", "tail")
        cache_ports = map(self._create_cache_port, ("compressed", "index_keys"))
        return [*super().state(), *cache_ports, *[tail_port] * (self.config.ratio > 1)]

    def get_context_thresholds(self) -> list[int]:
        uses_candidates = self.indexer and self.config.candidates != "none"
        return [
            *super().get_context_thresholds(),
            *([self._get_max_context(self.config.candidate_entry_count)] if uses_candidates else []),
        ]

    def _count_scored_keys(self, row_count: int, token_count: int) -> tuple[int, int]:
        if "candidates" in self.config.takes() and row_count > (candidate_count := self.config.candidate_entry_count):
            return candidate_count, token_count * candidate_count
        return super()._count_scored_keys(row_count, token_count)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield from super().iter_checkpoint_tensors(load_tensor)
        if self.indexer:
            yield from self.indexer.iter_checkpoint_tensors(load_tensor)
        if self.kind == "full":
            yield from self.compressor.iter_checkpoint_tensors(load_tensor, "compressor")
            yield self.wk, load_tensor("indexer.wk.weight")
            yield self.k_norm, load_tensor("indexer.k_norm.weight")


def _pad_selection(selected: Tensor, slot_count: int) -> Tensor:
    """Pad `selected` with -1 to `slot_count`, for candidates that hold fewer entries than top-k."""
    if not (padding_count := slot_count - selected.shape[-1]):
        return selected
    padding = torch.full((), -1, device=selected.device).expand(*selected.shape[:2], padding_count)
    return torch.cat([selected, padding], -1)

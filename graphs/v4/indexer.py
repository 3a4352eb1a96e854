"""DeepSeek-V4's lightning indexer: computes its queries and selects the top-scoring entries."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..block import Settings, TensorLoader, WeightModule
from ..parts.fake_quantization import FakeQuantizer
from ..parts.integer import IntegerLinear
from ..parts.projections import create_exact_projection, create_large_projection
from ..parts.rope import RopeRotation
from ..parts.scores import FloatScores, IntegerScores, PerTokenScores, rescore_entries, split_key_tiles
from ..parts.selection import Selection, select_top_k, select_top_k_among
from ..parts.step import map_tiles, split_into_tiles
from ..parts.symbolic import clamp_size, is_symbolic
from .config import V4Config

MIN_TILE_TOKENS = 4  # every tile reads the keys again
# Integer scoring amortises quantizing all keys from this many tokens per step, and this multiple of top-k entries.
INTEGER_MIN_TOKENS, INTEGER_MIN_TOP_K_MULTIPLE = 8, 4
# Integer scores are off by a few ranks, so top-k / divisor entries on each side of the cutoff are rescored in floats.
RESCORE_MARGIN_DIVISOR, MIN_RESCORE_MARGIN = 8, 16
KEY_COPY_DIVISOR = 8  # limits a key tile that is used immediately to `tile_elements` / this, to fit a per-core cache
PER_TOKEN_MAX_HEADS = 32  # up to this head count, `PerTokenScores` is faster on a CPU
# It is faster only on tiles smaller by this divisor. The tile count is limited, since many tiles slow graph loading.
PER_TOKEN_TILE_DIVISOR, PER_TOKEN_MAX_TILES = 4, 32


class Query(NamedTuple):
    q: Tensor  # [B, T, H, D]
    weights: Tensor  # [B, T, H]


class Indexer(nn.Module):
    def __init__(self, config: V4Config, settings: Settings, fake_quantizer: FakeQuantizer) -> None:
        super().__init__()
        self.head_count, self.top_k = config.index_n_heads, config.index_topk
        self.settings, self.fake_quantizer = settings, fake_quantizer
        self._float_scorer_type = (
            PerTokenScores if settings.tune == "cpu" and self.head_count <= PER_TOKEN_MAX_HEADS else FloatScores
        )
        # Fake quantization to FP4 would amplify int8's small errors into full quantization steps.
        create_projection = create_large_projection if settings.rounding == "none" else create_exact_projection
        self.wq_b = create_projection(
            config.q_lora_rank, self.head_count * config.index_head_dim, settings, "indexer.wq_b"
        )

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        yield self.wq_b, load_tensor("indexer.wq_b.weight")

    def forward(self, q_latent: Tensor, weights: Tensor, rotation: RopeRotation) -> Query:
        """Compute the indexer's query from the layer's low-rank query `q_latent` and the per-head `weights`."""
        q = self.wq_b(q_latent).reshape(*q_latent.shape[:2], self.head_count, -1)
        return Query(self.fake_quantizer(rotation.apply(q)), weights)

    def select_top_entries(self, query: Query, keys: Tensor, row_count: int, visible_counts: Tensor) -> Selection:
        """Select each token's top-k among the first `visible_counts` [B, T] of the first `row_count` `keys`."""
        if is_symbolic(row_count):
            return self.select_scored_entries(self.compute_all_scores(query, keys, row_count), visible_counts)
        is_large_step = (
            visible_counts.shape[1] >= INTEGER_MIN_TOKENS and row_count >= INTEGER_MIN_TOP_K_MULTIPLE * self.top_k
        )
        if is_large_step and isinstance(self.wq_b, IntegerLinear):
            margin = min(max(self.top_k // RESCORE_MARGIN_DIVISOR, MIN_RESCORE_MARGIN), self.top_k)
            select_indices = partial(select_top_k, slot_count=self.top_k + margin)
            ranked = self._rank_entries(IntegerScores, query, keys, row_count, visible_counts, select_indices)
            rescore_candidates = ranked[..., self.top_k - margin :]
            rescored = select_top_k_among(
                rescore_candidates, rescore_entries(*query, keys, rescore_candidates), visible_counts, margin
            )
            entries = torch.cat([ranked[..., : self.top_k - margin], rescored], -1) if margin < self.top_k else rescored
        else:
            select_indices = partial(select_top_k, slot_count=self.top_k)
            entries = self._rank_entries(
                self._float_scorer_type, query, keys, row_count, visible_counts, select_indices
            )
        return Selection.from_ranked(entries, visible_counts)

    def compute_all_scores(self, query: Query, keys: Tensor, row_count: int) -> Tensor:
        """Return [B, T, row_count] from one tile in floating point, as a symbolic `row_count` requires."""
        scores = FloatScores(*query, [keys[:, :row_count]])
        return scores.compute_scores(scores.q, slice(None))

    def select_scored_entries(self, scores: Tensor, visible_counts: Tensor) -> Selection:
        """There may be fewer `scores` than top-k."""
        entries = select_top_k(scores, visible_counts, clamp_size(scores.shape[-1], maximum=self.top_k))
        return Selection.from_ranked(entries, visible_counts)

    def _rank_entries(
        self,
        scorer_type: type[FloatScores | IntegerScores],
        query: Query,
        keys: Tensor,
        row_count: int,
        visible_counts: Tensor,
        select_indices: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Return the indices [B, T, slots] from `select_indices(scores, visible_counts)`, computed in token tiles."""
        (batch_size, token_count), tile_elements = visible_counts.shape, self.settings.tile_elements
        token_tiles = split_into_tiles(
            token_count,
            max(tile_elements // (batch_size * self.head_count * row_count), -(-MIN_TILE_TOKENS // batch_size)),
        )
        max_tile_keys = tile_elements // (batch_size * self.head_count * token_tiles[0].stop)
        if scorer_type is PerTokenScores:
            max_tile_keys = min(
                max_tile_keys, max(max_tile_keys // PER_TOKEN_TILE_DIVISOR, row_count // PER_TOKEN_MAX_TILES)
            )
        if len(token_tiles) == 1:
            max_tile_keys = min(max_tile_keys, tile_elements // (KEY_COPY_DIVISOR * batch_size * keys.shape[-1]))
        scores = scorer_type(*query, split_key_tiles(keys, split_into_tiles(row_count, max_tile_keys)))

        def rank_tile(q: Tensor, tile: slice) -> Tensor:
            return select_indices(scores.compute_scores(q, tile), visible_counts[:, tile])

        return map_tiles(rank_tile, scores.q, token_tiles, self.settings)

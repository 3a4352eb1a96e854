"""Two-level top-k: one layer selects the top blocks of entries as candidates, and later layers score only those.

`candidates` [B, T, blocks] holds block indices in ascending order, padded with -1. The last valid index is the newest
visible block.
"""

import torch
from torch import Tensor

from ..block import Settings
from ..parts.fake_quantization import FakeQuantizer
from ..parts.ops import select_top_indices
from ..parts.scores import FloatScores
from ..parts.selection import MASKED_SCORE, Selection, gather_per_token, select_first_entries, select_top_k
from ..parts.step import count_complete_groups, map_tiles, split_into_tiles, take_rows
from ..parts.symbolic import clamp_size
from ..v4.indexer import KEY_COPY_DIVISOR, Indexer, Query
from .config import V41Config


class CandidateIndexer(Indexer):
    """In `keys` [B, N, D], N is a multiple of the block size. Each token sees the first `visible_counts` [B, T]."""

    def __init__(self, config: V41Config, settings: Settings, fake_quantizer: FakeQuantizer) -> None:
        super().__init__(config, settings, fake_quantizer)
        self.block_count, self.block_size = config.candidate_topk_blocks, config.candidate_block_size

    def select_all_blocks(self, visible_counts: Tensor, slot_count: int) -> Tensor:
        return select_first_entries(self._count_blocks(visible_counts), slot_count).to_output_indices()

    def select_entries_and_candidates(
        self, query: Query, keys: Tensor, row_count: int, visible_counts: Tensor
    ) -> tuple[Selection, Tensor]:
        """Select both from one scoring of the first `row_count` keys, which exceed the candidates' capacity."""
        slot_count = min(self.top_k, row_count)

        def select_indices(scores: Tensor, tile_counts: Tensor) -> Tensor:
            return torch.cat(
                [
                    select_top_k(scores, tile_counts, slot_count),
                    self._select_top_blocks(scores, tile_counts, self.block_count),
                ],
                -1,
            )

        indices = self._rank_entries(
            self._float_scorer_type,
            query,
            keys,
            row_count + -row_count % self.block_size,
            visible_counts,
            select_indices,
        )
        entries, blocks = indices.split([slot_count, self.block_count], -1)
        selection = Selection.from_ranked(entries, visible_counts)
        return selection, _sort_blocks(Selection.from_ranked(blocks, self._count_blocks(visible_counts)))

    def select_from_candidates(
        self, query: Query, keys: Tensor, candidates: Tensor, visible_counts: Tensor
    ) -> Selection:
        """Select each token's top-k by scoring only the keys in its `candidates`."""
        capacity = self.block_count * self.block_size
        blocks, candidate_counts = self._read_candidates(candidates, visible_counts)
        if capacity <= self.top_k:
            local_selection = select_first_entries(candidate_counts, capacity)
        else:
            local_selection = Selection.from_ranked(
                self._select_candidate_indices(query, keys, blocks, candidate_counts), candidate_counts
            )
        return self._map_to_entries(local_selection, blocks, visible_counts)

    def select_scored_entries_and_blocks(self, scores: Tensor, visible_counts: Tensor) -> tuple[Selection, Tensor]:
        """`select_entries_and_candidates` for a symbolic number of `scores`, which need not be whole blocks."""
        block_count = (scores.shape[-1] + (self.block_size - 1)) // self.block_size
        padding = torch.zeros((), device=scores.device).expand(*visible_counts.shape, self.block_size)
        padded_scores = torch.cat([scores, padding], -1)[..., : block_count * self.block_size]
        slot_count = clamp_size(block_count, maximum=self.block_count)
        blocks = self._select_top_blocks(padded_scores, visible_counts, slot_count)
        candidates = _sort_blocks(Selection.from_ranked(blocks, self._count_blocks(visible_counts)))
        return self.select_scored_entries(scores, visible_counts), candidates

    def select_scored_candidates(self, scores: Tensor, candidates: Tensor, visible_counts: Tensor) -> Selection:
        """`select_from_candidates` for symbolic sizes, from the `scores` of all entries."""
        blocks, candidate_counts = self._read_candidates(candidates, visible_counts)
        entries = blocks[..., None] * self.block_size + torch.arange(self.block_size, device=blocks.device)
        entries = entries.reshape(*visible_counts.shape, blocks.shape[-1] * self.block_size)
        candidate_scores = gather_per_token(scores, entries.clamp(max=scores.shape[-1] - 1))
        return self._map_to_entries(
            self.select_scored_entries(candidate_scores, candidate_counts), blocks, visible_counts
        )

    def _read_candidates(self, candidates: Tensor, visible_counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the blocks, and how many of their entries are visible. Only the last block may be partly so."""
        visible_block_counts = self._count_blocks(visible_counts)
        discarded_counts = (visible_block_counts - self.block_count).clamp(min=0) * self.block_size
        return Selection.from_ranked(candidates, visible_block_counts).entries, visible_counts - discarded_counts

    def _map_to_entries(self, local_selection: Selection, blocks: Tensor, visible_counts: Tensor) -> Selection:
        """`local_selection` indexes the concatenated entries of each token's `blocks`."""
        block_slots = count_complete_groups(local_selection.entries, self.block_size)
        entries = local_selection.entries + (gather_per_token(blocks, block_slots) - block_slots) * self.block_size
        return Selection.from_ranked(torch.where(local_selection.valid, entries, -1), visible_counts)

    def _select_candidate_indices(self, query: Query, keys: Tensor, blocks: Tensor, candidate_counts: Tensor) -> Tensor:
        """Return the top-k indices into the concatenated entries of each token's `blocks`."""
        (batch_size, token_count), width = candidate_counts.shape, keys.shape[-1]
        scores, key_blocks = FloatScores(*query, [keys]), keys.reshape(batch_size, -1, self.block_size * width)

        def score_tile(q: Tensor, tile: slice) -> Tensor:
            return scores.compute_per_token_scores(
                q, tile, take_rows(key_blocks, blocks[:, tile]).reshape(*q.shape[:2], -1, width)
            )

        max_tile_tokens = self.settings.tile_elements // (
            KEY_COPY_DIVISOR * batch_size * self.block_count * self.block_size * width
        )
        candidate_scores = map_tiles(
            score_tile, scores.q, split_into_tiles(token_count, max_tile_tokens), self.settings
        )
        return select_top_k(candidate_scores, candidate_counts, self.top_k)

    def _select_top_blocks(self, scores: Tensor, visible_counts: Tensor, slot_count: int) -> Tensor:
        """Select blocks by maximum entry score. The newest is always selected, so its masked entries have no effect."""
        block_scores = scores.reshape(*visible_counts.shape, scores.shape[-1] // self.block_size, self.block_size).amax(
            -1
        )
        visible_block_counts = self._count_blocks(visible_counts)
        is_newest = (
            torch.arange(block_scores.shape[-1], device=block_scores.device) >= (visible_block_counts - 1)[..., None]
        )
        return select_top_k(torch.where(is_newest, -MASKED_SCORE, block_scores), visible_block_counts, slot_count)

    def _count_blocks(self, entry_counts: Tensor) -> Tensor:
        return count_complete_groups(entry_counts + (self.block_size - 1), self.block_size)


def _sort_blocks(blocks: Selection) -> Tensor:
    """Return the indices of `blocks` in ascending order, so that ties among their entries go to the lower index."""
    slot_count = blocks.entries.shape[-1]
    order = select_top_indices(torch.where(blocks.valid, -blocks.entries.float(), MASKED_SCORE), slot_count)
    return gather_per_token(blocks.to_output_indices(), order)

"""Top-k over the lightning indexer's scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from .ops import select_top_indices
from .step import take_rows

# ONNX Runtime's CUDA TopK pads its candidates with the lowest float and arbitrary indices, which must rank below this.
MASKED_SCORE = -3e38


class Selection(NamedTuple):
    """The indices `entries` [B, T, K], and the mask `valid` of slots with a visible entry. Valid slots come first."""

    entries: Tensor
    valid: Tensor

    def to_output_indices(self) -> Tensor:
        return torch.where(self.valid, self.entries, -1)

    @staticmethod
    def from_ranked(ranked: Tensor, visible_counts: Tensor) -> Selection:
        """Keep the indices in `ranked` below `visible_counts` [B, T]. A GPU's top-k returns any index for a NaN."""
        valid = (ranked >= 0) & (ranked < visible_counts[..., None])
        return Selection(torch.where(valid, ranked, 0), valid)

    def slice_tokens(self, tile: slice) -> Selection:
        return Selection(self.entries[:, tile], self.valid[:, tile])

    def as_mask(self, entry_count: int) -> Tensor:
        """Return a mask [B, T, entry_count] that is true at the selected entries."""
        # Invalid slots are scattered to an extra column, since they may repeat an entry.
        zeros = torch.zeros((), device=self.entries.device).expand(*self.entries.shape[:-1], entry_count + 1)
        indices = torch.where(self.valid, self.entries, entry_count)
        return zeros.scatter(-1, indices, self.valid.float())[..., :entry_count] > 0.5


def select_first_entries(visible_counts: Tensor, slot_count: int) -> Selection:
    """Select the first `visible_counts` [B, T] entries, in order."""
    index = torch.arange(slot_count, device=visible_counts.device)
    return Selection(index.expand(*visible_counts.shape, slot_count), index < visible_counts[..., None])


def select_top_k(scores: Tensor, visible_counts: Tensor, slot_count: int) -> Tensor:
    """Return the indices of the top `slot_count` of `scores` [B, T, N].

    Entries at or beyond `visible_counts` [B, T] rank last, and their scores may be any value.
    """
    visible = torch.arange(scores.shape[-1], device=scores.device) < visible_counts[..., None]
    return select_top_indices(torch.where(visible, scores, MASKED_SCORE), slot_count)


def select_top_k_among(entries: Tensor, scores: Tensor, visible_counts: Tensor, slot_count: int) -> Tensor:
    """Return the top per-token `entries` [B, T, S] by `scores`. Those beyond `visible_counts` [B, T] rank last."""
    indices = select_top_indices(torch.where(entries < visible_counts[..., None], scores, MASKED_SCORE), slot_count)
    return gather_per_token(entries, indices)


def gather_per_token(values: Tensor, indices: Tensor) -> Tensor:
    """Gather from each token's `values` [B, T, S] at its `indices` [B, T, K]."""
    return take_rows(values.reshape(-1, values.shape[-1], 1), indices.flatten(0, 1)).reshape(indices.shape)

"""The keys that a V4 token attends over. Each class returns its `KeyValueSegment` for a tile of the step's tokens."""

from dataclasses import dataclass

from torch import Tensor

from ..parts.attention import KeyValueSegment
from ..parts.selection import Selection, select_first_entries
from ..parts.step import Step, take_rows


@dataclass
class Window:
    """`rows` [B, W + T, D] has the step's token t in row W + t. A tile needs only the rows in its tokens' windows.

    If `uses_all_rows` is set, every tile uses all rows, so that a concatenation with other keys is the same for all
    tiles.
    """

    rows: Tensor
    step: Step
    uses_all_rows: bool

    @property
    def key_count(self) -> int:
        return self.rows.shape[1] - self.step.token_count

    def get_segment(self, tile: slice) -> KeyValueSegment:
        step, window_size = self.step, self.key_count
        start, stop = (0, step.token_count) if self.uses_all_rows else (tile.start, tile.stop)
        keys = self.rows[:, start + 1 : stop + window_size]
        key_indices = step.arange(keys.shape[1])
        offsets = key_indices - (step.arange(tile.stop - tile.start) + (tile.start - start))[:, None]
        is_in_sequence = key_indices >= (window_size - 1 - start) - step.start
        return KeyValueSegment(
            keys, keys, ((offsets >= 0) & (offsets < window_size))[:, None] & is_in_sequence[:, None, None]
        )


@dataclass
class AllEntries:
    """The first `visible_counts` [B, T] of the first `key_count` rows of `cache` [B, 1, rows, D]."""

    cache: Tensor
    key_count: int
    visible_counts: Tensor

    def get_segment(self, tile: slice) -> KeyValueSegment:
        return _create_shared_segment(
            self.cache, select_first_entries(self.visible_counts[:, tile], self.key_count).valid
        )


@dataclass
class MaskedEntries:
    """The first `key_count` rows of `cache`, with the rows outside `selection` masked."""

    cache: Tensor
    key_count: int
    selection: Selection

    def get_segment(self, tile: slice) -> KeyValueSegment:
        return _create_shared_segment(self.cache, self.selection.slice_tokens(tile).as_mask(self.key_count))


@dataclass
class GatheredEntries:
    """A copy of the rows of `cache` in each token's `selection`."""

    cache: Tensor
    selection: Selection

    @property
    def key_count(self) -> int:
        return self.selection.entries.shape[-1]

    def get_segment(self, tile: slice) -> KeyValueSegment:
        entries, valid = self.selection.slice_tokens(tile)
        rows = take_rows(self.cache.flatten(1, 2), entries)
        return KeyValueSegment(rows, rows, valid[:, :, None])


Keys = Window | AllEntries | MaskedEntries | GatheredEntries


def _create_shared_segment(cache: Tensor, visible: Tensor) -> KeyValueSegment:
    entries = cache[:, :, : visible.shape[-1]].flatten(1, 2)
    return KeyValueSegment(entries, entries, visible[:, :, None])

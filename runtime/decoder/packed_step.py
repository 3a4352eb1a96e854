"""A step whose tokens are packed: those of each slot follow those of the slot before it, with no padding."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..backends.gpu.tensors import Tensor


class PackedStep(NamedTuple):
    """For each slot, `token_counts` has its tokens in `inputs`, and `offsets` the index of the first.

    With `skips_last_layers`, the step ends at the last layer that has a cache, and has no outputs.
    """

    inputs: Mapping[str, Tensor]
    token_counts: list[int]
    offsets: dict[int, int]
    skips_last_layers: bool = False
    proposes_blocks: bool = False

    @property
    def row_count(self) -> int:
        return next(iter(self.inputs.values())).shape[0]

    def iter_slot_rows(self) -> Iterator[tuple[int, slice]]:
        """Yield each slot with its rows of `inputs`, of which it takes the first `token_counts[slot]`."""
        for slot, rows in zip(self.offsets, itertools.pairwise([*self.offsets.values(), self.row_count]), strict=True):
            yield slot, slice(*rows)

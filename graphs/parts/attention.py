"""One softmax over several key-value segments, with one combined mask."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MASKED_LOGIT = -1e30  # finite, so that no runtime has to subtract infinities


class KeyValueSegment(NamedTuple):
    """Entries for queries [B, T, H, D] to attend over.

    `keys` and `values` are [B, S, D] if all T tokens share them, or else [B, T, S, D]. `visible` broadcasts to
    [B, T, 1, S]. Masked entries must be finite, unless `is_nonempty` is set and false, which ignores the segment.
    """

    keys: Tensor
    values: Tensor
    visible: Tensor
    is_nonempty: Tensor | None = None


def compute_attention(q: Tensor, segments: Sequence[KeyValueSegment], sinks: Tensor | None = None) -> Tensor:
    """Compute attention of the scaled queries `q` over all `segments`. `sinks` broadcasts to [B, T, H, 1].

    The logits are concatenated instead of the keys, which gives the same softmax without copying any entry.
    """
    logits = [
        _zero_if_empty(segment, matmul_heads(q, segment.keys.to(q.dtype).transpose(-1, -2))).float()
        for segment in segments
    ]
    visible = [segment.visible for segment in segments]
    if sinks is not None:
        logits.append(sinks.expand(*q.shape[:-1], 1))
        visible.append(torch.ones(*visible[0].shape[:-1], 1, dtype=torch.bool, device=q.device))
    probabilities = (
        (torch.cat(logits, -1) + create_additive_mask(torch.cat(visible, -1))).softmax(-1).to(segments[0].values.dtype)
    )
    segment_probabilities = probabilities.split([segment_logits.shape[-1] for segment_logits in logits], -1)
    first, *rest = (
        _zero_if_empty(segment, matmul_heads(segment_probabilities[i], segment.values))
        for i, segment in enumerate(segments)
    )
    return sum(rest, first)


def concatenate_segments(segments: Sequence[KeyValueSegment]) -> KeyValueSegment:
    """Concatenate the keys, the values and the masks of `segments`, each into one tensor, as `form="mask"` requires."""
    return KeyValueSegment(
        torch.cat([segment.keys for segment in segments], -2),
        torch.cat([segment.values for segment in segments], -2),
        torch.cat([segment.visible for segment in segments], -1),
    )


def create_additive_mask(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, MASKED_LOGIT)


def matmul_heads(a: Tensor, b: Tensor) -> Tensor:
    """Multiply `a` [B, T, H, X] by `b`. A shared `b` [B, X, Y] is never repeated: T and H form one matmul's rows."""
    if b.dim() == a.dim():
        return a @ b
    return (a.flatten(1, 2) @ b).reshape(*a.shape[:-1], -1)


def _zero_if_empty(segment: KeyValueSegment, x: Tensor) -> Tensor:
    return x if segment.is_nonempty is None else torch.where(segment.is_nonempty, x, 0.0)

"""The attention core: one query per sequence, over raw and compressed entries that the caller stores."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from .block import Block, Cost, Port, Settings
from .parts.attention import KeyValueSegment, compute_attention, concatenate_segments
from .parts.scores import FloatScores, split_key_tiles
from .parts.selection import Selection, select_first_entries, select_top_k
from .parts.step import split_into_tiles, take_rows


def hca_attention(
    q: Tensor,
    raw_k: Tensor,
    raw_v: Tensor,
    compressed_k: Tensor,
    compressed_v: Tensor,
    *,
    raw_length: Tensor | None = None,
    compressed_length: Tensor | None = None,
    sinks: Tensor | None = None,
    form: str = "gather",
) -> Tensor:
    """Compute attention with one softmax over all raw and all compressed entries.

    `q` is [B, H, Dk], keys are [B, entries, H, Dk], values [B, entries, H, Dv], and the result [B, H, Dv]. `raw_length`
    and `compressed_length` [B] count the valid rows, all by default; the other rows may hold any value. `sinks` [H] are
    logits with no value vector.
    """
    kv_sets = [
        _KeyValueSet.from_all_entries(raw_k, raw_v, raw_length),
        _KeyValueSet.from_all_entries(compressed_k, compressed_v, compressed_length),
    ]
    return _compute_core_attention(q, kv_sets, sinks, form)


def csa_attention(
    q: Tensor,
    raw_k: Tensor,
    raw_v: Tensor,
    compressed_k: Tensor,
    compressed_v: Tensor,
    indexer_q: Tensor,
    indexer_keys: Tensor,
    indexer_weights: Tensor,
    top_k: int,
    *,
    raw_length: Tensor | None = None,
    compressed_length: Tensor | None = None,
    sinks: Tensor | None = None,
    form: str = "gather",
) -> Tensor:
    """Compute `hca_attention` over only the `top_k` compressed entries that the lightning indexer scores highest.

    `indexer_q` is [B, Hi, Di], `indexer_keys` [B, entries, Di] and `indexer_weights` [B, Hi]. Ties go to the lower
    index.
    """
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    if indexer_keys.shape[:2] != compressed_k.shape[:2]:
        raise ValueError(
            f"indexer_keys {list(indexer_keys.shape)} must have one row for each compressed entry: "
            f"expected leading dimensions {list(compressed_k.shape[:2])}"
        )
    selection = _select_entries(
        indexer_q, indexer_keys, indexer_weights, compressed_length, top_k, Settings().tile_elements
    )
    raw = _KeyValueSet.from_all_entries(raw_k, raw_v, raw_length)
    return _compute_core_attention(q, [raw, _KeyValueSet(compressed_k, compressed_v, selection)], sinks, form)


@dataclass
class _KeyValueSet:
    """`keys` and `values` [B, N, H, D], and the `selection` to attend over. In a segment, heads use the T axis."""

    keys: Tensor
    values: Tensor
    selection: Selection

    @staticmethod
    def from_all_entries(keys: Tensor, values: Tensor, length: Tensor | None) -> _KeyValueSet:
        return _KeyValueSet(keys, values, select_first_entries(_count_valid_entries(keys, length), keys.shape[1]))

    def to_gathered_segment(self) -> KeyValueSegment:
        """Gather the selected entries, heads first, in one operation. Invalid slots repeat a valid entry."""
        index, valid = self.selection
        head_count = self.keys.shape[2]
        row_indices = (
            torch.where(valid, index, index[..., :1]) * head_count
            + torch.arange(head_count, device=index.device)[:, None]
        )
        keys, values = (take_rows(x.flatten(1, 2), row_indices) for x in (self.keys, self.values))
        return KeyValueSegment(keys, values, valid[:, :, None], is_nonempty=valid[:, :, None, :1])

    def to_masked_segment(self) -> KeyValueSegment:
        visible = self.selection.as_mask(self.keys.shape[1])[:, :, None]
        entry_mask = visible.reshape(visible.shape[0], -1, 1, 1)
        keys, values = (torch.where(entry_mask, x, 0.0).transpose(1, 2) for x in (self.keys, self.values))
        return KeyValueSegment(keys, values, visible)


def _count_valid_entries(entries: Tensor, length: Tensor | None) -> Tensor:
    batch_size, row_count = entries.shape[:2]
    return (
        torch.full((batch_size, 1), row_count, device=entries.device)
        if length is None
        else length[:, None].clamp(max=row_count)
    )


def _select_entries(
    q: Tensor, keys: Tensor, weights: Tensor, length: Tensor | None, top_k: int, tile_elements: int
) -> Selection:
    entry_count, valid_count = keys.shape[1], _count_valid_entries(keys, length)
    if entry_count <= top_k:
        return select_first_entries(valid_count, entry_count)
    scores = FloatScores(
        q[:, None],
        weights[:, None],
        split_key_tiles(keys, split_into_tiles(entry_count, tile_elements // weights.numel())),
    )
    return Selection.from_ranked(
        select_top_k(scores.compute_scores(scores.q, slice(None)), valid_count, top_k), valid_count
    )


def _compute_core_attention(q: Tensor, kv_sets: list[_KeyValueSet], sinks: Tensor | None, form: str) -> Tensor:
    if form not in ("gather", "mask"):
        raise ValueError(f"form must be 'gather' or 'mask', not {form!r}")
    for name, kv_set in zip(("raw", "compressed"), kv_sets, strict=True):
        leading_shape = (q.shape[0], *kv_set.keys.shape[1:2], *q.shape[1:2])
        if kv_set.keys.shape != (*leading_shape, q.shape[-1]) or kv_set.values.shape != (
            *leading_shape,
            kv_sets[0].values.shape[-1],
        ):
            raise ValueError(
                f"{name}_k {list(kv_set.keys.shape)} and {name}_v {list(kv_set.values.shape)} must be "
                f"[B, entries, H, Dk] and [B, entries, H, Dv] for q {list(q.shape)}, which is [B, H, Dk]"
            )
    nonempty_sets = [kv_set for kv_set in kv_sets if kv_set.keys.shape[1]]
    if not nonempty_sets:
        return q.new_zeros(*q.shape[:2], kv_sets[0].values.shape[-1])
    segments = (
        [concatenate_segments([kv_set.to_masked_segment() for kv_set in nonempty_sets])]
        if form == "mask"
        else [kv_set.to_gathered_segment() for kv_set in nonempty_sets]
    )
    scaled_q = q.float() * q.shape[-1] ** -0.5  # the caller's logits are unbounded, so they are computed in float32
    return compute_attention(
        scaled_q[:, :, None], segments, None if sinks is None else sinks.float()[:, None, None]
    ).flatten(2)


@dataclass(frozen=True)
class CoreConfig:
    """Dimensions of the attention core. `top_k=0` selects HCA, which has no indexer."""

    n_heads: int
    qk_head_dim: int
    v_head_dim: int
    n_raw: int
    n_compressed: int
    index_n_heads: int = 0
    index_head_dim: int = 0
    top_k: int = 0

    def __post_init__(self) -> None:
        if min(astuple(self)) < 0 or (self.top_k and not (self.index_n_heads and self.index_head_dim)):
            raise ValueError(
                f"sizes must be non-negative, and top_k > 0 requires index_n_heads and index_head_dim, got {self}"
            )
        if not self.n_raw + self.n_compressed:
            raise ValueError("n_raw and n_compressed cannot both be 0")


class CoreAttention(Block):
    """The attention core as a block with no weights and no state."""

    supported_options = frozenset({"form"})
    config: CoreConfig

    def __init__(self, config: CoreConfig, settings: Settings) -> None:
        super().__init__(settings)
        self.config, self.kind = config, "csa_core" if config.top_k else "hca_core"

    def forward(self, context: int | None = None, **inputs: Tensor) -> dict[str, Tensor]:
        raw = _KeyValueSet.from_all_entries(inputs["raw_k"], inputs["raw_v"], inputs["raw_length"])
        compressed = _KeyValueSet.from_all_entries(
            inputs["compressed_k"], inputs["compressed_v"], inputs["compressed_length"]
        )
        selection_outputs = {}
        if self.config.top_k and self.config.n_compressed:
            indexer_inputs = (
                inputs["indexer_q"],
                inputs["indexer_keys"],
                inputs["indexer_weights"],
                inputs["compressed_length"],
            )
            compressed.selection = _select_entries(*indexer_inputs, self.config.top_k, self.settings.tile_elements)
            selection_outputs["selected"] = compressed.selection.to_output_indices().flatten(1)
        return {
            "output": _compute_core_attention(inputs["q"], [raw, compressed], None, self.settings.form),
            **selection_outputs,
        }

    def get_input_ports(self, token_count: int) -> list[Port]:
        config, batch_size = self.config, self.settings.batch_size
        shapes: dict[str, tuple[int, ...]] = {"q": (config.n_heads, config.qk_head_dim)}
        for name, row_count in (("raw", config.n_raw), ("compressed", config.n_compressed)):
            shapes[f"{name}_k"] = (row_count, config.n_heads, config.qk_head_dim)
            shapes[f"{name}_v"] = (row_count, config.n_heads, config.v_head_dim)
        if config.top_k:
            shapes["indexer_q"] = (config.index_n_heads, config.index_head_dim)
            shapes["indexer_keys"] = (config.n_compressed, config.index_head_dim)
            shapes["indexer_weights"] = (config.index_n_heads,)
        ports = [Port(name, (batch_size, *shape), self.settings.dtype, "whole") for name, shape in shapes.items()]
        return ports + [Port(f"{name}_length", (batch_size,), torch.int64, "whole") for name in ("raw", "compressed")]

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        config, batch_size = self.config, self.settings.batch_size
        key_count = config.n_raw + min(config.top_k or config.n_compressed, config.n_compressed)
        attended_elements = key_count * config.n_heads * (config.qk_head_dim + config.v_head_dim)
        scored_elements = config.n_compressed * config.index_head_dim
        return Cost(
            2 * batch_size * (attended_elements + config.index_n_heads * scored_elements),
            batch_size * (attended_elements + scored_elements) * self.settings.dtype.itemsize,
        )

"""The dimensions of one DeepSeek-V4.1 attention layer, and the tensors that it shares with other layers."""

from dataclasses import dataclass

from ..v4.config import V4Config


@dataclass(frozen=True)
class V41Config(V4Config):
    """`kind` is "window", "full", "reindex" or "reuse".

    `candidates` is "made" if the layer produces candidates, "kept to" if its selection is restricted to another layer's
    candidates, or "none".
    """

    kinds = ("window", "full", "reindex", "reuse")
    has_head_norm = False
    has_gate_bias = False

    candidates: str = "none"
    candidate_topk_blocks: int = 1
    candidate_block_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio and self.index_topk < 1:
            raise ValueError(f"kind={self.kind!r} requires an index_topk of at least 1, got {self.index_topk}")
        values_by_kind = {"window": [], "full": ["made"], "reindex": ["made", "kept to"], "reuse": ["kept to"]}
        if self.candidates not in (allowed_values := ["none", *values_by_kind[self.kind]]):
            raise ValueError(
                f"candidates must be one of {allowed_values} for kind={self.kind!r}, got {self.candidates!r}"
            )
        if min(self.candidate_topk_blocks, self.candidate_block_size) < 1:
            raise ValueError(
                "candidate_topk_blocks and candidate_block_size must be at least 1, "
                f"got {self.candidate_topk_blocks} and {self.candidate_block_size}"
            )

    @property
    def has_indexer(self) -> bool:
        return self.kind in ("full", "reindex")

    @property
    def candidate_entry_count(self) -> int:
        return self.candidate_topk_blocks * self.candidate_block_size

    @property
    def max_dense_entries(self) -> int:
        top_k = self.index_topk if self.ratio else 0
        return top_k if self.candidates == "none" else min(top_k, self.candidate_entry_count)

    def get_shared_output_names(self) -> list[str]:
        """Return the names of the ports that later layers may consume."""
        names = {"full": ["compressed", "index_keys", "selected"], "reindex": ["selected"]}.get(self.kind, [])
        return [*names, "candidates"] if self.candidates == "made" else names

    def takes(self) -> list[str]:
        """Return the names of the shared inputs. Each comes from the nearest earlier layer that produces that name."""
        if self.kind == "reindex":
            return ["compressed", "index_keys", *["candidates"] * (self.candidates == "kept to")]
        return ["compressed", "selected"] if self.kind == "reuse" else []

    def _get_compressor_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.kind != "full":
            return {}
        matrices = ("wkv", "wgate") if self.ratio > 1 else ("wkv",)
        return {
            **{f"compressor.{name}.weight": (self.head_dim, self.hidden_size) for name in matrices},
            "compressor.norm.weight": (self.head_dim,),
            "indexer.wk.weight": (self.index_head_dim, self.head_dim),
            "indexer.k_norm.weight": (self.index_head_dim,),
        }

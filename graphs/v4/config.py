"""The dimensions of one DeepSeek-V4 attention layer, and the tensor shapes that they imply."""

from dataclasses import dataclass
from typing import ClassVar

from ..parts.rope import Yarn

MAX_OUTPUT_GROUPS = 1024  # each group has its own matrix and matmul
_HIDDEN_PROJECTION_NAMES = (
    *("wq_a", "wkv", "compressor.wkv", "compressor.wgate"),
    *("indexer.compressor.wkv", "indexer.compressor.wgate", "indexer.weights_proj"),
)


@dataclass(frozen=True)
class V4Config:
    """`kind` is "window", "csa" or "hca". `ratio`, `rope_theta` and `yarn` are specific to this layer."""

    kinds: ClassVar[tuple[str, ...]] = ("window", "csa", "hca")
    has_head_norm: ClassVar[bool] = True
    has_gate_bias: ClassVar[bool] = True

    kind: str
    ratio: int
    hidden_size: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    rms_norm_eps: float
    rope_theta: float
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        if self.kind not in self.kinds:
            raise ValueError(f"kind must be one of {', '.join(self.kinds)}, not {self.kind!r}")
        if self.ratio < 0 or (self.ratio == 0) != (self.kind == "window"):
            raise ValueError(
                f"ratio must be 0 for a window layer and positive otherwise, got {self.ratio} for kind={self.kind!r}"
            )
        if self.has_indexer and min(self.index_n_heads, self.index_head_dim, self.index_topk) < 1:
            raise ValueError(
                f"kind={self.kind!r} requires index_n_heads, index_head_dim and index_topk of at least 1, "
                f"got {self.index_n_heads}, {self.index_head_dim} and {self.index_topk}"
            )
        if self.sliding_window < 1:
            raise ValueError(f"sliding_window must be at least 1, not {self.sliding_window}")
        if not 1 <= self.o_groups <= MAX_OUTPUT_GROUPS:
            raise ValueError(f"o_groups must be from 1 to {MAX_OUTPUT_GROUPS}, not {self.o_groups}")
        if self.num_attention_heads % self.o_groups:
            raise ValueError(f"o_groups ({self.o_groups}) must divide num_attention_heads ({self.num_attention_heads})")
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim ({self.qk_rope_head_dim}) must be even")
        for name in ("head_dim", "index_head_dim") if self.has_indexer else ("head_dim",):
            width = getattr(self, name)
            if width % 2 or width < self.qk_rope_head_dim:
                raise ValueError(
                    f"{name} ({width}) must be even, and at least qk_rope_head_dim ({self.qk_rope_head_dim})"
                )

    @property
    def has_indexer(self) -> bool:
        """Whether the layer scores entries with an indexer."""
        return self.kind == "csa"

    @property
    def max_dense_entries(self) -> int:
        """The largest entry count at which the selection includes every entry. 0 for a layer with no selection."""
        return self.index_topk if self.has_indexer else 0

    @property
    def groups_per_entry(self) -> int:
        """The number of token groups pooled into one entry: 2 for CSA, whose groups overlap."""
        return 2 if self.kind == "csa" else 1

    def get_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the layer's tensors, keyed by their published names."""
        hidden_size, head_count, rank = self.hidden_size, self.num_attention_heads, self.q_lora_rank
        shapes: dict[str, tuple[int, ...]] = {
            "wq_a.weight": (rank, hidden_size),
            "q_norm.weight": (rank,),
            "wq_b.weight": (head_count * self.head_dim, rank),
            "wkv.weight": (self.head_dim, hidden_size),
            "kv_norm.weight": (self.head_dim,),
            "attn_sink": (head_count,),
            "wo_a.weight": (self.o_groups * self.o_lora_rank, head_count * self.head_dim // self.o_groups),
            "wo_b.weight": (hidden_size, self.o_groups * self.o_lora_rank),
        }
        if self.has_indexer:
            shapes["indexer.wq_b.weight"] = (self.index_n_heads * self.index_head_dim, rank)
            shapes["indexer.weights_proj.weight"] = (self.index_n_heads, hidden_size)
        return shapes | self._get_compressor_shapes()

    def _get_compressor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        compressors = {"compressor": self.head_dim} if self.ratio else {}
        if self.has_indexer:
            compressors["indexer.compressor"] = self.index_head_dim
        for prefix, width in compressors.items():
            projection_width = self.groups_per_entry * width
            shapes[f"{prefix}.wkv.weight"] = shapes[f"{prefix}.wgate.weight"] = (projection_width, self.hidden_size)
            shapes[f"{prefix}.ape"] = (self.ratio, projection_width)
            shapes[f"{prefix}.norm.weight"] = (width,)
        return shapes

    def get_hidden_projection_sizes(self) -> dict[str, int]:
        """Return the output size of each projection of the hidden states, by name, in stacking order."""
        shapes = self.get_tensor_shapes()
        return {name: shapes[f"{name}.weight"][0] for name in _HIDDEN_PROJECTION_NAMES if f"{name}.weight" in shapes}

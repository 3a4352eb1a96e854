"""The dimensions of DSpark's own stages, and the tensor shapes that they imply."""

from dataclasses import dataclass

from ..v4.config import V4Config
from .config import HyperConnectionConfig, Shapes


@dataclass(frozen=True)
class DraftInputConfig:
    """`tap_count` is the number of layers whose streams the draft layers read."""

    streams: HyperConnectionConfig
    tap_count: int

    def get_tensor_shapes(self) -> Shapes:
        width = self.streams.hidden_size
        return {"main_proj.weight": (width, self.tap_count * width), "main_norm.weight": (width,)}


@dataclass(frozen=True)
class DraftKeysConfig:
    """`rounding` is the DeepSeek version whose fake quantization of the window applies, or 0 for none."""

    attention: V4Config
    rounding: float

    def get_tensor_shapes(self) -> Shapes:
        shapes = self.attention.get_tensor_shapes()
        return {name: shapes[name] for name in ("wkv.weight", "kv_norm.weight")}


@dataclass(frozen=True)
class DraftAttentionConfig:
    """Each output group of `wo_a` is a matrix of its own."""

    attention: V4Config
    block_size: int

    def get_tensor_shapes(self) -> Shapes:
        attention, shapes = self.attention, self.attention.get_tensor_shapes()
        names = "wq_a.weight", "q_norm.weight", "wq_b.weight", "attn_sink", "wo_b.weight"
        group_shape = attention.o_lora_rank, shapes["wo_a.weight"][1]
        return {name: shapes[name] for name in names} | {
            f"wo_a.{x}.weight": group_shape for x in range(attention.o_groups)
        }


@dataclass(frozen=True)
class MarkovConfig:
    vocabulary: int
    rank: int

    def get_tensor_shapes(self) -> Shapes:
        return dict.fromkeys(("embed.weight", "head.weight"), (self.vocabulary, self.rank))

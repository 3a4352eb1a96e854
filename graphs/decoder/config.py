"""The dimensions of the decoder's stages, and the tensor shapes that they imply."""

from dataclasses import dataclass
from typing import ClassVar

from ..parts.signed_int8 import ResidualRowCapacity

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class HyperConnectionConfig:
    """Hyper-connection parameters. `count` is the number of residual streams."""

    is_delayed: ClassVar[bool] = False
    hidden_size: int
    count: int
    sinkhorn_iterations: int
    eps: float
    rms_norm_eps: float

    @property
    def mixing_shape(self) -> tuple[int, int]:
        return self.count + 1 + self.is_delayed, self.count

    def get_tensor_shapes(self, weight_count: int, scale_count: int) -> Shapes:
        shapes = {
            "hc_fn": (weight_count, self.count * self.hidden_size),
            "hc_base": (weight_count,),
            "hc_scale": (scale_count,),
        }
        return {**(shapes if weight_count else {}), "norm.weight": (self.hidden_size,)}


@dataclass(frozen=True)
class DelayedHyperConnectionConfig(HyperConnectionConfig):
    """V4.1's: a sublayer computes the input weights of the next one, which are a last row of the mixing matrix."""

    is_delayed = True


@dataclass(frozen=True)
class RoutingConfig:
    """Router parameters. If `vocabulary` is set, a token's experts are looked up by its id (hash routing)."""

    normalizes_weights: ClassVar[bool] = True
    experts: int
    top_k: int
    scaling: float
    vocabulary: int | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"num_experts_per_tok ({self.top_k}) is more than n_routed_experts ({self.experts})")


@dataclass(frozen=True)
class UnnormalizedRoutingConfig(RoutingConfig):
    """V4.1's with one expert a token, whose score is not divided by the sum of the selected ones."""

    normalizes_weights = False


@dataclass(frozen=True)
class EngramConfig:
    """`row_width` is that of all a token's table rows together."""

    streams: HyperConnectionConfig
    row_width: int

    def get_tensor_shapes(self) -> Shapes:
        stream_count, width = self.streams.count, self.streams.hidden_size
        gains: Shapes = dict.fromkeys(("q_weight", "k_weight"), (stream_count, width))
        return {"wkv.weight": ((stream_count + 1) * width, self.row_width), **gains}


@dataclass(frozen=True)
class EmbeddingConfig:
    streams: HyperConnectionConfig
    vocabulary: int

    def get_tensor_shapes(self) -> Shapes:
        return {"embed.weight": (self.vocabulary, self.streams.hidden_size)}


@dataclass(frozen=True)
class InputConfig:
    """Config of the stage that computes a sublayer's input. `routing` is set if that sublayer is the experts."""

    streams: HyperConnectionConfig
    routing: RoutingConfig | None = None

    def get_tensor_shapes(self) -> Shapes:
        shapes = self.streams.get_tensor_shapes((2 + self.streams.count) * self.streams.count, 3)
        if routing := self.routing:
            shapes["gate.weight"] = (routing.experts, self.streams.hidden_size)
            if routing.vocabulary:
                shapes["gate.tid2eid"] = (routing.vocabulary, routing.top_k)
            else:
                shapes["gate.bias"] = (routing.experts,)
        return shapes


@dataclass(frozen=True)
class ExpertConfig:
    """Dimensions of one SwiGLU expert.

    `limit` is the clamp bound on the gate and up projections; 0 disables clamping. `fp4` is the residual row capacity
    of `w13` and `w2`, or None if the checkpoint's weights are not FP4.
    """

    hidden_size: int
    width: int
    limit: float
    fp4: tuple[ResidualRowCapacity, ResidualRowCapacity] | None = None

    def get_tensor_shapes(self) -> Shapes:
        up_shape = (self.width, self.hidden_size)
        return {"w1.weight": up_shape, "w3.weight": up_shape, "w2.weight": up_shape[::-1]}


@dataclass(frozen=True)
class MixtureConfig:
    """All routed experts of a layer. The tensor shapes are those of one expert."""

    expert: ExpertConfig
    count: int
    top_k: int

    def get_tensor_shapes(self) -> Shapes:
        return self.expert.get_tensor_shapes()


@dataclass(frozen=True)
class HeadConfig:
    streams: HyperConnectionConfig
    vocabulary: int

    def get_tensor_shapes(self) -> Shapes:
        shapes = self.streams.get_tensor_shapes(0 if self.streams.is_delayed else self.streams.count, 1)
        return {**shapes, "head.weight": (self.vocabulary, self.streams.hidden_size)}

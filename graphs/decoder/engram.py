"""DeepSeek-V4.1's Engram: adds to each residual stream a gated value from table rows that n-grams select."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..block import KernelDescription, Port, Settings, TensorLoader, WeightModule
from ..parts.layers import ConstantTensor, Norm
from ..parts.projections import apply_projection
from .config import EngramConfig
from .hyper_connections import update_residual_streams
from .stages import Outputs, StatelessBlock

MIN_SCORE_MAGNITUDE = 1e-6


class Engram(StatelessBlock):
    """Like a sublayer, it leaves the addition to the next stage: its output is the value, and its mixing matrix has
    the identity, the gates, and the unchanged input weights."""

    kind = "engram"
    debug_output_names = frozenset({"wkv_input"})
    config: EngramConfig

    def __init__(self, config: EngramConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        stream_count, width = config.streams.count, config.streams.hidden_size
        self.wkv = self._create_projection(config.row_width, (stream_count + 1) * width, settings, ("wkv",))
        self.norm, self.score = Norm(width, config.streams.rms_norm_eps), ConstantTensor(stream_count, width)

    def forward(self, y: Tensor, streams: Tensor, mixing: Tensor, rows: Tensor, context: int | None = None) -> Outputs:
        """`rows` [B, T, row_width] are each token's table rows, concatenated."""
        (batch_size, token_count, stream_count, width), outputs = streams.shape, Outputs()
        streams = update_residual_streams(streams, mixing[:, :, : stream_count + 1], y)
        keys, value = apply_projection(self, "wkv", rows, outputs).split([stream_count * width, width], -1)
        scores = (self.norm(streams) * self.norm(keys.reshape(streams.shape)) * self.score.weight).sum(-1)
        magnitudes = scores.abs().clamp(min=MIN_SCORE_MAGNITUDE).sqrt()
        gates = torch.where(scores < 0, magnitudes * -1.0, magnitudes).sigmoid()
        identity = torch.eye(stream_count, device=y.device).expand(batch_size, token_count, stream_count, stream_count)
        next_mixing = torch.cat([identity, gates[:, :, None], mixing[:, :, stream_count + 1 :]], 2)
        return {"output": value, "next_streams": streams, "next_mixing": next_mixing, **outputs}

    def get_input_ports(self, token_count: int) -> list[Port]:
        residual_ports = self._create_residual_ports(self.config.streams, token_count)
        return [*residual_ports, self._create_port("rows", token_count, self.config.row_width)]

    def describe_kernel(self) -> KernelDescription | None:
        has_kernel = self.settings.tune == "gpu" and self._has_kernel(self.wkv)
        return ("engram", {"rms_norm_eps": self.config.streams.rms_norm_eps}) if has_kernel else None

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        width = self.config.streams.hidden_size
        yield self.wkv, load_tensor("wkv.weight")
        yield self.norm, torch.ones(width)
        yield self.score, load_tensor("q_weight") * load_tensor("k_weight") * width**-0.5

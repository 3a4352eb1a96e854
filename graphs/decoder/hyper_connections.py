"""Hyper-connections: how a sublayer reads the residual streams, and how its output is added to them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..block import TensorLoader, WeightModule
from ..parts.layers import ConstantTensor, Norm
from ..parts.symbolic import fusable, onnx_function
from .config import HyperConnectionConfig


@fusable
def update_residual_streams(streams: Tensor, mixing_matrix: Tensor, y: Tensor) -> Tensor:
    """Return the next streams [B, T, S, hidden]. Each row of `mixing_matrix` is a source; the last row is for `y`."""
    stream_weights, output_weights = mixing_matrix.mT.split([streams.shape[2], 1], -1)
    return stream_weights @ streams + output_weights * y.float()[:, :, None]


@fusable
def reduce_streams(streams: Tensor, weights: Tensor) -> Tensor:
    """Return the sum [B, T, hidden] of `streams` with `weights` [B, T, S]."""
    return (weights[:, :, None] @ streams).flatten(2)


@fusable
def normalize_alternately(matrix: Tensor, size: int, iteration_count: int, eps: float) -> Tensor:
    """Normalise `matrix` [tokens, size x size] by rows and then by columns, `iteration_count` times.

    With a chain of LpNormalization nodes instead of matmuls, TensorRT's builder runs out of memory.
    """
    epsilon = torch.full((size * size,), eps, device=matrix.device)
    for sum_mask in _create_sum_masks(size, matrix.device) * iteration_count:
        matrix = matrix / F.linear(matrix, sum_mask, epsilon)
    return matrix


def _create_sum_masks(size: int, device: torch.device) -> list[Tensor]:
    """Return the matrices that replace each element by the sum of its row, and by the sum of its column."""
    index = torch.arange(size * size, device=device)
    return [(line[:, None] == line).float() for line in (index // size, index % size)]


class HyperConnection(nn.Module):
    """Reduces the streams to one normalised input by a weighted sum.

    If `computes_mixing_matrix` is set, as for a sublayer but not for the head, it also computes the next mixing matrix.
    """

    def __init__(self, config: HyperConnectionConfig, computes_mixing_matrix: bool) -> None:
        super().__init__()
        stream_count, self.config = config.count, config
        self.split_sizes = [stream_count, stream_count, stream_count * stream_count]
        if not computes_mixing_matrix:
            self.split_sizes = [] if config.is_delayed else [stream_count]
        if self.split_sizes:
            self.flat_norm = Norm(stream_count * config.hidden_size, config.rms_norm_eps)
            self.fn = ConstantTensor(sum(self.split_sizes), stream_count * config.hidden_size)
            self.base = ConstantTensor(sum(self.split_sizes))
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)

    def iter_checkpoint_tensors(self, load_tensor: TensorLoader) -> Iterator[tuple[WeightModule, Tensor]]:
        if self.split_sizes:
            scales = load_tensor("hc_scale").repeat_interleave(torch.tensor(self.split_sizes))
            yield self.flat_norm, torch.ones(self.flat_norm.weight.shape)
            yield self.fn, load_tensor("hc_fn") * scales[:, None]
            yield self.base, load_tensor("hc_base")
        yield self.norm, load_tensor("norm.weight")

    def get_kernel_attributes(self) -> dict[str, float]:
        attributes = {name: getattr(self.config, name) for name in ("sinkhorn_iterations", "eps", "rms_norm_eps")}
        return attributes | ({"delayed_stream_count": self.config.count} if self.config.is_delayed else {})

    @onnx_function("HyperConnection")
    def forward(self, streams: Tensor, mixing_matrix: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Add the previous sublayer's `y` to `streams`. Return the next input, streams and mixing matrix."""
        (batch_size, token_count, stream_count, _), is_delayed = streams.shape, self.config.is_delayed
        update_matrix = mixing_matrix[:, :, : stream_count + 1] if is_delayed else mixing_matrix
        streams = update_residual_streams(streams, update_matrix, y)
        delayed_weights = mixing_matrix[:, :, stream_count + 1 :] if is_delayed else None
        if not self.split_sizes:
            assert delayed_weights is not None
            return self._read_streams(streams, delayed_weights), streams, None
        flat_streams = self.flat_norm(streams.reshape(batch_size * token_count, -1))
        pre, *mixing_logits = F.linear(flat_streams, self.fn.weight, self.base.weight).split(self.split_sizes, -1)
        input_weights = pre.sigmoid() + self.config.eps
        x = self._read_streams(streams, input_weights if delayed_weights is None else delayed_weights)
        if not mixing_logits:
            return x, streams, None
        post, logits = mixing_logits
        rows = [self._apply_sinkhorn(logits), 2 * post.sigmoid(), *[input_weights] * is_delayed]
        return x, streams, torch.cat(rows, -1).reshape(batch_size, token_count, *self.config.mixing_shape)

    def _read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        return self.norm(reduce_streams(streams, weights.reshape(streams.shape[:3])))

    def _apply_sinkhorn(self, logits: Tensor) -> Tensor:
        stream_count, eps = self.config.count, self.config.eps
        matrix = logits.reshape(-1, stream_count).softmax(-1).reshape(logits.shape) + eps
        # The matrix has a constant total, so a fraction of that total stands for eps. A bias is a copy on a GPU.
        column_mask = _create_sum_masks(stream_count, logits.device)[1]
        matrix = matrix / F.linear(matrix, column_mask + eps / (stream_count * (1 + stream_count * eps)))
        return normalize_alternately(matrix, stream_count, self.config.sinkhorn_iterations - 1, eps)

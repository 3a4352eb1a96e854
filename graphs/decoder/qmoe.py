"""All of a layer's FP4 experts as one com.microsoft.QMoE node, a non-standard ONNX Runtime operator."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..block import Cost, KernelDescription, Port, Settings
from ..parts import fp4
from ..parts.layers import create_meta_buffer
from ..parts.ops import apply_fp4_experts
from .config import MixtureConfig
from .stages import Outputs, StatelessBlock

Fp4TensorLoader = Callable[[str], tuple[Tensor, Tensor]]
"""Loads one expert's matrix in its published format: bytes [out, in / 2] and power-of-two scales [out, in / 32]."""


class QmoeExperts(StatelessBlock):
    """Weights are stacked by expert on axis 0. They are graph inputs, so they are read from the memory-mapped file."""

    kind = "experts"
    weights_are_inputs = True
    uses_standard_operators = False
    config: MixtureConfig

    def __init__(self, config: MixtureConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        expert_count, hidden_size, width = config.count, config.expert.hidden_size, config.expert.width
        self.w13 = create_meta_buffer((expert_count, 2 * width, hidden_size // 2), torch.uint8)
        self.w13_scale = create_meta_buffer(
            (expert_count, 2 * width, hidden_size // fp4.FP4_BLOCK_SIZE), torch.float8_e8m0fnu
        )
        self.w2 = create_meta_buffer((expert_count, hidden_size, width // 2), torch.uint8)
        self.w2_scale = create_meta_buffer(
            (expert_count, hidden_size, width // fp4.FP4_BLOCK_SIZE), torch.float8_e8m0fnu
        )

    def forward(self, hidden_states: Tensor, shares: Tensor, context: int | None = None) -> Outputs:
        """`shares` [B, T, experts] holds the routing weights, which are zero for unselected experts."""
        weights, config = (self.w13, self.w13_scale, self.w2, self.w2_scale), self.config
        y = apply_fp4_experts(
            hidden_states.flatten(0, 1), shares.flatten(0, 1), *weights, config.top_k, config.expert.limit
        )
        return {"output": y.reshape(hidden_states.shape)}

    def get_input_ports(self, token_count: int) -> list[Port]:
        hidden_size, expert_count = self.config.expert.hidden_size, self.config.count
        return [
            self._create_port("hidden_states", token_count, hidden_size),
            self._create_port("shares", token_count, expert_count),
        ]

    def estimate_cost(self, token_count: int, context: int) -> Cost:
        config, assignment_count = self.config, token_count * self.config.top_k
        expert_bytes = sum(buffer.nbytes for buffer in self.buffers()) // config.count
        return Cost(
            6 * assignment_count * config.expert.hidden_size * config.expert.width,
            min(assignment_count, config.count) * expert_bytes,
        )

    def describe_kernel(self) -> KernelDescription:
        expert = self.config.expert
        return "fp4_experts", {"hidden_size": expert.hidden_size, "width": expert.width, "limit": expert.limit}

    def pack_expert(self, load_tensor: Fp4TensorLoader) -> Iterator[tuple[str, Tensor]]:
        """Yield one expert's slice of each buffer. The rows of the gate and up projections are interleaved."""
        w13 = [
            torch.stack(pair, 1).flatten(0, 1)
            for pair in zip(load_tensor("w1.weight"), load_tensor("w3.weight"), strict=True)
        ]
        for name, (quantized_values, scales) in (("w13", w13), ("w2", load_tensor("w2.weight"))):
            yield name, quantized_values.view(torch.uint8)
            yield f"{name}_scale", scales.to(torch.float8_e8m0fnu)

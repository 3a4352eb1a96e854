"""What the runtime adds around a block, for running a whole decoder in PyTorch: its state, and expert dispatch."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..block import Block
from .stages import Outputs, RoutedExpert


class StatefulAttention(nn.Module):
    """Holds a block's state as buffers, which each call advances."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = block
        for name, tensor in block.empty_state().items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, hidden_states: Tensor, positions: Tensor, lengths: Tensor, **shared: Tensor) -> Outputs:
        state, context = dict(self.named_buffers(recurse=False)), int((positions + lengths).max())
        outputs: Outputs = self.block(hidden_states, positions, lengths, context, **state, **shared)
        for name in state:
            setattr(self, name, outputs[f"next_{name}"])
        return outputs


class StackedExperts(nn.Module):
    """A layer's routed experts. Each buffer of `expert` has all the experts on a new first axis."""

    def __init__(self, expert: RoutedExpert, expert_weights: Iterable[Mapping[str, Tensor]]) -> None:
        super().__init__()
        self.expert, weights = expert, list(expert_weights)
        for path in weights[0]:
            module_path, _, name = path.rpartition(".")
            expert.get_submodule(module_path).register_buffer(name, torch.stack([x[path] for x in weights]))

    def forward(self, hidden_states: Tensor, selected: Tensor, shares: Tensor, shared_output: Tensor) -> Outputs:
        """Add each token's `selected` experts [B, T, K], times the routing weights `shares`, to `shared_output`."""
        y = shared_output.to(torch.float32, copy=True)
        for index in selected.unique().tolist():
            is_selected = selected == index
            is_routed, weights = is_selected.any(-1), {name: x[index] for name, x in self.expert.named_buffers()}
            output = torch.func.functional_call(self.expert, weights, hidden_states[is_routed][None])["output"][0]
            y[is_routed] += (shares * is_selected).sum(-1, keepdim=True)[is_routed] * output
        return {"output": y.to(shared_output.dtype)}

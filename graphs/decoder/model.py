"""The decoder of DeepSeek-V4 and V4.1, from token ids to logits. An export's program is a recording of this pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

StageFactory = Callable[[str, int], nn.Module]
"""Returns a layer's stage of a kind, or its attention for "attention". A stage returns its outputs by port name.

For "ngram_table", it returns what looks up the rows for that layer's Engram.
"""


class LayerStructure(NamedTuple):
    """`producer_layers` maps each shared input of the layer's attention to the earlier layer that has it."""

    uses_hash_routing: bool
    has_engram: bool
    producer_layers: Mapping[str, int]


class Step(NamedTuple):
    """`attention_outputs` has those of the layers that have run."""

    token_ids: Tensor
    positions: Tensor
    lengths: Tensor
    attention_outputs: list[dict[str, Tensor]]


class DecoderLayer(nn.Module):
    def __init__(self, create_stage: StageFactory, layer: int, structure: LayerStructure) -> None:
        super().__init__()
        self.structure = structure
        if structure.has_engram:
            self.ngram_table, self.engram = create_stage("ngram_table", layer), create_stage("engram", layer)
        self.attention_input, self.attention = create_stage("attention_input", layer), create_stage("attention", layer)
        self.expert_input = create_stage("expert_input", layer)
        self.shared_expert, self.experts = create_stage("shared_expert", layer), create_stage("experts", layer)

    def forward(self, y: Tensor, streams: Tensor, mixing: Tensor, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """`y` is the previous sublayer's output, which `mixing` adds to the residual `streams`."""
        control = {"positions": step.positions, "lengths": step.lengths}
        if self.structure.has_engram:
            h = self.engram(y=y, streams=streams, mixing=mixing, rows=self.ngram_table(step.token_ids, **control))
            y, streams, mixing = h["output"], h["next_streams"], h["next_mixing"]
        h = self.attention_input(y=y, streams=streams, mixing=mixing)
        step.attention_outputs.append(self.attention(hidden_states=h["output"], **control, **self._share_inputs(step)))
        router_inputs = {"token_ids": step.token_ids} if self.structure.uses_hash_routing else {}
        y = step.attention_outputs[-1]["output"]
        h = self.expert_input(y=y, streams=h["next_streams"], mixing=h["next_mixing"], **router_inputs)
        y = self.shared_expert(hidden_states=h["output"])["output"]
        routing = {"selected": h["selected"], "shares": h["shares"]}
        y = self.experts(hidden_states=h["output"], shared_output=y, **routing)["output"]
        return y, h["next_streams"], h["next_mixing"]

    def _share_inputs(self, step: Step) -> dict[str, Tensor]:
        """A shared input is its producer's updated cache, or its output of the same name."""
        outputs = {port: step.attention_outputs[layer] for port, layer in self.structure.producer_layers.items()}
        return {port: x[f"next_{port}" if f"next_{port}" in x else port] for port, x in outputs.items()}


class Decoder(nn.Module):
    def __init__(self, create_stage: StageFactory, structures: Sequence[LayerStructure]) -> None:
        super().__init__()
        self.embedding = create_stage("embedding", 0)
        self.layers = nn.ModuleList(DecoderLayer(create_stage, *layer) for layer in enumerate(structures))
        self.head = create_stage("head", len(self.layers) - 1)

    def forward(self, token_ids: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
        """Return logits [B, T, vocab_size] for `token_ids` [B, T], of which `lengths` [B] continue from `positions`."""
        h, step = self.embedding(token_ids=token_ids), Step(token_ids, positions, lengths, [])
        y, streams, mixing = h["output"], h["next_streams"], h["next_mixing"]
        for layer in self.layers:
            y, streams, mixing = layer(y, streams, mixing, step)
        return self.head(y=y, streams=streams, mixing=mixing)["output"]

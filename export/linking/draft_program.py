"""Records the programs of an export's draft layers, and adds their windows to its buffers."""

from torch import nn

from ...graphs.decoder.model import Decoder, LayerStructure
from ...runtime.format.draft import TOKEN_POSITIONS, get_window_name
from ...runtime.format.manifest import Manifest
from ...runtime.format.program import TOKEN_IDS, Call
from ...runtime.format.stages import Buffer
from ..families.decoder_family import DraftSpec
from .program import CallRecorder, remove_unused_outputs


def record_draft_programs(spec: DraftSpec, manifest: Manifest) -> None:
    """Fill the programs of the manifest's draft, whose stages and whose decoder's program are complete."""
    assert manifest.decoder and manifest.decoder.draft
    draft, stages, calls = manifest.decoder.draft, manifest.index_stages(), list[Call]()
    tap_inputs = {call.layer: call.inputs for call in manifest.decoder.program if call.kind == "attention_input"}
    tap_inputs[len(manifest.layers)] = manifest.decoder.program[-1].inputs
    taps = {
        f"{port}_{index}": x for index, layer in enumerate(spec.tap_layers) for port, x in tap_inputs[layer].items()
    }
    draft.context_program = [Call("draft_input", spec.layers[0], taps, {"output": "draft_context"})]
    for layer in spec.layers:
        inputs = {"hidden_states": "draft_context", TOKEN_POSITIONS: TOKEN_POSITIONS}
        draft.context_program.append(Call("draft_keys", layer, inputs, {"output": get_window_name(layer)}))
        port = stages["draft_attention", layer].graphs[0].get_port("window")
        shape = manifest.options.batch_size, *port.shape[2:]
        manifest.buffers[get_window_name(layer)] = Buffer("carried", port.dtype, shape)

    def create_stage(kind: str, index: int) -> nn.Module:
        if kind == "attention":
            keys, attention = (create_stage(kind, index) for kind in ("draft_keys", "draft_attention"))
            return _DraftAttentionLayer(keys, attention, get_window_name(spec.layers[index]))
        return CallRecorder(stages[kind, 0 if kind == "embedding" else spec.layers[index]], calls)

    module = Decoder(create_stage, [LayerStructure(False, False, {})] * len(spec.layers))
    logits_name = module(TOKEN_IDS, TOKEN_POSITIONS, "lengths")
    draft.program = remove_unused_outputs(calls, logits_name)


class _DraftAttentionLayer(nn.Module):
    def __init__(self, keys: nn.Module, attention: nn.Module, window_name: str) -> None:
        super().__init__()
        self._keys, self._attention, self._window_name = keys, attention, window_name

    def forward(self, hidden_states: str, positions: str, lengths: str) -> dict[str, str]:
        keys = self._keys(hidden_states=hidden_states, token_positions=positions)["output"]
        return self._attention(
            hidden_states=hidden_states, keys=keys, window=self._window_name, token_positions=positions
        )

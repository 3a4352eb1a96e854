"""Records a whole model's program, by running its PyTorch forward pass on the names of values."""

from msgspec.structs import replace
from torch import nn

from ...runtime.format.manifest import Manifest
from ...runtime.format.program import LOGITS, TOKEN_IDS, Call, get_input_ports
from ...runtime.format.stages import Stage
from ..source import CheckpointSource


def get_call_name(kind: str, layer: int, is_draft: bool = False) -> str:
    """The name of a stage's call. Its outputs are named `{call}.{port}`, and its weights `{call}.{weight}`."""
    return kind if kind in ("embedding", "head") and not is_draft else f"layer_{layer}.{kind}"


def record_program(source: CheckpointSource, manifest: Manifest) -> list[Call]:
    """Return the calls of the manifest's stages in order. Each has only the outputs that a later call reads."""
    stages, calls = manifest.index_stages(), list[Call]()

    def create_stage(kind: str, layer: int) -> nn.Module:
        if kind == "ngram_table":
            assert manifest.decoder
            return _TableRecorder(next(x.value_name for x in manifest.decoder.tables if x.layer == layer))
        return CallRecorder(manifest.find_layer(layer, 0) if kind == "attention" else stages[kind, layer], calls)

    logits_name = source.create_decoder_module(create_stage)(TOKEN_IDS, "positions", "lengths")
    return remove_unused_outputs(calls, logits_name)


def remove_unused_outputs(calls: list[Call], logits_name: str) -> list[Call]:
    """Also rename the value `logits_name` to `LOGITS`."""
    names = {name: name for call in calls for name in call.inputs.values()} | {logits_name: LOGITS}
    return [replace(call, outputs={port: names[x] for port, x in call.outputs.items() if x in names}) for call in calls]


class _TableRecorder(nn.Module):
    """A table's rows are an input of the program."""

    def __init__(self, value_name: str) -> None:
        super().__init__()
        self._value_name = value_name

    def forward(self, token_ids: str, positions: str, lengths: str) -> str:
        return self._value_name


class CallRecorder(nn.Module):
    def __init__(self, stage: Stage, calls: list[Call]) -> None:
        super().__init__()
        self._stage, self._calls = stage, calls

    def forward(self, **inputs: str) -> dict[str, str]:
        stage, call_name = self._stage, get_call_name(self._stage.kind, self._stage.layer, self._stage.is_draft)
        outputs = {x.name: f"{call_name}.{x.name}" for x in stage.graphs[0].outputs if x.role == "token"}
        self._calls.append(Call(stage.kind, stage.layer, {x: inputs[x] for x in get_input_ports(stage)}, outputs))
        return outputs | {pair.output: stage.bindings[pair.output] for pair in stage.graphs[0].state}

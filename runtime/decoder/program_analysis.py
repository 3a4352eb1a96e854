"""The part of a whole model's program that a range of layers runs, and what it needs from the rest."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..format.draft import TOKEN_POSITIONS
from ..format.manifest import Manifest
from ..format.program import LOGITS, TOKEN_IDS, Call
from ..format.stages import Stage


class ProgramPart(NamedTuple):
    """`stages` are those of `calls`. `input_names` and `output_names` are the values that cross the range of layers.

    The part with the last layer computes the draft's context before the head, and has the other `draft_stages`. A step
    that skips the last layers runs only the first `early_call_count` calls.
    """

    calls: list[Call]
    stages: list[Stage]
    input_names: list[str]
    output_names: list[str]
    draft_stages: list[Stage]
    early_call_count: int

    @staticmethod
    def select(manifest: Manifest, layers: range | None = None) -> ProgramPart:
        """`manifest` must have a valid decoder."""
        assert manifest.decoder
        program, draft, stages = _list_step_calls(manifest), manifest.draft, manifest.index_stages()
        head = program[-1]
        indices = [index for index, x in enumerate(program) if layers is None or min(x.layer, head.layer) in layers]
        calls, table_names = program[indices[0] : indices[-1] + 1], [x.value_name for x in manifest.decoder.tables]
        output_names = find_input_names(program[indices[-1] + 1 :], table_names) or [LOGITS]
        # An input that only later layers read passes through.
        written_names = {name for call in calls for name in call.outputs.values()}
        input_names = [*find_input_names(calls, table_names), *(x for x in output_names if x not in written_names)]
        keys = [(call.kind, call.layer) for call in calls]
        draft_stages = [stages["embedding", 0], *draft.stages] if draft and calls[-1] is head else []
        draft_stages = [stage for stage in draft_stages if (stage.kind, stage.layer) not in keys]
        early_call_count = min(max(PrefillShortcut.find(manifest).call_count - indices[0], 0), len(calls))
        return ProgramPart(
            calls,
            [stages[x] for x in keys],
            list(dict.fromkeys(input_names)),
            output_names,
            draft_stages,
            early_call_count,
        )

    def check_borrowed_caches(self) -> None:
        own_buffers = {stage.bindings[pair.input] for stage in self.stages for pair in stage.graphs[0].state}
        for stage in self.stages:
            for name in (stage.bindings[x.name] for x in stage.shared_inputs if x.role == "borrowed"):
                if name not in own_buffers:
                    raise InputError(f"layer {stage.layer} reads the cache {name}, whose layer is outside the range")


def _list_step_calls(manifest: Manifest) -> list[Call]:
    assert manifest.decoder
    *calls, head = manifest.decoder.program
    return [*calls, *(manifest.draft.context_program if manifest.draft else ()), head]


def find_input_names(calls: Sequence[Call], table_names: Collection[str] = ()) -> list[str]:
    """Return the values that `calls` read before writing them, except for the tokens' positions.

    The rows of each of `table_names` are looked up from the token ids.
    """
    input_names, written_names = dict[str, None](), {TOKEN_POSITIONS}
    for call in calls:
        names = (TOKEN_IDS if name in table_names else name for name in call.inputs.values())
        input_names |= {name: None for name in names if name not in written_names}
        written_names.update(call.outputs.values())
    return list(input_names)


class PrefillShortcut(NamedTuple):
    """The calls after the first `call_count` have no cache, and need only the last `suffix_length` tokens before a
    position to give the same logits and state there. That is infinite if none of those calls is attention."""

    call_count: int
    suffix_length: float

    @staticmethod
    def find(manifest: Manifest) -> PrefillShortcut:
        """A window of W tokens makes a layer's output depend on W - 1 more of its inputs."""
        calls, stages_by_key = _list_step_calls(manifest), manifest.index_stages()
        stages = [stages_by_key[call.kind, call.layer] for call in calls]
        cache_indices = [index for index, x in enumerate(stages) if any(pair.stride for pair in x.graphs[0].state)]
        call_count = max(cache_indices, default=len(stages)) + 1
        if not any(stage.is_attention for stage in stages[call_count:]):
            return PrefillShortcut(len(calls), math.inf)
        history_lengths: dict[str, int] = {}
        for call, stage in zip(calls[call_count:], stages[call_count:], strict=True):
            names = [*(stage.bindings[pair.input] for pair in stage.graphs[0].state), call.outputs["output"]]
            length = max(history_lengths.get(name, 0) for name in call.inputs.values())
            buffers = (manifest.buffers[name] for name in names if name in manifest.buffers)
            history_lengths |= dict.fromkeys(call.outputs.values(), length + sum(x.shape[-2] - 1 for x in buffers))
        return PrefillShortcut(call_count, max(history_lengths.values()) + 1)

"""Migrates a manifest of an earlier format version as it is loaded. Its files are used unchanged."""

from collections.abc import Sequence
from typing import Any

import msgspec

from .program import LOGITS, TOKEN_IDS, Call
from .stages import Stage
from .wiring import Buffers, bind_state


def migrate_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no roles and no buffers: each layer owns all its state, and a port's name says what it is."""
    for layer in fields["layers"]:
        for graph in layer["graphs"]:
            roles = dict.fromkeys(("positions", "lengths"), "control")
            roles |= dict.fromkeys(("rounded_kv", "rounded_index_q"), "check")
            for pair in graph["state"]:
                roles |= dict.fromkeys((pair["input"], pair["output"]), "cache" if pair["stride"] else "carried")
            for value in (*graph["inputs"], *graph["outputs"]):
                value["role"] = roles.get(value["name"], "token" if graph["state"] else "whole")
    stages = msgspec.convert(fields["layers"], list[Stage])
    buffers: Buffers = {}
    for stage in stages:
        bind_state(stage, buffers)

    for result in (fields.get("verification") or {}).get("layers", ()):
        result.update(max_loss=None, median_loss=None, own_max_error=None, own_median_error=None)
        if result["failure"]:
            result["failure"]["cure"] = None
    return fields | msgspec.to_builtins({"format_version": 2, "layers": stages, "buffers": buffers})


def create_version_2_program(attention_stages: Sequence[Stage], other_stages: Sequence[Stage]) -> list[Call]:
    """Version 2 has no program. Its whole models are all DeepSeek-V4, whose stages have a fixed order."""
    residual_inputs = {"y": "y", "streams": "streams", "mixing": "mixing"}
    residual_outputs = {"next_streams": "streams", "next_mixing": "mixing"}
    routing = {"selected": "selected", "shares": "shares"}
    hash_layers = {
        stage.layer for stage in other_stages if stage.kind == "expert_input" and len(stage.caller_inputs) > 3
    }
    program = [Call("embedding", 0, {TOKEN_IDS: TOKEN_IDS}, {"output": "y"} | residual_outputs)]
    for layer, stage in enumerate(attention_stages):
        router_inputs = residual_inputs | ({TOKEN_IDS: TOKEN_IDS} if layer in hash_layers else {})
        program += [
            Call("attention_input", layer, residual_inputs, {"output": "x"} | residual_outputs),
            Call(stage.kind, layer, {"hidden_states": "x"}, {"output": "y"}),
            Call("expert_input", layer, router_inputs, {"output": "x"} | residual_outputs | routing),
            Call("shared_expert", layer, {"hidden_states": "x"}, {"output": "y"}),
            Call("experts", layer, {"hidden_states": "x", "shared_output": "y"} | routing, {"output": "y"}),
        ]
    return [*program, Call("head", len(attention_stages) - 1, residual_inputs, {"output": LOGITS})]

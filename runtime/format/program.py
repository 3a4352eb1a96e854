"""A whole model's program: its stages in execution order, with the token data that each reads and writes."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from .ngrams import NgramTable
from .stages import Stage, Value

TOKEN_IDS, LOGITS, SAMPLED_IDS = "token_ids", "logits", "sampled_ids"
# A stage with expert records computes `shared_output` plus each token's `selected` experts, weighted by `shares`.
EXPERT_INPUT_PORTS = ("hidden_states", "selected", "shares", "shared_output")
TokenShapes = dict[str, tuple[int, ...]]
"""The shape of one token of each value, by name."""


class Call(Struct):
    """Runs the stage of this `kind` and `layer`. `inputs` and `outputs` map its ports to the program's values."""

    kind: str
    layer: int
    inputs: dict[str, str]
    outputs: dict[str, str]


def get_input_ports(stage: Stage) -> list[str]:
    return list(EXPERT_INPUT_PORTS) if stage.records else [value.name for value in stage.token_inputs]


def check_program(
    program: Sequence[Call], stages: Mapping[tuple[str, int], Stage], vocab_size: int, tables: Sequence[NgramTable]
) -> TokenShapes:
    """Raise ValueError unless each stage runs once, and the last gives logits. Return the shapes of all values."""
    if sorted((call.kind, call.layer) for call in program) != sorted(x for x in stages if not stages[x].is_draft):
        raise ValueError("its decoder does not have the stages that its program calls")
    token_shapes: TokenShapes = {table.value_name: (len(table.moduli) * table.width,) for table in tables}
    check_logits(program, token_shapes := check_calls(program, stages, token_shapes | {TOKEN_IDS: ()}), vocab_size)
    return token_shapes


def check_calls(calls: Sequence[Call], stages: Mapping[tuple[str, int], Stage], inputs: TokenShapes) -> TokenShapes:
    """Raise ValueError unless each call reads `inputs` or earlier values that fit its ports. Return all shapes."""
    token_shapes = dict(inputs)
    for call in calls:
        stage, label = stages[call.kind, call.layer], f"{call.kind} of layer {call.layer}"
        input_shapes, output_shapes = (
            {value.name: get_value_shape(stage, value) for value in values if value.role == "token"}
            for values in (stage.graphs[0].inputs, stage.graphs[0].outputs)
        )
        if call.inputs.keys() != set(get_input_ports(stage)) or not {"output"} <= call.outputs.keys() <= {
            *output_shapes
        }:
            raise ValueError(f"its program binds {[*call.inputs, *call.outputs]}, which are not the ports of {label}")
        for port, name in call.inputs.items():
            if name not in token_shapes or (not stage.records and token_shapes[name] != input_shapes[port]):
                raise ValueError(f"{label} reads {name!r} as {port}, and no earlier stage writes it with that shape")
        token_shapes |= {name: output_shapes[port] for port, name in call.outputs.items()}
    return token_shapes


def get_value_shape(stage: Stage, port: Value) -> tuple[int, ...]:
    """Return the shape of one token of the value at `port`. A draft's attention takes the tokens in blocks."""
    return port.shape[3:] if stage.kind == "draft_attention" and port.name != "window" else port.shape[2:]


def check_logits(program: Sequence[Call], token_shapes: TokenShapes, vocab_size: int) -> None:
    if program[-1].outputs["output"] != LOGITS:
        raise ValueError(f"the output of its program's last call is not {LOGITS!r}")
    if token_shapes[LOGITS] != (vocab_size,):
        raise ValueError(f"its vocabulary is {vocab_size}, and the head has {token_shapes[LOGITS][-1]} outputs")

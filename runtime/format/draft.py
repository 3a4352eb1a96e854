"""A whole model's draft layers (DSpark), which propose a block of tokens in one pass."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from .program import TOKEN_IDS, Call, TokenShapes, check_calls, check_logits
from .stages import Buffer, Positive, Stage

TOKEN_POSITIONS, DRAFT_IDS = "token_positions", "draft_ids"


def get_window_name(layer: int) -> str:
    """The name of a draft layer's buffer, of the keys that a step appends to it, and of its rows in `Draft.program`."""
    return f"layer_{layer}.draft_window"


def is_window_name(buffer_name: str) -> bool:
    return buffer_name.endswith(".draft_window")


class Draft(Struct):
    """`context_program` continues the decoder's program in each step, and computes the keys for the windows.

    `program` takes each block's ids and positions. Its first id is the sampled token, and the others are `noise_id`.
    The "draft_markov" stage's output for the previous token completes the logits of each position.
    """

    block_size: Positive
    noise_id: Annotated[int, Meta(ge=0)]
    stages: list[Stage] = []
    context_program: list[Call] = []
    program: list[Call] = []

    @property
    def window_names(self) -> list[str]:
        return [get_window_name(stage.layer) for stage in self.stages if stage.kind == "draft_attention"]

    @property
    def markov_stage(self) -> Stage:
        return next(stage for stage in self.stages if stage.kind == "draft_markov")

    def check_programs(
        self,
        stages: Mapping[tuple[str, int], Stage],
        shapes: TokenShapes,
        buffers: Mapping[str, Buffer],
        vocab_size: int,
    ) -> None:
        """Raise ValueError unless both programs fit `stages`, and the `shapes` of the decoder's values."""
        calls: Sequence[Call] = [*self.context_program, *self.program]
        expected_keys = {(x.kind, x.layer) for x in self.stages if x.kind != "draft_markov"} | {("embedding", 0)}
        if {(call.kind, call.layer) for call in calls} != expected_keys or len(expected_keys) != len(self.stages):
            raise ValueError("its draft does not have the stages that its programs call")
        shapes = check_calls(self.context_program, stages, shapes | {TOKEN_POSITIONS: ()})
        for name in self.window_names:
            if name not in buffers or shapes.get(name) != buffers[name].shape[2:]:
                raise ValueError(f"its draft does not compute the keys of the buffer {name}")
        shapes = {TOKEN_IDS: (), TOKEN_POSITIONS: ()} | {name: buffers[name].shape[1:] for name in self.window_names}
        check_logits(self.program, check_calls(self.program, stages, shapes), vocab_size)
        if self.noise_id >= vocab_size:
            raise ValueError(f"its draft's noise_id {self.noise_id} is outside the vocabulary of {vocab_size}")

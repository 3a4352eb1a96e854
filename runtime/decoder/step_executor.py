"""What `Model` and `Engine` need from an executor, whether it is in this process or a pipeline of workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..backends.gpu.tensors import Tensor
from ..state.conversation import Conversation
from ..state.slots import SlotStates
from ..text.sampling import Draw
from .draft_layers import DraftProposal

if TYPE_CHECKING:
    from .captured_steps import CapturedSteps

# Tokens that go through the layers together. More of them share the reading of each expert, and take more memory.
PASS_TOKENS = 1024
Outputs = Mapping[str, Tensor]


class StepRequest(NamedTuple):
    """Continues each of `slot_indices` with its `lengths` tokens of `inputs` [tokens, ...]. The caller checks these.

    The tokens are packed: those of each slot follow those of the slot before it, with no padding. The logits are
    computed only for the tokens at `logit_indices`. After a step that `skips_last_layers`, the caller must run
    `suffix_length` more tokens before it uses logits or state.

    With `captured_steps`, inputs may be on the GPU, `keeps_logits` leaves the logits there, and the result also has
    `SAMPLED_IDS` for the rows of the logits in `draws`. If every token has a draw, `proposes_blocks` adds
    `DRAFT_IDS`, as `CapturedDrafts.queue_after_step` describes. That needs `can_propose_in_step`.
    """

    inputs: Mapping[str, Tensor]
    slot_indices: Sequence[int]
    lengths: Sequence[int]
    logit_indices: Sequence[int] = ()
    keeps_logits: bool = False
    skips_last_layers: bool = False
    draws: Mapping[int, Draw] = {}
    proposes_blocks: bool = False


class StepExecutor(ABC):
    """A step is `execute` and then `commit`. Without `commit`, the next use of its slots' lane discards the step.

    Slot s is in lane `s % lane_count`. Steps in different lanes may be in flight together.
    """

    store: SlotStates
    on_device: bool
    can_extend_context: bool
    suffix_length: float
    """That of the model's `PrefillShortcut`."""
    draft_block_size: int
    """0 without draft layers."""
    lane_count = 1
    captured_steps: CapturedSteps | None = None
    reads_ids_on_host = can_propose_in_step = False

    @abstractmethod
    def get_pass_length(self, row_count: int) -> int:
        """Return the most tokens that a step should have for each of `row_count` prompts."""

    @property
    @abstractmethod
    def idle_prefill_tokens(self) -> int:
        """The tokens of an engine's step while no sequence is decoding."""

    @abstractmethod
    def submit(self, request: StepRequest) -> Callable[[], Outputs]:
        """Start a step, and return a function that waits for its outputs, which are on the host by default."""

    def execute(self, request: StepRequest) -> Outputs:
        return self.submit(request)()

    @abstractmethod
    def commit(
        self, conversations: Mapping[int, Conversation] | None = None, kept_lengths: Mapping[int, int] | None = None
    ) -> None:
        """Commit the step that was last waited for. A slot in `kept_lengths` keeps only that many first tokens."""

    @abstractmethod
    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        """Run the draft layers after `token_ids`, each of which follows the committed state of its entry of `slots`."""

    def find_failure(self) -> Exception | None:
        """Return the error that has made this executor unusable, if any has. Any thread may call this."""
        return None

"""Executes a whole model's program, or a range of its layers, in this process."""

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..backends.gpu.backend import GpuBackend
from ..backends.gpu.tensors import to_host
from ..backends.providers import ExecutionConfig
from ..errors import NotFiniteError
from ..format.costs import GPU_STEP_TOKENS
from ..format.draft import TOKEN_POSITIONS
from ..format.manifest import Manifest
from ..format.ngrams import HISTORY_BUFFER
from ..format.program import LOGITS, TOKEN_IDS
from ..placement.opening import open_placed_model
from ..state.conversation import Conversation
from ..state.store import StateStore
from ..steps.loading import can_extend_context, load_runners, open_shared_runners
from ..steps.runner import StageRunner
from ..text.sampling import Draw
from .draft_layers import DraftLayers, DraftProposal
from .drafting import DRAFT_LENGTHS
from .experts import open_experts
from .linked_step import open_linked_step
from .ngram_tables import NgramTables
from .packed_step import PackedStep
from .program_analysis import PrefillShortcut, ProgramPart
from .staged_steps import StagedSteps
from .step_executor import PASS_TOKENS, Outputs, StepExecutor, StepRequest

if TYPE_CHECKING:
    from .captured_drafts import CapturedDrafts


class Executor(StepExecutor):
    """With `layers`, only their files are opened. `input_names` and `output_names` are the values that cross the range.

    The layers are split over the config's devices, with memory for `copy_count` stores: see `create_copy`.
    """

    store: StateStore

    def __init__(
        self,
        export_directory: Path,
        manifest: Manifest,
        execution_config: ExecutionConfig,
        slot_count: int,
        max_context: int,
        layers: range | None = None,
        copy_count: int = 1,
    ) -> None:
        manifest.require_decoder(export_directory)
        layers, self._manifest, self._sizes = layers or range(len(manifest.layers)), manifest, (slot_count, max_context)
        self._part = part = ProgramPart.select(manifest, layers)
        self.input_names, self.output_names = part.input_names, part.output_names
        self._placed = open_placed_model(
            export_directory, manifest, execution_config, layers, slot_count * copy_count, max_context
        )
        self.backend, backends = self._placed.backends[0], self._placed.backends
        self.on_device, self.can_extend_context = self.backend.on_device, all(map(can_extend_context, backends))
        self.suffix_length = PrefillShortcut.find(manifest).suffix_length
        self._draft = manifest.draft if part.draft_stages else None
        self.draft_block_size = self._draft.block_size if self._draft else 0
        runners = open_shared_runners(backends, manifest, slot_count, max_context)
        for own_runners in runners:
            load_runners(own_runners)
        self.experts = {
            x.stage.layer: self._placed.host_experts.get(x.stage.layer)
            or open_experts(x, execution_config.streams_weights)
            for x in itertools.chain(*runners)
            if x.stage.records and not x.backend.runs_whole_steps
        }
        self._open_steps(runners)
        self.staged_steps.linked_step = open_linked_step(export_directory, manifest, self.runners, self.experts)
        self.reads_ids_on_host = has_tables = HISTORY_BUFFER in self.store.buffers
        self._ngram_tables = NgramTables(export_directory, manifest, layers) if has_tables else None

    def create_copy(self) -> Executor:
        """Return an executor with the same weights and an empty store of its own. The two must run in turn."""
        executor = copy.copy(self)
        executor._open_steps(open_shared_runners(self._placed.backends, self._manifest, *self._sizes))
        return executor

    def _open_steps(self, runners: Sequence[Sequence[StageRunner]]) -> None:
        """`runners` are by device."""
        parts, draft = self._placed.parts, self._draft
        call_runners = [own_runners[: len(part.calls)] for part, own_runners in zip(parts, runners, strict=True)]
        self.runners, self.all_runners = list(itertools.chain(*call_runners)), list(itertools.chain(*runners))
        self.attention_runners = [runner for runner in self.runners if runner.stage.is_attention]
        self.store, self.staged_steps = self.runners[0].store, StagedSteps(self._part, self.runners, self.experts)
        self._pending_step: PackedStep | None = None
        last_runners = {(runner.stage.kind, runner.stage.layer): runner for runner in runners[-1]}
        self._draft_layers: DraftLayers | CapturedDrafts | None = (
            DraftLayers(draft, last_runners, self.experts) if draft else None
        )
        gpu_kernels = [x.kernels for x in self._placed.backends if isinstance(x, GpuBackend) and x.runs_whole_steps]
        if not gpu_kernels:
            return
        from . import captured_drafts, captured_range, captured_steps  # these import Triton

        self._draft_layers = drafts = (
            captured_drafts.CapturedDrafts(gpu_kernels[-1], draft, last_runners) if draft else None
        )
        self.can_propose_in_step = bool(
            drafts and drafts.max_token_count > min(self.draft_block_size, DRAFT_LENGTHS[-1])
        )
        ranges = list(map(captured_range.CapturedRange, gpu_kernels, parts, call_runners, strict=True))
        self.captured_steps = captured_steps.CapturedSteps(ranges, self.store, self._sizes[1], drafts)

    def get_pass_length(self, row_count: int) -> int:
        """A captured step has no padding, and its scratch memory grows with all its rows' tokens."""
        chunk_size = self._manifest.options.chunk_size
        if self.captured_steps:
            return max(max(GPU_STEP_TOKENS, chunk_size) // row_count, 1)
        return max(PASS_TOKENS // (row_count * chunk_size), 1) * chunk_size

    @property
    def idle_prefill_tokens(self) -> int:
        return GPU_STEP_TOKENS if self.captured_steps else PASS_TOKENS

    def submit(self, request: StepRequest) -> Callable[[], Outputs]:
        """The step is complete on return. Its outputs are `output_names`."""
        token_counts = [0] * len(self.store.positions)
        for slot, length in zip(request.slot_indices, request.lengths, strict=True):
            token_counts[slot] = length
        offsets = dict(zip(request.slot_indices, itertools.accumulate(request.lengths, initial=0), strict=False))
        step = PackedStep(request.inputs, token_counts, offsets, request.skips_last_layers, request.proposes_blocks)
        outputs = self._run_step(step, request.logit_indices, request.keeps_logits, request.draws)
        return lambda: outputs

    def commit(
        self, conversations: Mapping[int, Conversation] | None = None, kept_lengths: Mapping[int, int] | None = None
    ) -> None:
        step, self._pending_step = self._pending_step, None
        assert step, "commit must follow a successful execute"
        kept_counts = [(kept_lengths or {}).get(slot, count) for slot, count in enumerate(step.token_counts)]
        shortened = {slot: count for slot, count in enumerate(step.token_counts) if kept_counts[slot] < count}
        if all(map(self.store.can_shorten_pass, shortened.values())):
            names: Iterable[str] = self.store.buffers
            if self.captured_steps and shortened:
                steps = [(x, self.store.positions[x], count, kept_counts[x]) for x, count in shortened.items()]
                names = self.captured_steps.shorten_steps(steps)
            for slot, count in shortened.items():
                self.store.shorten_pass(slot, count, kept_counts[slot], names)
        else:  # a recurrent state has dropped some of the kept tokens, so they are computed again
            self._run_step(step._replace(token_counts=kept_counts, proposes_blocks=False), (), False, {})
            self._pending_step = None
        self.store.commit(kept_counts, conversations)

    def propose_blocks(self, slots: Sequence[int], token_ids: Sequence[int]) -> DraftProposal:
        self.store.replay_journal()
        assert self._draft_layers
        return self._draft_layers.propose_blocks(slots, token_ids)

    def _run_step(
        self, step: PackedStep, logit_indices: Sequence[int], keeps_logits: bool, draws: Mapping[int, Draw]
    ) -> Outputs:
        self._pending_step = None
        self.store.begin_pass(step.token_counts)
        complete_step = self._add_ngram_rows(step, self._ngram_tables) if self._ngram_tables else step
        if self._draft and not step.skips_last_layers:
            complete_step = self._add_token_positions(complete_step)
        if step.skips_last_layers and not self._part.early_call_count:
            results: Outputs = {}
        elif self.captured_steps:
            results = self.captured_steps.execute(complete_step, logit_indices, keeps_logits, draws)
        else:
            results = self.staged_steps.execute(complete_step, logit_indices)
        for name, values in results.items():
            if isinstance(values, np.ndarray) and not np.isfinite(values).all():
                location = "the head" if name == LOGITS else f"layer {self._part.calls[-1].layer}"
                raise NotFiniteError(f"a token overflows {self._manifest.options.dtype} before or in {location}")
        self._pending_step = step
        return results

    def _add_ngram_rows(self, step: PackedStep, tables: NgramTables) -> PackedStep:
        """Return `step` with the tables' rows among its inputs, and add its ids to the history."""
        token_ids, ngram_groups = to_host(step.inputs[TOKEN_IDS]), []
        history = to_host(self.store.current[HISTORY_BUFFER])[..., 0]
        for slot, rows in step.iter_slot_rows():
            ngram_groups.append(tables.list_ngrams(history[slot], token_ids[rows], self.store.positions[slot]))
            self.store.append_recurrent_rows(HISTORY_BUFFER, slot, token_ids[rows][: step.token_counts[slot], None])
        return step._replace(inputs={**step.inputs, **tables.look_up(ngram_groups)})

    def _add_token_positions(self, step: PackedStep) -> PackedStep:
        ranges = (self.store.positions[slot] + np.arange(x.stop - x.start) for slot, x in step.iter_slot_rows())
        return step._replace(inputs={**step.inputs, TOKEN_POSITIONS: np.concatenate(list(ranges))})

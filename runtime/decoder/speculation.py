"""Obtains the drafts of each step from a `DraftPlanner` and the proposers, for `Model` and `Engine` alike."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError
from ..format.stages import Array
from .drafting import DraftPlanner, NgramLookup, Proposer
from .step_executor import StepExecutor


class DraftStep(NamedTuple):
    """With `proposes_next`, the executor must run the draft layers on the GPU at the end of the step."""

    drafts: list[list[int]]
    has_proposal: bool
    proposes_next: bool
    start_time: float


class Speculator:
    """`mode` is "lookup" or "dspark"."""

    def __init__(self, executor: StepExecutor, mode: str) -> None:
        if mode == "dspark" and executor.draft_block_size == 0:
            raise InputError(
                "draft='dspark' needs draft layers, and this export has none: export a checkpoint that has them "
                "with --draft dspark, or use draft='lookup'"
            )
        self._executor, self.planner = executor, DraftPlanner(executor.draft_block_size if mode == "dspark" else 0)

    def create_proposer(self, history: Array) -> Proposer:
        rates = self.planner.rates
        return Proposer(rates) if self.planner.block_size else NgramLookup(history, rates)

    def begin_step(
        self,
        proposers: Sequence[Proposer],
        slots: Sequence[int],
        last_ids: Sequence[int],
        max_counts: Sequence[int],
        samples_on_device: bool,
    ) -> DraftStep:
        """`last_ids` are the sampled tokens that begin the step. A draft has at most its entry of `max_counts`."""
        start_time, has_proposal = time.perf_counter(), any(max_counts) and self.planner.should_propose(len(slots))
        proposes_next = has_proposal and samples_on_device and self._executor.can_propose_in_step
        if has_proposal and not proposes_next:
            blocks = self._executor.propose_blocks(slots, last_ids).token_ids.tolist()
            for proposer, block in zip(proposers, blocks, strict=True):
                proposer.set_block(block)
        return DraftStep(self.planner.plan_drafts(proposers, max_counts), has_proposal, proposes_next, start_time)

    def end_step(self, step: DraftStep, accepted_count: int) -> None:
        draft_count, seconds = sum(map(len, step.drafts)), time.perf_counter() - step.start_time
        self.planner.record_step(len(step.drafts), draft_count, accepted_count, seconds, step.has_proposal)

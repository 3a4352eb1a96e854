"""Runs a scheduled step on the executor, and gives each sequence its logits or its tokens."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..backends.gpu.tensors import Tensor, to_host
from ..decoder.speculation import Speculator
from ..decoder.step_executor import StepExecutor, StepRequest
from ..errors import InputError
from ..format.draft import DRAFT_IDS
from ..format.program import LOGITS, SAMPLED_IDS, TOKEN_IDS
from ..text.sampling import Draw
from .sequence import Sequence


class _Entry(NamedTuple):
    """A sequence's part of a pass: `token_ids`, and then `draft_ids`. The last `logit_count` of all need logits."""

    sequence: Sequence
    token_ids: list[int]
    draft_ids: list[int]
    logit_count: int


class StepRunner:
    """`failure` is the last error that no input explains, such as a lost GPU, until a later step succeeds."""

    def __init__(self, executor: StepExecutor, speculator: Speculator | None) -> None:
        self._executor, self._speculator = executor, speculator
        self.failure: Exception | None = None
        self.prompt_token_count = self.generated_token_count = 0

    def iter_step(self, scheduled: list[tuple[Sequence, int]]) -> Iterator[None]:
        """Run a step, and yield whenever a pass has been submitted.

        Only a step with no prompt tokens has drafts, since any other is already bound by arithmetic.
        """
        sequences = [sequence for sequence, _ in scheduled]
        proposers = [x.proposer for x in sequences if x.proposer and x.position >= x.prompt_length]
        if not self._speculator or len(proposers) < len(sequences):
            yield from self._iter_without_drafts(scheduled)
            return
        start_count, limits = (
            sum(len(x.token_ids) for x in sequences),
            [x.max_tokens - len(x.token_ids) - 1 for x in sequences],
        )
        slots, last_ids = [x.slot for x in sequences], [x.token_ids[-1] for x in sequences]
        step = self._speculator.begin_step(
            proposers, slots, last_ids, limits, all(x.samples_on_device for x in sequences)
        )
        entries = [_Entry(x, x.get_input_ids(1), y, 1 + len(y)) for x, y in zip(sequences, step.drafts, strict=True)]
        yield from self._iter_pass(entries, False, step.proposes_next)
        if (accepted_count := sum(len(x.token_ids) - 1 for x in sequences) - start_count) >= 0:
            self._speculator.end_step(step, accepted_count)

    def _iter_without_drafts(self, scheduled: list[tuple[Sequence, int]]) -> Iterator[None]:
        """Prompt tokens that do not need the last layers run in a pass of their own."""
        early, others, suffix_length = list[_Entry](), list[_Entry](), self._executor.suffix_length
        for sequence, count in scheduled:
            if is_early := sequence.count_unobserved_tokens() - count >= suffix_length:
                sequence.min_save_position = int(sequence.position + count + suffix_length)
            entry = _Entry(sequence, sequence.get_input_ids(count), [], sequence.count_logit_rows(count))
            (early if is_early else others).append(entry)
        for entries in filter(None, (others, early)):
            yield from self._iter_pass(entries, entries is early)

    def _iter_pass(self, entries: list[_Entry], is_early: bool, proposes_blocks: bool = False) -> Iterator[None]:
        """A pass that raises changes no state. Its sequences then run one by one, so only those fail that cause it."""
        try:
            wait_for_outputs = self._executor.submit(self._create_request(entries, is_early, proposes_blocks))
            yield
            outputs = wait_for_outputs()
        except Exception as error:
            if len(entries) == 1:
                self.failure = self.failure if isinstance(error, InputError) else error
                entries[0].sequence.fail(error)
                return
        else:
            self.failure = None
            self._commit(entries, outputs)
            return
        for entry in entries:
            yield from self._iter_pass([entry], is_early)

    def _create_request(self, entries: list[_Entry], is_early: bool, proposes_blocks: bool) -> StepRequest:
        token_ids, lengths, logit_indices, draws = list[int](), list[int](), list[int](), dict[int, Draw]()
        on_device = self._executor.captured_steps is not None
        for sequence, input_ids, draft_ids, logit_count in entries:
            token_ids += input_ids + draft_ids
            lengths.append(len(input_ids) + len(draft_ids))
            for offset in range(logit_count if on_device and sequence.samples_on_device else 0):
                draws[len(logit_indices) + offset] = sequence.sampler.create_draw(offset)
            logit_indices += range(len(token_ids) - logit_count, len(token_ids))
        slots, keeps_logits = [entry.sequence.slot for entry in entries], on_device and bool(logit_indices)
        inputs = {TOKEN_IDS: np.array(token_ids)}
        return StepRequest(inputs, slots, lengths, logit_indices, keeps_logits, is_early, draws, proposes_blocks)

    def _commit(self, entries: list[_Entry], outputs: Mapping[str, Tensor]) -> None:
        sampled_ids = to_host(outputs[SAMPLED_IDS]).tolist() if SAMPLED_IDS in outputs else []
        kept_lengths, logit_start, sample_start = {}, 0, 0
        for sequence, input_ids, draft_ids, logit_count in entries:
            start_position, start_count = sequence.position, len(sequence.token_ids)
            self.prompt_token_count += len(input_ids) if start_position < sequence.prompt_length else 0
            sequence.position += len(input_ids)
            if sampled_ids and sequence.samples_on_device:
                sequence.accept_sampled_ids(sampled_ids[sample_start : sample_start + logit_count], draft_ids)
                sample_start += logit_count
            elif logit_count:
                try:
                    sequence.process_logits(
                        to_host(outputs[LOGITS][logit_start : logit_start + logit_count]), draft_ids
                    )
                except InputError as error:
                    sequence.fail(error)
            logit_start, kept_lengths[sequence.slot] = logit_start + logit_count, sequence.position - start_position
            self.generated_token_count += len(sequence.token_ids) - start_count
        for entry, block in zip(
            entries, to_host(outputs[DRAFT_IDS]).tolist() if DRAFT_IDS in outputs else (), strict=False
        ):
            assert entry.sequence.proposer
            entry.sequence.proposer.set_block(block)
        self._executor.commit(None, kept_lengths)

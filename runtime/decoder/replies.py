"""Decodes the replies of a `Model`'s rows. Its state has every token that a step has returned."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..backends.gpu.tensors import DeviceTensor, Tensor, to_host
from ..format.draft import DRAFT_IDS
from ..format.program import LOGITS, SAMPLED_IDS, TOKEN_IDS
from ..state.conversation import Conversation
from ..text.sampler import Sampler
from .drafting import Proposer
from .speculation import Speculator
from .step_executor import StepExecutor, StepRequest


@dataclass
class Reply:
    """`next_id` is the token after the state, if a GPU has already sampled it."""

    sampler: Sampler
    end_position: int
    speculator: Speculator | None = None
    proposer: Proposer | None = None
    next_id: int | None = None

    def accept_token(self, token_id: int) -> None:
        self.sampler.accept_token(token_id)
        if self.proposer:
            self.proposer.append_token(token_id)


class ReplyDecoder:
    def __init__(self, executor: StepExecutor) -> None:
        self._executor, self._store = executor, executor.store

    def run_step(self, replies: Mapping[int, Reply]) -> dict[int, list[int]]:
        """Advance each of `replies`, by row, that has not ended. Return the new ids of those rows."""
        positions = self._store.positions
        replies = {
            row: reply
            for row, reply in sorted(replies.items())
            if positions[row] < reply.end_position and not reply.sampler.is_stopped
        }
        if not replies:
            return {}
        if (
            next(iter(replies.values())).speculator
            or self._executor.reads_ids_on_host
            or not self._can_sample_on_device(replies)
        ):
            return self._run_host_ids(replies)
        return self._run_device_ids(replies)

    def _can_sample_on_device(self, replies: Mapping[int, Reply]) -> bool:
        return all(
            reply.sampler.supports_device and isinstance(self._store.conversations[row].next_logits, DeviceTensor)
            for row, reply in replies.items()
        )

    def _run_device_ids(self, replies: Mapping[int, Reply]) -> dict[int, list[int]]:
        """Sample on the GPU and run those ids, which reach the host with the step's one synchronization."""
        rows, token_ids = list(replies), np.zeros(len(replies), np.int64)
        (device_ids := self._sample_on_device(replies)).queue_download(token_ids)
        logits = self._executor.execute(
            StepRequest({TOKEN_IDS: device_ids}, rows, [1] * len(rows), range(len(rows)), True)
        )[LOGITS]
        new_ids = {row: [token_id] for row, token_id in zip(rows, token_ids.tolist(), strict=True)}
        self._commit(new_ids, [logits[index] for index in range(len(rows))])
        for row, (token_id,) in new_ids.items():
            replies[row].accept_token(token_id)
            replies[row].next_id = None
        return new_ids

    def _sample_on_device(self, replies: Mapping[int, Reply]) -> DeviceTensor:
        assert self._executor.captured_steps
        logits = [x for row in replies if isinstance(x := self._store.conversations[row].next_logits, DeviceTensor)]
        return self._executor.captured_steps.sample_tokens(logits, [x.sampler.create_draw() for x in replies.values()])

    def _run_host_ids(self, replies: Mapping[int, Reply]) -> dict[int, list[int]]:
        """Run each row's next token and its draft. A GPU also samples after each, so the next step need not wait."""
        first_ids, speculator = self._choose_first_ids(replies), next(iter(replies.values())).speculator
        for reply, token_id in zip(replies.values(), first_ids, strict=True):
            reply.accept_token(token_id)
        on_device = self._executor.captured_steps is not None and all(
            x.sampler.supports_device for x in replies.values()
        )
        proposers, draft_step = [reply.proposer for reply in replies.values() if reply.proposer], None
        if speculator:
            limits = [
                0 if x.sampler.is_stopped else x.end_position - self._store.positions[row] - 1
                for row, x in replies.items()
            ]
            draft_step = speculator.begin_step(proposers, list(replies), first_ids, limits, on_device)
        drafts = draft_step.drafts if draft_step else [[] for _ in replies]
        inputs = [[token_id, *draft] for token_id, draft in zip(first_ids, drafts, strict=True)]
        lengths, token_ids = list(map(len, inputs)), np.array(list(itertools.chain(*inputs)))
        draws = {}
        if on_device:
            samplers = (reply.sampler for reply in replies.values())
            draws = dict(
                enumerate(x.create_draw(i) for x, length in zip(samplers, lengths, strict=True) for i in range(length))
            )
        request = StepRequest(
            {TOKEN_IDS: token_ids}, list(replies), lengths, range(len(token_ids)), on_device, draws=draws
        )
        outputs = self._executor.execute(
            request._replace(proposes_blocks=bool(draft_step and draft_step.proposes_next))
        )
        logits, sampled_ids = outputs[LOGITS], to_host(outputs[SAMPLED_IDS]).tolist() if draws else None
        new_ids, next_logits = {}, []
        for (row, reply), ids, start in zip(
            replies.items(), inputs, itertools.accumulate(lengths, initial=0), strict=False
        ):
            index = start
            for draft_id in ids[1:]:
                token_id = sampled_ids[index] if sampled_ids else reply.sampler.choose_token(to_host(logits[index]))
                if token_id != draft_id:
                    break
                reply.accept_token(token_id)
                index += 1
                if reply.sampler.is_stopped:
                    break
            new_ids[row], reply.next_id = ids[: index - start + 1], sampled_ids[index] if sampled_ids else None
            next_logits.append(logits[index])
        self._commit(new_ids, next_logits)
        for proposer, block in zip(
            proposers, to_host(outputs[DRAFT_IDS]).tolist() if DRAFT_IDS in outputs else (), strict=False
        ):
            proposer.set_block(block, follows_next_token=True)
        if speculator and draft_step:
            speculator.end_step(draft_step, sum(len(ids) - 1 for ids in new_ids.values()))
        return new_ids

    def _choose_first_ids(self, replies: Mapping[int, Reply]) -> list[int]:
        if len(next_ids := [x.next_id for x in replies.values() if x.next_id is not None]) == len(replies):
            return next_ids
        if self._can_sample_on_device(replies):
            return self._sample_on_device(replies).numpy().tolist()
        logits = (self._store.conversations[row].next_logits for row in replies)
        return [
            x.sampler.choose_token(to_host(y)) for x, y in zip(replies.values(), logits, strict=True) if y is not None
        ]

    def _commit(self, new_ids: Mapping[int, list[int]], next_logits: list[Tensor]) -> None:
        conversations: dict[int, Conversation] = {}
        for (row, token_ids), logits in zip(new_ids.items(), next_logits, strict=True):
            if (conversation := self._store.conversations[row]).reply_start is None:
                conversation = replace(conversation, reply_start=self._store.positions[row])
            conversations[row] = conversation.append_tokens(np.array(token_ids, np.int32), logits)
        self._executor.commit(conversations, {row: len(token_ids) for row, token_ids in new_ids.items()})

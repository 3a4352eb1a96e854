"""Speculative decoding: proposes a reply's next tokens, and decides from measurements how many a step verifies.

A step samples a token at each draft position as it would without a draft, and keeps the draft while they agree. So a
draft changes neither the tokens of a seed nor their distribution.
"""

import bisect
import itertools
import operator
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Sequence

from ..errors import InputError
from ..format.options import DRAFT_MODES
from ..format.stages import Array

DRAFT_LENGTHS = (1, 3, 7)  # with the sampled token, these fill the graphs of 2, 4 and 8 tokens
MATCH_LENGTHS = (2, 4, 8)
MAX_SEARCHED_TOKENS = 2**16
_INITIAL_LOOKUP_RATE, _INITIAL_BLOCK_RATE = 0.3, 0.7
_INITIAL_RATE_WEIGHT, _MAX_RATE_WEIGHT = 6, 20  # in observations: a rate is their mean, and later a moving average
_MIN_ACCEPTANCE = 0.2  # of a token and all before it, for it to be in a batch's draft
_ASSUMED_TOKEN_COST = 0.15  # of a draft token or a proposal, relative to a sampled token, until it has been measured
_SAMPLE_COUNT, _MIN_SAMPLE_COUNT = 7, 3
_BASELINE_INTERVAL = 64  # steps, after which one has no draft, so that its time stays current
_ALLOWED_LOSS, _PROBE_CREDIT_STEPS, _MAX_CREDIT_STEPS = 0.02, 1, 20


def validate_draft_mode(draft: str | None) -> str | None:
    """Return `draft`, or None if it turns drafting off."""
    if draft not in (None, *DRAFT_MODES):
        raise InputError(f"draft must be one of {', '.join(DRAFT_MODES)}, got {draft!r}")
    return None if draft == "none" else draft


class AcceptanceRates:
    """How often a proposed token was the next one, by its level: its match length, or its index in a block.

    Each of `bounds` begins a range of levels that share a rate.
    """

    def __init__(self, bounds: Sequence[int] = MATCH_LENGTHS[1:], initial_rate: float = _INITIAL_LOOKUP_RATE) -> None:
        self._bounds, self._rates = bounds, [initial_rate] * (len(bounds) + 1)
        self._weights = [_INITIAL_RATE_WEIGHT] * len(self._rates)

    def get_rate(self, level: int) -> float:
        return self._rates[bisect.bisect_right(self._bounds, level)]

    def list_probabilities(self, first_level: int, count: int) -> list[float]:
        """For `count` tokens from `first_level` on, return the probability of accepting each and all before it."""
        return list(itertools.accumulate(map(self.get_rate, range(first_level, first_level + count)), operator.mul))

    def record(self, level: int, is_accepted: bool) -> None:
        index = bisect.bisect_right(self._bounds, level)
        self._weights[index] = min(self._weights[index] + 1, _MAX_RATE_WEIGHT)
        self._rates[index] += (is_accepted - self._rates[index]) / self._weights[index]


class Proposer:
    """Holds one sequence's proposed tokens. They are compared with the actual ones, also if no step verifies them."""

    def __init__(self, rates: AcceptanceRates) -> None:
        self._rates, self._proposal, self._level = rates, deque[int](), 0
        self._next_block: list[int] = []

    def set_block(self, token_ids: list[int], follows_next_token: bool = False) -> None:
        """Replace the proposal with the draft layers' `token_ids`: now, or after the next `append_token`."""
        if follows_next_token:
            self._next_block = token_ids
        else:
            self._proposal, self._level, self._next_block = deque(token_ids), 0, []

    def append_token(self, token_id: int) -> None:
        if self._proposal:
            self._rates.record(self._level, is_accepted := self._proposal.popleft() == token_id)
            self._level += 1
            if not is_accepted:
                self._proposal.clear()
        if self._next_block:
            self.set_block(self._next_block)

    def propose_tokens(self, max_count: int) -> list[tuple[int, float]]:
        """Return each proposed id, with the probability that it and all before it are accepted."""
        if not self._proposal:
            return []
        probabilities = self._rates.list_probabilities(self._level, min(max_count, len(self._proposal)))
        return list(zip(self._proposal, probabilities, strict=False))


class NgramLookup(Proposer):
    """Proposes what followed the latest earlier occurrence of a sequence's last tokens."""

    def __init__(self, history: Array, rates: AcceptanceRates) -> None:
        super().__init__(rates)
        self._token_ids = history[-MAX_SEARCHED_TOKENS:].tolist()
        self._text = "".join(map(_encode_id, self._token_ids))  # str.rfind is a fast search for aligned elements

    def append_token(self, token_id: int) -> None:
        super().append_token(token_id)
        self._token_ids.append(token_id)
        self._text += _encode_id(token_id)

    def propose_tokens(self, max_count: int) -> list[tuple[int, float]]:
        text, source_index, self._level = self._text, 0, 0
        for length in MATCH_LENGTHS:
            if (index := text.rfind(text[-length:], max(len(text) - MAX_SEARCHED_TOKENS, 0), -1)) < 0:
                break
            source_index, self._level = index + length, length
        offsets, period = range(max_count if self._level else 0), len(text) - source_index
        self._proposal = deque([self._token_ids[source_index + offset % period] for offset in offsets])
        return super().propose_tokens(max_count)


def _encode_id(token_id: int) -> str:
    return chr(token_id % sys.maxunicode)


class DraftPlanner:
    """Chooses the draft with the most expected tokens a second, which may be none.

    Independently of that estimate, it tracks the net time that drafts have saved. While they have lost more than
    `_ALLOWED_LOSS` of the total, it plans none. With a `block_size`, proposals come from draft layers and take time.
    """

    def __init__(self, block_size: int = 0) -> None:
        self.block_size = block_size
        self.rates = (
            AcceptanceRates(range(1, DRAFT_LENGTHS[-1]), _INITIAL_BLOCK_RATE) if block_size else AcceptanceRates()
        )
        self.drafted_count = self.accepted_count = 0
        self._baseline_seconds = defaultdict[int, deque[float]](lambda: deque(maxlen=_SAMPLE_COUNT))
        self._cost_ratios = defaultdict[tuple[int, int, bool], deque[float]](lambda: deque(maxlen=_SAMPLE_COUNT))
        self._balance_steps, self._steps_since_baseline = 0.0, 0

    def _can_draft(self, sequence_count: int) -> bool:
        has_baseline = len(self._baseline_seconds[sequence_count]) >= _MIN_SAMPLE_COUNT
        return has_baseline and self._steps_since_baseline < _BASELINE_INTERVAL and self._balance_steps >= -1

    def should_propose(self, sequence_count: int) -> bool:
        """Return whether a step runs the draft layers: if they are expected to pay, or to measure them on credit."""
        if not (self.block_size and self._can_draft(sequence_count)):
            return False
        probabilities = self.rates.list_probabilities(0, self.block_size)
        return self._balance_steps >= _PROBE_CREDIT_STEPS or any(
            1 + sum(draft) > self._estimate_cost_ratio(sequence_count, sequence_count * len(draft))
            for draft in (probabilities[:length] for length in DRAFT_LENGTHS)
        )

    def plan_drafts(self, proposers: Sequence[Proposer], max_counts: Sequence[int]) -> list[list[int]]:
        """Return the draft of each sequence in a step, with at most its entry of `max_counts` tokens."""
        proposals = [
            x.propose_tokens(min(count, DRAFT_LENGTHS[-1])) for x, count in zip(proposers, max_counts, strict=True)
        ]
        sequence_count, best_drafts = len(proposers), [list[int]() for _ in proposers]
        if not (any(x[0][1] >= _MIN_ACCEPTANCE for x in proposals if x) and self._can_draft(sequence_count)):
            return best_drafts
        best_speed = sequence_count / self._estimate_cost_ratio(sequence_count, 0)
        for length in DRAFT_LENGTHS:
            drafts = [[entry for entry in proposal[:length] if entry[1] >= _MIN_ACCEPTANCE] for proposal in proposals]
            token_count = sequence_count + sum(probability for draft in drafts for _, probability in draft)
            speed = token_count / self._estimate_cost_ratio(sequence_count, sum(map(len, drafts)))
            if speed > best_speed:
                best_speed, best_drafts = speed, [[token_id for token_id, _ in draft] for draft in drafts]
        return best_drafts

    def _estimate_cost_ratio(self, sequence_count: int, draft_count: int) -> float:
        has_proposal = self.block_size > 0
        ratios = self._cost_ratios[sequence_count.bit_length(), draft_count.bit_length(), has_proposal]
        if len(ratios) < _MIN_SAMPLE_COUNT:
            return 1 + _ASSUMED_TOKEN_COST * (draft_count / sequence_count + has_proposal)
        return statistics.median(ratios)

    def record_step(
        self, sequence_count: int, draft_count: int, accepted_count: int, seconds: float, has_proposal: bool = False
    ) -> None:
        """`seconds` includes discarding the rejected tokens and, with `has_proposal`, running the draft layers."""
        self.drafted_count += draft_count
        self.accepted_count += accepted_count
        baseline_seconds, gain = self._baseline_seconds[sequence_count], 0.0
        self._steps_since_baseline = self._steps_since_baseline + 1 if draft_count or has_proposal else 0
        if not self._steps_since_baseline:
            baseline_seconds.append(seconds)
        elif baseline_seconds:
            ratios = self._cost_ratios[sequence_count.bit_length(), draft_count.bit_length(), has_proposal]
            ratios.append(seconds / statistics.median(baseline_seconds))
            # The first step of a size also loads or captures its graphs.
            cost_ratio = ratios[-1] if len(ratios) > 1 else self._estimate_cost_ratio(sequence_count, draft_count)
            gain = 1 + accepted_count / sequence_count - cost_ratio
        self._balance_steps = min(self._balance_steps + gain + _ALLOWED_LOSS, _MAX_CREDIT_STEPS)

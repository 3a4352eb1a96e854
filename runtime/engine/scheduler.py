"""Assigns slots to sequences, and decides how many tokens of each go into a step."""

import heapq
import itertools
from collections import OrderedDict

from ..state.slots import SlotStates
from .prefix_cache import ID_BYTES, PrefixCache, count_common_ids, encode_key
from .sequence import Sequence

# A shorter start that two prompts share is computed twice, which costs less than caching it or waiting for it.
MIN_SHARED_TOKENS = 32


class Scheduler:
    """A step has a token for each decoding sequence, and `prefill_tokens` of prompts.

    If no sequence is decoding, it has `idle_prefill_tokens` instead. A step has the slots of one of the executor's
    lanes, which get equally many sequences.
    """

    def __init__(
        self,
        store: SlotStates,
        prefix_cache: PrefixCache,
        slot_count: int,
        prefill_tokens: int,
        idle_prefill_tokens: int,
        lane_count: int,
    ) -> None:
        self._store, self._prefix_cache = store, prefix_cache
        self._prefill_tokens, self._idle_prefill_tokens = prefill_tokens, idle_prefill_tokens
        # A heap for each lane, since adjacent slots run faster.
        self._free_slots = [list(range(lane, slot_count, lane_count)) for lane in range(lane_count)]
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # in the order of admission

    def schedule(self, lane: int) -> list[tuple[Sequence, int]]:
        """Return the lane's next sequences with their token counts, in the order of their slots.

        The oldest prompt gets at least half of the budget, and the shortest ones get the rest. So a long prompt neither
        starves, nor delays the first token of a short one.
        """
        lane_count = len(self._free_slots)
        running = [x for x in self.running if x.slot % lane_count == lane]
        token_counts = {x: 1 for x in running if x.position >= x.prompt_length}
        prefilling = [x for x in running if x.position < x.prompt_length]
        lane_share = -(-(len(self.running) + len(self.waiting)) // lane_count)
        prefilling += itertools.islice(
            self.waiting, max(min(len(self._free_slots[lane]), lane_share - len(running)), 0)
        )
        is_decoding = any(x.position >= x.prompt_length for x in self.running)
        budget = self._prefill_tokens if is_decoding else self._idle_prefill_tokens
        if prefilling:
            budget -= self._add_prompt_tokens(token_counts, prefilling[0], -(-budget // 2), lane)
        for sequence in sorted(prefilling, key=lambda x: x.prompt_length - x.position):
            if budget:
                budget -= self._add_prompt_tokens(token_counts, sequence, budget, lane)
        for sequence in token_counts.keys() & prefilling:
            if sequence.save_positions:  # a later admission may have added one
                token_counts[sequence] = min(token_counts[sequence], sequence.save_positions[0] - sequence.position)
            sequence.scheduled_position = sequence.position + token_counts[sequence]
        return sorted(token_counts.items(), key=lambda item: item[0].slot)

    def _add_prompt_tokens(self, token_counts: dict[Sequence, int], sequence: Sequence, budget: int, lane: int) -> int:
        if sequence.slot < 0 and not self._try_admit(sequence, lane):
            return 0
        scheduled_count = token_counts.get(sequence, 0)
        end_position = sequence.save_positions[0] if sequence.save_positions else sequence.prompt_length
        count = max(min(end_position - sequence.position - scheduled_count, budget), 0)
        token_counts[sequence] = scheduled_count + count
        return count

    def _try_admit(self, sequence: Sequence, lane: int) -> bool:
        """Give `sequence` a slot with its longest cached prefix, unless a running one will cache a longer one."""
        cache, key = self._prefix_cache, sequence.prompt_key[:-ID_BYTES]  # the last token gives the first logits
        reuses_prefix = cache.max_bytes > 0 and sequence.params.prompt_logprobs is None
        cached_key = cache.find_prefix(key) if reuses_prefix else b""
        cached_count = len(cached_key) // ID_BYTES
        if reuses_prefix and self._request_shared_prefix(key, cached_count + MIN_SHARED_TOKENS):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.slot = heapq.heappop(self._free_slots[lane])
        if cached_key:
            sequence.segment = cache.restore_state(cached_key, sequence.slot)
            sequence.position = sequence.cached_token_count = cached_count
        if cache.max_bytes:
            shared_count = cache.count_shared_ids(key) if reuses_prefix else 0
            positions = {
                sequence.stable_length,
                shared_count if shared_count >= cached_count + MIN_SHARED_TOKENS else 0,
            }
            sequence.save_positions = sorted(position for position in positions if position > cached_count)
        return True

    def _request_shared_prefix(self, key: bytes, min_length: int) -> bool:
        """Return whether a running sequence can still cache at least `min_length` ids of `key`, and make it do so."""
        for other in self.running:
            if other.save_positions:
                length = min(count_common_ids(key, other.prompt_key), other.stable_length)
                if length >= max(min_length, other.position + 1, other.scheduled_position, other.min_save_position):
                    other.save_positions = sorted({*other.save_positions, length})
                    return True
        return False

    def save_prefixes(self) -> None:
        """Cache the state of each running sequence that has reached one of its `save_positions`."""
        for sequence in self.running:
            if sequence.save_positions and sequence.save_positions[0] == sequence.position:
                del sequence.save_positions[0]
                self._save_state(sequence)

    def _save_state(self, sequence: Sequence) -> None:
        key = encode_key(sequence.get_state_ids())
        sequence.segment = self._prefix_cache.save_state(key, sequence.slot, sequence.segment)

    def release(self, sequence: Sequence) -> None:
        """Remove a finished `sequence`, cache its last state, and free its slot."""
        if sequence.slot < 0:
            del self.waiting[sequence]
            return
        try:
            if sequence.position >= sequence.min_save_position and not sequence.error:
                self._save_state(sequence)
        finally:
            self._store.replace({sequence.slot: (0, {})})
            self.running.remove(sequence)
            heapq.heappush(self._free_slots[sequence.slot % len(self._free_slots)], sequence.slot)
            sequence.slot, sequence.segment = -1, None

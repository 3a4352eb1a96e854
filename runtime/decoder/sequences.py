"""The forward pass of a whole model over a batch of sequences, from token ids to logits."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..backends.gpu.tensors import Tensor
from ..backends.providers import ExecutionConfig
from ..errors import InputError
from ..format.files import compute_content_digest
from ..format.manifest import Manifest
from ..format.program import LOGITS, TOKEN_IDS
from ..format.stages import Array
from ..locking import synchronized
from ..sequences import SequenceBatch
from ..state.conversation import Conversation
from ..state.slots import SlotStates
from ..state.snapshot import Snapshot, StageKey
from .opening import open_executor
from .step_executor import StepRequest
from .token_ids import validate_token_ids


class DecoderSequences(SequenceBatch[SlotStates]):
    """Row i of the batch is slot i of the executor."""

    def __init__(
        self,
        export_directory: Path,
        manifest: Manifest,
        execution_config: ExecutionConfig,
        batch_size: int,
        max_context: int,
    ) -> None:
        decoder = manifest.require_decoder(export_directory)
        self.vocabulary = decoder.vocabulary
        self._executor = executor = open_executor(export_directory, manifest, execution_config, batch_size, max_context)
        self.generation_config = decoder.generation_config
        # A state depends on every weight, so a snapshot names the rest of the model as one more layer.
        digests = [*(stage.identity for stage in decoder.stages), *(table.digest for table in decoder.tables)]
        identity = compute_content_digest("".join(sorted(digests)).encode())
        decoder_key = StageKey(len(manifest.layers), 0, identity)
        super().__init__(
            manifest, manifest.layers, executor.store, executor.on_device, batch_size, max_context, [decoder_key]
        )
        if max_context < manifest.options.max_context or executor.can_extend_context:
            self._capacity_fix = "set a larger --max-context, or max_context"

    @synchronized
    def run(self, token_ids: Any, lengths: ArrayLike | None = None, all_logits: bool = False) -> Array:
        """Continue each row with its ids, and return float32 logits [rows, vocabulary] at each row's last token.

        With `all_logits` they are [rows, tokens, vocabulary], and zero for padding. A call that fails changes nothing.
        """
        ids, counts = validate_token_ids(token_ids, lengths, self.batch_size, self.vocabulary)
        conversations = {
            row: replace(self._store.conversations[row], reply_start=None, messages=())
            for row, count in enumerate(counts)
            if count
        }
        logits = np.zeros((len(counts), *ids.shape[1:] * bool(all_logits), self.vocabulary), np.float32)
        self._advance(ids, counts, conversations, logits)
        return logits

    @property
    def _samples_on_device(self) -> bool:
        return self._executor.captured_steps is not None and not self.generation_config.changes_logits

    def _check_snapshot(self, snapshot: Snapshot) -> None:
        for position, conversation in zip(snapshot.positions, snapshot.conversations, strict=False):
            if not conversation.is_valid(position, self.vocabulary):
                raise InputError(
                    f"the state is corrupt: its token ids or logits do not fit position {position} and a vocabulary "
                    f"of {self.vocabulary}"
                )

    @contextmanager
    def _reset_or_restore(self, row: int) -> Iterator[None]:
        """Reset `row`, and restore its state if the block raises."""
        snapshot = self.snapshot(row)
        try:
            self.reset(row)
            yield
        except BaseException:
            self.restore(snapshot, row)
            raise

    def _advance(
        self,
        ids: Array,
        counts: Sequence[int],
        conversations: Mapping[int, Conversation],
        logits: Array | None = None,
    ) -> None:
        """Run the first `counts[row]` of each row's `ids`, and commit them appended to `conversations[row]`.

        `logits` receives [rows, tokens, vocabulary], or [rows, vocabulary] for each last token.
        """
        self._check_capacity(counts)
        pass_length = self._executor.get_pass_length(max(len(conversations), 1))
        suffix_length = math.inf if logits is not None and logits.ndim == 3 else self._executor.suffix_length
        with self._store.begin_transaction(conversations) if max(counts) > pass_length else nullcontext():
            for start, is_early in itertools.product(range(0, max(counts), pass_length), (True, False)):
                stops = {
                    row: min(count, start + pass_length)
                    for row, count in enumerate(counts)
                    if count > start and (count - start - pass_length >= suffix_length) == is_early
                }
                if not stops:
                    continue
                packed_ids = np.concatenate([ids[row, start:stop] for row, stop in stops.items()])
                last_logits = self._run_pass(packed_ids, counts, start, stops, logits, is_early)
                self._executor.commit(
                    {
                        row: conversations[row].append_tokens(ids[row, : stops[row]], last_logits.get(row))
                        for row in stops
                    }
                )

    def _run_pass(
        self,
        packed_ids: Array,
        counts: Sequence[int],
        start: int,
        stops: Mapping[int, int],
        logits: Array | None,
        is_early: bool,
    ) -> dict[int, Tensor]:
        """Execute each row from `start` to its entry in `stops`. Return the logits of the rows that this ends.

        With `is_early`, these tokens precede the suffix that the last layers need.
        """
        lengths, has_all_logits = [stop - start for stop in stops.values()], logits is not None and logits.ndim == 3
        logit_indices, tokens = list[int](), list[tuple[int, int]]()
        for (row, stop), end in zip(stops.items(), itertools.accumulate(lengths), strict=True):
            indices = range(start if has_all_logits else counts[row] - 1, stop)
            logit_indices += range(end - len(indices), end)
            tokens += [(row, index) for index in indices]
        keeps_logits = logits is None and self._samples_on_device
        outputs = self._executor.execute(
            StepRequest({TOKEN_IDS: packed_ids}, list(stops), lengths, logit_indices, keeps_logits, is_early)
        )
        last_logits = {}
        for position, (row, index) in enumerate(tokens):
            if logits is not None:
                logits[(row, index) if has_all_logits else row] = outputs[LOGITS][position]
            if index == counts[row] - 1:
                last_logits[row] = outputs[LOGITS][position]
        return last_logits

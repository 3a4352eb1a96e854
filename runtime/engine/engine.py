"""Generates for any number of requests at once."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.memory import get_available_memory
from ..backends.providers import ExecutionConfig
from ..decoder.drafting import DraftPlanner, validate_draft_mode
from ..decoder.opening import open_executor
from ..decoder.speculation import Speculator
from ..decoder.token_ids import validate_token_ids
from ..errors import CsaportError, InputError
from ..format.files import StrPath
from ..format.manifest import Manifest
from ..format.options import DEFAULT_MAX_SEQUENCES, MAX_BATCH_SIZE, MAX_CONTEXT, validate_integer
from ..format.stages import Array
from ..text.chat import START_OF_THOUGHT
from ..text.sampler import Sampler, SamplerFactory
from ..text.sampling_params import SamplingParams
from ..text.tokenizer import Tokenizer, TokenizerFiles
from .outputs import CompletionOutput, RequestOutput
from .prefix_cache import PrefixCache
from .request import Request
from .scheduler import Scheduler
from .sequence import Sequence
from .step_runner import StepRunner

_CACHED_STATES_PER_SLOT, _MAX_DEFAULT_CACHE_BYTES = 4, 2**32
_MAX_THOUGHT_PREFIX_TOKENS = 16  # from the start of <think> to the end of a prompt that opens the reasoning


class EngineStatistics(NamedTuple):
    """The first three are current values, and the others totals. `prompt_tokens` excludes `cached_tokens`."""

    running_sequences: int
    waiting_sequences: int
    prefix_cache_bytes: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
    finished_sequences: dict[str, int]


class Engine:
    """Runs an export made with --whole-model, with up to `max_sequences` replies in each step.

    It has no thread of its own: `generate` and `stream` call `step`. Any thread may call any method. The placement
    arguments, from `device` on, are as for a `Model`.
    """

    def __init__(
        self,
        export_directory: StrPath,
        provider: str = "cpu",
        threads: int | None = None,
        *,
        max_sequences: int = DEFAULT_MAX_SEQUENCES,
        max_context: int | None = None,
        prefill_tokens: int | None = None,
        prefix_cache_bytes: int | None = None,
        draft: str | None = None,
        low_memory: bool = False,
        device: int = 0,
        devices: list[int] | None = None,
        expert_device: str | None = None,
        ray_address: str | None = None,
        pipeline_size: int | None = None,
    ) -> None:
        directory = Path(export_directory)
        execution_config = ExecutionConfig(
            provider,
            threads,
            device,
            low_memory,
            devices=() if devices is None else devices,
            expert_device=expert_device,
            ray_address=ray_address,
            pipeline_size=pipeline_size,
        )
        self._manifest = manifest = Manifest.load(directory)
        decoder, chunk_size = manifest.require_decoder(directory), manifest.options.chunk_size
        self.max_sequences = validate_integer("max_sequences", max_sequences, 1, MAX_BATCH_SIZE)
        self.max_context = manifest.resolve_max_context(max_context)
        prefill_tokens = validate_integer(
            "prefill_tokens", chunk_size if prefill_tokens is None else prefill_tokens, 1, MAX_CONTEXT
        )
        if prefix_cache_bytes is not None:
            prefix_cache_bytes = validate_integer("prefix_cache_bytes", prefix_cache_bytes, 0, 2**62)
        draft = validate_draft_mode(draft)
        self.vocabulary, self.eos_token_ids = decoder.vocabulary, list(decoder.eos)
        self.generation_config = decoder.generation_config
        self._tokenizer_files = TokenizerFiles.read(directory, decoder)

        self._executor = executor = open_executor(
            directory, manifest, execution_config, self.max_sequences, self.max_context
        )
        self._speculator = Speculator(executor, draft) if draft else None
        self._draft_planner = self._speculator.planner if self._speculator else DraftPlanner()
        if prefix_cache_bytes is None:
            slot_bytes = _CACHED_STATES_PER_SLOT * executor.store.count_state_bytes(self.max_context)
            prefix_cache_bytes = min(
                self.max_sequences * slot_bytes, _MAX_DEFAULT_CACHE_BYTES, get_available_memory() // 4
            )
        self._prefix_cache, self._runner = (
            PrefixCache(executor.store, prefix_cache_bytes),
            StepRunner(executor, self._speculator),
        )
        idle_tokens = max(executor.idle_prefill_tokens, prefill_tokens)
        self._scheduler = Scheduler(
            executor.store, self._prefix_cache, self.max_sequences, prefill_tokens, idle_tokens, executor.lane_count
        )
        self._steps_in_flight: dict[int, Iterator[None]] = {}  # by lane, the oldest first

        self._added, self._cancelled = deque[Sequence](), deque[Sequence]()  # from any thread, for the next step
        self._step_condition, self._is_stepping = threading.Condition(), False
        self._step_count, self._cached_token_count, self._finished_counts = 0, 0, Counter[str]()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_files, self._manifest)

    def generate(
        self, prompts: Any, params: SamplingParams | list[SamplingParams] | None = None
    ) -> list[RequestOutput]:
        """Return the output of each of `prompts`, which are strings or lists of ids. `params` may be one for each.

        A request that fails has the finish reason "error" and an `error`, and does not affect the others.
        """
        prompts = list_prompts(prompts)
        params_list = params if isinstance(params, list | tuple) else [params or SamplingParams()] * len(prompts)
        if len(params_list) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts and {len(params_list)} SamplingParams")
        requests, outputs = dict[int, Request](), dict[int, RequestOutput]()
        try:
            for index, (prompt, prompt_params) in enumerate(zip(prompts, params_list, strict=True)):
                try:
                    requests[index] = self.submit(prompt, prompt_params)
                except InputError as error:
                    outputs[index] = RequestOutput([], [CompletionOutput(0, "", [], None, "error", error)])
            for index, request in requests.items():
                while not request.is_finished:
                    self.step()
                outputs[index] = request.read_output()
        finally:
            for request in requests.values():
                self.cancel(request)
        return [outputs[index] for index in range(len(prompts))]

    def stream(self, prompt: Any, params: SamplingParams | None = None) -> Iterator[RequestOutput]:
        """Yield each new part of the replies to `prompt`, or raise their error. Closing the iterator cancels them."""
        return self._iter_outputs(self.create_request(prompt, params))

    def _iter_outputs(self, request: Request) -> Iterator[RequestOutput]:
        try:
            self.add_request(request)
            while not request.is_exhausted:
                while not request.has_output:
                    self.step()
                output = request.read_output()
                for completion in output.outputs:
                    if completion.error:
                        raise completion.error
                yield output
        finally:
            self.cancel(request)

    def submit(self, prompt: Any, params: SamplingParams | None = None) -> Request:
        """Queue a request for `step`. Invalid input raises InputError."""
        self.add_request(request := self.create_request(prompt, params))
        return request

    def create_request(self, prompt: Any, params: SamplingParams | None = None) -> Request:
        """Encode and check a request without queuing it."""
        if not isinstance(params := params or SamplingParams(), SamplingParams):
            raise InputError(f"params must be a SamplingParams, got {type(params).__name__}")
        params, prompt_ids = params.apply_defaults(self.generation_config), self._encode_prompt(prompt)
        length, stable_length = len(prompt_ids), self._find_stable_length(prompt_ids)
        if length + (params.max_tokens != 0) > self.max_context:
            raise InputError(
                f"the prompt has {length} tokens, and max_context={self.max_context} must also hold a reply"
            )
        end_position = (
            self.generation_config.get_end_position(length) if params.max_tokens is None else length + params.max_tokens
        )
        max_tokens = min(end_position or self.max_context, self.max_context) - length
        factory = SamplerFactory(
            params, self.generation_config, self.vocabulary, self.eos_token_ids, lambda: self.tokenizer
        )
        sequences = [
            Sequence(
                prompt_ids,
                replace(params, prompt_logprobs=None) if index else params,
                Sampler(factory, index, prompt_ids, length, length),
                max_tokens,
                stable_length,
            )
            for index in range(params.n)
        ]
        for sequence in sequences:
            sequence.proposer = self._speculator.create_proposer(prompt_ids) if self._speculator else None
        return Request(sequences, self.tokenizer if params.detokenize and self._tokenizer_files.tokenizer else None)

    def check_text_length(self, text: str) -> None:
        """Reject a `text` that is far beyond `max_context`, before all of it is encoded."""
        if self.tokenizer.exceeds_token_budget(text, self.max_context):
            raise InputError(f"the prompt has more tokens than max_context={self.max_context}")

    def _encode_prompt(self, prompt: Any) -> Array:
        if isinstance(prompt, str):
            self.check_text_length(prompt)
            prompt = self.tokenizer.encode(prompt)
        ids, (length,) = validate_token_ids([prompt], None, 1, self.vocabulary)
        if not length:
            raise InputError("the prompt is empty")
        return ids[0].astype(np.int32)

    def _find_stable_length(self, prompt_ids: Array) -> int:
        """A later turn drops the reasoning, and so differs from the <think> at the end of this prompt on."""
        marker_ids, length = self._thought_marker_ids, len(prompt_ids)
        for start in range(length - 1, max(length - _MAX_THOUGHT_PREFIX_TOKENS, 0), -1):
            if marker_ids and prompt_ids[start : start + len(marker_ids)].tolist() == marker_ids:
                return start
        return length - 1

    @cached_property
    def _thought_marker_ids(self) -> list[int]:
        try:
            return self.tokenizer.encode(START_OF_THOUGHT, add_special_tokens=False)
        except CsaportError:  # token ids need no tokenizer
            return []

    def add_request(self, request: Request) -> None:
        self._added.extend(request.sequences)

    def cancel(self, request: Request, index: int | None = None) -> None:
        """End the replies of `request`, or only the one at `index`, and free their slots at the next step."""
        sequences = request.sequences if index is None else [request.sequences[index]]
        self._cancelled.extend([sequence for sequence in sequences if not sequence.finish_reason])

    @property
    def is_idle(self) -> bool:
        return not (self._added or self._scheduler.running or self._scheduler.waiting)

    @property
    def finished_count(self) -> int:
        return self._finished_counts.total()

    @property
    def failure(self) -> Exception | None:
        """The error of the last step, if no input explains it, or the loss of a pipeline's worker."""
        return self._runner.failure or self._executor.find_failure()

    def step(self) -> None:
        """Advance the requests by one forward pass. If another thread is doing that, wait for it instead."""
        with self._step_condition:
            if self._is_stepping:
                self._step_condition.wait()
                return
            self._is_stepping = True
        try:
            self._run_step()
        finally:
            with self._step_condition:
                self._is_stepping = False
                self._step_condition.notify_all()

    def _run_step(self) -> None:
        """Start a step in each idle lane, and complete the oldest step."""
        scheduler, steps = self._scheduler, self._steps_in_flight
        try:
            self._apply_queued_changes()
            for lane in (lane for lane in range(self._executor.lane_count) if lane not in steps):
                if scheduled := scheduler.schedule(lane):
                    steps[lane] = self._runner.iter_step(scheduled)
                    next(steps[lane], None)
            if steps:
                for _ in steps.pop(next(iter(steps))):
                    pass
                scheduler.save_prefixes()
                self._step_count += 1
        except BaseException as error:  # the step may be committed for only some of the sequences
            steps.clear()
            for sequence in scheduler.running:
                sequence.fail(error if isinstance(error, Exception) else CsaportError("the step was interrupted"))
            raise
        finally:
            for sequence in [
                sequence
                for sequence in scheduler.running
                if sequence.finish_reason and not self._is_in_flight(sequence)
            ]:
                self._release(sequence)

    def _is_in_flight(self, sequence: Sequence) -> bool:
        """Return whether its lane has a step in flight, which releasing its slot would discard."""
        return sequence.slot >= 0 and sequence.slot % self._executor.lane_count in self._steps_in_flight

    def _apply_queued_changes(self) -> None:
        """A sequence is added before it is cancelled, so the cancellations are counted first."""
        cancelled_count = len(self._cancelled)
        while self._added:
            self._scheduler.waiting[self._added[0]] = None
            self._added.popleft()
        for sequence in (self._cancelled.popleft() for _ in range(cancelled_count)):
            if self._is_in_flight(sequence):
                self._cancelled.append(sequence)
            elif not sequence.finish_reason and (sequence.slot >= 0 or sequence in self._scheduler.waiting):
                sequence.finish_reason = "cancelled"
                self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._scheduler.release(sequence)
        self._finished_counts[str(sequence.finish_reason)] += 1
        self._cached_token_count += sequence.cached_token_count

    def get_statistics(self) -> EngineStatistics:
        return EngineStatistics(
            len(self._scheduler.running),
            len(self._scheduler.waiting) + len(self._added),
            self._prefix_cache.used_bytes,
            self._step_count,
            self._runner.prompt_token_count,
            self._cached_token_count,
            self._runner.generated_token_count,
            self._draft_planner.drafted_count,
            self._draft_planner.accepted_count,
            dict(self._finished_counts),
        )


def list_prompts(prompts: str | Iterable[Any]) -> list[Any]:
    """A string, or a flat list of ids, is one prompt."""
    items = [prompts] if isinstance(prompts, str) else list(prompts)
    return [items] if items and isinstance(items[0], int | np.integer) else items

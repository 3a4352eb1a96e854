"""Generates from a whole exported model, from token ids or text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from .backends.providers import ExecutionConfig
from .decoder.drafting import validate_draft_mode
from .decoder.replies import Reply, ReplyDecoder
from .decoder.sequences import DecoderSequences
from .decoder.speculation import Speculator
from .decoder.token_ids import validate_token_ids
from .errors import InputError
from .format.files import StrPath
from .format.manifest import Manifest
from .format.options import DEFAULT_MAX_NEW_TOKENS, MAX_BATCH_SIZE, MAX_CONTEXT, validate_integer
from .format.stages import Array
from .locking import synchronized
from .state.conversation import Conversation, Message
from .text.chat import ChatPrompt, check_system_option
from .text.logits_processing import find_fields_using_history
from .text.sampler import Sampler, SamplerFactory
from .text.sampling_params import SamplingParams
from .text.tokenizer import Tokenizer, TokenizerFiles

_SAMPLING_OPTIONS = {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "json_schema", "regex"}
_SAMPLING_OPTIONS |= {"repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"}


class Model(DecoderSequences):
    """An export made with --whole-model. `batch_size` and `max_context` default to the export's values.

    `devices` splits the layers over GPUs, `expert_device="cpu"` keeps the experts that do not fit in host memory, and
    `ray_address` runs `pipeline_size` ranges of layers on a Ray cluster. The other arguments are as for a `Session`.
    """

    def __init__(
        self,
        folder: StrPath,
        provider: str = "cpu",
        threads: int | None = None,
        *,
        batch_size: int | None = None,
        max_context: int | None = None,
        low_memory: bool = False,
        device: int = 0,
        devices: Sequence[int] | None = None,
        expert_device: str | None = None,
        ray_address: str | None = None,
        pipeline_size: int | None = None,
    ) -> None:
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
        self._open(Path(folder), Manifest.load(Path(folder)), execution_config, batch_size, max_context)

    @classmethod
    def _from_manifest(
        cls, export_directory: Path, manifest: Manifest, execution_config: ExecutionConfig, batch_size: int
    ) -> Model:
        """Open an export whose `manifest` need not be saved yet."""
        model = cls.__new__(cls)
        model._open(export_directory, manifest, execution_config, batch_size, None)
        return model

    def _open(
        self,
        export_directory: Path,
        manifest: Manifest,
        execution_config: ExecutionConfig,
        batch_size: int | None,
        max_context: int | None,
    ) -> None:
        decoder, options = manifest.require_decoder(export_directory), manifest.options
        batch_size = (
            options.batch_size if batch_size is None else validate_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        )
        max_context = manifest.resolve_max_context(max_context)
        self.eos_token_ids = list(decoder.eos)
        self._manifest, self._tokenizer_files = manifest, TokenizerFiles.read(export_directory, decoder)
        super().__init__(export_directory, manifest, execution_config, batch_size, max_context)
        self._reply_decoder = ReplyDecoder(self._executor)
        self._speculators: dict[str, Speculator] = {}

    @property
    def draft_counts(self) -> tuple[int, int]:
        """The draft tokens that this model has verified, and those of them that it has accepted."""
        planners = [speculator.planner for speculator in self._speculators.values()]
        return sum(x.drafted_count for x in planners), sum(x.accepted_count for x in planners)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._tokenizer_files, self._manifest)

    @synchronized
    def generate(
        self,
        /,
        token_ids: Any,
        max_new_tokens: int | None = None,
        *,
        lengths: ArrayLike | None = None,
        stop_at_eos: bool = True,
        draft: str | None = None,
        **sampling_options: Any,
    ) -> list[list[int]]:
        """Continue each row with its prompt, and return its new ids. `sampling_options` are as in `SamplingParams`.

        Decoding is greedy without a `temperature`. The ids end with EOS or a stop condition, at `max_new_tokens` or at
        the capacity, and the state then holds them all. A row with an empty prompt resumes, and a row whose entry in
        `lengths` is 0 stays idle.
        """
        ids, counts = validate_token_ids(token_ids, lengths, self.batch_size, self.vocabulary)
        factory = self._create_sampler_factory(sampling_options, ignore_eos=not stop_at_eos)
        eos_ids, speculator = self.eos_token_ids if stop_at_eos else [], self._get_speculator(draft)
        rows = [
            row for row, count in enumerate(counts) if count or (lengths is None and self._can_resume(row, eos_ids))
        ]
        end_positions = {
            row: self._compute_end_position(self.positions[row] + counts[row], max_new_tokens) for row in rows
        }
        for row in rows:
            self._check_history(row, factory)
        self._run_prompts(ids, counts)
        replies = {row: self._create_reply(factory, row, end_positions[row], speculator) for row in rows}
        while self._reply_decoder.run_step(replies):
            pass
        return [replies[row].sampler.token_ids if row in replies else [] for row in range(len(counts))]

    @synchronized
    def stream(
        self,
        /,
        prompt: str,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        system: str = "",
        draft: str | None = None,
        **sampling_options: Any,
    ) -> Iterator[str]:
        """`generate` for row 0, from text to pieces of text. With `chat`, the prompt is the user's next turn.

        The prompt runs in this call. The iterator raises InputError if another call changes row 0 before it ends.
        """
        factory, encoded = self._create_sampler_factory(sampling_options), self._encode_prompt(prompt, chat, system)
        ids, counts = validate_token_ids([encoded.token_ids], None, self.batch_size, self.vocabulary)
        start_position, speculator = 0 if encoded.replaces_history else self.positions[0], self._get_speculator(draft)
        end_position = self._compute_end_position(start_position + counts[0], max_new_tokens)
        self._check_history(0, factory)
        if encoded.replaces_history:
            with self._reset_or_restore(0):
                self._run_prompts(ids, counts, encoded.messages)
        else:
            self._run_prompts(ids, counts, encoded.messages)
        reply_ids = self._iter_reply(
            self._store.conversations[0], self._create_reply(factory, 0, end_position, speculator)
        )
        return self.tokenizer.stream(reply_ids, factory.params.stop)

    def _create_sampler_factory(self, options: Mapping[str, Any], ignore_eos: bool = False) -> SamplerFactory:
        if unknown_names := sorted(options.keys() - _SAMPLING_OPTIONS):
            raise TypeError(f"{unknown_names[0]} is not a sampling option: expected one of {sorted(_SAMPLING_OPTIONS)}")
        params = SamplingParams(**options, ignore_eos=ignore_eos)
        for name, neutral_value in (("top_p", 1), ("top_k", 0), ("min_p", 0)):
            if params.temperature is None and (value := getattr(params, name)) not in (None, neutral_value):
                raise InputError(
                    f"{name.replace('_', '-')} {value!r} applies only to sampling, and temperature is None: "
                    "give a temperature"
                )
        return SamplerFactory(
            params, self.generation_config, self.vocabulary, self.eos_token_ids, lambda: self.tokenizer
        )

    def _create_reply(
        self, factory: SamplerFactory, row: int, end_position: int, speculator: Speculator | None
    ) -> Reply:
        conversation, position = self._store.conversations[row], self._store.positions[row]
        reply_start = position if conversation.reply_start is None else conversation.reply_start
        sampler = Sampler(factory, row, conversation.token_ids, position, reply_start)
        return Reply(
            sampler,
            end_position,
            speculator,
            speculator.create_proposer(conversation.token_ids) if speculator else None,
        )

    def _get_speculator(self, draft: str | None) -> Speculator | None:
        if (mode := validate_draft_mode(draft)) and mode not in self._speculators:
            self._speculators[mode] = Speculator(self._executor, mode)
        return self._speculators[mode] if mode else None

    def _encode_prompt(self, prompt: str, chat: bool, system: str) -> ChatPrompt:
        is_first_turn, tokenizer = self.positions[0] == 0, self.tokenizer
        check_system_option(system, chat)
        if system and not is_first_turn:
            raise InputError("a system text applies only to the first turn of a chat: call reset() to start a new one")
        if any(tokenizer.exceeds_token_budget(text, self.max_context) for text in (prompt, system)):
            raise InputError(
                f"the prompt has more tokens than the capacity of {self.max_context}: {self._suggest_capacity_fix(0)}"
            )
        if not chat:
            encoded = ChatPrompt(tokenizer.encode(prompt))
        elif is_first_turn:
            encoded = tokenizer.chat_format.encode_first_turn(prompt, system)
        else:
            conversation = self._store.conversations[0]
            encoded = tokenizer.chat_format.continue_conversation(conversation, prompt, self.eos_token_ids)
        if not encoded.token_ids:
            raise InputError("the prompt is empty")
        return encoded

    def _iter_reply(self, conversation: Conversation, reply: Reply) -> Iterator[int]:
        """Yield row 0's new ids without a stop token, while its state is `conversation` and those steps' ids."""
        while True:
            with self._get_lock():
                if self._store.conversations[0] is not conversation:
                    raise InputError("this stream is stale: a later call has reset, restored or continued row 0")
                new_ids = self._reply_decoder.run_step({0: reply}).get(0, [])
                conversation, is_last = self._store.conversations[0], self.positions[0] == reply.end_position
            yield from (token_id for token_id in new_ids if token_id not in reply.sampler.stop_ids)
            if is_last or reply.sampler.is_stopped:
                return

    def _can_resume(self, row: int, eos_ids: list[int]) -> bool:
        conversation, position = self._store.conversations[row], self.positions[row]
        if position and conversation.next_logits is None:
            raise InputError(f"row {row} cannot resume: its state was saved without logits. Give it at least one token")
        has_reply_tokens = conversation.reply_start is not None and conversation.reply_start < position
        return position > 0 and not (has_reply_tokens and conversation.ends_with_any(eos_ids))

    def _check_history(self, row: int, factory: SamplerFactory) -> None:
        is_incomplete = len(self._store.conversations[row].token_ids) < self.positions[row]
        if is_incomplete and (field_names := find_fields_using_history(factory.config)):
            raise InputError(
                f"{field_names[0]} needs the earlier token ids of row {row}, and its state was saved "
                "without them: reset the row and run its prompt again"
            )

    def _compute_end_position(self, reply_start: int, max_new_tokens: int | None) -> int:
        if max_new_tokens is not None:
            end_position = reply_start + validate_integer("max_new_tokens", max_new_tokens, 0, MAX_CONTEXT)
        elif (default_end := self.generation_config.get_end_position(reply_start)) is None:
            end_position = reply_start + DEFAULT_MAX_NEW_TOKENS
        else:
            end_position = default_end
        return min(end_position, self.max_context)

    def _run_prompts(self, ids: Array, counts: Sequence[int], messages: tuple[Message, ...] = ()) -> None:
        conversations = {
            row: replace(self._store.conversations[row], reply_start=self.positions[row] + count, messages=messages)
            for row, count in enumerate(counts)
            if count
        }
        self._advance(ids, counts, conversations)

"""/v1/completions: continues text or token ids."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..engine.engine import Engine, list_prompts
from ..engine.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from ..text.text_stream import TextStream
from ..text.tokenizer import Tokenizer
from .job import Job, JsonObject
from .protocol import CompletionBody

DEFAULT_MAX_TOKENS = 16  # as in OpenAI's API


class CompletionJob(Job):
    id_prefix, object_name, chunk_object_name = "cmpl-", "text_completion", "text_completion"

    def __init__(self, engine: Engine, body: CompletionBody, model_name: str) -> None:
        self._body, self._prompts = body, list_prompts(body.prompt)
        super().__init__(engine, body, model_name, len(self._prompts))

    def prepare(self) -> None:
        body = self._body
        params = body.create_sampling_params(
            max_tokens=DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
            **(body.response_format.get_constraint_options() if body.response_format else {}),
        )
        for prompt in self._prompts:
            self.requests.append(self.engine.create_request(prompt, params))
            for _ in range(body.n):
                self.choices.append(_CompletionChoice(len(self.choices), body, prompt, self.engine.tokenizer))


class _CompletionChoice:
    def __init__(self, index: int, body: CompletionBody, prompt: Any, tokenizer: Tokenizer) -> None:
        self._index, self._body, self._prompt, self._tokenizer = index, body, prompt, tokenizer
        self.is_finished, self.token_count, self.reasoning_token_count = False, 0, 0
        self._parts: list[CompletionOutput] = []  # that are not yet converted
        self._request_output: RequestOutput | None = None
        self._has_pending_echo, self._text_offset = body.echo, 0

    def process_output(self, request_output: RequestOutput, output: CompletionOutput) -> list[JsonObject]:
        self._request_output, self.token_count = request_output, self.token_count + len(output.token_ids)
        self._parts.append(output)
        has_echo_logprobs = self._body.logprobs is None or request_output.prompt_logprobs is not None
        self.is_finished = output.finish_reason is not None
        is_ready = not self._has_pending_echo or has_echo_logprobs
        return [self.create_result()] if self._body.stream and is_ready else []

    def create_result(self) -> JsonObject:
        parts, self._parts, request_output = self._parts, [], self._request_output
        assert request_output
        text, logprobs = "".join([part.text for part in parts]), None
        if self._body.logprobs is not None:
            logprobs = {name: list[Any]() for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
        if self._has_pending_echo:
            self._has_pending_echo, ids = False, request_output.prompt_token_ids
            prompt_text = self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(ids, False)
            if logprobs:
                stream = self._tokenizer.create_stream(skip_special_tokens=False)
                self._append_logprobs(logprobs, ids, [None, *(request_output.prompt_logprobs or ())], stream)
            text, self._text_offset = prompt_text + text, len(prompt_text)
        for part in parts if logprobs else ():
            assert logprobs and part.logprobs is not None
            self._append_logprobs(logprobs, part.token_ids, part.logprobs, self._offset_stream)
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": parts[-1].finish_reason}

    @cached_property
    def _offset_stream(self) -> TextStream:
        return self._tokenizer.create_stream()

    def _append_logprobs(
        self, columns: JsonObject, token_ids: list[int], entries: Sequence[TokenLogprobs | None], stream: TextStream
    ) -> None:
        for token_id, entry in zip(token_ids, entries, strict=True):
            top = entry and (entry.top | {token_id: entry.logprob})
            columns["tokens"].append(self._format_token(token_id))
            columns["token_logprobs"].append(entry and entry.logprob)
            # Of the tokens with the same text, the likeliest is written last.
            columns["top_logprobs"].append({self._format_token(x): top[x] for x in reversed(top)} if top else None)
            columns["text_offset"].append(self._text_offset)
            self._text_offset += len(stream.append_token(token_id))

    def _format_token(self, token_id: int) -> str:
        """A token that is not whole characters has no text of its own."""
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        return text if text and "\ufffd" not in text else f"token_id:{token_id}"

"""What the two endpoints have in common: the engine requests behind one HTTP request, and the response's envelope."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

from ..engine.engine import Engine
from ..engine.outputs import CompletionOutput, RequestOutput
from ..engine.request import Request
from .protocol import GenerationBody

type JsonObject = dict[str, Any]


class Choice(Protocol):
    """Converts one reply. It may finish before the engine does."""

    is_finished: bool
    token_count: int
    reasoning_token_count: int

    def process_output(self, request_output: RequestOutput, output: CompletionOutput) -> list[JsonObject]:
        """Return the entries of `choices` to stream for the reply's next part."""

    def create_result(self) -> JsonObject:
        """Return the entry of `choices` for the whole reply, if the request does not stream."""


class Job(ABC):
    """`prepare` fills `requests`, and `choices` with `body.n` entries for each of them."""

    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_object_name: ClassVar[str]

    def __init__(self, engine: Engine, body: GenerationBody, model_name: str, prompt_count: int) -> None:
        self.engine, self.is_streamed, self.sequence_count = engine, body.stream, body.n * prompt_count
        self._includes_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model_name,
        }
        self.requests: list[Request] = []
        self.choices: list[Choice] = []

    @abstractmethod
    def prepare(self) -> None:
        """Encode and check the prompts. This may take long, and so runs outside the event loop."""

    @property
    def is_finished(self) -> bool:
        return all(choice.is_finished for choice in self.choices)

    def read_chunks(self) -> list[JsonObject]:
        """Convert the requests' new output, and return the chunks to stream. Raise the error of a failed reply."""
        entries = []
        for request_index, request in enumerate(self.requests):
            if not request.has_output:
                continue
            request_output = request.read_output()
            for output in request_output.outputs:
                choice = self.choices[request_index * len(request.sequences) + output.index]
                if choice.is_finished or not (output.token_ids or output.finish_reason):
                    continue
                if output.error:
                    raise output.error
                entries += choice.process_output(request_output, output)
                if choice.is_finished:
                    self.engine.cancel(request, output.index)
        envelope = self._envelope | {"object": self.chunk_object_name}
        chunks = [envelope | {"choices": [entry]} for entry in entries]
        if self._includes_usage and self.is_finished:
            chunks.append(envelope | {"choices": [], "usage": self._count_usage()})
        return chunks

    def create_result(self) -> JsonObject:
        choices = [choice.create_result() for choice in self.choices]
        return self._envelope | {"object": self.object_name, "choices": choices, "usage": self._count_usage()}

    def _count_usage(self) -> JsonObject:
        prompt_count = sum(len(request.prompt_token_ids) for request in self.requests)
        completion_count = sum(choice.token_count for choice in self.choices)
        return {
            "prompt_tokens": prompt_count,
            "completion_tokens": completion_count,
            "total_tokens": prompt_count + completion_count,
            "prompt_tokens_details": {"cached_tokens": sum(x.sequences[0].cached_token_count for x in self.requests)},
            "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_token_count for x in self.choices)},
        }

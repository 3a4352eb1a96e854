"""The request bodies. A field that is not declared here is refused, and null is the same as absent."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..text.sampling_params import MAX_COMPLETION_COUNT, MAX_TOP_LOGPROBS, SamplingParams
from .errors import ApiError, create_unsupported_error

# Fields of OpenAI's API that are accepted only with the value at which they have no effect.
_NEUTRAL_VALUES: dict[str, Any] = {"best_of": 1, "suffix": "", "store": False, "parallel_tool_calls": True}
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None


class GenerationBody(Struct, kw_only=True):
    """`user` only identifies the caller. The fields from `max_tokens` on are those of `SamplingParams`."""

    model: str = ""
    user: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_COMPLETION_COUNT)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    def create_sampling_params(self, **overrides: Any) -> SamplingParams:
        names = GenerationBody.__struct_fields__
        fields = {name: getattr(self, name) for name in names[names.index("max_tokens") :]}
        if self.seed is not None and -(2**63) <= self.seed < 0:  # OpenAI's seed is signed
            fields["seed"] += 2**64
        return SamplingParams(**fields | overrides)


class JsonSchema(Struct, forbid_unknown_fields=True):
    """The schema is always enforced, whatever `strict` says."""

    schema: dict[str, Any]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: JsonSchema | None = None
    regex: str | None = None

    def __post_init__(self) -> None:
        for name in ("json_schema", "regex"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise ValueError(f"{name} must be given if and only if type is {name!r}")

    def get_constraint_options(self) -> dict[str, Any]:
        """Return the fields of `SamplingParams` that enforce this format."""
        if self.type == "json_object":
            return {"json_schema": {"type": "object"}}
        return {"json_schema": self.json_schema and self.json_schema.schema, "regex": self.regex}


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    echo: bool = False
    logprobs: TopCount | None = None
    response_format: ResponseFormat | None = None


class Thinking(Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled"]


class ChatBody(GenerationBody, kw_only=True):
    """deepseek-recipe checks the contents of `messages`, `tools` and `tool_choice`."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    response_format: ResponseFormat | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    thinking: Thinking | None = None
    reasoning_effort: str | None = None


def parse_body[T: GenerationBody](content: bytearray, body_type: type[T]) -> T:
    try:
        fields = msgspec.json.decode(content, type=dict[str, Any])
        fields = {name: value for name, value in fields.items() if value not in (None, _NEUTRAL_VALUES.get(name))}
        for name in (name for name in fields if name not in body_type.__struct_fields__):
            raise create_unsupported_error(
                name[:100], f"unless it is {_NEUTRAL_VALUES[name]!r}" if name in _NEUTRAL_VALUES else ""
            )
        body = msgspec.convert(fields, body_type, str_keys=True)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, f"the request body is invalid: {error}") from None
    if body.stream_options and not body.stream:
        raise create_unsupported_error("stream_options", "unless stream is true")
    return body

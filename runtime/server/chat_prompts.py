"""Turns a chat request into a prompt, with the checkpoint's chat template or else with deepseek-recipe."""

from typing import Any, NamedTuple

import deepseek_recipe as recipe
import msgspec

from ..engine.engine import Engine
from ..format.manifest import ChatVersion
from ..text.chat import START_OF_THOUGHT, TemplateChatFormat
from ..text.markers import MarkerEncoder
from .errors import ApiError, create_unsupported_error
from .protocol import ChatBody

_MODEL_NAME = "model"
_RECIPE_FIELDS = ["tools", "tool_choice", "thinking", "reasoning_effort", "response_format", "stop"]
_RECIPE_FIELDS += ["logprobs", "top_logprobs"]
_RECIPE_VERSIONS: dict[ChatVersion, tuple[Any, recipe.ModelVersion]] = {
    "v4": (recipe.DeepseekV4Encoding, recipe.ModelVersion.DeepseekV4Pro),
    "v4.1": (recipe.DeepseekV41Encoding, recipe.ModelVersion.DeepseekV41Flash),
}


class ChatPrompt(NamedTuple):
    token_ids: list[int]
    request: recipe.ConversationRequest
    parsing_options: recipe.ParsingOptions


class ChatPromptEncoder:
    """Raises InputError if the export has no chat format. No image resolver exists, so nothing is ever fetched."""

    def __init__(self, engine: Engine) -> None:
        self._engine, tokenizer = engine, engine.tokenizer
        self._format, self.recipe_tokenizer = tokenizer.chat_format, recipe.Tokenizer.from_str(tokenizer.serialize())
        self._bos_ids = tokenizer.bos_ids
        bos, eos = (tokenizer.decode(ids[:1], False) or None for ids in (tokenizer.bos_ids, tokenizer.eos_ids))
        self._special_tokens = special_tokens = recipe.SpecialTokens(bos=bos, eos=eos)
        encoding_class, model_version = _RECIPE_VERSIONS[tokenizer.chat_version]
        self._encoding = encoding_class().with_special_tokens(special_tokens)
        options = recipe.ConversionOptions(default_thinking_mode=False).with_special_tokens(special_tokens)
        self._options = options.with_model_versions_by_name({_MODEL_NAME: model_version})

    def encode_prompt(self, body: ChatBody) -> ChatPrompt:
        request = self._convert_request(body)
        parsing_options = request.parsing_options
        if isinstance(self._format, TemplateChatFormat):
            text = _render_template(self._format, body, request)
            is_thinking = text.rstrip().endswith(START_OF_THOUGHT) or request.conversation.thinking_mode
            parsing_options.thinking_initial_stage = recipe.ThinkingInitialStage.ReasoningStart if is_thinking else None
        else:
            text = self._render_recipe(_set_schema(request.conversation, body))
        return ChatPrompt(self._format.encoder.encode(text), request, parsing_options)

    def _convert_request(self, body: ChatBody) -> recipe.ConversationRequest:
        _check_supported(body)
        fields = {name: value for name in _RECIPE_FIELDS if (value := getattr(body, name)) not in (None, [])}
        fields["messages"] = [x | {"role": "system"} if x.get("role") == "developer" else x for x in body.messages]
        if body.response_format and body.response_format.json_schema:
            del fields["response_format"]  # the recipe accepts only the subset of JSON Schema that DeepSeek's API does
        try:
            content = msgspec.json.encode(fields | {"model": _MODEL_NAME})
            self._engine.check_text_length(msgspec.json.encode([body.messages, body.tools]).decode())
            return recipe.ChatCompletionRequest(content).convert(self._options)
        except recipe.ConversionError as error:
            raise ApiError(400, msgspec.json.decode(error.body)["error"]["message"]) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, str(error)) from None

    def _render_recipe(self, conversation: recipe.Conversation) -> str:
        """Return the prompt with everything escaped that the recipe does not list as a marker."""
        rendered, escape = self._encoding.render_conversation(conversation), self._format.encoder.escape
        text, pieces, plain_start = rendered.prompt, [], 0
        for start, stop in rendered.special_ranges:
            pieces += [escape(text[plain_start:start]), text[start:stop]]
            plain_start = stop
        prompt = "".join([*pieces, escape(text[plain_start:])])
        return prompt if self._bos_ids else prompt.removeprefix(self._special_tokens.token(recipe.SpecialToken.Bos))


def _check_supported(body: ChatBody) -> None:
    for index, message in enumerate(body.messages):
        parts = message.get("content")
        if isinstance(parts, list) and any(not isinstance(x, dict) or x.get("type") != "text" for x in parts):
            raise create_unsupported_error(f"messages[{index}].content", "with parts that are not text")
    for index, tool in enumerate(body.tools):
        if isinstance(function := tool.get("function"), dict) and function.get("strict"):
            raise create_unsupported_error(f"tools[{index}].function.strict", "because arguments are not constrained")
    if body.tools and body.tool_choice != "none" and body.response_format and body.response_format.type != "text":
        raise create_unsupported_error("response_format", "together with tools")


def _set_schema(conversation: recipe.Conversation, body: ChatBody) -> recipe.Conversation:
    if not (body.response_format and body.response_format.json_schema):
        return conversation
    options = {name: getattr(conversation, name) for name in ("thinking_mode", "tool_choice", "reasoning_effort")}
    return recipe.Conversation(
        conversation.messages, response_schema=body.response_format.json_schema.schema, **options
    )


def _render_template(chat_format: TemplateChatFormat, body: ChatBody, request: recipe.ConversationRequest) -> str:
    conversation, template = request.conversation, chat_format.renderer.template
    tools = body.tools if conversation.tool_choice != "none" else []
    used_options = {"tools": tools, "thinking": conversation.thinking_mode and START_OF_THOUGHT not in template}
    used_options["reasoning_effort"] = conversation.thinking_mode and body.reasoning_effort
    for name in (name for name, is_used in used_options.items() if is_used and name not in template):
        raise create_unsupported_error(name, "by the checkpoint's chat template")
    if conversation.tool_choice == "required" or any(message.prefix for message in conversation.messages):
        raise create_unsupported_error("a forced tool_choice or an assistant prefix", "with a chat template")
    messages = [_convert_message(message) for message in conversation.messages]
    variables = dict.fromkeys(("thinking", "enable_thinking"), conversation.thinking_mode)
    options = {"tools": tools or None} | ({"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {})
    escaped_messages, escaped_options = _escape_strings([messages, options], chat_format.encoder)
    return chat_format.renderer.render([escaped_messages], **variables, **escaped_options)[0]


def _convert_message(message: recipe.Message) -> dict[str, Any]:
    """Return `message` in transformers' form, where the arguments of a tool call are an object."""
    try:
        calls = [
            {
                "id": x.id,
                "type": "function",
                "function": {"name": x.name, "arguments": msgspec.json.decode(x.arguments)},
            }
            for x in message.tool_calls or ()
        ]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"the arguments of a tool call are not JSON: {error}") from None
    optional = {
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
    }
    return {"role": message.role, "content": message.content} | {name: x for name, x in optional.items() if x}


def _escape_strings(value: Any, encoder: MarkerEncoder) -> Any:
    if isinstance(value, dict):
        return {encoder.escape(key): _escape_strings(item, encoder) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape_strings(item, encoder) for item in value]
    return encoder.escape(value) if isinstance(value, str) else value

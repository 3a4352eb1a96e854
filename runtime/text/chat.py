"""Encodes a user's message with the checkpoint's chat template, or else in DeepSeek's plain chat format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import InputError
from ..format.manifest import ChatVersion
from ..state.conversation import Conversation, Message
from .chat_template import TemplateRenderer
from .markers import MarkerEncoder

# The bars are full-width ones.
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
SYSTEM_MARKERS: dict[ChatVersion, str] = {"v4": "", "v4.1": "<\uff5cSystem\uff5c>"}
START_OF_THOUGHT, END_OF_THOUGHT = "<think>", "</think>"
_PLACEHOLDER_REPLY = "\ufdd2"  # a Unicode noncharacter, which no template contains
_PLACEHOLDER_TURN = (Message(role="user", content="Hello"), Message(role="assistant", content=_PLACEHOLDER_REPLY))


class ChatPrompt(NamedTuple):
    """`token_ids` continue the sequence or, if `replaces_history`, replace it. `messages` go to `Conversation`."""

    token_ids: list[int]
    messages: tuple[Message, ...] = ()
    replaces_history: bool = False


def check_system_option(system: str, chat: bool) -> None:
    if system and not chat:
        raise InputError("a system text applies only to the first turn of a chat: add --chat, or chat=True in Python")


class ChatFormat(ABC):
    encoder: MarkerEncoder

    @abstractmethod
    def encode_first_turn(self, text: str, system: str) -> ChatPrompt: ...

    @abstractmethod
    def encode_later_turn(self, text: str) -> tuple[list[int], list[int]]:
        """Return the tokens that close the previous reply, and the tokens from there to the start of the next one."""

    def continue_conversation(self, conversation: Conversation, text: str, eos_ids: list[int]) -> ChatPrompt:
        closing_ids, turn_ids = self.encode_later_turn(text)
        is_reply_open = conversation.reply_start is not None and not conversation.ends_with_any(eos_ids)
        return ChatPrompt([*(closing_ids if is_reply_open else ()), *turn_ids])


class PlainChatFormat(ChatFormat):
    """`eos_ids[0]` closes a reply."""

    def __init__(self, tokenizer: Any, bos_ids: list[int], eos_ids: list[int], version: ChatVersion) -> None:
        self._bos_ids, self._closing_ids = bos_ids, eos_ids[:1]
        self._system_prefix = tokenizer.encode(SYSTEM_MARKERS[version], add_special_tokens=False).ids
        self._user_id, assistant_id = marker_ids = [tokenizer.token_to_id(marker) for marker in (USER, ASSISTANT)]
        if None in marker_ids:
            raise InputError(
                f"the export has no chat template, and its tokenizer.json has no token {USER} or {ASSISTANT}: "
                "this is not a chat model in DeepSeek-V4's format"
            )
        self._reply_prefix = [assistant_id, *tokenizer.encode(END_OF_THOUGHT, add_special_tokens=False).ids]
        self.encoder = MarkerEncoder(tokenizer, [*bos_ids, *eos_ids], "")

    def encode_first_turn(self, text: str, system: str) -> ChatPrompt:
        system_ids = [*self._system_prefix, *self._encode_text(system)] if system else []
        return ChatPrompt([*self._bos_ids, *system_ids, *self.encode_later_turn(text)[1]])

    def encode_later_turn(self, text: str) -> tuple[list[int], list[int]]:
        return self._closing_ids, [self._user_id, *self._encode_text(text), *self._reply_prefix]

    def _encode_text(self, text: str) -> list[int]:
        return self.encoder.encode(self.encoder.escape(text))


class TemplateChatFormat(ChatFormat):
    """`special_tokens` are the template's variables, such as `bos_token`."""

    def __init__(self, tokenizer: Any, template: str, special_tokens: Mapping[str, str], eos_ids: list[int]) -> None:
        self.renderer, self._eos_ids = TemplateRenderer(template, special_tokens), eos_ids
        # A template may assemble a marker from pieces, such as '<|' + role + '|>', so its output is searched too.
        messages = [*_PLACEHOLDER_TURN, _PLACEHOLDER_TURN[0]]
        template_texts = [template, *special_tokens.values(), *self._render(messages)]
        with suppress(InputError):  # some templates reject a system message
            template_texts += self._render([Message(role="system", content="Hello"), *messages])
        self.encoder = MarkerEncoder(tokenizer, eos_ids, "\n".join(template_texts))

    def encode_first_turn(self, text: str, system: str) -> ChatPrompt:
        system_messages = [self._create_message("system", system)] if system else []
        messages = (*system_messages, self._create_message("user", text))
        return ChatPrompt(self.encoder.encode(self._render(messages)[0]), messages)

    def encode_later_turn(self, text: str) -> tuple[list[int], list[int]]:
        (prompt,) = self._render([*_PLACEHOLDER_TURN, self._create_message("user", text)])
        _, reply, suffix = prompt.partition(_PLACEHOLDER_REPLY)
        if not reply:
            raise InputError("the checkpoint's chat template omits earlier replies: reset the model before each turn")
        for end_text in (self.encoder.decode([token_id]) for token_id in self._eos_ids):
            if end_text and suffix.lstrip().startswith(end_text):
                split_index = suffix.index(end_text) + len(end_text)
                return self.encoder.encode(suffix[:split_index]), self.encoder.encode(suffix[split_index:])
        return [], self.encoder.encode(suffix)

    def continue_conversation(self, conversation: Conversation, text: str, eos_ids: list[int]) -> ChatPrompt:
        """Append to the sequence, unless the template renders its earlier turns differently now, for example by
        removing their reasoning. Text is compared, since a reply need not be the canonical encoding of its text."""
        if not conversation.messages:
            return super().continue_conversation(conversation, text, eos_ids)
        reply_ids = conversation.token_ids[conversation.reply_start :].tolist()
        content_ids = reply_ids[:-1] if conversation.ends_with_any(eos_ids) else reply_ids
        reply = Message(role="assistant", content=self.encoder.decode(content_ids))
        messages = (*conversation.messages, reply, self._create_message("user", text))
        previous_prompt, prompt = self._render(conversation.messages, messages)
        if prompt.startswith(history := previous_prompt + self.encoder.decode(reply_ids)):
            return ChatPrompt(self.encoder.encode(prompt.removeprefix(history)), messages)
        return ChatPrompt(self.encoder.encode(prompt), messages, replaces_history=True)

    def _create_message(self, role: str, text: str) -> Message:
        return Message(role=role, content=self.encoder.escape(text))

    def _render(self, *conversations: Sequence[Message]) -> list[str]:
        return self.renderer.render(conversations)

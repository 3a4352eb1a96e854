"""Decodes token ids incrementally, up to the first stop string."""

import importlib
from collections.abc import Collection, Sequence
from typing import Any

_MAX_CHARACTER_BYTES = 4  # in UTF-8, so a character spans at most this many tokens


class TextStream:
    """The returned pieces add up to the text of all ids except `skipped_ids`, cut before the first of `stop_strings`.

    Each step of `DecodeStream` decodes all tokens since its last output. To keep the time linear, it steps only on a
    token that has text and that can complete a character.
    """

    def __init__(self, tokenizer: Any, skipped_ids: Collection[int], stop_strings: Sequence[str]) -> None:
        self._tokenizer, self._skipped_ids, self._stop_strings = tokenizer, skipped_ids, stop_strings
        self._decoder = importlib.import_module("tokenizers.decoders").DecodeStream(skip_special_tokens=False)
        self._token_ids: list[int] = []
        self._stepped_count = self._decoded_length = 0
        self._pending_text = ""  # the start of a stop string
        self.is_stopped = False

    def append_token(self, token_id: int) -> str:
        """Return the text that no later token can change."""
        if self.is_stopped or token_id in self._skipped_ids or self._tokenizer.id_to_token(token_id) is None:
            return ""
        token_ids = self._token_ids
        token_ids.append(token_id)
        suffixes = (token_ids[-count:] for count in range(1, _MAX_CHARACTER_BYTES + 1))
        if all(self._tokenizer.decode(suffix, False).endswith("\ufffd") for suffix in suffixes):
            return ""
        text = self._decoder.step(self._tokenizer, token_ids[self._stepped_count :]) or ""
        self._stepped_count, self._decoded_length = len(token_ids), self._decoded_length + len(text)
        return self._filter_stop_strings(text) if self._stop_strings else text

    def flush(self) -> str:
        """Return the remaining text, after the last token."""
        if self.is_stopped:
            return ""
        text = self._filter_stop_strings(self._tokenizer.decode(self._token_ids, False)[self._decoded_length :])
        self.is_stopped = True
        return text + self._pending_text

    def _filter_stop_strings(self, new_text: str) -> str:
        text, self._pending_text = self._pending_text + new_text, ""
        if match_indices := [index for stop in self._stop_strings if (index := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(match_indices)]
        for index in range(len(text)):
            if any(stop.startswith(text[index:]) for stop in self._stop_strings):
                self._pending_text = text[index:]
                return text[:index]
        return text

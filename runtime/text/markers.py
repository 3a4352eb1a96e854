"""Keeps chat markers in a user's text from becoming marker tokens, while other added tokens encode normally.

Marker text is escaped before a template sees it. The rendered prompt is then encoded in one call, so that tokens merge
across the boundary between the template's text and the user's, as they did in training.
"""

import itertools
import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import InputError

# DeepSeek's tokenizer.json has `special: false` on its markers. Most contain a full-width bar.
_DEEPSEEK_MARKER = re.compile(r"\uff5c|^</?think>$|^</?dsml:|^<\|EOT\|>$")
# Unicode noncharacters, which enclose the hexadecimal UTF-8 of escaped text.
_ESCAPE_START, _ESCAPE_END = "\ufdd0", "\ufdd1"
_ESCAPED_TEXT = f"{_ESCAPE_START}(?P<hex>(?:[0-9a-f][0-9a-f])+){_ESCAPE_END}"


def encode_text(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    """Unlike `encode`, the batch method releases the GIL, so a long prompt does not pause an engine's thread."""
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class MarkerEncoder:
    """An added token of `tokenizer` is a marker if it is special, is one of DeepSeek's, is among `marker_ids`, or
    occurs in `template_text` and is not a plain word or whitespace."""

    def __init__(self, tokenizer: Any, marker_ids: Collection[int], template_text: str) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder()
        self._markers = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if token.special
            or token_id in marker_ids
            or _DEEPSEEK_MARKER.search(token.content)
            or (token.content in template_text and re.search(r"[^\w\s]", token.content))
        }
        alternatives = "|".join(map(re.escape, sorted([*self._markers.values(), _ESCAPE_START], key=len, reverse=True)))
        self._marker_pattern = re.compile(alternatives)
        self._prompt_pattern = re.compile(f"{_ESCAPED_TEXT}|{alternatives}")

        # A second tokenizer knows each marker only under a random alias, which no user's text can contain.
        nonce = secrets.token_hex(16)
        self._aliases = {marker: f"<{nonce}:{token_id}>" for token_id, marker in self._markers.items()}
        definition = json.loads(tokenizer.to_str())
        for token in definition["added_tokens"]:
            if token["content"] in self._aliases:
                token |= {"content": self._aliases[token["content"]], "normalized": False}
        self._alias_tokenizer = type(tokenizer).from_str(json.dumps(definition))
        self._original_ids = {
            self._alias_tokenizer.token_to_id(self._aliases.get(token.content, token.content)): token_id
            for token_id, token in added_tokens.items()
        }

    def escape(self, text: str) -> str:
        return self._marker_pattern.sub(lambda match: _ESCAPE_START + match[0].encode().hex() + _ESCAPE_END, text)

    def encode(self, prompt: str) -> list[int]:
        """Encode the markers in `prompt` as marker tokens, and its escaped text as ordinary tokens."""

        def substitute(match: re.Match[str]) -> str:
            if match["hex"]:
                return bytes.fromhex(match["hex"]).decode(errors="replace")
            return self._aliases.get(match[0], match[0])

        aliased_prompt = self._prompt_pattern.sub(substitute, prompt)
        token_ids = encode_text(self._alias_tokenizer, aliased_prompt, add_special_tokens=False)
        for token_id in self._markers.keys() & token_ids - self._original_ids.keys():
            if self._markers[token_id] != getattr(self._tokenizer.model, "unk_token", None):
                raise InputError(f"the tokenizer cannot encode the chat marker {self._markers[token_id]} as text")
        return [self._original_ids.get(token_id, token_id) for token_id in token_ids]

    def decode(self, token_ids: Sequence[int]) -> str:
        """The inverse of `encode`: marker text that ordinary tokens spell out is escaped."""
        return "".join(
            "".join(map(self._markers.__getitem__, run)) if is_marker else self.escape(self._tokenizer.decode([*run]))
            for is_marker, run in itertools.groupby(token_ids, self._markers.__contains__)
        )

"""An export's tokenizer."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, ProviderError
from ..format.manifest import Decoder, Manifest
from ..format.mapped import read_checked_file
from .chat import ChatFormat, PlainChatFormat, TemplateChatFormat
from .constraint import import_llguidance
from .markers import encode_text
from .text_stream import TextStream

_INSTALL_HINT = 'run pip install "tokenizers<1"'
_COUNTING_CHUNK_CHARACTERS = 2**16


class TokenizerFiles(NamedTuple):
    """The contents of tokenizer.json and chat_template.jinja, or None for a file that the export does not have."""

    tokenizer: bytes | None
    chat_template: bytes | None

    @staticmethod
    def read(export_directory: Path, decoder: Decoder) -> TokenizerFiles:
        files = (decoder.tokenizer, decoder.chat_template)
        return TokenizerFiles(*(read_checked_file(export_directory, file) if file else None for file in files))


def parse_tokenizer(content: bytes, name: str) -> Any:
    try:
        library = importlib.import_module("tokenizers")
    except ImportError:
        raise ProviderError(f"text input and output require the tokenizers library: {_INSTALL_HINT}") from None
    if not library.__version__.startswith("0."):
        raise ProviderError(
            f"tokenizers {library.__version__} has an API that csaport does not support: {_INSTALL_HINT}"
        )
    try:
        tokenizer = library.Tokenizer.from_buffer(content)
    except ValueError as error:
        raise InputError(f"{name} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()  # tokenizer.json stores the settings last used in training
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, files: TokenizerFiles, manifest: Manifest) -> None:
        if files.tokenizer is None:
            raise InputError(
                "the export has no tokenizer: put tokenizer.json beside the checkpoint's config.json and export again, "
                "or give a Model token ids"
            )
        self._tokenizer = parse_tokenizer(files.tokenizer, "the export's tokenizer.json")
        assert manifest.decoder
        self._chat_template, self._decoder = files.chat_template, manifest.decoder
        self.chat_version = manifest.decoder.chat_version
        self.bos_ids = [] if self._decoder.bos is None else [self._decoder.bos]
        # generation_config.json may add EOS ids. The first, which closes a reply, is config.json's.
        self.eos_ids = sorted(self._decoder.eos, key=lambda x: x != manifest.config.get("eos_token_id", 1))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encode `text` as tokenizer.json specifies. DeepSeek's adds no BOS token."""
        return encode_text(self._tokenizer, _validate_text(text), add_special_tokens)

    def exceeds_token_budget(self, text: str, token_count: int) -> bool:
        """Return whether `text` has over about twice `token_count` tokens, in time and memory bounded by that count.

        Encoding all of `text` takes about 160 bytes per input byte. The factor of 2 allows for the chunk boundaries.
        """
        remaining = 2 * token_count
        for start in range(0, len(_validate_text(text)) - _COUNTING_CHUNK_CHARACTERS, _COUNTING_CHUNK_CHARACTERS):
            remaining -= len(encode_text(self._tokenizer, text[start : start + _COUNTING_CHUNK_CHARACTERS]))
            if remaining < 0:
                return True
        return False

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode([int(token) for token in token_ids], skip_special_tokens)

    def stream(self, token_ids: Iterable[int], stop: Sequence[str] = ()) -> Iterator[str]:
        """Yield the text of `decode(token_ids)` before the first of `stop`, in chunks of complete characters."""
        text_stream = self.create_stream(stop)
        yield from filter(None, map(text_stream.append_token, map(int, token_ids)))
        if remaining_text := text_stream.flush():
            yield remaining_text

    def create_stream(self, stop: Sequence[str] = (), skip_special_tokens: bool = True) -> TextStream:
        return TextStream(self._tokenizer, self._special_ids if skip_special_tokens else (), stop)

    def get_token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def get_token(self, token_id: int) -> str | None:
        """Return the vocabulary's entry, or None for an id that only pads the model's vocabulary."""
        return self._tokenizer.id_to_token(token_id)

    def serialize(self) -> str:
        return self._tokenizer.to_str()

    @cached_property
    def grammar_tokenizer(self) -> Any:
        """The vocabulary in llguidance's form."""
        try:
            return import_llguidance().LLTokenizer(self.serialize(), self._decoder.vocabulary, self.eos_ids)
        except ValueError as error:
            raise InputError(f"llguidance does not support the export's tokenizer: {error}") from None

    @cached_property
    def _special_ids(self) -> set[int]:
        return {token_id for token_id, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}

    def chat(self, text: str, system: str = "", first: bool = True) -> list[int]:
        """Encode a user turn, up to the start of the reply. The `first` turn includes `system`; later ones follow EOS.

        Chat markers in `text` and `system` are encoded as ordinary text, so they cannot start a new turn.
        """
        if first:
            return self.chat_format.encode_first_turn(_validate_text(text), _validate_text(system)).token_ids
        return self.chat_format.encode_later_turn(_validate_text(text))[1]

    @cached_property
    def chat_format(self) -> ChatFormat:
        if self._chat_template is None:
            return PlainChatFormat(self._tokenizer, self.bos_ids, self.eos_ids, self.chat_version)
        default_ids = {"bos_token": self.bos_ids, "eos_token": self.eos_ids[:1]}
        defaults = {name: self.decode(ids, skip_special_tokens=False) for name, ids in default_ids.items()}
        template = self._chat_template.decode()
        return TemplateChatFormat(self._tokenizer, template, defaults | self._decoder.special_tokens, self.eos_ids)


def _validate_text(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"a prompt must be text (str), got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt is not valid UTF-8, at character {error.start}") from None
    return text

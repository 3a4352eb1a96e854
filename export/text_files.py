"""Exports a checkpoint's text-processing files: the tokenizer, the chat template and the generation config."""

import codecs
import logging
from pathlib import Path
from typing import Any

import msgspec

from ..runtime.errors import InputError
from ..runtime.format.files import compute_content_digest
from ..runtime.format.generation_config import GenerationConfig
from ..runtime.format.manifest import Decoder
from ..runtime.format.stages import File
from ..runtime.text.tokenizer import parse_tokenizer
from .checkpoints.config_fields import ConfigFields, parse_json
from .checkpoints.tokenizer import FILE_NAME as TOKENIZER_NAME
from .families.decoder_family import DecoderFamily
from .source import CheckpointSource

log = logging.getLogger("csaport")

TEMPLATE_NAME, GENERATION_CONFIG_NAME = "chat_template.jinja", "generation_config.json"
MAX_TEMPLATE_BYTES = 2**20
# Fields that change transformers' greedy output and that csaport does not apply, each with its neutral value.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "stop_strings": [],
    "force_words_ids": [],
    "constraints": [],
    "dola_layers": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "assistant_ensemble_weight": None,
    "max_time": None,
}


def export_text_files(source: CheckpointSource, family: DecoderFamily, output_directory: Path) -> Decoder:
    """Write the tokenizer and the chat template to `output_directory`. Return a `Decoder` with no stages."""
    generation_config, eos_ids = _read_generation_config(source, family.vocab_size)
    decoder = Decoder(family.vocab_size, family.bos, sorted({*family.eos, *eos_ids}), None, [], generation_config)
    decoder.chat_version = family.chat_version
    if (content := source.read_auxiliary_file(TOKENIZER_NAME, is_required=True)) is None:
        log.warning(
            "%s has no %s, so the export takes token ids and not text", source.identity.location, TOKENIZER_NAME
        )
        return decoder
    content = content.removeprefix(codecs.BOM_UTF8)
    token_count = parse_tokenizer(content, f"{TOKENIZER_NAME} of {source.identity.location}").get_vocab_size()
    if token_count > family.vocab_size:
        raise InputError(
            f"{TOKENIZER_NAME} has {token_count} tokens, but vocab_size in config.json is {family.vocab_size}"
        )
    decoder.tokenizer = write_file(output_directory / TOKENIZER_NAME, content)

    tokenizer_config = _read_optional_json(source, "tokenizer_config.json") or {}
    if template := _read_chat_template(source, tokenizer_config):
        if len(content := template.encode()) > MAX_TEMPLATE_BYTES:
            raise InputError(f"the chat template has {len(content)} bytes, but the limit is {MAX_TEMPLATE_BYTES}")
        decoder.chat_template = write_file(output_directory / TEMPLATE_NAME, content)
        for config in (_read_optional_json(source, "special_tokens_map.json") or {}, tokenizer_config):
            decoder.special_tokens |= _get_special_tokens(config)
    return decoder


def write_file(path: Path, content: bytes) -> File:
    path.write_bytes(content)
    return File(path.name, len(content), compute_content_digest(content))


def _read_optional_json(source: CheckpointSource, name: str) -> dict[str, Any] | None:
    content = source.read_auxiliary_file(name)
    return None if content is None else parse_json(content, f"{name} of {source.identity.location}")


def _read_generation_config(source: CheckpointSource, vocab_size: int) -> tuple[GenerationConfig, list[int]]:
    """Also return its EOS ids. As in transformers, config.json has the fields if there is no generation config."""
    content = _read_optional_json(source, GENERATION_CONFIG_NAME)
    file_name, fields = (
        ("config.json", source.fields) if content is None else (GENERATION_CONFIG_NAME, ConfigFields(content))
    )
    try:
        for name, neutral_value in _UNSUPPORTED_FIELDS.items():
            if name in fields and fields.get(name) != neutral_value:
                raise ValueError(
                    f"{name} is {fields.get(name)!r}, which changes the generated text and which csaport does not "
                    "apply: remove the field to export without it"
                )
        config = msgspec.convert({name: fields.get(name) for name in fields}, GenerationConfig, strict=False)
        for name, token_id in config.iter_token_ids():
            if token_id >= vocab_size:
                raise ValueError(f"{name} has the token id {token_id}, but vocab_size is {vocab_size}")
        return config, fields.read_token_ids("eos_token_id", [], vocab_size)
    except ValueError as error:
        raise InputError(f"{file_name} of {source.identity.location}: {error}") from None


def _read_chat_template(source: CheckpointSource, tokenizer_config: dict[str, Any]) -> str | None:
    """As in transformers, the template's own file takes precedence over tokenizer_config.json."""
    location = source.identity.location
    if (content := source.read_auxiliary_file(TEMPLATE_NAME)) is not None:
        try:
            template = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{TEMPLATE_NAME} of {location} is not UTF-8: {error}") from None
        if not template.strip():
            raise InputError(f"{TEMPLATE_NAME} of {location} is empty: restore it, or remove it")
        return template
    try:
        value = msgspec.convert(tokenizer_config.get("chat_template"), str | list[dict[str, str]] | None)
        return {x["name"]: x["template"] for x in value}["default"] if isinstance(value, list) else value
    except msgspec.ValidationError, KeyError:
        raise InputError(
            f"chat_template in tokenizer_config.json of {location} must be a string, or a list of named templates "
            "with one named 'default'"
        ) from None


def _get_special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return fields such as `bos_token`, each stored as a string or as a serialised AddedToken."""
    values = {name: value for name, value in config.items() if name.endswith("_token")}
    contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: content or "" for name, content in contents.items() if isinstance(content, str | None)}

"""Reads JSON files and config fields, with error messages that name the field."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...runtime.errors import InputError
from ...runtime.format.options import validate_integer

MAX_DIMENSION = 2**24


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None


def parse_json(encoded: bytes, path: Path | str) -> dict[str, Any]:
    """Parse a JSON object. `path` names its file in error messages."""
    if not encoded.strip():
        raise InputError(f"{path} is empty, expected a JSON object")
    try:
        content = json.loads(encoded, object_pairs_hook=_reject_conflicting_keys)
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        excerpt = error.object[max(error.start - 30, 0) : error.end]
        raise InputError(f"{path} contains a lone surrogate (invalid Unicode): remove it from {excerpt!a}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a JSON object, got {type(content).__name__}")
    return content


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"duplicate key {key} has conflicting values {content[key]!r} and {value!r}")
        content[key] = value
    return content


class ConfigFields:
    """Typed access to a config's fields. null is treated as missing, and 4.0 as the integer 4.

    Invalid fields raise ValueError, to which the caller adds the file name.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self.prefix = {key: value for key, value in values.items() if value is not None}, prefix
        self._null_keys = values.keys() - self._values.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def merge(self, other: ConfigFields) -> ConfigFields:
        """Return these fields together with those of `other`, whose values take precedence."""
        return ConfigFields(dict.fromkeys(self._null_keys | other._null_keys) | self._values | other._values)

    def is_null(self, name: str) -> bool:
        return name in self._null_keys

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name, default)
        if value is None:
            raise ValueError(f"{self.prefix}{name} is missing")
        return value

    def read_integer(
        self, name: str, default: int | None = None, minimum: int = 1, maximum: int = MAX_DIMENSION
    ) -> int:
        return validate_integer(self.prefix + name, self.get(name, default), minimum, maximum)

    def read_float(self, name: str, default: float | None = None, exclusive_minimum: float = 0) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not exclusive_minimum < value < 1e38:
            raise ValueError(f"{self.prefix}{name} must be a number greater than {exclusive_minimum}, got {value!r}")
        return float(value)

    def read_list(self, name: str, default: list[Any] | None = None) -> list[Any]:
        value = self.get(name, default)
        if not isinstance(value, list):
            raise ValueError(f"{self.prefix}{name} must be a list, got {value!r}")
        return value

    def read_token_ids(self, name: str, default: list[int], vocab_size: int) -> list[int]:
        """Read a field that holds one token id, a list of them, or null for none."""
        value = [] if self.is_null(name) else self.get(name, default)
        return [
            validate_integer(name, token_id, 0, vocab_size - 1)
            for token_id in (value if isinstance(value, list) else [value])
        ]

    def read_section(self, name: str) -> ConfigFields:
        value = self.get(name, {})
        if not isinstance(value, dict):
            raise ValueError(f"{self.prefix}{name} must be an object, got {value!r}")
        return ConfigFields(value, f"{self.prefix}{name}.")

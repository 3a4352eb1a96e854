"""Keeps results between processes, in the user's cache directory."""

import importlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...format.files import write_atomically


class CacheFile:
    """It is only an optimisation, so read and write errors are ignored."""

    def __init__(self, *key: str) -> None:
        cache_directory: Path = importlib.import_module("platformdirs").user_cache_path("csaport")
        self._path = cache_directory / re.sub(r"[^\w.]+", "-", " ".join(key))

    def read(self) -> bytes:
        with suppress(OSError):
            return self._path.read_bytes()
        return b""

    def write(self, content: Any) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(content)

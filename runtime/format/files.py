"""File hashing and atomic writes."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

StrPath = str | os.PathLike[str]


def resolve_real_path(path: StrPath) -> Path:
    """Expand `~` and symlinks in `path`. pathlib raises RuntimeError for an unknown user and for a symlink loop."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def compute_file_digest(path: Path) -> str:
    """Return the XXH3-128 of `path`, as `xxhsum -H128` does. It detects accidental corruption, at I/O speed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def compute_content_digest(*contents: bytes | memoryview) -> str:
    """Return the digest of the concatenation of `contents`."""
    hasher = xxhash.xxh3_128()
    for content in contents:
        hasher.update(content)
    return hasher.hexdigest()


def is_temporary_file(path: Path) -> bool:
    """Return whether `path` is a temporary file of `write_atomically`, such as a killed process leaves."""
    return re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", path.name) is not None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the `with` block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        fsync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def fsync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())

"""Memory-mapped files of an export, which stay readable when its directory is moved or deleted."""

import mmap
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..errors import CorruptExportError
from .files import compute_content_digest
from .stages import File


def require_file(export_directory: Path, file: File) -> Path:
    path = export_directory / file.path
    if not path.is_file():
        raise CorruptExportError(f"{path} is missing from the export")
    return path


def read_checked_file(export_directory: Path, file: File) -> bytes:
    content = require_file(export_directory, file).read_bytes()
    check_digest(export_directory / file.path, file.digest, compute_content_digest(content))
    return content


def check_digest(name: Path | str, expected_digest: str, actual_digest: str) -> None:
    if actual_digest != expected_digest:
        raise CorruptExportError(
            f"checksum mismatch for {name}: expected XXH3-128 {expected_digest}, got {actual_digest}"
        )


class _Directory:
    """A directory descriptor, which follows a rename. Windows has none, and cannot move or truncate a mapped file."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, None
        if sys.platform != "win32":
            self._descriptor = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
            weakref.finalize(self, os.close, self._descriptor)

    def stat_file(self, relative_path: str) -> os.stat_result:
        if self._descriptor is None:
            return (self._path / relative_path).stat()
        return os.stat(relative_path, dir_fd=self._descriptor)


_directories_by_inode = weakref.WeakValueDictionary[tuple[int, int], _Directory]()


def _open_directory(path: Path) -> _Directory:
    stat_result = path.stat()
    key = stat_result.st_dev, stat_result.st_ino
    return _directories_by_inode.get(key) or _directories_by_inode.setdefault(key, _Directory(path))


class MappedFile:
    """Holds no file descriptor of its own: a model has five files per layer, and macOS allows 256 descriptors."""

    def __init__(self, export_directory: Path, file: File) -> None:
        self.path, self._file = require_file(export_directory, file), file
        self._directory = _open_directory(export_directory)
        with self.path.open("rb") as stream:
            self._stat_result = os.fstat(stream.fileno())
            self._check_size()
            if sys.platform == "win32":
                self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            else:
                self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        self.data = np.frombuffer(self._map, np.uint8)

    def get_modification_time(self) -> int:
        """Return the mapped file's mtime in nanoseconds, or the last one seen if the file has been unlinked.

        Raises CorruptExportError if its size has changed, since reading past the end of a mapping raises SIGBUS.
        """
        with suppress(OSError):
            if os.path.samestat(stat_result := self._directory.stat_file(self._file.path), self._stat_result):
                self._stat_result = stat_result
        self._check_size()
        return self._stat_result.st_mtime_ns

    def _check_size(self) -> None:
        if (size := self._stat_result.st_size) != self._file.bytes:
            problem = "is truncated" if size < self._file.bytes else "is larger than the exported file"
            raise CorruptExportError(f"{self.path} {problem}: expected {self._file.bytes} bytes, got {size}")

    def count_links(self) -> int:
        """Return the number of hard links of the mapped file, or 0 if `path` no longer refers to it."""
        with suppress(OSError):
            if os.path.samestat(stat_result := self.path.stat(), self._stat_result):
                return stat_result.st_nlink
        return 0

    def release_pages(self) -> None:
        """Drop the mapping's resident pages. A page that is still in use is faulted in on its next read."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def prefer_random_access(self) -> None:
        """Advise the system not to read ahead of a page fault."""
        if hasattr(mmap, "MADV_RANDOM"):
            self._map.madvise(mmap.MADV_RANDOM)

    def prefer_huge_pages(self) -> None:
        """Advise Linux to read and map the file in 2 MB pages where it can, which suits long sequential reads."""
        if hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel that was built without huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE)

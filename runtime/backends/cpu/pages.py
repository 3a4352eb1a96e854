"""Releases the memory that remains resident after a session is loaded."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def release_mappings_after_load(files: Collection[Path]) -> Iterator[None]:
    """Drop the pages of any mappings of `files` that the `with` block creates.

    ONNX Runtime maps a branch's weights, prepacks them, and keeps the mapping, which it never reads again.
    """
    existing_mappings = _find_mappings(files)
    yield
    for start, end in _find_mappings(files) - existing_mappings:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _find_mappings(files: Collection[Path]) -> set[tuple[int, int]]:
    if sys.platform != "linux" or not files:
        return set()
    paths, address_ranges = {bytes(file) for file in files}, set()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, *_, path = line.split(maxsplit=5)
        if path in paths:
            start, end = addresses.split(b"-")
            address_ranges.add((int(start, 16), int(end, 16)))
    return address_ranges


def trim_heap() -> None:
    """Return free heap memory to the OS. glibc otherwise retains that of an unloaded session, and of loading one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

"""A file lock that allows one command at a time to modify an export directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...runtime.errors import InputError

WORK_DIRECTORY_NAME = ".csaport"  # inside the export directory, whose parent may not be mounted in a container


@contextmanager
def lock_export_directory(output_directory: Path, wait: bool = False) -> Iterator[Path]:
    """Lock `output_directory` and yield its work directory, which is removed on exit if it is empty."""
    work_directory = output_directory / WORK_DIRECTORY_NAME
    work_directory.mkdir(exist_ok=True)
    lock = FileLock(work_directory / "lock", blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another export or build is writing {output_directory}: wait for it to finish") from None
    try:
        yield work_directory
    finally:
        # Unlink before releasing the lock: filelock treats a lock on an unlinked file as not acquired.
        with suppress(OSError):
            (work_directory / "lock").unlink()
        lock.release()
        with suppress(OSError):
            work_directory.rmdir()

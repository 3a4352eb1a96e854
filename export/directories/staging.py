"""Commits an export to its output directory atomically. The directory itself is never replaced."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...runtime.errors import InputError
from ...runtime.format import manifest
from ...runtime.format.files import fsync_file, is_temporary_file
from .lock import WORK_DIRECTORY_NAME, lock_export_directory

_OS_METADATA_FILES = (".DS_Store", "Thumbs.db")
_IGNORED_NAMES = (WORK_DIRECTORY_NAME, "lost+found", *_OS_METADATA_FILES)


@contextmanager
def stage_export(output_directory: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty staging directory, whose contents replace those of `output_directory` if the block succeeds."""
    with _create_directories(output_directory), lock_export_directory(output_directory) as work_directory:
        try:
            _recover_staging_directory(output_directory)  # recover from an interrupted export
            _get_replaceable_entries(output_directory, overwrite)
            (work_directory / "new").mkdir()
            yield work_directory / "new"
            previous_entries = _get_replaceable_entries(output_directory, overwrite)
            if previous_entries:
                for path in (work_directory / "new").rglob("*.*"):  # flush before discarding the previous export
                    fsync_file(path)
            (work_directory / "old").mkdir()
            _move_entries(previous_entries[::-1], work_directory / "old")
            (work_directory / "new").rename(work_directory / "ready")
        finally:
            _recover_staging_directory(output_directory)


def _recover_staging_directory(output_directory: Path) -> None:
    """Complete the commit if the new export reached `ready`. Otherwise roll back to the previous export."""
    new_directory, old_directory, ready_directory = (
        output_directory / WORK_DIRECTORY_NAME / name for name in ("new", "old", "ready")
    )
    if ready_directory.exists():
        _move_entries(_list_entries(ready_directory), output_directory)
    elif old_directory.exists():
        _move_entries(_list_entries(old_directory), output_directory)
    # Remove `ready` last: while any of `old` remains, `ready` prevents it from being restored.
    for directory in (new_directory, old_directory, ready_directory):
        if directory.exists():
            shutil.rmtree(directory)


def _list_entries(directory: Path) -> list[Path]:
    """List `directory` with the manifest last, so that a directory has a manifest only while it is complete."""
    entries = (path for path in directory.iterdir() if path.name not in _IGNORED_NAMES)
    return sorted(entries, key=lambda path: (path.name == manifest.MANIFEST_FILE_NAME, path))


def _move_entries(paths: list[Path], directory: Path) -> None:
    for path in paths:
        path.rename(directory / path.name)


@contextmanager
def _create_directories(output_directory: Path) -> Iterator[None]:
    """Create `output_directory` and its parents. On exit, remove the created directories that are empty."""
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        description = (
            "is a broken symbolic link or a link loop"
            if not output_directory.exists()
            else "exists and is not a directory"
        )
        raise InputError(f"{output_directory} {description}")
    created_directories = [
        directory for directory in (output_directory, *output_directory.parents) if not os.path.lexists(directory)
    ]
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


def _get_replaceable_entries(output_directory: Path, overwrite: bool) -> list[Path]:
    """Return the previous export's entries in `output_directory`. Raise InputError if it contains anything else."""
    if not (entries := _list_entries(output_directory)):
        return []
    try:
        manifest_files = manifest.Manifest.load(output_directory).list_files()
    except InputError as error:
        raise InputError(
            f"{output_directory} is not empty, and --overwrite replaces only what csaport wrote: {error}"
        ) from None
    if not overwrite:
        raise InputError(f"{output_directory} already contains an export: pass --overwrite to replace it")
    files = {output_directory / file.path for file in manifest_files} | {output_directory / manifest.MANIFEST_FILE_NAME}
    directories = {directory for file in files for directory in file.parents}
    for entry in entries:
        for path in (entry, *sorted(entry.rglob("*"))):
            is_export_path = (
                path in directories
                if path.is_dir()
                else path in files or path.name in _OS_METADATA_FILES or is_temporary_file(path)
            )
            if path.is_symlink() or not is_export_path:
                raise InputError(f"{path} was not written by csaport, and --overwrite would delete it: move it first")
    return entries

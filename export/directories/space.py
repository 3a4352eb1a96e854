"""Checks free disk space before writing."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from ...runtime.errors import InputError
from ..text import format_size


def check_free_space(required_bytes: Mapping[Path, int]) -> None:
    """Raise InputError unless each file system has space for the `required_bytes` of its directories, which need not
    exist yet."""
    bytes_by_device: dict[int, int] = {}
    for directory, size in required_bytes.items():
        existing_path = next(path for path in (directory, *directory.parents) if path.exists())
        device_id = existing_path.stat().st_dev
        bytes_by_device[device_id] = bytes_by_device.get(device_id, 0) + size
        if bytes_by_device[device_id] > (free_bytes := shutil.disk_usage(existing_path).free):
            raise InputError(
                f"insufficient disk space at {existing_path}: {format_size(bytes_by_device[device_id])} is needed, "
                f"{format_size(free_bytes)} is free"
            )

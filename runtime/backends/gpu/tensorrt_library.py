"""Loads TensorRT or TensorRT-RTX."""

import functools
import importlib
import re
from types import ModuleType
from typing import Any, NamedTuple

from ...errors import InputError, ProviderError

BACKENDS = ("tensorrt", "tensorrt-rtx")
ANY_TARGET = "any"


class TensorrtLibrary(NamedTuple):
    """TensorRT reports errors only to its logger, and keeps using the first logger that it is given."""

    api: ModuleType
    logger: Any
    errors: list[str]
    scratch_sizes: list[int]

    def pop_error_messages(self) -> str:
        text = "; ".join(self.errors) or "TensorRT logged no error"
        self.errors.clear()
        return text

    def get_supported_targets(self) -> list[str]:
        """Return the compute capabilities that TensorRT-RTX supports."""
        return [name.lower() for name in self.api.ComputeCapability.__members__ if name.startswith("SM")]


@functools.cache
def load_tensorrt_library(backend: str) -> TensorrtLibrary:
    if backend not in BACKENDS:
        raise InputError(f"the TensorRT back end must be one of {', '.join(BACKENDS)}, got {backend!r}")
    try:
        api = importlib.import_module(backend.replace("-", "_"))
    except ImportError as error:
        raise ProviderError(
            f"{backend} is not installed ({error}): run pip install '.[{backend}]' in csaport"
        ) from None
    errors, scratch_sizes = list[str](), list[int]()

    class Logger(api.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if severity in (api.ILogger.ERROR, api.ILogger.INTERNAL_ERROR):
                errors.append(message.strip())
            elif size_match := re.match(r"Total Activation Memory: (\d+)", message):
                scratch_sizes.append(int(size_match[1]))

    return TensorrtLibrary(api, Logger(), errors, scratch_sizes)

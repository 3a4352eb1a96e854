"""Wraps ONNX Runtime so that it does not interfere with the host application. Import `ort` from here."""

import ctypes
import os
import secrets
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import psutil

from ..errors import ProviderError

__all__ = ["ort"]

if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    ort.disable_telemetry_events()  # in case onnxruntime was imported before csaport set the variable

CPU = "CPUExecutionProvider"
MIN_VERSION_BY_OPSET = {24: (1, 25), 18: (1, 24)}  # 1.25 is the first with a kernel for TensorScatter.
TESTED_ORT_VERSION = (1, 32)
_UPGRADE_HINT = "upgrade to {}.{} or later with pip install --upgrade onnxruntime (or onnxruntime-gpu)".format(
    *TESTED_ORT_VERSION
)
_live_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def get_ort_version() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def check_version(opset: int) -> None:
    if get_ort_version() < MIN_VERSION_BY_OPSET[opset]:
        opset_hint = ", or export with --opset 18" if get_ort_version() >= MIN_VERSION_BY_OPSET[18] else ""
        raise ProviderError(f"ONNX Runtime {ort.__version__} is too old for these graphs: {_UPGRADE_HINT}{opset_hint}")


def require_version(min_version: tuple[int, int], provider: str) -> None:
    if get_ort_version() < min_version:
        raise ProviderError(f"ONNX Runtime {ort.__version__} is too old for {provider}: {_UPGRADE_HINT}")


def warn_if_qmoe_is_slow() -> None:
    if not has_avx512():
        warnings.warn(
            "without AVX-512, ONNX Runtime's QMoE is about 60 times slower than the standard graphs. csaport's kernel "
            "needs Numba, Linux or macOS, an export made by this release, and sizes that are multiples of 128: "
            "meet those requirements, or export again without --qmoe",
            stacklevel=2,
        )


def has_avx512() -> bool:
    simd_extensions = np.show_config("dicts")["SIMD Extensions"]
    return "X86_V4" in (*simd_extensions.get("baseline", ()), *simd_extensions.get("found", ()))


def get_upgrade_hint() -> str | None:
    """Return an upgrade hint for a graph that fails to load, or None if ONNX Runtime is recent enough."""
    return (
        f"ONNX Runtime {ort.__version__} may be too old: {_UPGRADE_HINT}"
        if get_ort_version() < TESTED_ORT_VERSION
        else None
    )


def get_default_thread_count() -> int:
    """Return the number of cores that the process may use. ONNX Runtime's default pins threads to all cores."""
    allowed_cpu_count = os.process_cpu_count() or 1
    return min(allowed_cpu_count, psutil.cpu_count(logical=False) or allowed_cpu_count)


def create_session_options(
    config_entries: Mapping[str, str], thread_count: int, profile_directory: Path | None = None
) -> ort.SessionOptions:
    options = ort.SessionOptions()
    if profile_directory:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_directory / secrets.token_hex(4))
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # failures are raised as exceptions
    # Worker threads must not spin between steps, when the caller needs the cores.
    for key, value in {"session.force_spinning_stop": "1", **config_entries}.items():
        options.add_session_config_entry(key, value)
    return options


def create_ort_session(model: bytes, options: ort.SessionOptions, providers: Any) -> ort.InferenceSession:
    try:
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no other base class
        if "global thread pool" not in str(error) or not options.use_per_session_threads:
            raise
        options.use_per_session_threads = False  # the application has a global pool, which every session must use
        return create_ort_session(model, options, providers)
    _live_sessions.add(session)
    return session


def _leak_inherited_sessions() -> None:
    """Leak the sessions in a forked child: a session's destructor joins its threads, which the child lacks."""
    for session in list(_live_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    _live_sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_inherited_sessions)

"""Numba's options for the kernels, and their cache on disk."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

from ...format.files import compute_content_digest

# Sums may be reordered, so that they vectorize. NaN and infinity still propagate, and no division raises.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCE_DIGEST = compute_content_digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _PackageCache(FunctionCache):  # type: ignore[misc]
    """Numba checks only the file that defines a function, and would keep the stale code of a callee in another."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return *super()._index_key(signature, codegen), _SOURCE_DIGEST


@functools.cache
def get_target_features() -> frozenset[str] | None:
    """Return the instruction set extensions that Numba compiles for, or None if its compilation is disabled."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    enabled_features = frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))
    return None if numba.config.DISABLE_JIT else enabled_features


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only other compiled functions call. Numba 0.68 cannot type the := operator."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def entry_point[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached with all its callees."""
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _PackageCache(function)
    return dispatcher

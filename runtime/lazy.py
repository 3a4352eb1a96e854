"""Imports a package's slow-loading modules lazily, so that the CLI starts quickly."""

import importlib
from collections.abc import Callable
from typing import Any


def create_lazy_getattr(package: str, **modules_by_attribute: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that imports each attribute from its module in `modules_by_attribute`."""

    def get_attribute(name: str) -> Any:
        if name not in modules_by_attribute:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{modules_by_attribute[name]}", package), name)

    return get_attribute

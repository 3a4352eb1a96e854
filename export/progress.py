"""Progress bars for the command line, shown if standard error is a terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

PROGRESS_DELAY_SECONDS = 1.0  # a shorter task shows no bar
_is_enabled = ContextVar("is_enabled", default=False)


@contextmanager
def enable_progress_bars(log: logging.Logger) -> Iterator[None]:
    """Enable progress bars within this context, and print the records of `log` above them."""
    token = _is_enabled.set(sys.stderr.isatty())
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        _is_enabled.reset(token)


def create_progress_bar(total: int, description: str, unit: str) -> Any:
    """Return a progress bar: a context manager whose `update` adds to the completed count."""
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        leave=False,
        delay=PROGRESS_DELAY_SECONDS,
        disable=not _is_enabled.get(),
    )

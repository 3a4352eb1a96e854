"""Serialises the calls of several threads on one object."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Concatenate


class Lockable:
    def __init__(self) -> None:
        self._locks_by_process: dict[int, threading.RLock] = {}

    def _get_lock(self) -> threading.RLock:
        """Return this process's lock. A forked child gets a new one: the thread that held the parent's is gone."""
        process_id = os.getpid()
        return self._locks_by_process.get(process_id) or self._locks_by_process.setdefault(
            process_id, threading.RLock()
        )


def synchronized[S: Lockable, **P, R](method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    @functools.wraps(method)
    def call_with_lock(self: S, /, *arguments: P.args, **options: P.kwargs) -> R:
        with self._get_lock():
            return method(self, *arguments, **options)

    return call_with_lock

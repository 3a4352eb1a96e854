"""Runs an engine's steps in a thread, and wakes the coroutines that wait for their output."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from ..engine.engine import Engine
from .errors import ApiError
from .job import Job

log = logging.getLogger("csaport")
# Sending a chunk takes the GIL for longer than scheduling a token does, so faster steps share their chunks.
MIN_WAKE_INTERVAL_SECONDS = 0.025
_WAKE_DELAY_SECONDS = 0.002  # by then the next step has been launched, and waits without the GIL


class EngineThread:
    """Holds up to `max_queue` sequences beyond those that the engine runs. Its methods belong to the event loop."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self._capacity, self._reserved_count = engine, engine.max_sequences + max_queue, 0
        self._events: dict[Job, asyncio.Event] = {}
        self._has_work, self._is_stopping = threading.Event(), False

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        thread = threading.Thread(
            target=self._run_steps, args=[asyncio.get_running_loop()], name="csaport-engine", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._has_work.set()
            thread.join()

    def _run_steps(self, loop: asyncio.AbstractEventLoop) -> None:
        engine, wake_time = self.engine, 0.0
        while not self._is_stopping:
            if engine.is_idle:
                self._has_work.wait()
                self._has_work.clear()
                continue
            finished_count = engine.finished_count
            try:
                engine.step()
            except Exception:  # it has failed the running requests
                log.exception("a step failed")
            if engine.finished_count > finished_count or time.monotonic() > wake_time:
                wake_time = time.monotonic() + MIN_WAKE_INTERVAL_SECONDS
                loop.call_soon_threadsafe(
                    loop.call_later, 0 if engine.is_idle else _WAKE_DELAY_SECONDS, self._wake_jobs
                )

    def _wake_jobs(self) -> None:
        for job, event in self._events.items():
            if any(request.has_output for request in job.requests):
                event.set()

    @contextmanager
    def reserve(self, sequence_count: int) -> Iterator[None]:
        if sequence_count > self._capacity:
            raise ApiError(400, f"the request has {sequence_count} replies, and the server's limit is {self._capacity}")
        if self._reserved_count + sequence_count > self._capacity:
            raise ApiError(429, f"the queue is full: the server holds at most {self._capacity} replies", "queue_full")
        self._reserved_count += sequence_count
        try:
            yield
        finally:
            self._reserved_count -= sequence_count

    @contextmanager
    def submit(self, job: Job) -> Iterator[asyncio.Event]:
        """Yield an event that is set when `job` has output. Leaving the block cancels what has not finished."""
        self._events[job] = event = asyncio.Event()
        try:
            for request in job.requests:
                self.engine.add_request(request)
            self._has_work.set()
            yield event
        finally:
            del self._events[job]
            for request in job.requests:
                self.engine.cancel(request)

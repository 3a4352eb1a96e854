"""Sends a job's result, whole or as server-sent events, and cancels the job when its client disconnects."""

import asyncio
import time
from collections.abc import Callable

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from .engine_thread import EngineThread
from .errors import ApiError, create_json_response
from .job import Job, JsonObject

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_STREAM_HEADERS += [(b"x-accel-buffering", b"no")]  # so that nginx forwards each chunk
_END_EVENT = b"data: [DONE]\n\n"


class JobResponse(Response):
    """`observe_latency` takes the seconds until the job's first output."""

    def __init__(self, job: Job, engine_thread: EngineThread, observe_latency: Callable[[float], None]) -> None:
        super().__init__()
        self._job, self._engine_thread, self._observe_latency = job, engine_thread, observe_latency
        self._start_time: float | None = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine_thread.reserve(self._job.sequence_count):
            await asyncio.to_thread(self._job.prepare)
            with self._engine_thread.submit(self._job) as has_output:
                disconnect = asyncio.ensure_future(receive())  # the body has been read, so no other message is left
                disconnect.add_done_callback(lambda _: has_output.set())
                try:
                    if self._job.is_streamed:
                        await self._send_stream(has_output, disconnect, send)
                    else:
                        while not self._job.is_finished and await self._wait_for_output(has_output, disconnect):
                            self._job.read_chunks()
                finally:
                    disconnect.cancel()
        if self._job.is_finished and not self._job.is_streamed:
            await create_json_response(self._job.create_result())(scope, receive, send)

    async def _wait_for_output(self, has_output: asyncio.Event, disconnect: asyncio.Future[Message]) -> bool:
        """Return False if the client has disconnected."""
        await has_output.wait()
        has_output.clear()
        if disconnect.done():
            return False
        if self._start_time is not None:
            self._observe_latency(time.monotonic() - self._start_time)
            self._start_time = None
        return True

    async def _send_stream(self, has_output: asyncio.Event, disconnect: asyncio.Future[Message], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        is_last = False
        while not is_last and await self._wait_for_output(has_output, disconnect):
            try:
                chunks, is_last = self._job.read_chunks(), self._job.is_finished
            except Exception as error:  # the status has been sent
                chunks, is_last = [ApiError.from_exception(error).to_body()], True
            if content := b"".join(map(_format_event, chunks)) + _END_EVENT * is_last:
                await send({"type": "http.response.body", "body": content, "more_body": not is_last})


def _format_event(chunk: JsonObject) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)

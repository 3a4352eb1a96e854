"""Renders a checkpoint's chat template, which is untrusted code.

Jinja's sandbox restricts what a template can access, but not its time or memory: one expression, such as `9**9**9`, can
run for hours without returning to the interpreter. So the template runs in a child process that can be killed.
"""

import json
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ..errors import InputError
from ..locking import Lockable, synchronized

TIMEOUT_SECONDS = 5.0
MAX_MEMORY_BYTES = 2**29
MAX_ADDED_CHARACTERS = 2**20  # of output, beyond twice the length of the request in JSON
_POLL_SECONDS = 0.01
_WORKER_PATH = Path(__file__).with_name("template_worker.py")


class TemplateRenderer(Lockable):
    """`special_tokens` are variables of the template, such as `bos_token`. The child process serves many calls."""

    def __init__(self, template: str, special_tokens: Mapping[str, str]) -> None:
        super().__init__()
        self.template = template
        self._variables = {**special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
        self._workers_by_process: dict[int, _Worker] = {}  # a forked child must not share its parent's pipes

    @synchronized
    def render(self, /, conversations: Sequence[Sequence[Mapping[str, Any]]], **variables: Any) -> list[str]:
        """Return the text of each of `conversations`, ending with the prompt for the assistant's reply."""
        request: dict[str, Any] = {"variables": self._variables | variables, "conversations": conversations}
        max_characters = 2 * len(json.dumps(request)) + MAX_ADDED_CHARACTERS
        request |= {"import_path": list(map(str, sys.path)), "template": self.template, "limit": max_characters}
        worker = self._workers_by_process.pop(os.getpid(), None) or _Worker()
        response = json.loads(worker.exchange(json.dumps(request).encode()))
        self._workers_by_process[os.getpid()] = worker
        if "error" in response:
            _raise_template_error(response["error"])
        return response["texts"]


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-S", str(_WORKER_PATH)]
        # In its own session, the process survives the Ctrl-C that makes a server drain.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        )
        weakref.finalize(self, _terminate, self._process, os.getpid())

    def exchange(self, request: bytes) -> bytes:
        """Return the response to `request`. The process is killed if this raises."""
        with ThreadPoolExecutor(1) as executor:
            try:
                response = self._wait_within_limits(executor.submit(self._send_and_receive, request))
            except BaseException:
                self._process.kill()
                raise
        if not response.endswith(b"\n"):
            _raise_template_error(f"its process exited with status {self._process.wait()}")
        return response

    def _send_and_receive(self, request: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):  # the process has exited, and the response is empty
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def _wait_within_limits(self, response: Future[bytes]) -> bytes:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if wait([response], _POLL_SECONDS).done:
                return response.result()
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(self._process.pid).memory_info().rss > MAX_MEMORY_BYTES:
                    _raise_template_error(f"it exceeded the memory limit of {MAX_MEMORY_BYTES // 2**20} MiB")
        _raise_template_error(f"it exceeded the time limit of {TIMEOUT_SECONDS:g} s")


def _terminate(process: subprocess.Popen[bytes], parent_id: int) -> None:
    if os.getpid() == parent_id:
        with suppress(OSError), process:
            process.kill()


def _raise_template_error(cause: str) -> NoReturn:
    raise InputError(f"the checkpoint's chat template failed: {cause}")

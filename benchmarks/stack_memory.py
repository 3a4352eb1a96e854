"""Memory measurement of a `Stack`. It runs in a separate process that does not import PyTorch."""

import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from csaport.runtime import Stack


class MemoryProfile(NamedTuple):
    load_seconds: float
    thread_count: int
    resident_bytes: int
    peak_bytes: int
    bytes_after_reset: int
    state_bytes: int


def read_process_status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def profile_memory(export_directory, thread_count, hidden_size, context):
    """Fill `context` tokens in calls of several lengths, so that every step size runs at every intermediate context."""
    x, start_time = np.random.default_rng(0).standard_normal((1, 1024, hidden_size), np.float32), time.perf_counter()
    stack = Stack(export_directory, threads=thread_count)
    load_seconds, resident_bytes = time.perf_counter() - start_time, 0
    while stack.positions[0] < context:
        for token_count in (1024, 1, 2, 7, 30):
            for layer in stack.layers:
                stack.run(layer, x[:, :token_count])
            resident_bytes = max(resident_bytes, read_process_status("VmRSS"))
    peak_bytes, state_bytes = read_process_status("VmHWM"), stack.snapshot().nbytes
    stack.reset()
    return MemoryProfile(
        load_seconds,
        read_process_status("Threads"),
        1024 * resident_bytes,
        1024 * peak_bytes,
        1024 * read_process_status("VmRSS"),
        state_bytes,
    )

"""Interleaved timing, and utilities shared by all suites."""

import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from csaport.export import export
from csaport.export.options import make_block
from csaport.export.source import open_source
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import Session

THREAD_COUNT = int(os.environ.get("THREADS", 2))
ROUNDS = 7
CHUNK_SIZE = 128


class BenchmarkCase(NamedTuple):
    """A timed function. Each round runs `setup` untimed, then records the mean time of `call_count` calls."""

    call: Callable
    setup: Callable = lambda: None
    call_count: int = 1


def time_interleaved(cases, rounds=ROUNDS):
    """Return each case's median time per call in ms. Each round shuffles `cases`; an extra first round is warm-up."""
    times = {name: [] for name in cases}
    rng = random.Random(0)
    for _ in range(rounds + 1):
        for name, (call, setup, call_count) in rng.sample(list(cases.items()), len(cases)):
            setup()
            time.sleep(0.03)  # lets the previous case's threads stop spinning
            start_time = time.perf_counter()
            for _ in range(call_count):
                call()
            times[name].append(1e3 * (time.perf_counter() - start_time) / call_count)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def create_step_case(runner, snapshot, x, call_count=1):
    """Create a case that restores `snapshot` and then runs `x`. `runner` is any object with `run` and `restore`."""
    return BenchmarkCase(lambda: runner.run(x), lambda: runner.restore(snapshot), call_count)


class ExportedLayer:
    """One exported layer with its session."""

    def __init__(self, directory, source, layer, **options):
        self.directory, self.source = directory, open_source(source)
        self.manifest = export(source, directory, layers=layer, verify=False, **options)
        self.session = Session(directory, threads=THREAD_COUNT)
        self._block = make_block(self.source, self.source.layers[layer], self.manifest.options, 0)

    def create_snapshot(self, context):
        return create_random_snapshot(self.manifest, self.manifest.layers, context)

    def create_hidden_states(self, token_count):
        shape = (self.session.batch_size, token_count, self._block.config.hidden_size)
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def compute_cost(self, token_count, context):
        """Return FLOPs and bytes at the actual context length, which is at most the executed graph's context bucket."""
        return self._block.estimate_cost(token_count, context + token_count)[:2]


@contextmanager
def export_layer(tmp_path, source, layer, **options):
    directory = tmp_path / f"export-{time.monotonic_ns()}"
    try:
        yield ExportedLayer(directory, source, layer, **options)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def create_roofline_cases(roofline_benchmark):
    return {
        "stream": BenchmarkCase(roofline_benchmark.stream.run, call_count=4),
        "square": BenchmarkCase(roofline_benchmark.square.run),
    }


def pop_roofline(roofline_benchmark, times):
    """Remove the roofline cases from `times`, and return the roofline measured in the same rounds."""
    return roofline_benchmark.compute_roofline(times.pop("stream") / 1e3, times.pop("square") / 1e3)


def format_token_count(token_count):
    if token_count % 100 == 0:
        return f"{token_count / 1000:g}K"
    return f"{round(token_count / 2**20)}M" if token_count > 10**6 else f"{token_count // 1024}K"


def describe_cpu():
    """Return the CPU's name and the supported instruction sets that determine matmul throughput."""
    capabilities = torch.cpu.get_capabilities()
    instruction_sets = filter(
        capabilities.get, ("avx2", "avx512_f", "avx_vnni", "avx512_vnni", "amx_int8", "neon", "dot")
    )
    return f"{capabilities['cpu_name']} with {', '.join(instruction_sets)}"


def log_progress(message):
    print(message, file=sys.stderr, flush=True)


def print_table(title, header, rows):
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(
            "| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )

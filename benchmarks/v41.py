"""Latency of DeepSeek-V4.1's modes: against the dense formula in PyTorch and the roofline, and by context length."""

import statistics
import time
from collections import defaultdict

import numpy as np

from csaport.export import export
from csaport.export.options import make_block
from csaport.export.source import open_source
from csaport.export.timing.roofline import RooflineBenchmark
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import Stack
from tests.oracles.dense_v41 import DenseStack

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    create_roofline_cases,
    format_token_count,
    pop_roofline,
    print_table,
    time_interleaved,
)

SOURCE, ROUNDS = "preset:v41-flash", 5
STEP_SHAPES = {"Prefill": (CHUNK_SIZE, 1), "Decode": (1, 8)}
CONTEXT_32K, CONTEXT_1M = 2**15 - CHUNK_SIZE, 2**20 - CHUNK_SIZE
CONTEXTS = (2048, CONTEXT_32K, CONTEXT_1M)
VARIANTS = {"fp32": {}, "int8": {"weights": "int8"}}


class LayerTimer:
    """Runs forward passes through `layers`, and times each layer's call separately."""

    def __init__(self, stack, layers, setup, token_count, call_count):
        self._stack, self._layers, self._call_count, self._times = stack, layers, call_count, defaultdict(list)
        self._x = np.random.default_rng(0).standard_normal((call_count, 1, token_count, 5120), np.float32)
        self.case = BenchmarkCase(self._run_passes, setup)

    def _run_passes(self):
        for x in self._x:
            for layer in self._layers:
                start_time = time.perf_counter()
                self._stack.run(layer, x)
                self._times[layer].append(time.perf_counter() - start_time)

    def get_median_ms(self, layer):
        """Return the median over rounds of `layer`'s mean time per call, excluding the warm-up round."""
        return 1e3 * statistics.median(np.reshape(self._times[layer], (-1, self._call_count)).mean(1)[1:])


def run(tmp_path):
    source = open_source(SOURCE)
    _compare_with_dense(tmp_path, source)
    _compare_contexts(tmp_path, source)


def _export_stack(directory, **options):
    manifest = export(SOURCE, directory, verify=False, overwrite=True, **options)
    stack = Stack(directory, threads=THREAD_COUNT)

    def create_timer(context, token_count, call_count):
        snapshot = create_random_snapshot(manifest, manifest.layers, context)
        return LayerTimer(stack, stack.layers, lambda: stack.restore(snapshot), token_count, call_count)

    return manifest, create_timer


def _format_mode(config):
    return config.kind.capitalize() + (f", ratio {config.ratio}" if config.ratio else "")


def _compare_with_dense(tmp_path, source):
    stacks = {variant: _export_stack(tmp_path / variant, **options) for variant, options in VARIANTS.items()}
    dense = DenseStack(source, 2**15)
    for layer in dense.layers:
        for name in ("kv", "entries", "keys"):
            if hasattr(layer, name):
                getattr(layer, name).normal_()
    roofline_benchmark, layers = RooflineBenchmark(THREAD_COUNT), range(len(source.layers))
    for step, (token_count, call_count) in STEP_SHAPES.items():
        timers = {
            variant: create_timer(CONTEXT_32K, token_count, call_count) for variant, (_, create_timer) in stacks.items()
        }
        timers["dense"] = LayerTimer(
            dense, layers, lambda: setattr(dense, "position", CONTEXT_32K), token_count, call_count
        )
        cases = {name: timer.case for name, timer in timers.items()} | create_roofline_cases(roofline_benchmark)
        roofline, rows = pop_roofline(roofline_benchmark, time_interleaved(cases, ROUNDS)), []
        for layer, config in enumerate(source.layers):
            cost = make_block(source, config, stacks["fp32"][0].options, 0).estimate_cost(
                token_count, CONTEXT_32K + token_count
            )
            fp32_ms, int8_ms, dense_ms = (timer.get_median_ms(layer) for timer in timers.values())
            roofline_ratio = fp32_ms / (1e3 * roofline.compute_min_seconds(cost.flops, cost.bytes))
            rows.append(
                [
                    _format_mode(config),
                    fp32_ms,
                    int8_ms,
                    dense_ms,
                    dense_ms / fp32_ms,
                    dense_ms / int8_ms,
                    f"{roofline_ratio:.2f}",
                ]
            )
        fp32_ms, int8_ms, dense_ms = (sum(row[column] for row in rows) for column in (1, 2, 3))
        rows.append(["**All six**", fp32_ms, int8_ms, dense_ms, dense_ms / fp32_ms, dense_ms / int8_ms, ""])
        header = [
            step,
            "fp32 ms",
            "int8 ms",
            "PyTorch ms",
            "Speed-up, fp32",
            "Speed-up, int8",
            "fp32 over its roofline",
        ]
        print_table(f"{step} at 32K", header, rows)


def _compare_contexts(tmp_path, source):
    """Time the layers of ratio 1, which have the most cache entries, at each of `CONTEXTS`."""
    rows = []
    for variant, options in VARIANTS.items():
        manifest, create_timer = _export_stack(tmp_path / variant, layers=5, max_context=2**20, **options)
        for step, (token_count, call_count) in STEP_SHAPES.items():
            timers = {context: create_timer(context, token_count, call_count) for context in CONTEXTS}
            time_interleaved({context: timer.case for context, timer in timers.items()}, ROUNDS)
            for layer in manifest.layer_indices:
                ratios = (
                    f"{timer.get_median_ms(layer) / timers[CONTEXT_32K].get_median_ms(layer):.2f}"
                    for timer in timers.values()
                )
                rows.append([source.layers[layer].kind.capitalize(), step, variant, *ratios])
    columns = [format_token_count(context + CHUNK_SIZE * (context > 2048)) for context in CONTEXTS]
    print_table("A step's time over that at 32K", ["Mode", "Step", "", *columns], sorted(rows))

"""Benchmarks a user's export through `Stack.run`."""

import gc
import json
import logging
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ...runtime import Model, Stack
from ...runtime.backends.providers import ExecutionConfig, open_backend
from ...runtime.format.costs import specialize_stage_for_gpu
from ...runtime.format.files import StrPath
from ...runtime.format.manifest import Manifest
from ...runtime.format.options import validate_integer
from ...runtime.format.stage_files import StageFiles
from ...runtime.format.stages import Array, Graph, Stage
from ...runtime.format.wiring import include_producer_layers
from ...runtime.steps.graph_selector import GraphSelector
from ...runtime.steps.loading import open_runners
from ..layer_selection import LayerSelection, select_layers
from ..text import format_layer_name
from ..verification.scenarios import generate_random_state
from .model_benchmark import time_model
from .roofline import Roofline, RooflineBenchmark
from .snapshots import create_random_snapshot

log = logging.getLogger("csaport")
DEFAULT_CONTEXTS = (1024, 8192, 32768, 131072)
ROUND_COUNT = 5


def bench(
    out: StrPath,
    *,
    layers: LayerSelection = None,
    provider: str = "cpu",
    threads: int | None = None,
    contexts: Sequence[int] | None = None,
    device: int = 0,
) -> dict[str, Any]:
    """Time prefill and decode at several `contexts`, for `layers`. The default is the first layer of each kind, and
    then a whole model as well."""
    export_directory = Path(out)
    manifest = Manifest.load(export_directory)
    options, stages = manifest.options, [stage for stage in manifest.layers if stage.shard == 0]
    includes_model = layers is None and manifest.decoder
    if layers is None:
        layers = {stage.graphs[0].digest: stage.layer for stage in reversed(stages)}.values()
    selected_layers = select_layers(layers, manifest.layer_indices)
    context_lengths = {validate_integer("--context", context, 0, options.max_context) for context in contexts or ()}
    context_lengths = context_lengths or {
        min(context, options.max_context) for context in (*DEFAULT_CONTEXTS, options.max_context)
    }
    execution_config = ExecutionConfig(provider, threads, device)
    method = open_backend([StageFiles(export_directory, stages[0])], manifest, execution_config).method
    roofline = RooflineBenchmark(threads).measure() if provider == "cpu" else None
    results = []
    for stage in stages:
        if stage.layer in selected_layers:
            log.info("timing %s", format_layer_name(stage.layer, stage.kind, 0, options.shards))
            results.append(
                _LayerBenchmark(export_directory, manifest, stage, execution_config).run(
                    sorted(context_lengths), roofline
                )
            )
    model_steps = None
    if includes_model:
        log.info("timing the whole model")
        model = Model(export_directory, provider, threads, device=device)
        model_steps = time_model(model, manifest, sorted(context_lengths))
    return {
        "method": method,
        "threads": threads,
        "batch_size": options.batch_size,
        "shards": options.shards,
        "floor": roofline and roofline._asdict(),
        "layers": results,
        "model": model_steps,
    }


def create_random_inputs(graph: Graph) -> dict[str, Array]:
    """Return random inputs for one full step of `graph`. A stateless graph's lengths mark everything as valid, and
    shared top-k indices select the first entries."""
    rng, inputs = np.random.default_rng(0), dict[str, Array]()
    for value in (value for value in graph.inputs if value.role in ("token", "whole")):
        if value.dtype == "int64":
            inputs[value.name] = np.full(
                value.shape, np.arange(value.shape[-1]) if value.role == "token" else 2**31 - 1
            )
        else:
            inputs[value.name] = rng.standard_normal(value.shape, np.float32)
    return inputs


class _LayerBenchmark:
    """Times one layer. Its producer layers run before it, and are not timed."""

    def __init__(
        self, export_directory: Path, manifest: Manifest, stage: Stage, execution_config: ExecutionConfig
    ) -> None:
        self._export_directory, self._manifest, self._stage = export_directory, manifest, stage
        self._execution_config, self._batch_size = execution_config, manifest.options.batch_size
        self._required_stages = [
            manifest.find_layer(layer, stage.shard)
            for layer in include_producer_layers([stage.layer], manifest.get_producer_layers)
        ]

    def run(self, contexts: Sequence[int], roofline: Roofline | None) -> dict[str, Any]:
        stage, execution_config, process = self._stage, self._execution_config, psutil.Process()
        gc.collect()
        baseline_bytes, peak_bytes = process.memory_info().rss, 0
        layer_numbers = [required.layer for required in self._required_stages]
        stack = Stack(
            self._export_directory,
            execution_config.provider,
            execution_config.threads,
            layers=layer_numbers,
            shard=stage.shard,
            device=execution_config.device,
        )
        runnable_stage = specialize_stage_for_gpu(stage, self._manifest.options.tune) if stack.on_device else stage
        # Name, tokens per call, and calls per round: decode is averaged over whole compression groups.
        step_kinds, state_pairs = [("step", 1, 1)], stage.graphs[0].state
        if state_pairs:
            group_size = max(8, *(pair.stride or 1 for pair in state_pairs))
            chunk_size = min(self._manifest.options.chunk_size, stage.capacity)
            step_kinds = [("prefill", chunk_size, 1), ("decode", 1, min(group_size, stage.capacity))]
        steps, last_steps = [], {}
        for context in contexts if state_pairs else [0]:
            for name, token_count, call_count in step_kinds:
                start = min(context, stage.capacity - token_count * call_count)
                graph = GraphSelector(runnable_stage.graphs).select_graph(
                    [(start + token_count * (call_count - 1), token_count)]
                )
                seconds = self._time_step(stack, graph, start, token_count, call_count)
                peak_bytes = max(peak_bytes, process.memory_info().rss - baseline_bytes)
                last_steps[name] = (graph, start)
                flops = graph.flops if self._manifest.options.weights == "float" else 0  # int8 has faster matmuls
                steps.append(
                    {
                        "step": name,
                        "context": start,
                        "tokens": token_count,
                        "ms": 1e3 * seconds,
                        "tokens_per_second": self._batch_size * token_count / seconds,
                        "floor_ms": roofline and 1e3 * roofline.compute_min_seconds(flops, graph.bytes_read),
                        "graph": "kernel" if stack._backend.has_kernel(0) else graph.path,
                    }
                )
        del stack
        operators = {
            name: fractions
            for name, last_step in last_steps.items()
            if (fractions := self._profile_operators(*last_step))
        }
        identity = {"layer": stage.layer, "shard": stage.shard, "kind": stage.kind}
        return identity | {"peak_memory_bytes": peak_bytes, "steps": steps, "operators": operators}

    def _time_step(self, stack: Stack, graph: Graph, start: int, token_count: int, call_count: int) -> float:
        """Return the seconds per call in the median round. The first round is a warm-up."""
        snapshot, round_seconds = create_random_snapshot(self._manifest, self._required_stages, start), []
        step_inputs = create_random_inputs(graph)
        inputs = {
            x.name: step_inputs[x.name][:, :token_count] if graph.state else step_inputs[x.name]
            for x in self._stage.caller_inputs
        }
        for _ in range(ROUND_COUNT + 1):
            stack.restore(snapshot)
            round_seconds.append(statistics.fmean(self._time_forward_pass(stack, inputs) for _ in range(call_count)))
        return statistics.median(round_seconds[1:])

    def _time_forward_pass(self, stack: Stack, inputs: dict[str, Any]) -> float:
        for producer_layer in stack.layers[:-1]:
            stack.run(producer_layer, **inputs)
        start_time = time.perf_counter()
        stack.run(self._stage.layer, **inputs)
        return time.perf_counter() - start_time

    def _profile_operators(self, graph: Graph, start: int) -> dict[str, float]:
        """Return each operator's fraction of the time, from a separate run under ONNX Runtime's profiler."""
        files = StageFiles(self._export_directory, self._stage)
        backend = open_backend([files], self._manifest, self._execution_config)
        if backend.on_device or backend.has_kernel(0):  # the profiler cannot see inside a CUDA graph or a kernel
            return {}
        with tempfile.TemporaryDirectory() as profile_directory:
            backend.profile_directory = Path(profile_directory)
            (runner,) = open_runners(backend, self._manifest)
            state = generate_random_state(runner.store.buffers, start, np.random.default_rng(0))
            runner.store.replace(dict.fromkeys(range(self._batch_size), (start, state)))
            control = {"positions": [start] * self._batch_size, "lengths": [graph.tokens] * self._batch_size}
            for _ in range(4):
                runner.run_graph(graph, create_random_inputs(graph), control, ())
            del runner, backend
            events = [event for path in Path(profile_directory).iterdir() for event in json.loads(path.read_bytes())]
        warmup_end = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
        durations: Counter[str] = Counter()
        for event in events:
            # An If node's duration includes its nested nodes.
            if event["cat"] == "Node" and event["ts"] > warmup_end and event["args"]["op_name"] != "If":
                durations[event["args"]["op_name"]] += event["dur"]
        return {operator: duration / max(durations.total(), 1) for operator, duration in durations.most_common()}

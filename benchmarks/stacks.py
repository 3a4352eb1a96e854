"""Time and memory of a stack of many layers, and latency of a batch whose sequences have different step lengths."""

import json
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from safetensors.torch import save_file

from csaport.export import export
from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.families import PRESETS
from csaport.export.source import PresetSource
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import Session, Stack

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    create_step_case,
    export_layer,
    log_progress,
    print_table,
    time_interleaved,
)
from .export_speed import LAYER_COUNT, write_checkpoint
from .stack_memory import profile_memory

CONTEXT = 10000
SMALL_CONFIG = PRESETS["flash"] | {
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4],
    "hidden_size": 896,
}
SMALL_CONFIG |= {"num_attention_heads": 16, "head_dim": 128, "q_lora_rank": 256, "o_groups": 4, "o_lora_rank": 128}
SMALL_CONFIG |= {"index_n_heads": 16}


def run(tmp_path):
    _benchmark_ragged_batch(tmp_path)
    _benchmark_memory(tmp_path)
    _benchmark_depth(tmp_path)


def _benchmark_ragged_batch(tmp_path):
    with (
        export_layer(tmp_path, "preset:flash", 1, batch_size=8) as batched,
        export_layer(tmp_path, "preset:flash", 1) as single,
    ):
        batched_snapshot, single_snapshot = batched.create_snapshot(CONTEXT), single.create_snapshot(CONTEXT)

        def create_batch_case(lengths, call_count):
            x = batched.create_hidden_states(max(lengths))
            return BenchmarkCase(
                lambda: batched.session.run(x, lengths), lambda: batched.session.restore(batched_snapshot), call_count
            )

        times = time_interleaved(
            {
                "mixed": create_batch_case([1, 1, 1, CHUNK_SIZE, 1, 1, 1, 1], 1),
                "seven": create_batch_case([1, 1, 1, 0, 1, 1, 1, 1], 8),
                "one decodes": create_batch_case([0, 0, 0, 1, 0, 0, 0, 0], 8),
                "one prefills": create_batch_case([0, 0, 0, CHUNK_SIZE, 0, 0, 0, 0], 1),
                "decode": create_step_case(single.session, single_snapshot, single.create_hidden_states(1), 8),
                "prefill": create_step_case(single.session, single_snapshot, single.create_hidden_states(CHUNK_SIZE)),
            }
        )
    comparisons = [
        ("One row prefills, seven decode", times["mixed"], "the two run separately", times["prefill"] + times["seven"]),
        ("One row decodes", times["one decodes"], "batch 1", times["decode"]),
        ("One row prefills", times["one prefills"], "batch 1", times["prefill"]),
    ]
    rows = [[name, ms, baseline, f"{ms / baseline_ms:.2f}"] for name, ms, baseline, baseline_ms in comparisons]
    print_table("Rows", ["In a batch of 8", "ms", "Against", "Ratio"], rows)


def _benchmark_memory(tmp_path):
    rows, checkpoint = [], _write_small_checkpoint(tmp_path / "small")
    for name, source, layers, hidden_size in (
        ("43 small", checkpoint, None, 896),
        ("1 Flash CSA", "preset:flash", 1, 4096),
    ):
        for weights in ("float", "int8"):
            log_progress(f"{name}, {weights}")
            manifest = export(source, tmp_path / "out", layers=layers, weights=weights, verify=False, overwrite=True)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                profile = pool.submit(profile_memory, tmp_path / "out", THREAD_COUNT, hidden_size, CONTEXT).result()
            size = sum(stage.weights.bytes for stage in manifest.layers)
            sizes = (
                size,
                1.2 * size + profile.state_bytes + 400e6,
                profile.resident_bytes,
                profile.peak_bytes,
                profile.bytes_after_reset,
            )
            rows.append(
                [name, weights, profile.thread_count, *(f"{size / 1e6:.0f}" for size in sizes), profile.load_seconds]
            )
    header = ["Layers", "Weights", "Threads", "Weights MB", "Budget", "Resident", "Peak", "After `reset`", "Opening, s"]
    print_table("Memory", header, rows)


def _write_small_checkpoint(directory):
    source = PresetSource("preset:flash")
    source.layers = source.family.read_layer_configs(ConfigFields(SMALL_CONFIG))
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(SMALL_CONFIG))
    names = ((layer, name) for layer, config in enumerate(source.layers) for name in config.get_tensor_shapes())
    tensors = {f"layers.{layer}.attn.{name}": source.get_layer_weights(layer).read(name) for layer, name in names}
    save_file(tensors, directory / "model.safetensors")
    return directory


def _benchmark_depth(tmp_path):
    write_checkpoint(tmp_path / "deep")
    rows, x, output_directory = [], np.random.default_rng(0).standard_normal((1, 1, 4096), np.float32), tmp_path / "out"
    for weights in ("float", "int8"):
        log_progress(f"{LAYER_COUNT} layers, {weights}")
        shutil.rmtree(output_directory)
        manifest = export(tmp_path / "deep", output_directory, weights=weights, verify=False)
        start_time = time.perf_counter()
        stack = Stack(output_directory, threads=THREAD_COUNT)
        load_seconds, session = time.perf_counter() - start_time, Session(output_directory, 0, threads=THREAD_COUNT)
        stack_snapshot, layer_snapshot = (
            create_random_snapshot(manifest, stages, CONTEXT) for stages in (manifest.layers, manifest.layers[:1])
        )
        times_ms = time_interleaved(
            {
                "stack": BenchmarkCase(
                    lambda stack=stack: [stack.run(layer, x) for layer in stack.layers],
                    lambda stack=stack, snapshot=stack_snapshot: stack.restore(snapshot),
                    4,
                ),
                "one": create_step_case(session, layer_snapshot, x, 4 * LAYER_COUNT),
            }
        )
        rows.append(
            [
                weights,
                times_ms["stack"],
                times_ms["one"],
                f"{times_ms['stack'] / (LAYER_COUNT * times_ms['one']):.2f}",
                load_seconds,
            ]
        )
        del stack, session
    header = [
        f"{LAYER_COUNT} Flash CSA layers",
        "Decode ms",
        "One layer alone",
        f"Over {LAYER_COUNT} x that",
        "Opening, s",
    ]
    print_table("Depth", header, rows)

"""Two Ray workers with one thread each, against one process with one thread, on Flash-sized layers."""

import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

from csaport.runtime import Engine, Model, SamplingParams
from tests.pipeline.cluster import get_worker_process_ids, start_cluster

from .common import BenchmarkCase, print_table, time_interleaved
from .models import FLASH, export_model
from .whole_export import register_preset

CONFIG = FLASH | {"num_hidden_layers": 4, "compress_ratios": [4, 128] * 2, "vocab_size": 12032}
PROMPT_TOKENS, REQUEST_COUNT, NEW_TOKENS, DECODE_STEPS = 2048, 8, 32, 200


def run(tmp_path):
    directory = export_model(register_preset("flash-four-layers", CONFIG), tmp_path / "out", weights="int8", qmoe=True)
    single_bytes = _measure_single_process(str(directory))
    with start_cluster(object_store_bytes=2**30) as address:
        placement = {"ray_address": address, "pipeline_size": 2}
        rows = _compare_models(directory, placement, single_bytes)
        engines = [
            Engine(directory, threads=1, max_sequences=REQUEST_COUNT, prefix_cache_bytes=0, **x)
            for x in ({}, placement)
        ]
        rng, params = np.random.default_rng(0), SamplingParams(max_tokens=NEW_TOKENS, seed=0, ignore_eos=True)
        prompts = rng.integers(CONFIG["vocab_size"], size=(REQUEST_COUNT, 8)).tolist()
        cases = {index: BenchmarkCase(lambda x=x: x.generate(prompts, params)) for index, x in enumerate(engines)}
        rows.append(
            _format_speeds(
                f"{REQUEST_COUNT} requests, tokens/s", REQUEST_COUNT * NEW_TOKENS, time_interleaved(cases, 5)
            )
        )
    print_table("A pipeline of two workers", ["", "One process", "Two workers", "Comparison"], rows)


def _run_prompt(model):
    model.reset()
    model.run(np.random.default_rng(0).integers(model.vocabulary, size=(1, PROMPT_TOKENS)))


def _measure_single_process(directory):
    """Return the resident bytes of a process that has imported only the runtime."""
    script = f"import numpy, psutil; from csaport.runtime import Model; model = Model({directory!r}, threads=1); "
    script += f"model.run(numpy.random.default_rng(0).integers(model.vocabulary, size=(1, {PROMPT_TOKENS}))); "
    return int(subprocess.check_output([sys.executable, "-c", script + "print(psutil.Process().memory_info().rss)"]))


def _compare_models(directory, placement, single_bytes):
    models = [Model(directory, threads=1, **options) for options in ({}, placement)]
    cases = {index: BenchmarkCase(lambda x=x: _run_prompt(x)) for index, x in enumerate(models)}
    prefill_row = _format_speeds(f"Prefill of {PROMPT_TOKENS}, tokens/s", PROMPT_TOKENS, time_interleaved(cases, 1))
    worker_bytes = max(psutil.Process(x).memory_info().rss for x in get_worker_process_ids(models[1]))
    step_ms = [[], []]
    for token_id in np.random.default_rng(1).integers(CONFIG["vocab_size"], size=DECODE_STEPS):
        for model, samples in zip(models, step_ms, strict=True):
            start_time = time.perf_counter()
            model.run([[token_id]])
            samples.append(1e3 * (time.perf_counter() - start_time))
    return [
        [
            "Resident GB of a process",
            f"{single_bytes / 1e9:.2f}",
            f"{worker_bytes / 1e9:.2f}",
            f"{worker_bytes / single_bytes:.2f}x",
        ],
        ["Decode at batch 1, ms", *map(statistics.median, step_ms), f"{np.median(np.diff(step_ms, axis=0)):+.1f} ms"],
        prefill_row,
    ]


def _format_speeds(name, token_count, times_ms):
    return [name, *(1e3 * token_count / ms for ms in times_ms.values()), f"{times_ms[0] / times_ms[1]:.2f}x"]

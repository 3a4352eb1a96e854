"""What a decode step of Flash layers asks of a GPU, counted on the test suite's CUDA stub. Counts are not times."""

import ctypes
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from csaport.export.engines import builder
from csaport.export.engines.compiler import Compiler
from csaport.runtime import Model
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.format.manifest import Manifest

from .common import format_token_count, print_table
from .models import FLASH
from .published import export_published_model

LAYER_COUNTS = (2, 4)  # a layer's counts are half the difference between these models
MODEL = FLASH | {"n_routed_experts": 16}
PUBLISHED_LAYER_BYTES = 236e6
MAX_CONTEXT, STEP_COUNT = 2**20, 21


def run(tmp_path):
    from tests.cuda_stub.build import build

    configs = [
        MODEL | {"num_hidden_layers": count, "compress_ratios": [4, 128] * (count // 2)} for count in LAYER_COUNTS
    ]
    directories = [
        export_published_model(x, tmp_path / str(index), max_context=4096) for index, x in enumerate(configs)
    ]
    subprocess.run([sys.executable, "-m", __name__, *directories], env=os.environ | build(tmp_path), check=True)


def _measure_on_stub(directories):
    from tests.cuda_stub.control import count_launches, counting
    from tests.cuda_stub.stock_session import open_stock_decode_step

    def measure_step(run_step):
        """Return the launches, the synchronizations and the host's milliseconds of a step that has been captured."""
        times = []
        for _ in range(STEP_COUNT):
            with counting() as counts:
                start_time = time.perf_counter()
                run_step()
                times.append(1e3 * (time.perf_counter() - start_time))
            times[-1] -= counts.nanoseconds_queued / 1e6
        return count_launches(counts), counts.syncs, statistics.median(times)

    def measure_model(directory, provider, batch_size, context):
        model = Model(directory, provider, batch_size=batch_size, max_context=context)
        model._store.replace(dict.fromkeys(range(batch_size), (context - 2 * STEP_COUNT, {})))
        model.generate([[1]] * batch_size, 0)
        return measure_step(lambda: model.generate([[]] * batch_size, 1, stop_at_eos=False))

    def format_row(name, batch_size, context, short, long):
        per_layer = (long[0] - short[0]) / (LAYER_COUNTS[1] - LAYER_COUNTS[0])
        return [name, batch_size, format_token_count(context), per_layer, long[1], f"{long[2]:.2f}"]

    _print_sizes(directories[-1])  # first, because the stub has one peak for the process
    _build_counting_engines(directories)
    rows = []
    for batch_size, context in ((1, 2048), (16, 2048), (1, MAX_CONTEXT), (16, MAX_CONTEXT)):
        for provider in ("cuda", "tensorrt"):
            results = (measure_model(x, provider, batch_size, context) for x in directories)
            rows.append(format_row(f"`Model` on `{provider}`", batch_size, context, *results))
        results = (measure_step(open_stock_decode_step(x, batch_size, context)) for x in directories)
        rows.append(format_row("model.onnx", batch_size, context, *results))
    header = ["", "Batch", "Context", "Launches and copies a layer", "Synchronizations a step", "Host ms a step"]
    print_table("A decode step", header, sorted(rows, key=lambda row: row[0]))


def _build_counting_engines(directories):
    """TensorRT cannot run on the stub. Its build log lists one layer for a matmul, so a fake counts one launch."""
    from tests.cuda_stub import engines
    from tests.cuda_stub.control import stub

    def count_launch(context, stream):
        return stub.stub_count_library_call(ctypes.byref(ctypes.c_void_p(stream))) == 0

    engines.IExecutionContext.execute_async_v3, engines.create_stock_session = count_launch, lambda model: None
    sys.modules["tensorrt"] = engines.create_module("tensorrt")
    compiler = Compiler("tensorrt", None, Device("tensorrt"))
    for directory in directories:
        manifest = Manifest.load(directory)
        for build_engines in (builder._build_engines, builder._build_matmul_engines):
            list(build_engines(directory, manifest, range(len(manifest.layers)), compiler))


def _print_sizes(directory):
    from tests.cuda_stub.control import peak_bytes

    manifest, checkpoint = Manifest.load(directory), directory.with_name("checkpoint")
    model = Model(directory, "cuda")
    loading_peak_bytes = peak_bytes[0]
    for token_count in (2**power for power in range(12)):
        model.run([[1] * token_count])
    weight_bytes = sum(stage.weights_bytes for stage in manifest.stages)
    export_bytes, checkpoint_bytes = (
        sum(x.stat().st_size for x in path.rglob("*.*")) for path in (directory, checkpoint)
    )
    read_bytes = sum(
        _count_read_bytes(manifest, stage) for stage in manifest.stages if stage.kind not in ("embedding", "head")
    )
    rows = [
        ["Export over checkpoint", f"{export_bytes / checkpoint_bytes:.3f}"],
        [
            "Bytes read a layer at 2K, over the published 236 MB",
            f"{read_bytes / len(manifest.layers) / PUBLISHED_LAYER_BYTES:.3f}",
        ],
        ["Peak device memory beyond the weights while loading, GB", f"{(loading_peak_bytes - weight_bytes) / 1e9:.2f}"],
        [
            "Peak device memory beyond the weights, after steps of every size, GB",
            f"{(peak_bytes[0] - weight_bytes) / 1e9:.2f}",
        ],
    ]
    print_table("Sizes", ["", ""], rows)


def _count_read_bytes(manifest, stage):
    """Every weight that a token can use, and all of the state at 2K. Activations are a few kilobytes."""
    if stage.records:
        return manifest.config["num_experts_per_tok"] * stage.records.stride
    buffers = [manifest.buffers[name] for name in stage.bindings.values()]
    return stage.weights.bytes + sum(2 * x.count_filled_rows(2048) * x.shape[-1] for x in buffers)


if __name__ == "__main__":
    _measure_on_stub([Path(argument) for argument in sys.argv[1:]])

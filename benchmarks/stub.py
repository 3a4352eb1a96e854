"""The graphs' host time per GPU step and allocated device memory, measured on the test suite's CUDA stub."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from csaport.export import export, inspect
from csaport.export.families import PRESETS
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import DeviceTensor, Session, Stack
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.format.manifest import Manifest

from .common import CHUNK_SIZE, format_token_count, print_table

LAYER_COUNT = 21  # Flash's CSA layers
ROUNDS = 101


def run(tmp_path):
    from tests.cuda_stub.build import build

    environment = os.environ | build(tmp_path) | {"CSAPORT_GPU_KERNELS": "0"}
    PRESETS["flash-csa"] = PRESETS["flash"] | {"num_hidden_layers": LAYER_COUNT, "compress_ratios": [4] * LAYER_COUNT}
    for context in (2**15, 2**20):
        export("preset:flash-csa", tmp_path / "out", dtype="fp16", max_context=context, verify=False, overwrite=True)
        os.sync()  # so that no write-back runs during the timing
        subprocess.run([sys.executable, "-m", __name__, tmp_path / "out"], env=environment, check=True)
    del PRESETS["flash-csa"]


def _measure_on_stub(export_directory):
    from tests.cuda_stub.control import counting

    manifest, rows = Manifest.load(export_directory), []
    capacity, hidden_size = manifest.options.max_context, manifest.config["hidden_size"]
    with counting() as stack_counters:
        stack = Stack(export_directory, "cuda")
        for position in range(0, capacity - CHUNK_SIZE, capacity // 32):
            stack._store.replace({0: (position, {})})
            for token_count in (CHUNK_SIZE - 1, 1):
                for layer in stack.layers:
                    stack.run(layer, np.ones((1, token_count, hidden_size), np.float16))
    del stack
    sizes = [
        f"{size / 1e9:.2f}"
        for size in (stack_counters.bytes_on_0, *inspect(export_directory)["device_memory"].values())
    ]
    header = ["allocated, GB", "inspect: weights", "state", "scratch", "total"]
    print_table(
        f"{LAYER_COUNT} Flash CSA layers in fp16, at every context up to {format_token_count(capacity)}",
        header,
        [sizes],
    )

    session, snapshot = Session(export_directory, 0, "cuda"), create_random_snapshot(manifest, manifest.layers[:1], 0)
    for token_count in (CHUNK_SIZE, 1):
        x = np.random.default_rng(0).standard_normal((1, token_count, hidden_size), np.float32)
        inputs = {"float32 array": x, "device tensor": DeviceTensor.from_array(Device("cuda"), x.astype(np.float16))}
        for name, x in inputs.items():
            session.restore(snapshot)
            times = []
            for _ in range(ROUNDS):
                with counting() as counters:
                    start_time = time.perf_counter()
                    session.run(x)
                    seconds = time.perf_counter() - start_time
                times.append(1e3 * seconds - counters.nanoseconds_queued / 1e6)
            copies = f"{counters.copies_in}, {counters.copies_out}, {counters.copies_within}"
            rows.append(
                [
                    token_count,
                    name,
                    f"{statistics.median(times):.2f}",
                    counters.syncs,
                    copies,
                    counters.bytes_in + counters.bytes_out,
                ]
            )
    print_table(
        "One step",
        ["tokens", "input", "host ms", "synchronizations", "copies in, out, within", "bytes over the bus"],
        rows,
    )


if __name__ == "__main__":
    _measure_on_stub(Path(sys.argv[1]))

"""Verify and time every available provider against transformers. `make gpu-report` runs this suite."""

import importlib.metadata
import shutil
import subprocess

import numpy as np
import torch

from csaport.export import VerificationError, build, export, verify
from csaport.export.source import open_source
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.graphs.block import TORCH_DTYPES
from csaport.runtime import CsaportError, Session

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    format_token_count,
    log_progress,
    print_table,
    time_interleaved,
)
from .transformers_layer import TransformersLayer

CSA_LAYER, DECODE_CALL_COUNT = 1, 32
PACKAGES = (
    "csaport",
    "torch",
    "transformers",
    "onnxruntime-gpu",
    "onnxruntime",
    "tensorrt",
    "tensorrt-rtx",
    "cuda-core",
)
GPU_PROVIDERS = ("cuda", "tensorrt", "tensorrt-rtx")


def run(tmp_path, preset="preset:flash", contexts=(1536, 30720), gpu_dtypes=("fp16", "bf16", "fp32")):
    steps = [(context, token_count) for token_count in (CHUNK_SIZE, 1) for context in contexts]
    rows, footnotes = [], []
    for dtype, names in [("fp32", ["cpu"]), *((dtype, GPU_PROVIDERS) for dtype in gpu_dtypes)]:
        output_directory, tune = tmp_path / "out", "cpu" if names == ["cpu"] else "gpu"
        manifest = export(preset, output_directory, dtype=dtype, tune=tune, verify=False, overwrite=True)
        benchmark = _ProviderBenchmark(
            preset, manifest, steps, "cuda" if tune == "gpu" and torch.cuda.is_available() else "cpu"
        )
        for name in names:
            log_progress(f"{name}, {dtype}")
            try:
                rows.append([name, dtype, *benchmark.measure_provider(output_directory, name)])
            except CsaportError as error:
                rows.append([name, dtype, "not run", *["-"] * (2 + len(steps))])
                footnotes.append(f"- {name}: {error}")
    time_headers = [
        f"{'prefill' if token_count > 1 else 'decode'} at {format_token_count(context)}"
        for context, token_count in steps
    ]
    print_table(
        f"Providers, {preset}", ["provider", "dtype", "verification", "median error", "beside", *time_headers], rows
    )
    print("\nAll three kinds of layer are verified. Times are the CSA layer's ms, and transformers' over that.")
    print("\n".join([*dict.fromkeys(footnotes), f"- GPU: {_describe_gpu()}", f"- Versions: {_format_versions()}"]))
    return rows


class _ProviderBenchmark:
    """Times csaport and transformers with both inputs on `device`. Each call synchronizes on its result."""

    def __init__(self, preset, manifest, steps, device):
        self._manifest, self._steps, self._device = manifest, steps, device
        self._source, self._dtype = open_source(preset), TORCH_DTYPES[manifest.options.dtype]

    def measure_provider(self, output_directory, name):
        provider = name.removesuffix("-rtx")
        try:
            if provider == "tensorrt":
                build_report = build(output_directory, backend=name)
                if not (report := build_report["verification"]):
                    raise CsaportError(build_report["not_run"])
            else:
                report = verify(output_directory, provider=provider)
        except VerificationError as error:  # an export that fails verification is not timed
            return [f"FAILED: {str(error).splitlines()[0]}", *["-"] * (2 + len(self._steps))]
        error = max(layer["median_error"] for layer in report["layers"])
        times = self._measure_steps(Session(output_directory, CSA_LAYER, provider, THREAD_COUNT))
        return ["passed", f"{error:.1e}", f"transformers on {self._device}", *times]

    def _measure_steps(self, session):
        baseline, cells = TransformersLayer(self._source, CSA_LAYER, self._dtype, self._device), []
        for context, token_count in self._steps:
            snapshot = create_random_snapshot(self._manifest, [self._manifest.layers[CSA_LAYER]], context)
            x = np.random.default_rng(0).standard_normal((1, token_count, baseline.config.hidden_size), np.float32)
            tensor = torch.from_numpy(x).to(self._device, self._dtype)
            session_input = tensor if self._device == "cuda" else x
            call_count = DECODE_CALL_COUNT if token_count == 1 else 1
            times_ms = time_interleaved(
                {
                    "csaport": BenchmarkCase(
                        lambda x=session_input: session.run(x),
                        lambda snapshot=snapshot: session.restore(snapshot),
                        call_count,
                    ),
                    "baseline": BenchmarkCase(
                        lambda x=tensor: baseline.run_on_device(x),
                        lambda snapshot=snapshot: baseline.restore(snapshot),
                        call_count,
                    ),
                }
            )
            cells.append(f"{times_ms['csaport']:.2f} ({times_ms['baseline'] / times_ms['csaport']:.1f}x)")
        return cells


def _describe_gpu():
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi is not installed"
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version,memory.total", "--format=csv,noheader"]
    return "; ".join(subprocess.run(query, capture_output=True, text=True).stdout.splitlines())


def _format_versions():
    installed = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    return ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)

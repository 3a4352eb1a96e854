"""TensorRT-RTX engine sizes and build times at real model sizes. It needs no GPU, and executes no engine."""

import shutil

from csaport.export import build, export

from .common import log_progress, print_table

CONTEXT_1M = 2**20
CASES = {
    "Flash CSA, 32K": ("flash", 1, {}),
    "Flash CSA, 32K, opset 18": ("flash", 1, {"opset": 18}),
    "Flash CSA, 1M": ("flash", 1, {"max_context": CONTEXT_1M}),
    "Flash CSA, 1M, fp32": ("flash", 1, {"max_context": CONTEXT_1M, "dtype": "fp32"}),
    "Flash CSA, 1M, int8": ("flash", 1, {"max_context": CONTEXT_1M, "weights": "int8"}),
    "Flash CSA, 1M, opset 18": ("flash", 1, {"max_context": CONTEXT_1M, "opset": 18}),
    "Flash CSA, 1M, batch 8": ("flash", 1, {"max_context": CONTEXT_1M, "batch_size": 8}),
    "Flash CSA, 1M, mask": ("flash", 1, {"max_context": CONTEXT_1M, "form": "mask"}),
    "Flash HCA, 1M": ("flash", 2, {"max_context": CONTEXT_1M}),
    "Pro CSA, 1M": ("pro", 1, {"max_context": CONTEXT_1M}),
    "Latent, 64K": ("latent", 0, {}),
}


def run(tmp_path):
    rows = []
    for name, (preset, layer, options) in CASES.items():
        log_progress(name)
        options = {"dtype": "fp16", "tune": "gpu"} | options
        export(f"preset:{preset}", tmp_path / "out", layers=layer, verify=False, **options)
        engines = build(tmp_path / "out", backend="tensorrt-rtx", target="sm89")["engines"]
        engines = [engine for engine in engines if not engine["path"].startswith("matmul-")]
        totals = (sum(engine[key] for engine in engines) for key in ("bytes", "seconds"))
        max_scratch_bytes = max(engine["scratch_bytes"] for engine in engines)
        rows.append(
            [name, len(engines), f"{max_scratch_bytes / 1e9:.2f}", round(next(totals) / 1e6), round(next(totals))]
        )
        log_progress(str(rows[-1]))
        shutil.rmtree(tmp_path / "out")
    print_table("Engines", ["fp16 unless named", "engines", "largest scratch, GB", "MB in all", "seconds"], rows)

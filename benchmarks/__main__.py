"""python -m benchmarks [SUITE ...] prints each suite's tables as Markdown."""

import importlib
import sys
import tempfile
from pathlib import Path

SUITES = ("peers", "wide", "scaling", "stacks", "export_speed", "blocks", "interfaces", "precision", "int8")
SUITES += (
    "v41",
    "v41_shortcut",
    "drafts",
    "pipeline",
    "llama",
    "serving",
    "serving_overhead",
    "serving_soak",
    "models",
    "model_onnx",
    "model_sizes",
    "buckets",
    "experts",
    "whole_export",
    "perplexity",
    "opsets",
    "engines",
    "stub",
    "gpu_counts",
    "providers",
    "gpu_model",
)


def main(suites):
    if unknown_suites := set(suites) - set(SUITES):
        sys.exit(f"unknown suite {', '.join(unknown_suites)}: expected one of {', '.join(SUITES)}")
    import torch

    from .common import THREAD_COUNT, describe_cpu

    torch.set_num_threads(THREAD_COUNT)
    print(f"{describe_cpu()}, {THREAD_COUNT} threads")
    for suite in suites:
        with tempfile.TemporaryDirectory() as tmp_path:
            importlib.import_module(f".{suite}", __package__).run(Path(tmp_path))


if __name__ == "__main__":
    main(sys.argv[1:] or SUITES)

"""End-to-end error of int8 exports, including top-k changes, relative to Q8_0's on the same weights and inputs."""

import numpy as np

from csaport.export.verification.comparator import compute_relative_errors

from .common import export_layer, log_progress, print_table
from .precision import create_sample_layers, split_at_top_k_limit
from .q8_0 import simulate_q8_0


def run(tmp_path):
    rows = []
    for label, layers in create_sample_layers(tmp_path).items():
        for source, layer, x in layers:
            log_progress(f"{label}: {source}")
            q8_0_medians, *int8_medians = _compute_median_errors(tmp_path, source, layer, x)
            name = label if len(layers) == 1 else f"{label}, block {source.name}"
            rows.append(
                [
                    name,
                    _format_pair(100 * q8_0_medians),
                    *(_format_pair(medians / q8_0_medians) for medians in int8_medians),
                ]
            )
    print_table("int8 beside Q8_0", ["Weights", "Q8_0, %", "Prefill", "Decode", "`--tune gpu`"], rows)


def _compute_median_errors(tmp_path, source, layer, x):
    options = {"max_context": x.shape[1]}
    with (
        export_layer(tmp_path, source, layer, **options) as fp32,
        export_layer(tmp_path, source, layer, weights="int8", **options) as cpu,
        export_layer(tmp_path, source, layer, weights="int8", tune="gpu", **options) as gpu,
    ):
        decoded = np.concatenate([cpu.session.run(token) for token in np.split(x, x.shape[1], 1)], 1)
        cpu.session.reset()
        outputs = (simulate_q8_0(fp32.source, layer, x), cpu.session.run(x), decoded, gpu.session.run(x))
        expected, config = fp32.session.run(x), fp32.source.layers[layer]
    return [
        np.array(
            [np.median(errors) for errors in split_at_top_k_limit(compute_relative_errors(y, expected)[0], config)]
        )
        for y in outputs
    ]


def _format_pair(values):
    return " / ".join(f"{value:.2f}" for value in values)

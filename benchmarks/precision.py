"""Output error of a CSA layer for each dtype, int8 and DeepSeek's cache rounding, once top-k discards entries."""

import numpy as np

from csaport.export import VerificationError, verify
from csaport.export.verification.comparator import compute_relative_errors

from .common import export_layer, log_progress, print_table
from .trained import MODELS, generate_trained_layers

VARIANTS = {
    "fp32": {},
    "`--dtype fp16`": {"dtype": "fp16"},
    "`--dtype bf16`": {"dtype": "bf16"},
    "`--weights int8`": {"weights": "int8"},
}
FLASH_TOKEN_COUNT = 4096


def create_sample_layers(tmp_path):
    """Return a list of (source, layer index, hidden states) for each label."""
    hidden_states = np.random.default_rng(0).standard_normal((1, FLASH_TOKEN_COUNT, 4096), np.float32)
    groups = {"Flash, random": [("preset:flash", 1, hidden_states)]}
    for label, name in MODELS.items():
        groups[label] = [(directory, 0, x) for directory, x in generate_trained_layers(name, tmp_path / label)]
    return groups


def split_at_top_k_limit(errors, config):
    """Split per-token `errors` at the first position where top-k discards an entry."""
    return np.split(errors, [(config.index_topk + 1) * config.ratio - 1])


def run(tmp_path):
    rows, rounding_rows = [], []
    for label, layers in create_sample_layers(tmp_path).items():
        for variant, options in VARIANTS.items():
            log_progress(f"{label}, {variant}")
            reports = [_verify_layer(tmp_path, *layer, options) for layer in layers]
            metric = "loss" if "weights" in options else "error"  # relative to the original weights
            keys = (f"median_{metric}", f"max_{metric}", "own_median_error", "own_max_error")
            maxima = (_format_error(max(report[key] for report in reports)) for key in keys)
            rows.append([label, variant, *maxima, f"{min(report['selection_kept'] for report in reports):.1%}"])
        rounding_rows.append(
            [label, *map(_format_error, np.max([_measure_rounding_error(tmp_path, *layer) for layer in layers], 0))]
        )
    print_table("Errors", ["Weights", "Export", "Median", "Worst", "Own median", "Own worst", "Selection kept"], rows)
    print_table("Cache rounding", ["Weights", "Median before top-k discards", "Median after", "Worst"], rounding_rows)


def _verify_layer(tmp_path, source, layer, x, options):
    np.save(tmp_path / "x.npy", x)
    with export_layer(tmp_path, source, layer, max_context=x.shape[1], **options) as exported_layer:
        try:
            return verify(exported_layer.directory, inputs=tmp_path / "x.npy")["layers"][0]
        except VerificationError as error:
            log_progress(str(error))
            return error.report["layers"][0]


def _measure_rounding_error(tmp_path, source, layer, x):
    with (
        export_layer(tmp_path, source, layer, max_context=x.shape[1]) as unrounded,
        export_layer(tmp_path, source, layer, max_context=x.shape[1], rounding="deepseek") as rounded,
    ):
        errors = compute_relative_errors(rounded.session.run(x), unrounded.session.run(x))[0]
        config = unrounded.source.layers[layer]
    before, after = split_at_top_k_limit(errors, config)
    return np.median(before), np.median(after), errors.max()


def _format_error(error):
    return f"{error:.0e}" if error < 1e-4 else f"{100 * error:.2g}%"

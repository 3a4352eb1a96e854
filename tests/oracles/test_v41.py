"""DeepSeek-V4.1 attention against other implementations."""

import numpy as np
import pytest

from csaport.export import export
from csaport.export.source import open_source
from csaport.runtime import Stack

from ..helpers import (
    V41,
    assert_close,
    compute_token_errors,
    require_reference_case,
    run_passes,
    sample_chunk_sizes,
    sample_normal,
    write_v41_checkpoint,
)
from .dense_v41 import DenseStack


@pytest.mark.parametrize("rounding", ["none", None])
def test_reference_case_matches_for_any_split(tmp_path, rounding):
    """A value on a rounding boundary may round either way, which changes top-k and gives a few tokens large errors."""
    case, rng = require_reference_case("v41"), np.random.default_rng(0)
    manifest = export(case / "checkpoint", tmp_path / "out", rounding=rounding, max_context=200, verify=False)
    expected, stack = np.load(case / "expected.npz"), Stack(tmp_path / "out")
    assert manifest.options.rounding == (rounding or "deepseek")
    for sizes in ([200], [1] * 200, sample_chunk_sizes(rng, 200), sample_chunk_sizes(rng, 200)):
        stack.reset()
        actual = run_passes(stack, expected["hidden_states"].astype(np.float32), sizes)
        errors = compute_token_errors(actual, expected[manifest.options.rounding])
        assert (errors.max() if rounding else np.median(errors, (1, 2)).max()) < 1e-4


CONFIGS = {
    "candidates of uneven size, fewer than top-k": {"candidate_topk_blocks": 4, "candidate_block_size": 3},
    "candidates at ratio 2 from a reindex layer, and a window between": {
        "compress_ratios": [2, 2, 0, 2, 2, 2, 0],
        "kv_source_layer_ids": [0],
        "index_source_layer_ids": [0, 1, 4],
        "candidate_source_layer_id": 1,
        "candidate_block_size": 5,
    },
    "no candidates, and two sources": {
        "compress_ratios": [1, 1, 1, 1, 1, 0],
        "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 2, 4],
        "candidate_source_layer_id": -1,
        "sliding_window": 7,
    },
}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_other_configs_verify_and_match_the_dense_formula_per_sequence(tmp_path, name):
    """`index_n_heads` is large enough that no two scores tie at zero."""
    checkpoint = write_v41_checkpoint(tmp_path / "model", **CONFIGS[name], index_n_heads=24)
    export(checkpoint, tmp_path / "out", rounding="none", max_context=150, batch_size=2, chunk_size=16, tune="gpu")
    stack, x, rng = (
        Stack(tmp_path / "out"),
        sample_normal(V41["num_hidden_layers"], 2, 150, 128),
        np.random.default_rng(1),
    )
    positions, actual = np.zeros(2, int), np.zeros_like(x)
    while positions.min() < 150:
        lengths = np.minimum(rng.choice([0, 1, 1, 2, 7, 40], 2), 150 - positions)
        token_indices = np.minimum(positions[:, None] + np.arange(max(lengths.max(), 1)), 149)
        for layer in stack.layers:
            y = stack.run(layer, x[layer, [[0], [1]], token_indices], lengths)
            for batch_index, length in enumerate(lengths):
                actual[layer, batch_index, positions[batch_index] : positions[batch_index] + length] = y[
                    batch_index, :length
                ]
        positions += lengths
    for batch_index in range(2):
        dense = DenseStack(open_source(checkpoint), 150)
        assert_close(
            actual[:, batch_index],
            [dense.run(layer, x[layer, batch_index : batch_index + 1])[0] for layer in stack.layers],
        )

"""The V4 layer against independent implementations."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from benchmarks.transformers_layer import TransformersLayer
from csaport.export import export
from csaport.export.source import open_source
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import Session

from ..helpers import (
    LAYER_KINDS,
    TINY,
    assert_close,
    compute_token_errors,
    generate_v4_tensors,
    require_reference_case,
    run_in_chunks,
    sample_chunk_sizes,
    sample_normal,
    write_checkpoint,
)

# transformers breaks ties arbitrarily, and with few indexer heads many scores are exactly zero.
CONFIG = TINY | {"index_n_heads": 32}
HIDDEN_STATES = sample_normal(1, 300, 128) * np.random.default_rng(1).choice([1e-3, 1, 30], (1, 300, 1)).astype(
    np.float32
)


@pytest.fixture(scope="module")
def oracle_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oracle")
    source = open_source(write_checkpoint(directory / "checkpoint", CONFIG, generate_v4_tensors(CONFIG)))
    export(directory / "checkpoint", directory / "out", max_context=2**12, verify=False)
    return directory / "out", source, functools.cache(lambda layer: TransformersLayer(source, layer).run(HIDDEN_STATES))


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 127, 128, 129, 130, 255, 256, 257, 300])
def test_prefill_then_decode_matches_transformers(oracle_export, layer, length):
    export_directory, _, get_expected = oracle_export
    sizes = [length, *[1] * min(5, 300 - length)]
    assert_close(
        run_in_chunks(Session(export_directory, layer), sizes, x=HIDDEN_STATES), get_expected(layer)[:, : sum(sizes)]
    )


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.slow
def test_last_positions_of_a_1m_context_match_transformers(oracle_export, layer, tmp_path):
    source = oracle_export[1]
    manifest = export(source.identity.location, tmp_path, layers=layer, max_context=2**20, chunk_size=8, verify=False)
    session, oracle = Session(tmp_path, layer), TransformersLayer(source, layer)
    sizes = [8] * (15 if layer == 2 else 1) + [5, 1, 1, 1]  # complete compression groups
    snapshot = create_random_snapshot(manifest, [manifest.find_layer(layer, 0)], 2**20 - sum(sizes))
    session.restore(snapshot)
    oracle.restore(snapshot)
    assert_close(run_in_chunks(session, sizes, x=HIDDEN_STATES), run_in_chunks(oracle, sizes, x=HIDDEN_STATES), 2e-5)
    assert session.positions == [2**20]


@pytest.mark.parametrize(
    ("layer", "fault"),
    [(0, "yarn on the window"), (1, "no yarn"), (2, "no yarn"), (1, "amplitude"), (2, "amplitude")],
)
def test_oracle_detects_injected_rope_faults(oracle_export, layer, fault):
    """Each fault exceeds the tolerance, so the comparisons above rule it out."""
    export_directory, source, _ = oracle_export
    oracle = TransformersLayer(source, layer)
    rotary = oracle.rotary
    if fault == "amplitude":
        rotary.compress_attention_scaling = 1.277
    elif fault == "no yarn":
        rotary.compress_inv_freq = 160000 ** -(torch.arange(8) / 8)
    else:
        rotary.main_inv_freq[-2:] /= 16
    assert (
        compute_token_errors(Session(export_directory, layer).run(HIDDEN_STATES), oracle.run(HIDDEN_STATES)).max()
        > 1e-4
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_configs_and_splits_match_transformers(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def choose_value(*values):
        return values[rng.integers(len(values))]

    group_count = choose_value(1, 2, 3)
    rotary_dim = choose_value(4, 8, 16)
    layer = (1, 2, 1, 0)[seed % 4]
    batch_size = choose_value(1, 2, 3)
    token_count = choose_value(40, 150)
    config = CONFIG | {
        "hidden_size": choose_value(24, 50),
        "o_groups": group_count,
        "num_attention_heads": group_count * choose_value(1, 3),
        "head_dim": rotary_dim * choose_value(1, 2, 4),
        "qk_rope_head_dim": rotary_dim,
        "q_lora_rank": choose_value(12, 32),
        "o_lora_rank": choose_value(7, 16),
        "sliding_window": choose_value(2, 5, 16, 128),
        "index_head_dim": rotary_dim + choose_value(0, 16),
        "index_topk": choose_value(1, 3, 8, 1000),
        "compress_rates": {
            "compressed_sparse_attention": choose_value(2, 3, 4),
            "heavily_compressed_attention": choose_value(5, 16),
        },
        "rope_scaling": choose_value(None, {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64}),
    }
    checkpoint = write_checkpoint(tmp_path / "checkpoint", config, generate_v4_tensors(config, seed))
    options = {
        "chunk_size": choose_value(1, 3, 16, 64),
        "form": choose_value("gather", "mask"),
        "tune": choose_value("cpu", "gpu"),
    }
    export(checkpoint, tmp_path / "out", layers=layer, max_context=token_count, batch_size=batch_size, **options)
    x = sample_normal(batch_size, token_count, config["hidden_size"], seed=seed)
    expected = TransformersLayer(open_source(checkpoint), layer).run(x)
    assert_close(run_in_chunks(Session(tmp_path / "out"), sample_chunk_sizes(rng, token_count), x=x), expected, 2e-5)


@pytest.mark.parametrize("form", ["gather", "mask"])
def test_published_layout_matches_deepseek_reference(tmp_path, form):
    case = require_reference_case("v4-fp8")
    export(case / "checkpoint", tmp_path / "out", max_context=1024, form=form)
    expected = np.load(case / "expected.npz")
    for layer in range(3):
        sizes = sample_chunk_sizes(np.random.default_rng(layer), 530)
        actual = run_in_chunks(Session(tmp_path / "out", layer), sizes, x=expected["hidden_states"])
        assert_close(actual, expected[f"layer_{layer}"])


def test_cache_quantization_matches_deepseek_reference(tmp_path):
    case = require_reference_case("v4-fp8")
    export(case / "checkpoint", tmp_path / "out", max_context=1024, rounding="deepseek")
    unrounded, rounded = np.load(case / "expected.npz"), np.load(case / "expected-rounded.npz")
    for layer in range(3):
        actual = Session(tmp_path / "out", layer).run(unrounded["hidden_states"])
        assert np.median(compute_token_errors(actual, rounded[f"layer_{layer}"])) < 1e-4
        assert np.median(compute_token_errors(actual, unrounded[f"layer_{layer}"])) > 1e-3


def test_both_config_formats_describe_the_same_layers(oracle_export, tmp_path):
    _, source, _ = oracle_export
    TransformersLayer(source, 0).config.save_pretrained(tmp_path)
    assert "layer_types" in (tmp_path / "config.json").read_text()
    assert list(map(dataclasses.asdict, open_source(tmp_path).layers)) == list(map(dataclasses.asdict, source.layers))

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from csaport.export import export
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import InputError, Session
from csaport.runtime.backends.cpu.backend import CpuBackend
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.steps.graph_selector import GraphSelector

from ..helpers import (
    LAYER_KINDS,
    assert_close,
    assert_same_state,
    copy_directory,
    run_in_chunks,
    sample_chunk_sizes,
    sample_normal,
)

X = sample_normal(1, 600, 128)


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize("options", [{}, {"form": "mask"}, {"tune": "gpu", "chunk_size": 7}], ids=str)
def test_outputs_are_independent_of_chunking_and_attention_form(create_export, layer, options):
    expected, session = Session(create_export(), layer).run(X), Session(create_export(**options), layer)
    for seed in range(2):
        session.reset()
        assert_close(run_in_chunks(session, sample_chunk_sizes(np.random.default_rng(seed), 600), x=X), expected)
    assert session.positions == [session.max_context] == [600]


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize("split_index", [1, 3, 4, 130, 255])
def test_a_future_token_changes_no_earlier_output(create_export, layer, split_index):
    modified_input = X[:, :300].copy()
    modified_input[:, split_index:] *= -50
    expected, actual = (Session(create_export(), layer).run(x) for x in (X[:, :300], modified_input))
    np.testing.assert_array_equal(expected[:, :split_index], actual[:, :split_index])
    assert not np.allclose(expected[:, split_index], actual[:, split_index])


def test_top_k_above_the_entry_count_needs_no_indexer(create_export):
    assert_close(Session(create_export(max_context=3), 1).run(X[:, :3]), Session(create_export(), 1).run(X[:, :3]))


@pytest.mark.parametrize("layer", LAYER_KINDS)
def test_rows_advance_and_reset_independently(create_export, layer):
    rng, session = np.random.default_rng(layer), Session(create_export(batch_size=3), layer)
    unbatched_sessions = [Session(create_export(), layer) for _ in range(3)]
    for step in range(30):
        token_count = rng.choice([1, 2, 9, 140])
        lengths = np.minimum(rng.integers(0, token_count + 1, 3), 600 - np.array(session.positions))
        x = sample_normal(3, token_count, 128, seed=step)
        x[np.arange(token_count) >= lengths[:, None]] = np.nan
        y = session.run(x, lengths=lengths)
        for row, length in enumerate(lengths):
            assert not y[row, length:].any()
            if length:
                assert_close(y[row, :length], unbatched_sessions[row].run(x[row : row + 1, :length])[0])
        if step % 7 == 6:
            session.reset(row=step % 3)
            unbatched_sessions[step % 3].reset()
    assert session.positions == [unbatched.positions[0] for unbatched in unbatched_sessions]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X}, "capacity of 600"),
        ({"x": X[0, :5]}, r"shape \[5, 128\], expected \[1, tokens, 128\]"),
        ({"x": X[:, :5, :7]}, "shape"),
        ({"x": np.concatenate([X[:, :200], np.full((1, 1, 128), np.inf)], 1)}, "not finite.*token 200"),
        ({"x": np.full((1, 1, 128), 1e300)}, "not finite"),
        ({"x": X[:, :5].astype(complex)}, "complex"),
        ({"x": [[1, 2], [3]]}, "not an array"),
        ({"x": X[:, :5], "lengths": [6]}, "lengths"),
        ({"x": X[:, :5], "lengths": [-1]}, "lengths"),
        ({"x": X[:, :5], "lengths": [1.5]}, "lengths"),
        ({"x": X[:, :5], "lengths": [1, 1]}, "lengths"),
        ({"x": X[:, :5], "latent": X}, "takes hidden_states"),
        (
            {"x": np.concatenate([X[:, :200], np.full((1, 9, 128), 3e38)], 1)},
            "overflows float32 before or in layer 1, at positions 198 to",
        ),
    ],
)
def test_a_rejected_call_leaves_the_state_unchanged(create_export, arguments, message):
    session = Session(create_export(), 1)
    session.run(X[:, :70])
    initial_state = session.snapshot()
    with pytest.raises(InputError, match=message):
        session.run(**arguments)
    assert_same_state(session.snapshot(), initial_state)
    assert_close(session.run(X[:, 70:75]), Session(create_export(), 1).run(X[:, :75])[:, 70:])


def test_results_do_not_alias_internal_buffers_and_inputs_are_not_modified(create_export):
    session, x = Session(create_export(), 1), X[:, :1].copy()
    output = session.run(x)
    output_copy = output.copy()
    session.run(X[:, 1:2])
    session.positions.clear()
    np.testing.assert_array_equal(output, output_copy)
    np.testing.assert_array_equal(x, X[:, :1])
    assert session.run(X[:, :0]).shape == (1, 0, 128) and session.positions == [2]


def test_strided_and_float64_inputs_are_converted_correctly(create_export):
    expected = Session(create_export(), 0).run(X[:, :128])
    for x in (np.asfortranarray(X[:, :128]), X[:, :128].astype(">f8"), X[:, :128].tolist()):
        np.testing.assert_array_equal(Session(create_export(), 0).run(x), expected)


def test_two_sessions_on_two_threads_are_independent(create_export):
    def run_session(seed):
        return run_in_chunks(
            Session(create_export(), 1, threads=1), [100, *[1] * 200], x=sample_normal(1, 300, 128, seed=seed)
        )

    expected = [run_session(0), run_session(1)]
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(run_session, [0, 1])), expected)


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}], ids=str)
@pytest.mark.parametrize("copy_function", [shutil.copy, os.link, os.symlink])
def test_a_moved_or_linked_export_runs_and_a_session_outlives_its_directory(
    create_export, tmp_path, options, copy_function
):
    export_directory = shutil.copytree(
        copy_directory(create_export(**options), tmp_path), tmp_path / "déplacé ici", copy_function=copy_function
    )
    session = Session(export_directory, 1)
    shutil.rmtree(tmp_path)
    np.testing.assert_array_equal(session.run(X), Session(create_export(**options), 1).run(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "choose one with layer="),
        ({"layer": 7}, "no layer 7"),
        ({"layer": 1, "shard": 1}, "no shard 1"),
        ({"layer": 1, "threads": 0}, "threads"),
    ],
)
def test_invalid_session_options_are_reported(create_export, options, message):
    with pytest.raises(InputError, match=message):
        Session(create_export(), **options)


def test_the_runtime_imports_neither_torch_nor_the_other_packages(create_export):
    script = (
        "import sys, numpy\n"
        "sys.modules.update(dict.fromkeys(['torch', 'csaport.graphs', 'csaport.export', 'tensorrt_rtx', 'cuda']))\n"
        "from csaport.runtime import Session\n"
        "print([Session(path, 1).run(numpy.ones((1, 9, 128))).shape for path in sys.argv[1:]])"
    )
    stdout = subprocess.check_output(
        [sys.executable, "-c", script, create_export(), create_export(dtype="bf16")], text=True
    )
    assert stdout.strip() == "[(1, 9, 128), (1, 9, 128)]"


@pytest.fixture(scope="module")
def long_context_export(tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("roomy") / "out"
    export("preset:tiny", export_directory, layers=1, max_context=2**20, verify=False)
    return export_directory


@pytest.mark.slow
def test_graph_selection_depends_on_context_length_and_token_count(long_context_export):
    selector = GraphSelector(Manifest.load(long_context_export).layers[0].graphs)
    assert selector.select_graph([(4096, 128)]).context < 8192
    assert selector.select_graph([(4096, 1)]).context < 16384
    assert selector.select_graph([(2**20 - 1, 1)]).context == 2**20
    assert [selector.select_graph([(4096, tokens)]).tokens for tokens in (1, 2, 7, 130)] == [1, 2, 8, 128]
    assert selector.select_graph([(2**19, 0), (10, 1)]).context < 8192  # an idle row is ignored


@pytest.mark.slow
def test_outputs_are_unchanged_across_context_bucket_boundaries(long_context_export, create_export):
    x = sample_normal(1, 2400, 128)
    expected = Session(create_export(max_context=2400, tune="gpu", layers=1)).run(x)
    assert_close(run_in_chunks(Session(long_context_export), [60, *[1] * 20, 1060, *[1] * 20, 1240], x=x), expected)


@pytest.mark.slow
def test_the_graph_load_count_is_bounded_as_the_context_changes(long_context_export, monkeypatch):
    loaded_contexts, original_load = [], CpuBackend._select_graphs
    monkeypatch.setattr(
        CpuBackend,
        "_select_graphs",
        lambda *arguments: loaded_contexts.append(arguments[-1]) or original_load(*arguments),
    )
    session, manifest = Session(long_context_export, threads=2), Manifest.load(long_context_export)
    for position in [*range(10, 60000, 1500)] * 2:
        session.restore(create_random_snapshot(manifest, manifest.layers, position))
        run_in_chunks(session, [1, 7, 130], x=X)
    assert 2 <= len(loaded_contexts) <= 4 and loaded_contexts == sorted(loaded_contexts)

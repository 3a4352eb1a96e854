"""The attention core, as an exported graph in stock ONNX Runtime and as a PyTorch function, in both attention forms."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from csaport.export import VerificationError, export, verify
from csaport.graphs import csa_attention, hca_attention
from csaport.runtime import InputError, Session

from ..helpers import (
    CORE,
    copy_directory,
    create_stock_session,
    edit_graphs,
    run_failing_command,
    sample_normal,
    write_checkpoint,
)


def create_inputs(raw_length=8, compressed_length=64, batch_size=2):
    shapes = {
        "q": (4, 32),
        "raw_k": (raw_length, 4, 32),
        "raw_v": (raw_length, 4, 16),
        "compressed_k": (compressed_length, 4, 32),
    }
    shapes |= {
        "compressed_v": (compressed_length, 4, 16),
        "indexer_q": (4, 16),
        "indexer_keys": (compressed_length, 16),
        "indexer_weights": (4,),
    }
    x = {name: sample_normal(batch_size, *shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return x | {
        "raw_length": np.full(batch_size, raw_length),
        "compressed_length": np.full(batch_size, compressed_length),
    }


def drop_indexer_inputs(x):
    return {name: array for name, array in x.items() if not name.startswith("indexer")}


@pytest.fixture(params=itertools.product(["graph", "function"], ["gather", "mask"]), ids="-".join)
def run_core(request, tmp_path):
    """Return a function that runs CSA, or HCA if `top_k` is None."""
    (implementation, form), counter = request.param, itertools.count()

    def run_attention(x, top_k=None):
        x = x if top_k else drop_indexer_inputs(x)
        if implementation == "function":
            tensors = {name: torch.from_numpy(array) for name, array in x.items()}
            return (
                csa_attention(**tensors, top_k=top_k, form=form) if top_k else hca_attention(**tensors, form=form)
            ).numpy()
        config = CORE | {"model_type": "csa_core" if top_k else "hca_core", "top_k": top_k}
        config |= {"n_raw": x["raw_k"].shape[1], "n_compressed": x["compressed_k"].shape[1]}
        export_directory = tmp_path / f"out-{next(counter)}"
        export(write_checkpoint(tmp_path / "config", config), export_directory, form=form, batch_size=len(x["q"]))
        return create_stock_session(export_directory / "model.onnx").run(["output"], x)[0]

    return run_attention


def compute_dense_attention(x, raw_indices, compressed_indices, batch_index):
    k, v = (
        torch.from_numpy(
            np.concatenate(
                [x[f"raw_{part}"][batch_index, raw_indices], x[f"compressed_{part}"][batch_index, compressed_indices]]
            )
        ).transpose(0, 1)
        for part in "kv"
    )
    return F.scaled_dot_product_attention(torch.from_numpy(x["q"][batch_index, :, None]), k, v)[:, 0].numpy()


def create_equal_key_inputs(raw_values, compressed_values):
    x = create_inputs(len(raw_values), len(compressed_values), batch_size=1)
    x["raw_k"][:], x["compressed_k"][:] = 1, 1
    x["raw_v"][:], x["compressed_v"][:] = np.reshape(raw_values, (-1, 1, 1)), np.reshape(compressed_values, (-1, 1, 1))
    return x


def test_output_matches_known_values(run_core):
    np.testing.assert_allclose(run_core(create_equal_key_inputs([5], [999])), 502, rtol=1e-5)
    x = create_equal_key_inputs([5], [7, 99999])
    x["indexer_q"][:], x["indexer_weights"][:], x["indexer_keys"][0] = 1, 1, [[1], [0.5]]
    np.testing.assert_allclose(run_core(x, top_k=1), 6, rtol=1e-5)
    x["indexer_weights"][:] = -1  # negative scores are ranked too, with no threshold
    np.testing.assert_allclose(run_core(x, top_k=1), 50002, rtol=1e-5)


def test_hca_and_csa_with_full_top_k_equal_dense_attention(run_core):
    x = create_inputs()
    expected = [compute_dense_attention(x, slice(None), slice(None), batch_index) for batch_index in range(2)]
    for top_k in (None, 64, 500):
        np.testing.assert_allclose(run_core(x, top_k), expected, atol=1e-5)


def test_only_selected_valid_entries_affect_the_output(run_core):
    x, expected = create_inputs() | {"raw_length": np.array([3, 8]), "compressed_length": np.array([50, 5])}, []
    for batch_index, (raw_length, compressed_length) in enumerate(
        zip(x["raw_length"], x["compressed_length"], strict=True)
    ):
        scores = x["indexer_weights"][batch_index] @ np.maximum(
            x["indexer_q"][batch_index] @ x["indexer_keys"][batch_index, :compressed_length].T, 0
        )
        top_indices = np.argsort(-scores, kind="stable")[:8]
        expected.append(compute_dense_attention(x, slice(raw_length), top_indices, batch_index))
        x["indexer_keys"][batch_index, compressed_length:] = np.nan
        for part in "kv":
            x[f"raw_{part}"][batch_index, raw_length:] = x[f"compressed_{part}"][
                batch_index, np.setdiff1d(range(64), top_indices)
            ] = np.nan
    np.testing.assert_allclose(run_core(x, top_k=8), expected, atol=1e-5)


def test_top_k_ties_select_the_lower_index(run_core):
    x = create_inputs()
    x["indexer_weights"][:] = 0
    np.testing.assert_allclose(run_core(x, top_k=8)[1], compute_dense_attention(x, slice(None), slice(8), 1), atol=1e-5)


@pytest.mark.parametrize("top_k", [None, 8])
def test_empty_compressed_cache_and_fully_masked_sequence(run_core, top_k):
    for x in (create_inputs(), create_inputs(compressed_length=0)):
        x |= {"raw_length": np.array([8, 0]), "compressed_length": np.array([0, 0])}
        for name in ("compressed_k", "compressed_v", "indexer_keys"):
            x[name][:] = np.nan
        x["raw_k"][1] = x["raw_v"][1] = np.inf
        output = run_core(x, top_k)
        np.testing.assert_allclose(output[0], compute_dense_attention(x, slice(None), slice(0), 0), atol=1e-5)
        assert not output[1].any()


@pytest.mark.parametrize("form", ["gather", "mask"])
def test_a_sink_is_a_logit_with_no_value(form):
    x = {
        name: torch.from_numpy(array)
        for name, array in create_equal_key_inputs([6], [6]).items()
        if "length" not in name
    }
    x["q"][:] = 0
    sinks, expected = torch.tensor([1.0, 2, 4, 0]).log(), torch.tensor([4.0, 3, 2, 6])
    torch.testing.assert_close(hca_attention(**drop_indexer_inputs(x), sinks=sinks, form=form)[0, :, 0], expected)
    torch.testing.assert_close(csa_attention(**x, top_k=1, sinks=sinks, form=form)[0, :, 0], expected)


def test_shape_error_names_the_input_and_its_shape():
    x = {name: torch.from_numpy(array) for name, array in drop_indexer_inputs(create_inputs()).items()}
    with pytest.raises(ValueError, match=r"compressed_k \[2, 4, 64, 32\]"):
        hca_attention(**x | {"compressed_k": x["compressed_k"].transpose(1, 2)})


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3), ("bf16", 2e-2)])
def test_a_session_runs_the_core(create_export, dtype, tolerance):
    session = Session(create_export("hca_core", dtype=dtype, batch_size=2, tune="gpu"))
    x = drop_indexer_inputs(create_inputs())
    np.testing.assert_allclose(
        session.run(**x)[0], compute_dense_attention(x, slice(None), slice(None), 0), atol=tolerance
    )
    with pytest.raises(InputError, match="raw_k has shape"):
        session.run(**x | {"raw_k": x["raw_v"]})


@pytest.mark.parametrize(
    ("operator", "replacement", "stage"), [("Relu", "Abs", "selection"), ("Softmax", "Hardmax", "output")]
)
def test_verification_detects_injected_faults(create_export, tmp_path, operator, replacement, stage):
    def replace_operator(graph):
        next(node for node in graph.node if node.op_type == operator).op_type = replacement

    export_directory = copy_directory(create_export("csa_core"), tmp_path)
    edit_graphs(export_directory, replace_operator)
    with pytest.raises(VerificationError, match=f"stage '{stage}'"):
        verify(export_directory)


def test_invalid_core_config_and_option_are_rejected(tmp_path, capsys):
    directory = write_checkpoint(tmp_path / "config", CORE | {"top_k": None})
    assert "top_k is missing" in run_failing_command(capsys, "export", directory, tmp_path / "out")
    assert "--weights does not apply" in run_failing_command(
        capsys, "export", "preset:core", tmp_path / "out", "--weights", "int8"
    )

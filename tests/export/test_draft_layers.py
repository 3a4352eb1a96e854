"""Exporting and verifying a checkpoint's draft layers, and the state that they add."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from csaport.export import VerificationError, export, verify
from csaport.export.linking import draft_program
from csaport.graphs.decoder.draft import DraftAttention
from csaport.runtime import Engine, InputError, Model
from csaport.runtime.decoder.draft_layers import DraftLayers
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.state.store import StateStore

from ..helpers import (
    DRAFT_FIELDS,
    DRAFTING_OPTIONS,
    DRAFTING_V4,
    DRAFTING_V41,
    assert_close,
    copy_directory,
    create_v41_config,
    replace_in_method,
    sample_token_ids,
    write_published_checkpoint,
)

ONE_LAYER = {"num_hidden_layers": 1, "compress_ratios": [0], "dspark_target_layer_ids": [0]}
ONE_LAYER |= {"num_nextn_predict_layers": 1}
SMALL_OPTIONS = DRAFTING_OPTIONS | {"chunk_size": 1, "max_context": 16}


@pytest.fixture(scope="module")
def small_source(tmp_path_factory):
    return write_published_checkpoint(tmp_path_factory.mktemp("source"), DRAFTING_V4 | ONE_LAYER)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (DRAFTING_V4 | ONE_LAYER, {"tune": "cpu", "weights": "int8", "qmoe": True, "rounding": "deepseek"}),
        (create_v41_config(DRAFTING_V41), {"provider": "cuda", "batch_size": 2, "rounding": "deepseek"}),
    ],
    ids=["v4", "v41"],
)
def test_an_export_passes_verification(tmp_path, config, options):
    source = write_published_checkpoint(tmp_path / "source", config)
    report = export(
        source, tmp_path / "out", **DRAFTING_OPTIONS | {"chunk_size": 4, "verify": True} | options
    ).verification
    assert report["passed"] and {"draft_attention", "draft_markov"} < {layer["kind"] for layer in report["layers"]}


def make_blocks_causal(patch):
    mask = "is_visible[:, None, None] & (torch.arange(window_size + block_size) < window_size + 1)"
    replace_in_method(patch, DraftAttention, "forward", "is_visible[:, None, None]", mask)


def tap_another_layer(patch):
    replace_in_method(patch, draft_program, "record_draft_programs", "tap_inputs[layer]", "tap_inputs[layer - 1]")
    patch.setattr("csaport.export.pipeline.record_draft_programs", draft_program.record_draft_programs)


def omit_the_markov_term(patch):
    replace_in_method(patch, DraftLayers, "propose_blocks", "+= bias[0]", "+= 0")


def skip_the_window_update(patch):
    replace_in_method(patch, StateStore, "append_recurrent_rows", "self.defer_state_update", "slice")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant_fault", "message"),
    [
        (make_blocks_causal, "draft_attention"),
        (tap_another_layer, "the whole model"),
        (omit_the_markov_term, "draft logits"),
        (skip_the_window_update, "draft window"),
    ],
)
def test_verification_detects_a_fault(small_source, tmp_path, monkeypatch, plant_fault, message):
    plant_fault(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        export(small_source, tmp_path / "out", **SMALL_OPTIONS | {"verify": True})


def test_a_state_moves_between_exports_with_and_without_draft_layers(small_source, tmp_path):
    for draft in ("dspark", "none"):
        export(small_source, tmp_path / draft, draft=draft, **SMALL_OPTIONS)
    drafting, plain = Model(tmp_path / "dspark"), Model(tmp_path / "none")
    assert_close(drafting.run([[5, 6]]), plain.run([[5, 6]]))
    for source, target in ((drafting, plain), (plain, drafting)):
        source.save_state(tmp_path / "state")
        target.reset()
        target.load_state(tmp_path / "state")
    assert drafting.generate([[]], 8, draft="dspark") == plain.generate([[]], 8)
    assert verify(tmp_path / "dspark")["passed"]
    with pytest.raises(InputError, match="this export has none"):
        Engine(tmp_path / "none", draft="dspark")


def test_incomplete_draft_layers_are_omitted_unless_they_are_required(small_source, tmp_path, caplog):
    source = copy_directory(small_source, tmp_path)
    tensors = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"mtp.0.attn.wq_b.weight": torch.ones(3)}, source / "model.safetensors")
    with pytest.raises(InputError, match=r"mtp\.0\.attn\.wq_b\.weight"):
        export(source, tmp_path / "out", draft="dspark", **SMALL_OPTIONS)
    assert export(source, tmp_path / "out", **SMALL_OPTIONS).draft is None and "no draft layers" in caplog.text
    config = {name: value for name, value in (DRAFTING_V4 | ONE_LAYER).items() if name not in DRAFT_FIELDS}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="has no DSpark draft layers"):
        export(source, tmp_path / "other", draft="dspark", **SMALL_OPTIONS)


def test_the_prefill_shortcut_leaves_the_same_proposal(drafting_v41_export, monkeypatch):
    """The last tap is the input of the last layer, so the draft's window needs no more tokens than the logits do."""
    monkeypatch.setattr("csaport.runtime.decoder.executor.PASS_TOKENS", 16)
    model, token_ids, logits = Model(drafting_v41_export), sample_token_ids(1, 47), []
    assert model._executor.suffix_length == 15
    for all_logits in (True, False):
        model.reset()
        model.run(token_ids, all_logits=all_logits)
        logits.append(model._executor.propose_blocks([0], [9]).logits)
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_a_draft_program_that_does_not_fit_its_stages_is_refused(drafting_v41_export, tmp_path):
    manifest = Manifest.load(directory := copy_directory(drafting_v41_export, tmp_path))
    manifest.draft.context_program.pop()
    manifest.save(directory)
    with pytest.raises(InputError, match="corrupt: its draft does not compute the keys"):
        Model(directory)

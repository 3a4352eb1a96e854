"""The whole V4.1 decoder against an independent implementation's outputs, and against the published constants."""

import numpy as np
import pytest
import torch

from csaport.export import export, load_model, ngram_files
from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.families import PRESETS
from csaport.export.families.v4 import decoder_tensors
from csaport.export.families.v41.engram import read_ngram_spec
from csaport.export.options import create_block_settings, resolve_options
from csaport.export.reference.draft_order import compute_block_logits, compute_context_keys, take_window
from csaport.export.source import open_source
from csaport.export.verification.checkpoint_evaluator import CheckpointEvaluator
from csaport.runtime import Model

from ..export.test_model_onnx import ModelLoop, compare_with_model
from ..export.test_v41_model import GRAPH_FAULTS
from ..helpers import require_reference_case, sample_chunk_sizes


@pytest.fixture(scope="module")
def case():
    return require_reference_case("v41-model")


@pytest.mark.slow
def test_logits_and_greedy_tokens_match_for_any_split_and_in_model_onnx(case, tmp_path):
    expected = np.load(case / "expected.npz")
    export(case / "checkpoint", tmp_path, whole_model=True, rounding="none", max_context=256, verify=False)
    model, token_ids = Model(tmp_path), expected["token_ids"]
    for seed in range(2):
        model.reset()
        chunks = np.split(token_ids, np.cumsum(sample_chunk_sizes(np.random.default_rng(seed), token_ids.shape[1])), 1)
        logits = np.concatenate([model.run(chunk, all_logits=True) for chunk in chunks], 1)
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
        proposal = model._executor.propose_blocks([0], expected["greedy"][:, 0])
        np.testing.assert_allclose(proposal.logits, expected["draft_logits"], atol=1e-4, rtol=0)
        assert proposal.token_ids.tolist() == expected["draft_tokens"].tolist()
    assert model.generate([[]], 24, stop_at_eos=False, draft="dspark") == expected["greedy"].tolist()
    assert compare_with_model(ModelLoop(tmp_path, 3), Model(tmp_path, batch_size=3)).max() < 1e-4


@pytest.mark.parametrize(("rounding", "file_name"), [("none", "expected.npz"), ("deepseek", "expected-rounded.npz")])
def test_the_float64_reference_matches(case, rounding, file_name):
    expected, source = np.load(case / file_name), open_source(case / "checkpoint")
    source.enable_whole_model()
    assert ngram_files.read_token_map(source).tolist() == expected["token_map"].tolist()
    source.enable_draft(options := resolve_options(source, {"rounding": rounding}))
    evaluator = CheckpointEvaluator(source, create_block_settings(options, 0), list(expected["token_ids"]))
    logits = evaluator.run_stage("head", len(source.layers) - 1, evaluator.evaluate_layers())["output"]
    np.testing.assert_allclose(logits, expected["logits"][0], atol=2e-5, rtol=0)
    keys, draft = compute_context_keys(evaluator, source.draft, np.arange(len(logits))), source.draft
    windows, first_id = {layer: take_window(draft, x)[None] for layer, x in keys.items()}, expected["greedy"][:, 0]
    draft_logits = compute_block_logits(evaluator, draft, windows, np.array([len(logits)]), first_id)
    previous_ids = np.concatenate([first_id, expected["draft_tokens"][0, :-1]])
    draft_logits += evaluator.run_stage("draft_markov", draft.layers[-1], {"token_ids": previous_ids})["output"]
    np.testing.assert_allclose(draft_logits, expected["draft_logits"], atol=2e-5, rtol=0)


def read_image_bias(patch):
    get_keys = decoder_tensors.get_checkpoint_keys
    patch.setattr(
        decoder_tensors, "get_checkpoint_keys", lambda *x: [k + "_vl" * k.endswith("gate.bias") for k in get_keys(*x)]
    )
    patch.setattr("csaport.export.source.DirectorySource.validate_layers", lambda *_: None)


def omit_token_map(patch):
    patch.setattr("csaport.export.modules.read_token_map", lambda source: np.arange(source.decoder.vocab_size))


def use_another_pad_key(patch):
    """This tokenizer maps its pad token to itself, so the fault of not mapping it is planted as another key."""
    patch.setattr("csaport.export.families.v41.engram.NgramSpec.pad_id", 5)


@pytest.mark.parametrize("plant_fault", [None, *GRAPH_FAULTS, read_image_bias, omit_token_map, use_another_pad_key])
def test_the_module_matches_and_each_fault_changes_its_logits(case, monkeypatch, plant_fault):
    if plant_fault:
        plant_fault(monkeypatch)
    expected, module = np.load(case / "expected.npz"), load_model(case / "checkpoint", rounding="none", max_context=256)
    logits = module(torch.from_numpy(expected["token_ids"][:, :40]), torch.tensor([0]), torch.tensor([40])).numpy()
    error = np.abs(logits - expected["logits"][:, :40]).max()
    assert error > 0.5 if plant_fault else error < 1e-4


def test_the_hash_constants_are_those_that_other_engines_use_for_flash():
    fields = {"engram_layer_ids": [1, 14], "engram_num_embeddings": [384006168, 384016682]}
    fields |= {"engram_vocab_size": 16000000, "engram_compressed_vocab_size": 99092}
    first, second = read_ngram_spec(ConfigFields(PRESETS["v41-flash"]["text_config"] | fields), 40, 129280).tables
    assert first.multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert second.multipliers == (67716810739261, 51510806800915, 30921347202721, 82619226485591)
    assert [(x.moduli[0], x.moduli[-1], sum(x.moduli)) for x in (first, second)] == [
        (16000057, 16000463, 384006168),
        (16000477, 16000889, 384016682),
    ]

"""The whole decoder against transformers."""

import numpy as np
import pytest
import torch
from transformers import DeepseekV4ForCausalLM

from benchmarks.transformers_layer import create_transformers_config
from csaport.export import export
from csaport.runtime import Model

from ..helpers import TINY, assert_close, require_reference_case, sample_chunk_sizes, sample_token_ids, write_checkpoint

EXPORT_OPTIONS = {"whole_model": True, "verify": False, "max_context": 400}


@pytest.mark.parametrize("options", [{}, {"tune": "gpu", "opset": 18}], ids=str)
def test_the_published_layout_gives_the_same_logits_and_greedy_tokens(tmp_path, options):
    case = require_reference_case("v4-model")
    expected = np.load(case / "expected.npz")
    export(case / "checkpoint", tmp_path / "out", **EXPORT_OPTIONS, **options)
    model = Model(tmp_path / "out")
    np.testing.assert_allclose(model.run(expected["token_ids"], all_logits=True), expected["logits"], atol=1e-4, rtol=0)
    model.reset()
    assert model.generate(expected["token_ids"], max_new_tokens=24) == expected["greedy"].tolist()


def create_random_model(seed):
    rng = np.random.default_rng(seed)
    config = TINY | {
        "index_n_heads": 32,
        "hc_mult": int(rng.choice([2, 3, 4])),
        "hc_sinkhorn_iters": int(rng.choice([1, 3, 20])),
        "num_hash_layers": int(rng.integers(4)),
        "n_routed_experts": int(rng.integers(4, 9)),
        "num_experts_per_tok": int(rng.integers(1, 4)),
        "moe_intermediate_size": int(rng.choice([24, 64])),
        "swiglu_limit": float(rng.choice([0.5, 10])),
        "routed_scaling_factor": float(rng.uniform(1, 3)),
        "tie_word_embeddings": seed == 2,
        "initializer_range": 0.1,
    }
    torch.manual_seed(seed)
    model = DeepseekV4ForCausalLM(create_transformers_config(config)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # some rows contain a duplicate expert index
            tensor.copy_(torch.randint(config["n_routed_experts"], tensor.shape))
        elif tensor.dim() == 1:
            tensor.add_(0.3 * torch.randn_like(tensor))
    return model


@pytest.mark.parametrize("seed", range(3))
def test_random_configs_and_splits_match_in_both_naming_schemes(tmp_path, seed):
    oracle, ids = create_random_model(seed), sample_token_ids(1, 200, seed=seed)
    if seed % 2:  # with transformers' tensor names and stacked experts
        write_checkpoint(tmp_path / "model", oracle.config.to_dict(), oracle.state_dict())
    else:
        oracle.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "out", **EXPORT_OPTIONS, tune="gpu")
    with torch.no_grad():
        expected = oracle(torch.from_numpy(ids)).logits.numpy()
    model, chunks = (
        Model(tmp_path / "out"),
        np.split(ids, np.cumsum(sample_chunk_sizes(np.random.default_rng(seed), 200)), 1),
    )
    assert_close(np.concatenate([model.run(chunk, all_logits=True) for chunk in chunks], 1), expected, 1e-4)

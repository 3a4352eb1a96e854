"""Every RoPE config variant is either rejected or parsed as transformers parses it."""

import copy

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RotaryEmbedding

from benchmarks.transformers_layer import create_transformers_config
from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.families.v4.config import read_v4_layer_configs
from csaport.graphs.parts.rope import compute_rope_frequencies

from ..helpers import TINY

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
NESTED = {
    "main": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.2},
    "compress": YARN | {"rope_theta": 16e4, "partial_rotary_factor": 0.2, "attention_factor": 1.0},
}
CONFIG_WITHOUT_SCALING = {name: value for name, value in TINY.items() if name != "rope_scaling"}
MUTATIONS = {
    "rope_theta": [5e4, 1e4, 16e4],
    "compress_rope_theta": [4e4],
    "partial_rotary_factor": [0.2, 0.4, 0.199],
    "qk_rope_head_dim": [32],
    "attention_factor": [None, 1.0, 1.2],
    "mscale": [0.7],
    "mscale_all_dim": [1.0],
    "original_max_position_embeddings": [4096],
    "factor": [4.0],
    "beta_fast": [8.0],
    "truncate": [False],
    "type": ["yarn", "default"],
    "rope_type": ["yarn", "default"],
}


def create_random_config(rng):
    rope = copy.deepcopy([YARN, NESTED][rng.integers(2)])
    config = CONFIG_WITHOUT_SCALING | {["rope_scaling", "rope_parameters"][rng.integers(2)]: rope}
    sections = [config, rope, *(part for part in rope.values() if isinstance(part, dict))]
    for _ in range(rng.integers(1, 4)):
        section, name = sections[rng.integers(len(sections))], rng.choice(list(MUTATIONS)).item()
        if name in section and rng.random() < 0.7:
            del section[name]
        else:
            section[name] = MUTATIONS[name][rng.integers(len(MUTATIONS[name]))]
    return config


def test_accepted_configs_match_transformers_frequencies():
    accepted_count = 0
    for seed in range(1500):
        config = create_random_config(np.random.default_rng(seed))
        try:
            window, csa, _ = read_v4_layer_configs(ConfigFields(config))
        except ValueError:
            continue
        accepted_count += 1
        rotary = DeepseekV4RotaryEmbedding(create_transformers_config(config))
        for label, layer_config in (("main", window), ("compress", csa)):
            expected = compute_rope_frequencies(
                layer_config.qk_rope_head_dim, layer_config.rope_theta, layer_config.yarn
            )
            torch.testing.assert_close(
                getattr(rotary, f"{label}_inv_freq"), expected, rtol=1e-6, atol=0, msg=str(config)
            )
            assert getattr(rotary, f"{label}_attention_scaling") == 1, config
    assert accepted_count > 200


@pytest.mark.parametrize("name", ["attention_factor", "rope_theta", "partial_rotary_factor"])
def test_missing_field_with_a_different_transformers_default_is_rejected(name):
    compress = {key: value for key, value in NESTED["compress"].items() if key != name}
    with pytest.raises(ValueError, match=f"rope_parameters.compress.{name} is missing"):
        read_v4_layer_configs(
            ConfigFields(CONFIG_WITHOUT_SCALING | {"rope_parameters": NESTED | {"compress": compress}})
        )


def test_yarn_on_window_layers_is_rejected():
    main = NESTED["compress"] | {"rope_theta": 1e4}
    with pytest.raises(ValueError, match="window layers have no scaling"):
        read_v4_layer_configs(ConfigFields(CONFIG_WITHOUT_SCALING | {"rope_parameters": NESTED | {"main": main}}))

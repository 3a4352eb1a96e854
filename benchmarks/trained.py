"""V4 layers built from slices of a trained model's matrices, with that model's hidden states as inputs.

No DeepSeek weights are used. Unlike random weights, these have non-uniform matrices and outlier channels.
"""

import json
from pydoc_data.topics import topics

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from csaport.export.checkpoints.config_fields import ConfigFields
from csaport.export.families import PRESETS, get_family

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Pythia": "EleutherAI/pythia-160m",
}
TOKEN_COUNT = 1024
SIZES = {
    "num_hidden_layers": 1,
    "compress_ratios": [4],
    "num_attention_heads": 16,
    "head_dim": 128,
    "q_lora_rank": 256,
    "o_groups": 4,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_topk": 64,
}


@torch.no_grad()
def generate_trained_layers(model_id, directory):
    """Yield a one-layer CSA checkpoint and hidden states [1, tokens, hidden] for an early, middle and late block."""
    model = AutoModel.from_pretrained(model_id, dtype=torch.float32)
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    matrices = [[m for m in block.modules() if isinstance(m, torch.nn.Linear | Conv1D)] for block in blocks]
    hidden_states = {}
    for index, modules in enumerate(matrices):  # a block's first matrix takes the normalized hidden states
        modules[0].register_forward_pre_hook(lambda _, inputs, index=index: hidden_states.update({index: inputs[0]}))
    text = topics["execmodel"] + topics["objects"]  # from Python's own manual
    model(
        AutoTokenizer.from_pretrained(model_id)(
            text, return_tensors="pt", max_length=TOKEN_COUNT, truncation=True
        ).input_ids
    )
    for index in (1, len(blocks) // 2, len(blocks) - 2):
        modules = [module for block in matrices[index:] + matrices[:index] for module in block]
        yield (
            _write_checkpoint(directory / str(index), modules, hidden_states[index].shape[-1]),
            hidden_states[index].numpy(),
        )


def _write_checkpoint(directory, modules, hidden_size):
    """Write a checkpoint whose matrices are consecutive rows of the weights of `modules`, cropped to each width.

    Matrices whose input is the hidden states are filled first.
    """
    config = PRESETS["flash"] | SIZES | {"hidden_size": hidden_size}
    family = get_family("deepseek_v4")
    rng = np.random.default_rng(0)
    (layer,) = family.read_layer_configs(ConfigFields(config))
    weights = (module.weight.T if isinstance(module, Conv1D) else module.weight for module in modules)
    rows, tensors = torch.cat([weight for weight in weights if weight.shape[1] == hidden_size]), {}
    for name, shape in sorted(layer.get_tensor_shapes().items(), key=lambda item: item[1][-1] != hidden_size):
        if len(shape) == 2 and name.endswith(".weight"):
            tensor, rows = rows[: shape[0], : shape[1]].clone(), rows[shape[0] :]
        else:
            tensor = torch.from_numpy(family.generate_tensor(layer, name, rng))
        tensors[f"layers.0.attn.{name}"] = tensor.contiguous()
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors")
    return directory

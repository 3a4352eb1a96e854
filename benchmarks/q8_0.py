"""Simulate llama.cpp's Q8_0 on a V4 layer: all weight matrices and matmul inputs are quantized in blocks of 32."""

import torch

from csaport.graphs import Settings, V4Attention
from csaport.graphs.parts.layers import Linear

from .common import CHUNK_SIZE

BLOCK_SIZE = 32


def fake_quantize_q8_0(values):
    blocks = values.reshape(-1, BLOCK_SIZE)
    scale = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scale).nan_to_num().round() * scale.half()).reshape(values.shape)


@torch.no_grad()
def simulate_q8_0(source, layer, x):
    """Return the output for `x` [1, tokens, hidden]. Caches and attention stay in float32, which favours Q8_0."""
    block = V4Attention(source.layers[layer], Settings(max_context=x.shape[1])).load(
        source.get_layer_weights(layer).read
    )
    for module in block.modules():
        if isinstance(module, Linear):
            module.weight = fake_quantize_q8_0(module.weight)
            module.register_forward_pre_hook(lambda _, inputs: fake_quantize_q8_0(inputs[0]))
    state, position, outputs = block.empty_state(), 0, []
    for chunk in torch.from_numpy(x).split(CHUNK_SIZE, 1):
        length = chunk.shape[1]
        results = block(chunk, torch.tensor([position]), torch.tensor([length]), position + length, **state)
        state, position = {name: results[f"next_{name}"] for name in state}, position + length
        outputs.append(results["output"])
    return torch.cat(outputs, 1).numpy()

"""A whole model in transformers at its fastest on a GPU: bf16, a static cache, and compiled decode in CUDA graphs."""

import torch
from transformers import DeepseekV4ForCausalLM, StaticCache

from .models import create_transformers_model


def load_bfloat16_model(source, directory, device):
    """Loading from files keeps the modules in float32 that transformers requires so."""
    create_transformers_model(source).save_pretrained(directory)
    return DeepseekV4ForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).to(device)


class StaticTransformers:
    """Each call continues one sequence. Its cost depends on `capacity`, and not on the position."""

    def __init__(self, model, capacity):
        self._model, self._cache, self._position = model, StaticCache(model.config, capacity), 0
        self._decode = torch.compile(model, mode="reduce-overhead") if model.device.type == "cuda" else model

    def reset(self, token_count=0):
        self._cache.reset()
        self._position = 0
        if token_count:
            self.run(token_count)

    @torch.no_grad()
    def run(self, token_count):
        model, is_decode = self._model, token_count == 1
        model.set_experts_implementation("batched_mm" if is_decode else "grouped_mm")  # as `generate` does
        token_ids = torch.randint(model.config.vocab_size, (1, token_count), device=model.device)
        positions = torch.arange(self._position, self._position + token_count, device=model.device)[None]
        outputs = (self._decode if is_decode else model)(
            token_ids, position_ids=positions, cache=self._cache, logits_to_keep=1
        )
        self._position += token_count
        return int(outputs.logits.argmax())

"""transformers' own ONNX exporter, on a one-layer model whose vocabulary and feed-forward part are negligible."""

import contextlib
import sys
import time

import numpy as np
import onnxruntime as ort
import torch
from transformers import DeepseekV4ForCausalLM, StaticCache
from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

from .transformers_layer import SMALL_MODEL_OVERRIDES, create_transformers_config, read_transformers_weights


def create_one_layer_model(source, layer):
    layers = {"num_hidden_layers": 1, "compress_ratios": [source.layers[layer].ratio]}
    config = create_transformers_config(source.config, **SMALL_MODEL_OVERRIDES, **layers)
    model = DeepseekV4ForCausalLM(config).eval()
    model.model.layers[0].self_attn.load_state_dict(read_transformers_weights(source, layer))
    return model


@torch.no_grad()
def export_step(model, capacity, token_count, directory):
    """Export a step of `token_count` tokens with a static cache to `directory`, and return the elapsed seconds."""
    cache = StaticCache(model.config, max_cache_len=capacity)
    for _ in range(2):
        model(torch.zeros(1, 128, dtype=torch.long), cache=cache)
    model.set_experts_implementation("batched_mm")  # the only one that exports. It copies experts for each token.
    start_time = time.perf_counter()
    inputs = {"input_ids": torch.zeros(1, token_count, dtype=torch.long), "cache": cache}
    with contextlib.redirect_stdout(sys.stderr):
        OnnxExporter().export(model, inputs, config=OnnxConfig(dynamic=False, ort_fusions="cpu")).save_pretrained(
            directory
        )
    return time.perf_counter() - start_time


class TransformersOnnx:
    """Repeats one step on bound buffers, because a static graph does the same work at any position."""

    def __init__(self, directory, position, thread_count):
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = ort.InferenceSession(directory / "model.onnx", options, ["CPUExecutionProvider"])
        self._binding, rng = self._session.io_binding(), np.random.default_rng(0)
        self._inputs = {}
        for value in self._session.get_inputs():
            if "float" in value.type:
                self._inputs[value.name] = rng.standard_normal(value.shape, np.float32)
            else:
                self._inputs[value.name] = np.full(value.shape, position if "length" in value.name else 1, np.int64)
            self._binding.bind_cpu_input(value.name, self._inputs[value.name])
        for value in self._session.get_outputs():
            self._binding.bind_output(value.name)

    def run(self):
        self._session.run_with_iobinding(self._binding)

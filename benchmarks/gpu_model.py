"""A whole model of Flash layers on a GPU, beside transformers and llama.cpp. `make gpu-report` runs this suite."""

import functools
import importlib.util

import numpy as np
import torch

from csaport.export import build
from csaport.runtime import CsaportError
from csaport.runtime.backends.gpu.device import Device

from .common import (
    THREAD_COUNT,
    BenchmarkCase,
    create_step_case,
    format_token_count,
    log_progress,
    print_table,
    time_interleaved,
)
from .models import CONTEXTS, FLASH, ExportedModel
from .published import export_published_model
from .transformers_static import StaticTransformers, load_bfloat16_model
from .whole_export import register_preset

PREFILL_TOKENS, DECODE_CALL_COUNT = 2048, 32
LAYER_COUNTS = (2, 6)  # the difference between these models is a layer's time, without the host's and the head's
MODEL = FLASH | {"n_routed_experts": 32, "rope_scaling": None}  # the GGUF file has no YaRN


def run(tmp_path, config=MODEL, contexts=CONTEXTS, prefill_tokens=PREFILL_TOKENS):
    try:
        gpu = Device("cuda")
    except CsaportError as error:
        print(f"\nThe whole model was not run: {error}")
        return []
    steps, capacity = (
        {"Decode": (1, DECODE_CALL_COUNT), "Prefill": (prefill_tokens, 1)},
        max(contexts) + 2 * prefill_tokens,
    )
    configs = [
        config | {"num_hidden_layers": count, "compress_ratios": [4, 128] * (count // 2)} for count in LAYER_COUNTS
    ]
    directories = [
        export_published_model(x, tmp_path / f"model-{index}", max_context=capacity) for index, x in enumerate(configs)
    ]
    models = {(provider, index): model for index, x in enumerate(directories) for provider, model in _open_providers(x)}
    peers, times = _open_peers(register_preset("gpu-model", configs[-1]), tmp_path, capacity), {}
    for step, (token_count, call_count) in steps.items():
        for context in contexts:
            cases = {key: model.create_case(context, token_count, call_count) for key, model in models.items()}
            cases |= {name: create_case(context, token_count, call_count) for name, create_case in peers.items()}
            times[f"{step} at {format_token_count(round(context, -2))}"] = times_ms = time_interleaved(cases)
            log_progress(times_ms)
    rows = []
    for provider in dict.fromkeys(provider for provider, _ in models):
        layer_times = (1e3 * (ms[provider, 1] - ms[provider, 0]) / np.diff(LAYER_COUNTS)[0] for ms in times.values())
        rows += [
            [f"{provider}, ms a step", *(f"{ms[provider, 1]:.2f}" for ms in times.values())],
            [f"{provider}, us a layer", *layer_times],
        ]
        for peer in dict.fromkeys(name for name, *_ in peers):
            best_times = [min(ms[key] for key in peers if key[0] == peer) / ms[provider, 1] for ms in times.values()]
            rows.append([f"{provider}, speed-up over {peer}", *best_times])
    print_table(f"{LAYER_COUNTS[-1]} layers on {gpu.name}", ["", *times], rows)
    return rows


def _open_providers(directory):
    for provider in ("cuda", "tensorrt"):
        try:
            if provider == "tensorrt":
                build(directory)
            yield provider, ExportedModel(directory, provider=provider)
        except CsaportError as error:
            print(f"\n{provider} was not run: {str(error).splitlines()[0]}")


def _open_peers(source, tmp_path, capacity):
    """Return a function that creates a case, by each peer's name and settings."""
    model = load_bfloat16_model(source, tmp_path / "transformers", "cuda" if torch.cuda.is_available() else "cpu")

    def create_transformers_case(context, token_count, call_count):
        peer = StaticTransformers(model, context + token_count * call_count)
        return BenchmarkCase(lambda: peer.run(token_count), lambda: peer.reset(2), call_count)

    return {(f"transformers on {model.device.type}",): create_transformers_case} | _open_llama(
        source, tmp_path, capacity
    )


def _open_llama(source, tmp_path, capacity):
    if (
        not importlib.util.find_spec("llama_cpp")
        or not importlib.import_module("llama_cpp").llama_supports_gpu_offload()
    ):
        print("\nllama.cpp was not run: its CUDA build is not installed")
        return {}
    from .llama_context import LlamaContext, load_llama_model
    from .llama_model import write_model

    write_model(tmp_path / "model.gguf", source)
    model = load_llama_model(
        tmp_path / "model.gguf", THREAD_COUNT, n_gpu_layers=-1, n_batch=PREFILL_TOKENS, n_ubatch=PREFILL_TOKENS
    )

    def create_llama_case(flash_attention, context, token_count, call_count):
        peer = LlamaContext(model, capacity, flash_attention, "f16")
        return create_step_case(peer, peer.fill_cache(context), np.zeros((1, token_count)), call_count)

    return {("llama.cpp", flag): functools.partial(create_llama_case, flag) for flag in (False, True)}

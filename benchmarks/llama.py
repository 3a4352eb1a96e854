"""A whole model of two Flash layers against llama.cpp: its speed, and the error of its logits."""

import numpy as np

from csaport.export.verification.comparator import compute_relative_errors

from .common import CHUNK_SIZE, THREAD_COUNT, create_step_case, log_progress, print_table, time_interleaved
from .models import CONTEXTS, FLASH, ExportedModel, export_model
from .peers import CAPACITY, LLAMA_SETTINGS, REDUCED_ATTENTION_SIZES
from .whole_export import register_preset

VARIANTS = {
    "`--weights int8 --qmoe`": {"weights": "int8", "qmoe": True},
    "`--weights int8`": {"weights": "int8"},
    "fp32": {},
}
BATCH_SIZE = 8
# (batch size, tokens per call, calls per round, rounds)
STEP_SHAPES = {
    "Decode": (1, 1, 8, 9),
    "2 tokens": (1, 2, 4, 7),
    "4 tokens": (1, 4, 2, 7),
    "8 tokens": (1, 8, 1, 7),
    "Prefill": (1, CHUNK_SIZE, 1, 3),
    f"Batch {BATCH_SIZE}": (BATCH_SIZE, 1, 4, 3),
}
THIN_SIZES = REDUCED_ATTENTION_SIZES | {"moe_intermediate_size": 32, "vocab_size": 64}
ERROR_TOKEN_COUNT = 256


def run(tmp_path):
    from .llama_context import LlamaContext, load_llama_model
    from .llama_model import write_model

    source = register_preset("flash-two-layers", FLASH | {"rope_scaling": None})  # the GGUF file has no YaRN
    write_model(tmp_path / "thin.gguf", register_preset("thin", FLASH | THIN_SIZES))
    write_model(tmp_path / "model.gguf", source)
    directories = {
        name: export_model(source, tmp_path / f"out-{index}", **options)
        for index, (name, options) in enumerate(VARIANTS.items())
    }
    thin_model, llama_model = (load_llama_model(tmp_path / f"{x}.gguf", THREAD_COUNT) for x in ("thin", "model"))
    times = {}
    for batch_size in (1, BATCH_SIZE):
        models = {name: ExportedModel(directory, batch_size=batch_size) for name, directory in directories.items()}
        thin_contexts, contexts = (
            [LlamaContext(model, CAPACITY, *settings, batch_size) for settings in LLAMA_SETTINGS]
            for model in (thin_model, llama_model)
        )
        if batch_size == 1:
            _print_errors(models, contexts)
        for context_length in CONTEXTS:
            states = [context.fill_cache(context_length) for context in thin_contexts]
            times |= _time_steps(models, list(zip(contexts, states, strict=True)), batch_size, context_length)
        del models, thin_contexts, contexts
    _print_times(times)


def _time_steps(models, llama_states, batch_size, context_length):
    """Return the milliseconds of each variant, and of llama.cpp's fastest settings, by step and context."""
    times = {}
    for step, (step_batch_size, token_count, call_count, rounds) in STEP_SHAPES.items():
        if step_batch_size == batch_size:
            cases = {name: model.create_case(context_length, token_count, call_count) for name, model in models.items()}
            for settings, (context, state) in zip(LLAMA_SETTINGS, llama_states, strict=True):
                cases[settings] = create_step_case(context, state, np.zeros((batch_size, token_count)), call_count)
            times_ms = times[step, context_length] = time_interleaved(cases, rounds)
            log_progress(f"{step} at {context_length}: { {name: round(ms, 1) for name, ms in times_ms.items()} }")
            times_ms["llama.cpp"] = min(map(times_ms.pop, LLAMA_SETTINGS))
    return times


def _print_times(times):
    def format_row(label, format_cell):
        return [label, *(" / ".join(format_cell(times[step, x]) for x in CONTEXTS) for step in STEP_SHAPES)]

    rows = [format_row(name, lambda ms, name=name: f"{ms[name]:.1f}") for name in (*VARIANTS, "llama.cpp")]
    for name in VARIANTS:
        rows.append(format_row(f"**Speed-up of {name}**", lambda ms, name=name: f"{ms['llama.cpp'] / ms[name]:.2f}"))
    print_table("Two Flash layers beside llama.cpp", ["ms at 1.5K / 30K", *STEP_SHAPES], rows)


def _print_errors(models, llama_contexts):
    """The fp32 export is the reference: it holds the weights exactly, and verification limits its error to 1e-4."""
    token_ids = np.random.default_rng(0).integers(FLASH["vocab_size"], size=(1, ERROR_TOKEN_COUNT))
    logits = {name: exported.model.run(token_ids, all_logits=True) for name, exported in models.items()}
    for settings, context in zip(LLAMA_SETTINGS, llama_contexts, strict=True):
        logits[f"llama.cpp {settings}"] = context.compute_logits(token_ids)
    expected = logits.pop("fp32")
    errors = {name: compute_relative_errors(x, expected[0]) for name, x in logits.items()}
    rows = [[name, f"{np.median(x):.2%}", f"{np.mean(x):.2%}"] for name, x in errors.items()]
    print_table("Relative error of a token's logits", ["", "Median", "Mean"], rows)

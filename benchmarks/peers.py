"""A Flash CSA layer at batch 1 against transformers, its ONNX exporter and llama.cpp."""

import dataclasses
import importlib.util
import shutil

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from csaport.export.source import open_source
from csaport.export.timing.roofline import RooflineBenchmark

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    create_roofline_cases,
    create_step_case,
    export_layer,
    format_token_count,
    log_progress,
    pop_roofline,
    print_table,
    time_interleaved,
)
from .transformers_layer import TransformersLayer

CONTEXTS = (1500, 10000, 30000)
CAPACITY = 32768
# (tokens per call, calls per round)
STEP_SHAPES = {"Decode": (1, 8), "2 tokens": (2, 4), "4 tokens": (4, 4), "8 tokens": (8, 2), "Prefill": (CHUNK_SIZE, 1)}
PLOTTED_STEPS = ("Decode", "4 tokens", "Prefill")
LLAMA_MATRIX_TYPES = ("F32", "F16", "Q8_0")
# Name suffixes of each variant's baselines. F16 represents the published FP8 weights exactly, so it counts for fp32.
BASELINE_SUFFIXES = {"csaport fp32": ("fp32", "F32", "F16"), "csaport int8": ("Q8_0",)}
# (flash attention, cache type). Each table cell reports the fastest of these settings.
LLAMA_SETTINGS = ((True, "f16"), (True, "bf16"), (True, "f32"), (False, "f16"))
BF16_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")  # without one, PyTorch's bf16 is slower than its fp32
# A model with few heads fills llama.cpp's caches, since its state has the same layout.
REDUCED_ATTENTION_SIZES = {
    "num_attention_heads": 2,
    "o_groups": 1,
    "o_lora_rank": 32,
    "q_lora_rank": 32,
    "index_n_heads": 2,
}
PLOT_PATH = "docs/speed.png"


def run(tmp_path):
    times = {}
    with (
        export_layer(tmp_path, "preset:flash", 1, max_context=CAPACITY) as fp32,
        export_layer(tmp_path, "preset:flash", 1, max_context=CAPACITY, weights="int8") as int8,
    ):
        eager = {"fp32": TransformersLayer(fp32.source, 1)}
        if any(map(torch.cpu.get_capabilities().get, BF16_CAPABILITIES)):
            eager["bf16"] = TransformersLayer(fp32.source, 1, torch.bfloat16)
        roofline_benchmark, llama = RooflineBenchmark(THREAD_COUNT), _LlamaBaselines(tmp_path, fp32.source)
        for context in CONTEXTS:
            for step, (token_count, call_count) in STEP_SHAPES.items():
                log_progress(f"{step} at {context}")
                x, snapshot = fp32.create_hidden_states(token_count), fp32.create_snapshot(context)
                cases = {
                    "csaport fp32": create_step_case(fp32.session, snapshot, x, call_count),
                    "csaport int8": create_step_case(int8.session, int8.create_snapshot(context), x, call_count),
                    **{
                        f"transformers {name}": create_step_case(layer, snapshot, x, call_count)
                        for name, layer in eager.items()
                    },
                    **_create_onnx_cases(tmp_path, fp32.source, context, token_count, call_count),
                    **llama.create_cases(context, x, call_count),
                }
                times_ms = time_interleaved(
                    cases | create_roofline_cases(roofline_benchmark), rounds=5 if token_count == CHUNK_SIZE else 11
                )
                roofline, best_ms = pop_roofline(roofline_benchmark, times_ms), {}
                log_progress(f"  {roofline}, { {name: round(ms, 1) for name, ms in times_ms.items()} }")
                for name, ms in times_ms.items():
                    name = name.split(" (")[0]
                    best_ms[name] = min(ms, best_ms.get(name, ms))
                best_ms["roofline fp32"] = 1e3 * roofline.compute_min_seconds(*fp32.compute_cost(token_count, context))
                times[step, context] = best_ms
    _print_report(times)


def _create_onnx_cases(tmp_path, source, context, token_count, call_count):
    if not importlib.util.find_spec("onnxscript"):
        log_progress("  onnxscript is not installed: skipping transformers' exporter")
        return {}
    from .transformers_onnx import TransformersOnnx, create_one_layer_model, export_step

    directory = tmp_path / "transformers-onnx"
    shutil.rmtree(directory, ignore_errors=True)
    export_step(create_one_layer_model(source, 1), context + CHUNK_SIZE, token_count, directory)
    return {
        "transformers ONNX fp32": BenchmarkCase(
            TransformersOnnx(directory, context, THREAD_COUNT).run, call_count=call_count
        )
    }


class _LlamaBaselines:
    """llama.cpp layers that restore their caches from a model with few heads, whose state has the same layout."""

    def __init__(self, tmp_path, source):
        self._prefill_models, self._layers = {}, {}
        if not importlib.util.find_spec("llama_cpp"):
            log_progress("llama-cpp-python is not installed: skipping llama.cpp")
            return
        from .llama_context import LlamaContext, load_llama_model
        from .llama_layer import write_gguf

        reduced_source = open_source(source.identity.location)
        reduced_source.layers[1] = dataclasses.replace(reduced_source.layers[1], **REDUCED_ATTENTION_SIZES)
        write_gguf(tmp_path / "reduced.gguf", reduced_source, 1, "Q8_0")
        for name in LLAMA_MATRIX_TYPES:
            write_gguf(tmp_path / f"{name}.gguf", source, 1, name)
        models = {
            name: load_llama_model(tmp_path / f"{name}.gguf", THREAD_COUNT) for name in ("reduced", *LLAMA_MATRIX_TYPES)
        }
        for settings in LLAMA_SETTINGS:
            self._prefill_models[settings] = LlamaContext(models["reduced"], CAPACITY, *settings)
            for name in LLAMA_MATRIX_TYPES:
                self._layers[name, settings] = LlamaContext(models[name], CAPACITY, *settings)

    def create_cases(self, context, x, call_count):
        return {
            f"llama.cpp {name} {settings}": create_step_case(
                layer, self._prefill_models[settings].fill_cache(context), x, call_count
            )
            for (name, settings), layer in self._layers.items()
        }


def _print_report(times):
    names = list(times["Decode", CONTEXTS[0]])

    def format_row(label, get_value, format_spec):
        cells = ([format(get_value(times[step, context]), format_spec) for context in CONTEXTS] for step in STEP_SHAPES)
        return [label, *map(" / ".join, cells)]

    rows = [format_row(name, lambda times_ms, name=name: times_ms[name], ".1f") for name in names]
    for variant, suffixes in BASELINE_SUFFIXES.items():
        if baselines := [
            name for name in names if name.endswith(suffixes) and not name.startswith(("csaport", "roofline"))
        ]:
            label = f"**Speed-up of {variant}**"
            rows.append(
                format_row(
                    label,
                    lambda times_ms, variant=variant, baselines=baselines: (
                        min(times_ms[name] for name in baselines) / times_ms[variant]
                    ),
                    ".2f",
                )
            )
    rows.append(
        format_row(
            "fp32 over its roofline", lambda times_ms: times_ms["csaport fp32"] / times_ms["roofline fp32"], ".2f"
        )
    )
    print_table("Against the peers", [f"ms at {' / '.join(map(format_token_count, CONTEXTS))}", *STEP_SHAPES], rows)
    _save_plot(times, names)


def _save_plot(times, names):
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, step in zip(figure.subplots(1, len(PLOTTED_STEPS)), PLOTTED_STEPS, strict=True):
        for name in names:
            style = (
                {"color": "grey", "linestyle": ":"} if name.startswith("roofline") else {"marker": "o", "markersize": 4}
            )
            line_width = 2.8 if name.startswith("csaport") else 1.2
            axes.loglog(
                CONTEXTS, [times[step, context][name] for context in CONTEXTS], label=name, lw=line_width, **style
            )
        axes.set(title=step, xlabel="tokens of context", ylabel="ms a call")
        axes.set_xticks(CONTEXTS, map(format_token_count, CONTEXTS))
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.grid(alpha=0.3, which="both", axis="y")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(PLOT_PATH, dpi=100)

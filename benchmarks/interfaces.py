"""One layer through `Session` and through stock ONNX Runtime, and `generate()` end to end."""

import copy
import itertools

import numpy as np
import onnxruntime as ort
import torch
from transformers import DeepseekV4ForCausalLM

from csaport.export import export, swap_attention
from csaport.export.source import open_source
from csaport.runtime.steps.graph_selector import GraphSelector

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    create_step_case,
    export_layer,
    print_table,
    time_interleaved,
)
from .transformers_layer import SMALL_MODEL_OVERRIDES, create_transformers_config

CONTEXT = 8192


def run(tmp_path):
    rows = []
    for preset, weights in itertools.product(("tiny", "flash"), ("float", "int8")):
        with export_layer(tmp_path, f"preset:{preset}", 1, weights=weights) as exported_layer:
            snapshot = exported_layer.create_snapshot(CONTEXT)
            for token_count, call_count in ((1, 32), (CHUNK_SIZE, 1)):
                x = exported_layer.create_hidden_states(token_count)
                times_ms = time_interleaved(
                    {
                        "session": create_step_case(exported_layer.session, snapshot, x, call_count),
                        "raw": _create_stock_case(exported_layer, snapshot, x, call_count),
                    }
                )
                rows.append([f"{preset.title()}, {weights}", token_count, *(f"{ms:.2f}" for ms in times_ms.values())])
    print_table("Interfaces", ["CSA layer at 8K", "Tokens", "`Session.run` ms", "Stock ONNX Runtime ms"], rows)
    rows = [_benchmark_generate(tmp_path, "tiny", 300, 64), _benchmark_generate(tmp_path, "flash", 2200, 32)]
    print_table(
        "Inside transformers",
        ["Three layers", "Prompt", "New tokens", "Original s", "Speed-up, with the swap", "Once loaded"],
        rows,
    )


def _create_stock_case(exported_layer, snapshot, x, call_count):
    graph = GraphSelector(exported_layer.manifest.layers[0].graphs).select_graph([(CONTEXT, x.shape[1])])
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    session = ort.InferenceSession(exported_layer.directory / graph.path, options, ["CPUExecutionProvider"])
    arrays = {value.name: np.zeros(value.shape, value.dtype) for value in (*graph.inputs, *graph.outputs)}
    arrays |= {"hidden_states": x, "positions": np.array([CONTEXT]), "lengths": np.array([x.shape[1]])}
    for pair in graph.state:
        filled_rows = snapshot.rows[0][pair.input]
        arrays[pair.input][..., : len(filled_rows), :] = filled_rows
        if pair.stride:
            arrays[pair.output] = arrays[pair.input]
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for ports, bind in ((graph.inputs, binding.bind_ortvalue_input), (graph.outputs, binding.bind_ortvalue_output)):
        for value in ports:
            bind(value.name, values[value.name])
    return BenchmarkCase(lambda values=values: session.run_with_iobinding(binding), call_count=call_count)


def _benchmark_generate(tmp_path, preset, prompt_length, new_token_count):
    torch.manual_seed(0)
    model = DeepseekV4ForCausalLM(
        create_transformers_config(open_source(f"preset:{preset}").config, **SMALL_MODEL_OVERRIDES)
    ).eval()
    model.save_pretrained(tmp_path / preset)
    export(tmp_path / preset, tmp_path / f"{preset}-out", max_context=4096, verify=False)
    prompt = torch.randint(2, 64, (1, prompt_length))

    def generate_tokens(model=model):
        model.generate(prompt, max_new_tokens=new_token_count, min_new_tokens=new_token_count, do_sample=False)

    def generate_with_swap():
        with swap_attention(model, tmp_path / f"{preset}-out"):
            generate_tokens()

    swapped_model = copy.deepcopy(model)
    swap_attention(swapped_model, tmp_path / f"{preset}-out")
    cases = {
        "original": generate_tokens,
        "swapped": generate_with_swap,
        "loaded": lambda: generate_tokens(swapped_model),
    }
    times_ms = time_interleaved(
        {name: BenchmarkCase(call) for name, call in cases.items()}, rounds=15 if preset == "tiny" else 1
    )
    ratios = (f"{times_ms['original'] / times_ms[name]:.2f}x" for name in ("swapped", "loaded"))
    return [preset.title(), prompt_length, new_token_count, f"{times_ms['original'] / 1e3:.2f}", *ratios]

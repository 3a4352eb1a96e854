"""Whole models against transformers and its ONNX export."""

import shutil

import numpy as np
import torch
from transformers import DeepseekV4ForCausalLM, DynamicCache

from csaport.export import export
from csaport.export.families import PRESETS
from csaport.export.families.v4.decoder_tensors import get_checkpoint_keys
from csaport.export.timing.model_benchmark import create_model_snapshot
from csaport.runtime import Model
from csaport.runtime.format.manifest import Manifest

from .common import (
    CHUNK_SIZE,
    THREAD_COUNT,
    BenchmarkCase,
    format_token_count,
    log_progress,
    print_table,
    time_interleaved,
)
from .transformers_layer import create_transformers_config, read_transformers_weights, restore_cache
from .whole_export import register_preset

CONTEXTS = (1536, 29952)  # multiples of every layer's compression ratio
STEP_SHAPES = {"Prefill": (CHUNK_SIZE, 1), "Decode": (1, 8)}
# Flash has 129,280 LM head rows for 43 layers. vocab_size keeps that ratio for the layers that fit in memory.
FLASH = PRESETS["flash"] | {"num_hidden_layers": 2, "compress_ratios": [4, 128], "vocab_size": 6016}
FLASH |= {"n_routed_experts": 64, "num_hash_layers": 0}
# transformers stores experts in floating point, and its ONNX export gathers a copy of them for each token.
SMALL_CONFIGS = {
    "Tiny": PRESETS["tiny"],
    "Small": FLASH
    | {"vocab_size": 4096}
    | {"hidden_size": 1024, "num_attention_heads": 16, "moe_intermediate_size": 256},
    "One Flash layer": FLASH
    | {"num_hidden_layers": 1, "compress_ratios": [4], "n_routed_experts": 16, "vocab_size": 3008},
}


def export_model(source, directory, **options):
    export(source.identity.location, directory, whole_model=True, verify=False, overwrite=True, **options)
    return directory


class ExportedModel:
    def __init__(self, directory, **options):
        self.manifest = Manifest.load(directory)
        self.model, self._rng = Model(directory, threads=THREAD_COUNT, **options), np.random.default_rng(0)

    def create_snapshot(self, context):
        return create_model_snapshot(self.model, self.manifest, context)

    def create_case(self, context, token_count, call_count):
        """Create a case whose calls each use new random tokens, and therefore different experts."""
        model, snapshot = self.model, self.create_snapshot(context)
        shape = model.batch_size, token_count
        run_step = lambda: model.run(self._rng.integers(model.vocabulary, size=shape))  # noqa: E731
        return BenchmarkCase(run_step, lambda: model.restore(snapshot), call_count)


def run(tmp_path):
    from .transformers_onnx import TransformersOnnx, export_step

    rows = []
    for name, config in SMALL_CONFIGS.items():
        source = register_preset("smaller", config)
        models = {
            variant: ExportedModel(export_model(source, tmp_path / variant, weights=variant))
            for variant in ("float", "int8")
        }
        eager, cells = create_transformers_model(source), []
        for token_count, call_count in STEP_SHAPES.values():
            for context in CONTEXTS:
                cases = {
                    variant: model.create_case(context, token_count, call_count) for variant, model in models.items()
                }
                cases["eager"] = _create_eager_case(eager, models["float"], context, token_count, call_count)
                if _count_gathered_bytes(config, token_count) < 4e9:
                    shutil.rmtree(tmp_path / "onnx", ignore_errors=True)
                    export_step(eager, context + CHUNK_SIZE, token_count, tmp_path / "onnx")
                    eager.set_experts_implementation("auto")
                    cases["onnx"] = BenchmarkCase(
                        TransformersOnnx(tmp_path / "onnx", context, THREAD_COUNT).run, call_count=call_count
                    )
                cells.append(time_interleaved(cases, 15 if name == "Tiny" else 3))
                log_progress(f"{name}, {token_count} at {context}: {cells[-1]}")
        for variant, label in (("float", "fp32"), ("int8", "int8")):
            speedups = (
                [
                    f"{times_ms[baseline] / times_ms[variant]:.1f}" if baseline in times_ms else "-"
                    for baseline in ("eager", "onnx")
                ]
                for times_ms in cells
            )
            rows.append([name, label, *map(" / ".join, speedups)])
    print_table(
        "Speed-up over transformers / over its ONNX export", ["Model", "csaport", *format_column_headers()], rows
    )


def _count_gathered_bytes(config, token_count):
    return 4 * token_count * config["num_experts_per_tok"] * 3 * config["hidden_size"] * config["moe_intermediate_size"]


def create_transformers_model(source):
    model, state_dict = DeepseekV4ForCausalLM(create_transformers_config(source.config)).eval(), {}
    for stage in source.decoder.stage_specs:
        loaders = [source.get_stage_weights(stage, expert_index).read for expert_index in range(stage.expert_count)]
        if stage.kind == "experts":
            prefix = f"model.layers.{stage.layer}.mlp.experts"
            state_dict[f"{prefix}.gate_up_proj"] = torch.stack(
                [torch.cat([load("w1.weight"), load("w3.weight")]) for load in loaders]
            )
            state_dict[f"{prefix}.down_proj"] = torch.stack([load("w2.weight") for load in loaders])
            continue
        for name in stage.config.get_tensor_shapes():
            key = get_checkpoint_keys(stage, 0, name)[-1]
            state_dict[key if key.startswith("lm_head") else f"model.{key}"] = loaders[0](name)
    for layer in range(len(source.layers)):
        state_dict |= {
            f"model.layers.{layer}.self_attn.{key}": x for key, x in read_transformers_weights(source, layer).items()
        }
    model.load_state_dict(state_dict)
    return model


def _create_eager_case(model, exported_model, context, token_count, call_count):
    (buffers,), cache = exported_model.create_snapshot(context).rows, []

    def reset_cache():
        cache[:] = [DynamicCache(config=model.config)]
        for stage in exported_model.manifest.layers:
            names = {pair.input: stage.bindings[pair.input] for pair in stage.graphs[0].state}
            state = {port: torch.tensor(buffers.get(port, buffers.get(name)))[None] for port, name in names.items()}
            restore_cache(cache[0].layers[stage.layer], state, context)

    @torch.inference_mode()
    def run_step():
        model(torch.randint(model.config.vocab_size, (1, token_count)), cache=cache[0], logits_to_keep=1)

    return BenchmarkCase(run_step, reset_cache, call_count)


def format_column_headers():
    return [f"{step} at {format_token_count(round(context, -2))}" for step in STEP_SHAPES for context in CONTEXTS]

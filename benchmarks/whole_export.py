"""Time, memory and file sizes of a whole-model export: one Flash CSA layer with all experts and the full vocabulary."""

import json

import torch
from safetensors.torch import save_file

from csaport.export import inspect
from csaport.export.families import PRESETS
from csaport.export.families.v4.decoder_tensors import get_checkpoint_keys
from csaport.export.source import open_source

from .common import print_table
from .export_speed import measure_cli

ONE_LAYER = PRESETS["flash"] | {"num_hidden_layers": 1, "compress_ratios": [4], "num_hash_layers": 0}


def register_preset(name, config):
    PRESETS[name] = config
    source = open_source(f"preset:{name}")
    source.enable_whole_model()
    return source


def write_checkpoint(directory, source):
    """Write `source` to `directory` in the published layout, with one shard per stage."""
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(source.config))
    weight_map = {}

    def save_shard(tensors):
        file_name = f"model-{len(weight_map):06}.safetensors"
        save_file(tensors, directory / file_name)
        weight_map.update(dict.fromkeys(tensors, file_name))

    for layer, config in enumerate(source.layers):
        save_shard(
            {
                f"layers.{layer}.attn.{name}": source.get_layer_weights(layer).read(name).bfloat16()
                for name in config.get_tensor_shapes()
            }
        )
    for stage in source.decoder.stage_specs:
        tensors = {}
        for expert_index in range(stage.expert_count):
            for name in stage.config.get_tensor_shapes():
                key = get_checkpoint_keys(stage, expert_index, name)[0]
                tensor = source.get_stage_weights(stage, expert_index).stored(name)
                tensors[key] = tensor.raw_values
                if tensor.is_fp4:
                    tensors[key.removesuffix("weight") + "scale"] = tensor.scales.to(torch.float8_e8m0fnu)
        save_shard(tensors)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def run(tmp_path):
    write_checkpoint(tmp_path / "model", register_preset("flash-layer", ONE_LAYER))
    rows, sizes = [], []
    for options in ([], ["--weights", "int8"], ["--weights", "int8", "--qmoe"]):
        arguments = ["export", tmp_path / "model", tmp_path / "out", "--whole-model", "--overwrite", *options]
        rows.append(measure_cli(" ".join(options) or "fp32", *arguments))
        report = inspect(tmp_path / "out")
        sizes.append(
            [rows[-1][0], *(f"{stage['weights_bytes'] / 1e6:.1f}" for stage in (*report["layers"], *report["decoder"]))]
        )
    print_table("Exporting and verifying one whole layer", ["", "seconds", "peak GB"], rows)
    print_table("Its files, in MB", ["", *(stage["kind"] for stage in (*report["layers"], *report["decoder"]))], sizes)

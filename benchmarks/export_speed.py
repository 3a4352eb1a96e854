"""Wall time and peak memory of export processes, from an FP8 checkpoint with Flash's dimensions."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import torch
from safetensors.torch import save_file

from csaport.export.source import open_source

from .common import log_progress, print_table

LAYER_COUNT = 30
_BASELINE_SCRIPT = """
import pathlib, sys
from csaport.export.source import open_source
from benchmarks.transformers_onnx import export_step, create_one_layer_model
print(export_step(create_one_layer_model(open_source(sys.argv[1]), 0), 32768, 1, pathlib.Path(sys.argv[2])))
"""


def measure_process(name, *command):
    log_progress(name)
    start_time, peak_rss = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak_rss = max(peak_rss, process.memory_info().rss)
            time.sleep(0.01)
        if process.returncode:
            raise RuntimeError(f"{name} failed with exit status {process.returncode}")
        return [name, f"{time.perf_counter() - start_time:.2f}", f"{peak_rss / 1e9:.2f}"], process.stdout.read()


def measure_cli(name, *arguments):
    return measure_process(name, "-m", "csaport.export", *arguments)[0]


def run(tmp_path):
    checkpoint, output_directory = tmp_path / "checkpoint", tmp_path / "out"
    write_checkpoint(checkpoint)

    def measure_export(name, layers, *options):
        shutil.rmtree(output_directory, ignore_errors=True)
        return measure_cli(name, "export", checkpoint, output_directory, "--layers", layers, *options)

    rows = [measure_cli("`csaport --help`", "--help")]
    row, stdout = measure_process(
        "transformers' exporter, 1 layer, 1 graph", "-c", _BASELINE_SCRIPT, checkpoint, output_directory
    )
    rows += [row, ["... of which its export call", f"{float(stdout.split()[-1]):.2f}", ""]]
    rows.append(measure_export("1 layer, `--no-verify`", "0", "--no-verify"))
    rows.append(measure_cli("`csaport verify` of that", "verify", output_directory))
    weights_path = output_directory / "layer_0" / "weights.bin"
    start_time = time.perf_counter()
    for index in range(4):
        (output_directory / f"copy-{index}").write_bytes(weights_path.read_bytes())
    rows.append(["Reading and writing one layer's weights file", f"{(time.perf_counter() - start_time) / 4:.2f}", ""])
    rows.append(measure_export(f"{LAYER_COUNT} layers, `--no-verify`", f"0-{LAYER_COUNT - 1}", "--no-verify"))
    rows.append(measure_export("3 layers, verified", "0-2"))
    rows.append(measure_export("1 layer, verified, `--weights int8`", "0", "--weights", "int8"))
    rows.append(measure_export("1 layer, verified, `--max-context 1048576`", "0", "--max-context", 2**20))
    shutil.rmtree(output_directory)
    print_table("Export", ["Flash CSA layers", "Seconds", "Peak GB"], rows)


def write_checkpoint(directory):
    """Write a checkpoint to `directory` with one shard per layer, and identical weights in every layer."""
    source, tensors, weight_map = open_source("preset:flash"), {}, {}
    read_tensor = source.get_layer_weights(1).read
    for name in source.layers[1].get_tensor_shapes():
        tensors[name] = read_tensor(name).to(torch.bfloat16 if name.endswith("weight") else torch.float32)
        if name.removeprefix("indexer.").startswith(("wq_", "wo_", "wkv")):
            tensors[name] = (tensors[name] * 2**10).to(torch.float8_e4m3fn)
            scale = torch.full([size // 128 for size in tensors[name].shape], 2.0**-10)
            tensors[name.replace("weight", "scale")] = scale.to(torch.float8_e8m0fnu)
    directory.mkdir()
    for layer in range(LAYER_COUNT):
        shard = {f"layers.{layer}.attn.{name}": tensor for name, tensor in tensors.items()}
        save_file(shard, directory / f"{layer}.safetensors")
        weight_map |= dict.fromkeys(shard, f"{layer}.safetensors")
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = source.config | {"num_hidden_layers": LAYER_COUNT, "compress_ratios": [4] * LAYER_COUNT}
    (directory / "config.json").write_text(json.dumps(config))

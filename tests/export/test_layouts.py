"""Checkpoint layouts from third-party tools either load correctly, or are rejected with a specific error."""

import json
import os
import struct
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save, save_file

from csaport.export import export
from csaport.export.source import open_source
from csaport.runtime import Session

from ..helpers import (
    LATENT,
    TINY,
    assert_close,
    generate_latent_tensors,
    get_layer_shard_name,
    require_reference_case,
    run_cli,
    run_failing_command,
    write_checkpoint,
)
from .test_checkpoints import INDEX_FILE, TENSORS, WQ_B, WQ_B_SCALE, assert_loaded_tensors

QUANTIZED = (TENSORS[WQ_B] * 400).to(torch.float8_e4m3fn)
SCALES = torch.tensor([[2.0**-9], [2.0**-8], [2.0**-10], [2.0**-9], [2.0**-7]])
DEQUANTIZED = QUANTIZED.float() * SCALES.repeat_interleave(128, 0)
FAST_ARGS = ("--max-context", 20, "--no-verify")


@pytest.mark.slow
def test_layout_variants_of_the_reference_case(tmp_path, capsys):
    case = require_reference_case("v4-fp8")
    stdout = subprocess.check_output([sys.executable, case.parent.parent / "layouts.py", tmp_path], text=True)
    expected = np.load(case / "expected.npz")
    assert len(stdout.splitlines()) >= 13
    for outcome, name in map(str.split, stdout.splitlines()):
        export_directory = tmp_path / f"{name}-out"
        status, _, stderr = run_cli(capsys, "export", tmp_path / name, export_directory, "--tune", "gpu", "--no-verify")
        assert status in {"read": [0], "refuse": [2], "either": [0, 2]}[outcome], (name, stderr)
        for layer in range(3 if status == 0 else 0):
            assert_close(Session(export_directory, layer).run(expected["hidden_states"]), expected[f"layer_{layer}"])


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({WQ_B: QUANTIZED, f"{WQ_B}_scale": SCALES.bfloat16()}, DEQUANTIZED),
        ({WQ_B: QUANTIZED, WQ_B_SCALE: SCALES.to(torch.float8_e8m0fnu).view(torch.uint8)}, DEQUANTIZED),
        ({WQ_B: QUANTIZED, f"{WQ_B}_scale": SCALES.repeat_interleave(128, 0)}, DEQUANTIZED),
        ({WQ_B: QUANTIZED, f"{WQ_B}_scale": torch.tensor(0.25)}, QUANTIZED.float() / 4),
        ({WQ_B: DEQUANTIZED.bfloat16(), WQ_B_SCALE: SCALES}, DEQUANTIZED),
        ({WQ_B: (DEQUANTIZED * 1.3).bfloat16(), WQ_B_SCALE: SCALES * 1.3}, (DEQUANTIZED * 1.3).bfloat16()),
    ],
    ids=["weight_scale", "E8M0 as bytes", "per row", "per tensor", "stale scale", "stale non-power-of-2 scale"],
)
def test_alternative_scale_formats(tmp_path, stored, expected):
    assert_loaded_tensors(write_checkpoint(tmp_path, TINY, TENSORS | stored), TENSORS | {WQ_B: expected})


def test_tensor_can_be_read_without_dequantization(tmp_path):
    weights = open_source(
        write_checkpoint(tmp_path, TINY, TENSORS | {WQ_B: QUANTIZED, WQ_B_SCALE: SCALES})
    ).get_layer_weights(1)
    quantized, scales, block_shape, is_fp4 = weights.stored("wq_b.weight")
    assert quantized.dtype == QUANTIZED.dtype and torch.equal(quantized.float(), QUANTIZED.float())
    assert torch.equal(scales, SCALES) and block_shape == (128, 128) and not is_fp4


def test_alternative_names_and_shapes_and_non_attention_tensors(tmp_path):
    stored = {key: x.unflatten(0, (4, -1)) if "wo_a" in key else x for key, x in TENSORS.items()}
    old_name = "model.layers.1.self_attn.compressor.indexer.weights_proj.weight"
    stored[old_name] = stored.pop("layers.1.attn.indexer.weights_proj.weight")
    for extra_key in ("layers.1.attn_norm.weight", "layers.3.attn.x", "mtp.layers.0.attn.x", "vision.layers.1.attn.x"):
        stored[extra_key] = torch.ones(1)
    directory = write_checkpoint(tmp_path, TINY | {"model_type": "deepseek_ref"}, stored)
    save_file({"mtp.0.attn.wq_a.weight": torch.ones(1)}, directory / "mtp.safetensors")
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(stored, "deleted.safetensors")}))
    assert_loaded_tensors(directory, TENSORS)


def test_index_file_with_nonstandard_name(tmp_path):
    directory = write_checkpoint(tmp_path, TINY, TENSORS, get_layer_shard_name)
    (directory / INDEX_FILE).rename(directory / "quant.safetensors.index.json")
    assert_loaded_tensors(directory, TENSORS)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"layers.1.attn.wo_b.bias": torch.ones(128)}, "has layers.1.attn.wo_b.bias"),
        ({"layers.0.attn.compressor.ape": torch.ones(4)}, "has layers.0.attn.compressor.ape"),
        ({"base_model.model.model.layers.2.self_attn.q_a_proj.lora_A.weight": torch.ones(4)}, "lora_A"),
        ({"layers.1.attn.q_norm.scale": torch.ones(1)}, "q_norm.scale"),
        ({WQ_B: QUANTIZED, WQ_B_SCALE: SCALES, f"{WQ_B}_scale_2": torch.ones(1)}, "weight_scale_2"),
        ({WQ_B: QUANTIZED, WQ_B_SCALE: SCALES, f"{WQ_B}_scale_inv": 2 * SCALES}, "under two names"),
        ({WQ_B: QUANTIZED.bfloat16(), WQ_B_SCALE: SCALES}, "store them as FP8"),
        ({WQ_B_SCALE: SCALES}, "remove the scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unused_attention_tensor_is_rejected(tmp_path, capsys, stored, message):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, TENSORS | stored)
    assert message in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)


def test_latent_checkpoint_rejects_unused_tensors_and_fields(tmp_path, capsys):
    directory = write_checkpoint(tmp_path / "a", LATENT, generate_latent_tensors() | {"wo.bias": torch.ones(64)})
    assert "wo.bias" in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)
    directory = write_checkpoint(
        tmp_path / "b", LATENT | {"rope_scaling": TINY["rope_scaling"]}, generate_latent_tensors()
    )
    assert "rope_scaling" in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)


def get_layer_tensors(layer_index):
    return {key: x for key, x in TENSORS.items() if key.startswith(f"layers.{layer_index}.")}


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("model.safetensors", save(TENSORS), "model.safetensors contains layers.0"),
        ("patch.safetensors", save({WQ_B: DEQUANTIZED}), f"patch.safetensors contains {WQ_B}"),
        (
            "layer-2.safetensors",
            save(get_layer_tensors(2) | {WQ_B: DEQUANTIZED}),
            f"layer-2.safetensors contains {WQ_B}",
        ),
        ("layer-1.safetensors", save(get_layer_tensors(1) | {"layers.1.attn.wo_b.bias": DEQUANTIZED}), "wo_b.bias"),
        ("unknown.safetensors", b"unfinished", "unknown.safetensors is truncated"),
        ("adapter_config.json", b"{}", "merge_and_unload"),
        ("adapter_model.bin", b"", "adapter_model.bin"),
        ("b.safetensors.index.json", b'{"weight_map": {"a": "layer-0.safetensors"}}', "multiple index files"),
        ("config.json", json.dumps(TINY | {"transformers_weights": "b.safetensors"}).encode(), "transformers_weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extra_weight_files_are_rejected(tmp_path, capsys, file_name, content, message):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, TENSORS, get_layer_shard_name)
    (directory / file_name).write_bytes(content)
    assert message in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)


def test_pickled_weights_are_reported(tmp_path, capsys):
    (write_checkpoint(tmp_path, TINY) / "pytorch_model.bin").touch()
    assert "convert pytorch_model.bin" in run_failing_command(capsys, "export", tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    "overrides",
    [
        {"use_index_cache": True},
        {"index_topk_pattern": "FS"},
        {"index_topk_freq": 4},
        {"num_key_value_heads": 2},
        {"attention_bias": True},
        {"is_causal": False},
        {"attn_logit_softcapping": 50},
        {"rope_interleave": False},
        {"window_size": 64},
        {"per_layer_config": {"1": {"sliding_window": 4}}},
        {"quantization_config": {"quant_method": "awq"}},
        {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}},
        {"quantization": {"bits": 4, "group_size": 64}},
        {"o_groups": 2**20, "num_attention_heads": 2**20},
    ],
    ids=str,
)
def test_unsupported_field_that_affects_output_is_rejected(tmp_path, capsys, overrides):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY | overrides, TENSORS)
    assert next(iter(overrides)) in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)


def test_no_op_fields_are_accepted_with_a_warning_about_image_tokens(tmp_path, capsys):
    fields = {"use_index_cache": False, "window_size": 128, "attention_dropout": 0.1, "vision_n_heads": 4}
    directory = write_checkpoint(tmp_path / "checkpoint", TINY | fields, TENSORS)
    status, _, stderr = run_cli(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)
    assert status == 0 and "image tokens are not supported" in stderr


def test_lone_surrogate_is_reported(tmp_path, capsys):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY | {"note": "half \ud83d"}, TENSORS)
    assert "lone surrogate" in run_failing_command(capsys, "export", directory, tmp_path / "out", *FAST_ARGS)


def test_shard_larger_than_memory(tmp_path):
    """The file is sparse: the expert tensor uses no disk space."""
    serialized, expert_bytes = save(TENSORS), 2 * psutil.virtual_memory().total
    (header_length,) = struct.unpack("<Q", serialized[:8])
    data = serialized[8 + header_length :]
    experts = {"dtype": "U8", "shape": [expert_bytes], "data_offsets": [len(data), len(data) + expert_bytes]}
    header = json.dumps(json.loads(serialized[8 : 8 + header_length]) | {"layers.0.ffn.experts": experts}).encode()
    path = write_checkpoint(tmp_path / "checkpoint", TINY) / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    os.truncate(path, path.stat().st_size + expert_bytes)
    try:
        assert export(path.parent, tmp_path / "out", layers=0, max_context=20).verification["passed"]
    finally:
        path.unlink()

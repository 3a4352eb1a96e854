"""Checkpoint and config formats that occur in practice, both valid and malformed."""

import json

import numpy as np
import pytest
import torch

from csaport.export import export
from csaport.export.families.v4.tensors import to_transformers_name
from csaport.export.source import open_source

from ..helpers import TINY, generate_v4_tensors, get_layer_shard_name, run_cli, run_failing_command, write_checkpoint

TENSORS = generate_v4_tensors()
WQ_B = "layers.1.attn.wq_b.weight"
INDEX_FILE = "model.safetensors.index.json"


def assert_loaded_tensors(directory, expected):
    source = open_source(directory)
    source.validate_layers(range(3))
    for key, tensor in expected.items():
        _, layer, _, name = key.split(".", 3)
        assert torch.equal(source.get_layer_weights(int(layer)).read(name), tensor.float()), key


def to_transformers_key(key):
    _, layer, _, name = key.split(".", 3)
    return f"model.layers.{layer}.self_attn.{to_transformers_name(name)}"


@pytest.mark.parametrize(
    "rename", [str, "model.{}".format, to_transformers_key], ids=["published", "prefixed", "transformers"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("get_shard", [None, lambda name: f"{len(name) % 3}.safetensors"], ids=["single", "sharded"])
def test_naming_schemes_dtypes_and_sharding(tmp_path, rename, dtype, get_shard):
    tensors = {key: tensor.to(dtype) for key, tensor in TENSORS.items()}
    assert_loaded_tensors(
        write_checkpoint(tmp_path, TINY, {rename(key): x for key, x in tensors.items()}, get_shard), tensors
    )


@pytest.mark.parametrize("scale_dtype", [torch.float8_e8m0fnu, torch.float32], ids=str)
@pytest.mark.parametrize("block_shape", [(128, 128), (48, 20)])
@pytest.mark.parametrize("use_published_names", [True, False])
def test_fp8_with_partial_edge_blocks(tmp_path, scale_dtype, block_shape, use_published_names):
    stored, expected, rng = {}, {}, np.random.default_rng(0)
    for key, tensor in TENSORS.items():
        name = key if use_published_names else to_transformers_key(key)
        stored[name] = expected[key] = tensor
        if ".wq_" in key or ".wo_" in key:
            rows, columns = (torch.arange(size) // step for size, step in zip(tensor.shape, block_shape, strict=True))
            scale = torch.from_numpy(2 ** rng.uniform(-9, -5, (rows[-1] + 1, columns[-1] + 1))).float().to(scale_dtype)
            stored[name] = (tensor * 100).to(torch.float8_e4m3fn)
            stored[name.replace(".weight", ".scale" if use_published_names else ".weight_scale_inv")] = scale
            expected[key] = stored[name].float() * scale.float()[rows[:, None], columns]
    config = TINY | {"quantization_config": {"weight_block_size": block_shape}}
    assert_loaded_tensors(write_checkpoint(tmp_path, config, stored), expected)


def test_shards_of_unselected_layers_may_be_missing(tmp_path):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, TENSORS, get_layer_shard_name)
    (directory / "layer-0.safetensors").unlink()
    (directory / "layer-2.safetensors").write_bytes(b"unfinished")
    assert export(directory, tmp_path / "out", layers="1", max_context=100).verification["passed"]


def test_paths_with_spaces_accents_and_hub_cache_symlinks(tmp_path, capsys):
    blobs = write_checkpoint(tmp_path / "blobs", TINY, TENSORS, get_layer_shard_name)
    snapshot = tmp_path / "mes modèles [v4]" / "révision"
    snapshot.mkdir(parents=True)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    export_directory = tmp_path / "sortie d'été" / "%s out"
    assert run_cli(capsys, "export", snapshot, export_directory, "--max-context", 100)[0] == 0
    assert run_cli(capsys, "verify", export_directory)[0] == 0


@pytest.mark.parametrize(
    "config_bytes",
    [
        b"\xef\xbb\xbf" + json.dumps(TINY).encode(),
        json.dumps(TINY, indent=2).replace("\n", "\r\n").encode(),
        json.dumps(TINY).encode("utf-16"),
        json.dumps(json.loads(json.dumps(TINY), parse_int=float)).encode(),
        json.dumps(
            TINY | dict.fromkeys(["layer_types", "rope_parameters", "quantization_config", "compress_rates"])
        ).encode(),
        json.dumps(TINY | {"note": "é", "limit": float("inf"), "compress_ratios": [0, 4, 128, 0]}).encode(),
    ],
    ids=["bom", "crlf", "utf-16", "floats", "nulls", "unknown keys and a draft layer"],
)
def test_config_encodings_and_formatting_variants(tmp_path, config_bytes):
    (tmp_path / "config.json").write_bytes(config_bytes)
    assert repr(open_source(tmp_path).layers) == repr(open_source("preset:tiny").layers)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "deepseek_v5"}, "is unknown"),
        ({"model_type": "llama"}, "'llama' is unknown"),
        ({"head_dim": None}, "head_dim is missing"),
        ({"head_dim": 80.5}, "head_dim must be an integer"),
        ({"head_dim": "80"}, "head_dim must be an integer"),
        ({"o_groups": True}, "o_groups must be an integer"),
        ({"o_groups": 3}, "must divide"),
        ({"hidden_size": 2**24}, "2^31"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"compress_ratios": [0, 4]}, "has 2 entries"),
        ({"compress_ratios": [0, 8, 128]}, "contains 8"),
        ({"layer_types": ["sliding_attention"] * 3}, "disagree"),
        ({"partial_rotary_factor": 0.5}, "disagree"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear'"),
        ({"rope_scaling": TINY["rope_scaling"] | {"attention_factor": 1.277}}, "attention_factor"),
        ({"index_topk": 4000}, "at most 3840"),
        ({"q_lora_rank": 65}, "wq_a.weight has shape [64, 128], but config.json implies [65, 128]"),
    ],
    ids=str,
)
def test_invalid_configs_are_rejected(tmp_path, capsys, overrides, message):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY | overrides, TENSORS)
    assert message in run_failing_command(capsys, "export", directory, tmp_path / "out", "--layers", 1)
    assert list(tmp_path.iterdir()) == [directory]


WQ_B_FP8 = TENSORS[WQ_B].to(torch.float8_e4m3fn)
WQ_B_SCALE = WQ_B.replace("weight", "scale")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({WQ_B: None}, f"{WQ_B} (model.layers.1.self_attn.q_b_proj.weight) is missing"),
        ({WQ_B: TENSORS[WQ_B].T}, "has shape [64, 640]"),
        ({WQ_B: TENSORS[WQ_B].to(torch.int8)}, "stored as I8"),
        ({WQ_B: WQ_B_FP8}, "its scale is missing"),
        ({WQ_B: WQ_B_FP8, WQ_B_SCALE: torch.ones(1, 1)}, "wq_b.scale has shape [1, 1]"),
        (
            {WQ_B: WQ_B_FP8, WQ_B_SCALE: torch.full((5, 1), 255, dtype=torch.uint8).view(torch.float8_e8m0fnu)},
            "not finite",
        ),
        (
            {WQ_B: TENSORS[WQ_B].index_fill(0, torch.tensor(5), torch.nan)},
            "wq_b.weight contains values that are not finite",
        ),
        ({"layers.1.attn.attn_sink": torch.full((8,), -torch.inf)}, "attn_sink contains values that are not finite"),
        ({f"model.{WQ_B}": TENSORS[WQ_B].clone()}, "under two names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_tensors_are_rejected(tmp_path, capsys, overrides, message):
    tensors = {key: tensor for key, tensor in (TENSORS | overrides).items() if tensor is not None}
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, tensors)
    assert message in run_failing_command(
        capsys, "export", directory, tmp_path / "out", "--max-context", 50, "--no-verify"
    )
    assert list(tmp_path.iterdir()) == [directory]


def create_shard_redirect(file_name):
    return lambda data: data.replace(b"layer-1.safetensors", json.dumps(file_name)[1:-1].encode())


@pytest.mark.parametrize(
    ("file_name", "transform", "message"),
    [
        ("layer-1.safetensors", None, "layer-1.safetensors is missing"),
        ("layer-1.safetensors", lambda data: data[:-10], "layer-1.safetensors is truncated"),
        ("layer-1.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
        (INDEX_FILE, None, f"no {INDEX_FILE}"),
        (INDEX_FILE, lambda data: b"{}", "no weight_map"),
        (INDEX_FILE, create_shard_redirect("../layer-1.safetensors"), "outside the checkpoint directory"),
        (INDEX_FILE, create_shard_redirect("/layer-1.safetensors"), "outside the checkpoint directory"),
        (INDEX_FILE, create_shard_redirect("..\\layer-1.safetensors"), "outside the checkpoint directory"),
        (INDEX_FILE, create_shard_redirect("layer-0.safetensors"), "the file that weight_map specifies"),
        ("config.json", None, "config.json is missing"),
        ("config.json", lambda data: data[:-1] + b",}", "not valid JSON"),
        ("config.json", lambda data: data[:-1] + b', "head_dim": 64}', "duplicate key head_dim"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, capsys, file_name, transform, message):
    directory = write_checkpoint(tmp_path / "checkpoint", TINY, TENSORS, get_layer_shard_name)
    if transform:
        (directory / file_name).write_bytes(transform((directory / file_name).read_bytes()))
    else:
        (directory / file_name).unlink()
    assert message in run_failing_command(capsys, "export", directory, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [directory]

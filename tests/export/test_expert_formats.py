"""Every expert format matches the logits of its dequantised values, or is rejected with a specific error."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch

from csaport.export import export
from csaport.runtime import InputError, Model
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    assert_close,
    generate_model_tensors,
    run_failing_command,
    sample_token_ids,
    write_checkpoint,
)

CONFIG = TINY | {"num_hidden_layers": 1, "compress_ratios": [0], "n_routed_experts": 3, "num_experts_per_tok": 2}
OPTIONS = {"whole_model": True, "max_context": 8, "chunk_size": 1}
E2M1_VALUES = torch.from_numpy(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64))
UNDECLARED = {"expert_dtype": None}


def convert_experts(convert, config=CONFIG):
    """Return the preset's tensors with each routed matrix replaced by `convert(codes, scales)`, a dict by suffix."""
    tensors = generate_model_tensors(config)
    for key in [key for key in tensors if ".experts." in key and key.endswith(".scale")]:
        module = key.removesuffix(".scale")
        converted = convert(tensors.pop(f"{module}.weight").view(torch.uint8), tensors.pop(key).float())
        tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in converted.items()}
    return tensors


def dequantize(codes, scales):
    values = E2M1_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    return {"weight": (values * scales.double().repeat_interleave(values.shape[1] // scales.shape[1], 1)).float()}


def compute_logits(directory, tensors, config_changes=None, **options):
    source = write_checkpoint(directory / "checkpoint", CONFIG | (config_changes or {}), tensors)
    export(source, directory / "export", **OPTIONS | options)
    return Model(directory / "export").run(sample_token_ids(1, 8), all_logits=True)


@pytest.fixture(scope="module")
def mxfp4_logits(tmp_path_factory):
    return compute_logits(tmp_path_factory.mktemp("dequantised"), convert_experts(dequantize), verify=False)


def get_expert_records(directory):
    return next(stage.records for stage in Manifest.load(directory / "export").decoder.stages if stage.records)


def create_block_scales(codes):
    """Return E4M3 scales for each 16 columns that cover every finite non-negative value, zero and subnormals too."""
    generator = torch.Generator().manual_seed(int(codes.sum()))
    shape = (len(codes), codes.shape[1] // 8)
    return torch.randint(127, shape, generator=generator, dtype=torch.uint8).view(torch.float8_e4m3fn)


def to_modelopt(codes, block_scales, global_scale):
    scales = {"weight_scale": block_scales, "weight_scale_2": torch.tensor(global_scale)}
    return {"weight": codes, **scales, "input_scale": torch.tensor(0.01)}


def to_compressed_tensors(codes, block_scales, global_scale):
    scales = {"weight_scale": block_scales, "weight_global_scale": torch.tensor([1 / global_scale])}
    return {"weight_packed": codes, **scales, "input_global_scale": torch.tensor([90.0])}


def cast_to_nvfp4(codes, scales):
    return to_modelopt(codes, (scales * 512).repeat_interleave(2, 1).to(torch.float8_e4m3fn), 1 / 512)


@pytest.mark.parametrize("to_format", [to_modelopt, to_compressed_tensors])
def test_nvfp4_with_any_block_scales_is_exact(tmp_path, to_format):
    tensors = convert_experts(lambda codes, _: to_format(codes, create_block_scales(codes), 3.7e-4))
    dequantised = convert_experts(lambda codes, _: dequantize(codes, create_block_scales(codes).double() * 3.7e-4))
    expected = compute_logits(tmp_path / "expected", dequantised, verify=False)
    assert_close(compute_logits(tmp_path, tensors, UNDECLARED), expected)
    with pytest.raises(InputError, match=r"--qmoe needs .*NVFP4.* export without --qmoe"):
        export(tmp_path / "checkpoint", tmp_path / "qmoe", **OPTIONS, qmoe=True)


MXFP4_EQUIVALENTS = {
    "NVFP4 cast from MXFP4": cast_to_nvfp4,
    "F4 dtype": lambda codes, scales: {"weight": codes.view(torch.float4_e2m1fn_x2), "scale": scales},
    "compressed-tensors": lambda codes, scales: {
        "weight_packed": codes,
        "weight_scale": scales.to(torch.float8_e8m0fnu).view(torch.uint8),
    },
}


@pytest.mark.filterwarnings("ignore:without AVX-512")
@pytest.mark.parametrize("qmoe", [False, True])
@pytest.mark.parametrize("name", MXFP4_EQUIVALENTS)
def test_format_with_mxfp4_values_stays_compact(tmp_path, mxfp4_logits, name, qmoe):
    weights = {"type": "float", "num_bits": 4, "scale_dtype": "torch.uint8"}
    group = {"weights": weights, "input_activations": {"type": "int"}}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"0": group},
    }
    tensors = convert_experts(MXFP4_EQUIVALENTS[name])
    logits = compute_logits(tmp_path, tensors, {"quantization_config": quantization}, qmoe=qmoe, verify=False)
    assert_close(logits, mxfp4_logits)
    assert get_expert_records(tmp_path).exact


def test_router_biases_unused_by_text_inputs_are_ignored(tmp_path, mxfp4_logits):
    unused = {f"layers.0.ffn.gate.{name}": torch.tensor([9.0, 0, -9]) for name in ("bias", "bias_vl")}
    assert_close(compute_logits(tmp_path, generate_model_tensors(CONFIG) | unused, verify=False), mxfp4_logits)


def to_int4(codes, scales):
    return {"weight": codes, "scale": scales * 6 / 7}


def to_w4a16(codes, scales):
    return {"weight_packed": codes.view(torch.int32), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}


def declare_quantization(**fields):
    return {"quantization_config": fields}


@pytest.mark.parametrize(
    ("convert", "config_changes", "message"),
    [
        (to_int4, {"expert_dtype": "int4"}, "expert_dtype is 'int4'"),
        (to_int4, {"expert_dtype": "fp8"}, "expert_dtype is 'fp8'"),
        (to_int4, UNDECLARED, "is ambiguous.* INT4"),
        (to_int4, declare_quantization(expert_dtype="nf4"), "quantization_config.expert_dtype is 'nf4'"),
        (to_int4, declare_quantization(moe_quant_algo="W4A8_AWQ"), "moe_quant_algo is 'W4A8_AWQ'"),
        (to_int4, declare_quantization(global_quant_config={"weight": [{"dtype": "uint4"}]}), "dtype is 'uint4'"),
        (to_int4, declare_quantization(config_groups={"0": {"weights": {"type": "int"}}}), "weights.type is 'int'"),
        (to_w4a16, {}, "weight_packed is stored as I32.* W4A16"),
        (lambda codes, scales: {"weight": codes.repeat(1, 2), "scale": scales}, {}, "INT8"),
        (lambda codes, scales: {"qweight": codes, "scales": scales}, {}, "It has layers.0.ffn.experts.0.w1.qweight"),
        (lambda codes, scales: to_int4(codes, scales) | {"weight_zero_point": scales + 1}, {}, "weight_zero_point"),
        (lambda *x: cast_to_nvfp4(*x) | {"pre_quant_scale": torch.ones(3)}, {}, "pre_quant_scale"),
        (lambda codes, _: {"weight": codes, "weight_scale": create_block_scales(codes)}, {}, "expected weight_scale_2"),
        (lambda *x: cast_to_nvfp4(*x) | dequantize(*x), {}, "weight_scale_2 belongs to NVFP4"),
    ],
)
def test_unsupported_format_is_rejected(tmp_path, convert, config_changes, message):
    with pytest.raises(InputError, match=message):
        compute_logits(tmp_path, convert_experts(convert), config_changes, verify=False)
    assert not (tmp_path / "export").exists()


def test_attention_export_is_independent_of_expert_format(tmp_path):
    source = write_checkpoint(tmp_path / "checkpoint", CONFIG | {"expert_dtype": "int4"}, convert_experts(to_w4a16))
    assert export(source, tmp_path / "export", max_context=8, chunk_size=1).verification["passed"]


def test_adapter_only_directory_is_reported(tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    message = run_failing_command(capsys, "export", tmp_path, tmp_path / "export")
    assert "merge_and_unload" in message and "config.json is missing" not in message and "move" not in message

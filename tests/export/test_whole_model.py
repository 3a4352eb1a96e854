"""Export and verification of the decoder stages other than attention."""

import json

import numpy as np
import onnx
import pytest
import torch

from csaport.export import VerificationError, export, inspect, verify
from csaport.export.checkpoints.stored_tensor import FP4_BLOCK, StoredTensor
from csaport.export.checkpoints.tokenizer import build_byte_tokenizer
from csaport.export.reference.matrices import open_checkpoint_matrix
from csaport.graphs import Settings
from csaport.graphs.decoder import hyper_connections, router, stages
from csaport.graphs.parts import fp4
from csaport.graphs.parts import signed_int8 as byte_matrices
from csaport.graphs.parts.signed_int8 import ResidualRowCapacity, SignedInt8Linear
from csaport.runtime import InputError, Model
from csaport.runtime.decoder.experts import Experts
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    assert_close,
    compute_token_errors,
    copy_directory,
    generate_model_tensors,
    run_cli,
    run_failing_command,
    sample_token_ids,
    write_checkpoint,
)

ONE_LAYER = TINY | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
FAST_OPTIONS = {"whole_model": True, "max_context": 16}
TOKEN_IDS = sample_token_ids(1, 16)


def write_one_layer_checkpoint(tmp_path, config=ONE_LAYER, mutate=lambda tensors: None, name="model"):
    mutate(tensors := generate_model_tensors(config))
    return write_checkpoint(tmp_path / name, config, tensors)


def compute_logits(source, directory, **options):
    export(source, directory, **FAST_OPTIONS | options, overwrite=True)
    return Model(directory).run(TOKEN_IDS, all_logits=True)


@pytest.mark.parametrize("expert_dtype", ["fp4", pytest.param("float", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_every_option_passes_verification_and_is_close_to_float32(tmp_path, expert_dtype):
    source = write_one_layer_checkpoint(tmp_path, ONE_LAYER | {"expert_dtype": expert_dtype})
    expected = compute_logits(source, tmp_path / "out")
    cases = [({"weights": "int8"}, 0.05), ({"dtype": "fp16", "weights": "int8", "opset": 18}, 0.05)]
    cases += [({"dtype": "fp16"}, 4e-3), ({"dtype": "bf16"}, 0.03), ({"tune": "gpu", "batch_size": 2}, 1e-5)]
    for options, tolerance in cases:
        error = np.median(compute_token_errors(compute_logits(source, tmp_path / "out", **options), expected))
        assert error < tolerance and (error > tolerance / 100 or "tune" in options), options


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"tune": "cpu"}], ids=str)
def test_logits_are_not_rounded_to_half_precision(tmp_path, options):
    values = torch.from_numpy(
        compute_logits(write_one_layer_checkpoint(tmp_path), tmp_path / "out", dtype="bf16", verify=False, **options)
    )
    assert (values != values.bfloat16()).float().mean() > 0.99
    assert not any(stage.integer_products for stage in Manifest.load(tmp_path / "out").stages)


def create_fp4_matrix(exponent_range, seed=0):
    rng = np.random.default_rng(seed)
    packed = torch.from_numpy(rng.integers(-128, 128, (70, 48), np.int8))
    packed[3] = 0
    exponents = rng.integers(-20, 5, (70, 1)) + rng.integers(exponent_range + 1, size=(70, 3))
    return StoredTensor(packed, torch.from_numpy(2.0**exponents).float(), FP4_BLOCK, is_fp4=True)


@pytest.mark.parametrize("tune", ["cpu", "gpu"])
@pytest.mark.parametrize("exponent_range", [0, 3, 4, 10, 11, 40])
def test_fp4_is_exact_for_any_scale_exponent_range(exponent_range, tune):
    tensor = create_fp4_matrix(exponent_range)
    capacity = ResidualRowCapacity.from_scales(tensor.scales)
    matrix = SignedInt8Linear(96, 70, Settings(tune=tune), capacity)
    matrix.load_state_dict({key: x.contiguous() for key, x in matrix.pack(tensor.to_float32()).items()}, assign=True)
    assert (capacity.row_count > 0) == (exponent_range > 3) and matrix.codes.abs().max() <= 96
    np.testing.assert_allclose(
        matrix(torch.eye(96)).T, open_checkpoint_matrix(tensor).read_all(), rtol=2e-7 * (tune == "cpu")
    )


def test_experts_with_wide_scale_range_export_with_small_size_overhead(tmp_path):
    def increase_scale_range(tensors):
        tensors["layers.0.ffn.experts.7.w3.scale"].view(torch.uint8)[:5, 0] -= 12
        tensors["layers.0.ffn.experts.2.w2.scale"].view(torch.uint8)[9, 1] += 5

    source = write_one_layer_checkpoint(tmp_path, mutate=increase_scale_range)
    assert_close(compute_logits(source, tmp_path / "out"), compute_logits(source, tmp_path / "gpu", tune="gpu"))
    records = next(stage.records for stage in Manifest.load(tmp_path / "out").decoder.stages if stage.kind == "experts")
    assert records.exact and "w13.rest" in records.offsets and records.stride < 2 * 3 * 128 * 96


def test_fp8_and_stacked_experts_match_equivalent_checkpoints(tmp_path):
    def quantize_to_fp8(tensors):
        for key in [key for key in tensors if "experts." in key]:
            tensors[key] = (tensors[key].float() * 64).to(torch.float8_e4m3fn)
            tensors[key.removesuffix("weight") + "scale"] = torch.full((1, 1), 1 / 64)

    def quantize_and_dequantize(tensors):
        quantize_to_fp8(tensors)
        for key in [key for key in tensors if "experts." in key and key.endswith("weight")]:
            tensors[key] = tensors[key].float() * tensors.pop(key.removesuffix("weight") + "scale")

    def stack_experts(tensors):
        for name, projections in (("gate_up_proj", ("w1", "w3")), ("down_proj", ("w2",))):
            for suffix, stacked_suffix in (("weight", ""), ("scale", "_scale_inv")):
                expert_tensors = (
                    [tensors.pop(f"layers.0.ffn.experts.{k}.{w}.{suffix}").view(torch.uint8) for w in projections]
                    for k in range(8)
                )
                tensors[f"model.layers.0.mlp.experts.{name}{stacked_suffix}"] = torch.stack(
                    [torch.cat(pair) for pair in expert_tensors]
                )

    fp8_config, directory = ONE_LAYER | {"expert_dtype": "fp8"}, tmp_path / "out"
    for config, mutations in [
        (fp8_config, (quantize_to_fp8, quantize_and_dequantize)),
        (ONE_LAYER, (stack_experts, len)),
    ]:
        first, second = (
            compute_logits(write_one_layer_checkpoint(tmp_path, config, mutate), directory, verify=False)
            for mutate in mutations
        )
        np.testing.assert_array_equal(first, second)


def transpose_mixing_matrix(monkeypatch):
    sinkhorn = hyper_connections.HyperConnection._apply_sinkhorn
    monkeypatch.setattr(
        hyper_connections.HyperConnection, "_apply_sinkhorn", lambda *x: sinkhorn(*x).reshape(-1, 4, 4).mT.flatten(1)
    )


def add_bias_to_routing_weights(monkeypatch):
    forward, take_rows = router.Router.forward, router.take_rows

    def forward_with_bias(self, *inputs):
        monkeypatch.setattr(router, "take_rows", lambda x, index: take_rows(x + self.bias.weight[:, None], index))
        return forward(self, *inputs)

    monkeypatch.setattr(router.Router, "forward", forward_with_bias)


def disable_clamp(monkeypatch):
    forward = stages.SharedExpert.forward

    def forward_without_clamp(self, *inputs, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(self, "config", type(self.config)(**vars(self.config) | {"limit": 0}))
            return forward(self, *inputs, **kwargs)

    monkeypatch.setattr(stages.SharedExpert, "forward", forward_without_clamp)


FAULTS = {
    "mixing matrix transposed": (transpose_mixing_matrix, "attention_input", "next_mixing"),
    "bias in routing weights": (add_bias_to_routing_weights, "expert_input", "shares"),
    "lowest-scoring experts": (
        lambda m: m.setattr(router, "select_top_indices", lambda x, k, top=router.select_top_indices: top(-x, k)),
        "expert_input",
        "selection",
    ),
    "nibbles swapped": (
        lambda m: m.setattr(fp4, "FP4_PAIRS", fp4.FP4_PAIRS.flip(1).contiguous()),
        "experts",
        "output",
    ),
    "no clamp": (disable_clamp, "shared_expert", "output"),
}


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"weights": "int8"}], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_injected_fault_is_detected_in_its_stage(tmp_path, monkeypatch, fault, options):
    (inject_fault, kind, stage), source = FAULTS[fault], write_one_layer_checkpoint(tmp_path)
    inject_fault(monkeypatch)
    with pytest.raises(VerificationError) as raised:
        export(source, tmp_path / "out", **FAST_OPTIONS, **options, chunk_size=8)
    failed_result = raised.value.report["layers"][-1]
    stage = "w2_input" if (fault, options) == ("no clamp", {"weights": "int8"}) else stage
    assert (failed_result["kind"], failed_result["failure"]["stage"]) == (kind, stage)


def test_inputs_quantized_to_too_few_bytes_fail_verification(tmp_path, monkeypatch):
    original_init = SignedInt8Linear.__init__
    monkeypatch.setattr(
        SignedInt8Linear,
        "__init__",
        lambda self, *args: original_init(self, *args) or setattr(self, "input_term_count", self.input_term_count - 1),
    )
    for weights in ("float", "int8"):
        with pytest.raises(VerificationError, match="stage 'output'"):
            export(write_one_layer_checkpoint(tmp_path), tmp_path / "out", **FAST_OPTIONS, weights=weights)


@pytest.mark.slow
def test_integer_matmul_cannot_saturate(create_export):
    """Without VNNI, pairs of uint8 * int8 products are accumulated in int16."""
    directory = create_export(whole_model=True, batch_size=3)
    graph = onnx.load(directory / "layer_0/experts/decode.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert [constants[node.input[2]] for node in graph.node if node.op_type == "MatMulInteger"] == [85, 85]
    assert 2 * (2 * byte_matrices.INPUT_ZERO_POINT) * byte_matrices.MAX_QUANTIZED_WEIGHT < 2**15


def test_router_softplus_neither_underflows_nor_overflows():
    z = torch.cat([torch.linspace(-170, 170, 4001), torch.tensor([1e30])])
    expected = np.sqrt(np.logaddexp(0, z.double().numpy()))
    np.testing.assert_allclose(router.compute_sqrt_softplus(z), expected, rtol=5e-6)


@pytest.mark.parametrize(
    ("config", "mutate", "message"),
    [
        ({"scoring_func": "softmax"}, len, "scoring_func is 'softmax'"),
        ({"n_shared_experts": 2}, len, "n_shared_experts is 2"),
        ({"num_experts_per_tok": 9}, len, "more than n_routed_experts"),
        ({"mlp_layer_types": ["hash_moe"]}, len, "disagree"),
        ({"eos_token_id": 300}, len, "eos_token_id must be"),
        ({"n_routed_experts": 7}, len, "has layers.0.ffn.experts.7.w1.scale, and the model"),
        ({"vocab_size": 299}, len, "embed.weight has shape"),
        ({}, lambda x: x.pop("layers.0.ffn.experts.3.w2.weight"), "layers.0.ffn.experts.3.w2.weight .* is missing"),
        ({}, lambda x: x.pop("layers.0.ffn.experts.3.w2.scale"), "is FP4, which needs a scale"),
        ({}, lambda x: x.update({"head.bias": torch.zeros(300)}), "has head.bias"),
        ({}, lambda x: x["layers.0.ffn.experts.5.w1.scale"].view(torch.uint8).fill_(255), "not finite"),
        (
            {"num_hash_layers": 1},
            lambda x: x.update(
                {"layers.0.ffn.gate.tid2eid": x.pop("layers.0.ffn.gate.bias").new_full((300, 3), 8).long()}
            ),
            "outside 0 to 7",
        ),
    ],
)
def test_incompatible_checkpoint_is_rejected(tmp_path, config, mutate, message):
    source = write_one_layer_checkpoint(tmp_path, mutate=mutate)
    (source / "config.json").write_text(json.dumps(ONE_LAYER | config))
    with pytest.raises(InputError, match=message):
        export(source, tmp_path / "out", **FAST_OPTIONS | {"max_context": 1}, verify=False)
    assert not (tmp_path / "out").exists()


def test_draft_layers_are_ignored_and_generation_config_eos_ids_are_used(tmp_path):
    draft_tensors = {"mtp.0.norm.weight": torch.ones(3), "layers.1.ffn_norm.weight": torch.ones(3)}
    source = write_one_layer_checkpoint(tmp_path, mutate=lambda tensors: tensors.update(draft_tensors))
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 1]}')
    assert export(source, tmp_path / "out", **FAST_OPTIONS, verify=False).decoder.eos == [1, 7]
    (source / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="is not a tokenizer"):
        export(source, tmp_path / "out", **FAST_OPTIONS, overwrite=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["preset:tiny", "--layers", 1], "--layers does not apply"),
        (["preset:tiny", "--shards", 2], "--shards does not apply"),
        (["preset:latent"], "--whole-model does not apply to latent_attention"),
    ],
)
def test_inapplicable_options_are_rejected(tmp_path, capsys, arguments, message):
    assert message in run_failing_command(
        capsys, "export", arguments[0], tmp_path / "out", "--whole-model", *arguments[1:]
    )


def test_inspect_verify_and_overwrite_support_whole_model_exports(create_export, tmp_path, capsys):
    directory = copy_directory(create_export(whole_model=True, batch_size=3), tmp_path)
    assert len(inspect(directory)["decoder"]) == 14 and "the whole model" in run_cli(capsys, "inspect", directory)[1]
    assert "--tune gpu" in run_failing_command(capsys, "build", directory)
    with (directory / "layer_1/experts/experts.bin").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"damage")
    status, _, stderr = run_cli(capsys, "verify", directory, "--layers", 1)
    assert status == 1 and "layer 1 (experts), stage 'files'" in stderr
    with pytest.raises(InputError, match="failed its last verification"):
        Model(directory)
    export("preset:tiny", directory, layers=0, max_context=8, overwrite=True)
    assert sorted(path.name for path in directory.iterdir()) == ["layer_0", "manifest.json"]


def test_invalid_or_inapplicable_text_option_is_rejected(create_export, tmp_path, capsys):
    directory, text_path = create_export(whole_model=True, batch_size=3), tmp_path / "text.txt"
    for content, message in [(b"a", "has 1 tokens"), (b"caf\xe9 au lait", "not UTF-8")]:
        text_path.write_bytes(content)
        assert message in run_failing_command(capsys, "verify", directory, "--text", text_path)
    assert "--whole-model" in run_failing_command(capsys, "verify", create_export(), "--text", text_path)
    assert "cannot be combined with --layers" in run_failing_command(
        capsys, "verify", directory, "--text", text_path, "--layers", 1
    )


def test_text_comparison_enforces_tolerance_and_detects_fault_beyond_default_prompt(tmp_path, monkeypatch):
    (write_one_layer_checkpoint(tmp_path) / "tokenizer.json").write_bytes(build_byte_tokenizer())
    export(
        tmp_path / "model", directory := tmp_path / "out", whole_model=True, max_context=300, tune="gpu", verify=False
    )
    (text_path := tmp_path / "text.txt").write_text("All work and no play makes for a long test. " * 8)
    baseline = verify(directory, text=text_path)["text"]
    assert baseline["tokens"] == 352 - 2 and baseline["top_1_agreement"] == 1 and baseline["max_kl_divergence"] < 1e-8
    assert baseline["perplexity"] == pytest.approx(baseline["reference_perplexity"], rel=1e-5)
    add_to = Experts.add_to
    monkeypatch.setattr(Experts, "add_to", lambda self, y, *inputs: len(y) > 200 or add_to(self, y, *inputs))
    with pytest.raises(VerificationError, match="mean KL divergence is") as raised:
        verify(directory, text=text_path)
    faulty = raised.value.report["text"]
    assert faulty["kl_divergence"] > 1e-2 and faulty["top_1_agreement"] < 0.9 and raised.value.report["model"]["passed"]
    assert Manifest.load(directory).verification["passed"]

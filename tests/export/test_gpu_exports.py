"""Exports with --provider, as far as they run on a CPU."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import helper, numpy_helper

from csaport.export import VerificationError, export
from csaport.export.checkpoints.stored_tensor import StoredTensor
from csaport.export.verification.fused_model_file import BATCH_SIZE, compare_with_model
from csaport.graphs import Settings
from csaport.graphs.parts.stored_formats import Fp4Linear, Fp8Linear
from csaport.runtime import InputError, Model
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    create_stock_session,
    generate_model_tensors,
    quantize_like_published,
    write_checkpoint,
)


@pytest.fixture(scope="module")
def export_directory(create_export):
    return create_export("published", whole_model=True, provider="cuda", dtype="fp16", max_context=160)


def list_weight_names(directory, path):
    graph = onnx.load(directory / path, load_external_data=False).graph
    return {x.name for x in graph.initializer if x.external_data} | {x.name for x in graph.input}


def test_the_published_formats_are_kept_and_verify(export_directory):
    assert Manifest.load(export_directory).verification["passed"]
    names = list_weight_names(export_directory, "layer_1/decode.onnx")
    assert {"wx.0.fp8", "wx.1.weight", "wq_b.fp8", "wo_a.3.fp8", "wo_b.fp8", "indexer.wq_b.fp8"} <= names
    assert "w13.fp8" in list_weight_names(export_directory, "layer_1/shared_expert/decode.onnx")
    assert "w13.fp4" in list_weight_names(export_directory, "layer_1/experts/decode.onnx")


def test_the_provider_sets_the_defaults_and_refuses_options_for_a_cpu(tmp_path):
    options = export("preset:tiny", tmp_path / "out", layers=0, provider="tensorrt", verify=False).options
    assert (options.dtype, options.tune, options.chunk_size) == ("bf16", "gpu", 512)
    for conflict, message in (({"tune": "cpu"}, "requires --tune gpu"), ({"qmoe": True}, "--qmoe is for .* a CPU")):
        with pytest.raises(InputError, match=message):
            export("preset:tiny", tmp_path / "other", whole_model=True, provider="cuda", **conflict)


@pytest.mark.parametrize("seed", range(3))
def test_packing_keeps_every_value_exactly(seed):
    """Blocks have any magnitude, some use only their smallest codes, and one is zero."""
    generator, settings = torch.Generator().manual_seed(seed), Settings()
    codes = torch.randint(256, (8, 64), generator=generator, dtype=torch.uint8)
    codes[1], codes[2], codes[3] = 0, codes[2] & 0x99, codes[3] & 0xBB
    scales = torch.randint(-60, 60, (8, 4), generator=generator).float().exp2()
    fp8_codes = torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)
    for module, stored in (
        (Fp4Linear(128, 8, settings, interleaves_halves=seed > 0), StoredTensor(codes, scales, (1, 32), is_fp4=True)),
        (Fp8Linear(64, 8, settings, 16), StoredTensor(fp8_codes, scales, (1, 16))),
    ):
        module.load_state_dict(module.pack(stored.to_float32()), assign=True)
        assert torch.equal(module(torch.eye(module.in_features)).T, stored.to_float32())


def test_fp8_with_other_scales_is_converted_and_verifies(tmp_path):
    config = TINY | {"num_hidden_layers": 1, "compress_ratios": [0]}
    tensors = quantize_like_published(generate_model_tensors(config))
    tensors["layers.0.attn.wq_b.scale"] = 1.1 * tensors["layers.0.attn.wq_b.scale"].float()
    export(write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out", provider="cuda", max_context=16)
    assert {"wq_b.weight", "wo_b.fp8"} <= list_weight_names(tmp_path / "out", "layer_0/decode.onnx")


@pytest.mark.parametrize(("path", "name"), [("experts/experts.bin", "of expert"), ("shared_expert/weights.bin", "w1")])
def test_verification_finds_a_wrong_stored_value(sources, tmp_path, monkeypatch, path, name):
    module = Fp4Linear if "of expert" in name else Fp8Linear

    def pack_with_one_wrong_sign(self, tensor, pack=module.pack):
        tensor = tensor.clone()
        tensor[0, tensor[0].abs().argmax()] *= -1
        return pack(self, tensor)

    monkeypatch.setattr(module, "pack", pack_with_one_wrong_sign)
    with pytest.raises(VerificationError, match=path.partition("/")[0]):
        export(sources["published"], tmp_path / "out", whole_model=True, provider="cuda", max_context=2)


SWIGLU = """
<domain: "csaport", opset_import: ["": 24]> SwiGLU <limit> (products) => (output) {
    gate, up = Split<axis = -1, num_outputs = 2>(products)
    float_limit = Constant<value_float: float = @limit>()
    upper_limit = CastLike(float_limit, products)
    lower_limit = Neg(upper_limit)
    clamped_gate = Min(gate, upper_limit)
    clamped_up = Clip(up, lower_limit, upper_limit)
    activated_gate = Swish(clamped_gate)
    output = Mul(activated_gate, clamped_up)
}"""


def replace_cuda_operators(directory, swaps_nibbles=False):
    """Restate the operators that have no CPU kernel for these operands, as their schemas describe them."""
    model = onnx.load(directory / "model.onnx")
    weights = {x.name: x for x in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMulBlockQuantizedFp8Weight":
            values, scales = (numpy_helper.to_array(weights[name]).astype(np.float32) for name in node.input[1:])
            matrix = values * scales.repeat(helper.get_node_attr_value(node, "block_size"), 1)
            weights[node.input[1]].CopyFrom(numpy_helper.from_array(matrix.T.astype(np.float16), node.input[1]))
            node.CopyFrom(helper.make_node("MatMul", node.input[:2], node.output))
        elif node.op_type == "SwiGLU":
            node.domain = "csaport"
        elif node.op_type == "QMoE":  # from [experts, inputs, outputs / 2] to the CPU's [experts, outputs, inputs / 2]
            for name in (node.input[2], node.input[5]):
                packed = numpy_helper.to_array(weights[name])
                nibbles = np.stack([packed & 15, packed >> 4][:: -1 if swaps_nibbles else 1], -1)
                codes = nibbles.reshape(*packed.shape[:2], -1).swapaxes(1, 2)
                weights[name].CopyFrom(numpy_helper.from_array(codes[..., 0::2] | codes[..., 1::2] << 4, name))
            node.attribute.append(helper.make_attribute("weights_prepacked", 1))
    model.functions.append(onnx.parser.parse_function(SWIGLU))
    return create_stock_session(model.SerializeToString())


@pytest.mark.parametrize("swaps_nibbles", [False, True])
def test_model_onnx_with_fused_operators_equals_the_stages(export_directory, swaps_nibbles):
    report = compare_with_model(
        export_directory,
        Manifest.load(export_directory),
        lambda: Model(export_directory, batch_size=BATCH_SIZE),
        lambda: replace_cuda_operators(export_directory, swaps_nibbles),
    )
    assert report["passed"] != swaps_nibbles, report

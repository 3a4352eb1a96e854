"""Routed experts exported as ONNX Runtime's QMoE operator."""

import numpy as np
import pytest
import torch

from csaport.export import VerificationError, export
from csaport.export.source import open_source
from csaport.export.tracing.lowering import RULES
from csaport.graphs import Settings
from csaport.graphs.decoder.qmoe import QmoeExperts
from csaport.runtime import InputError, Model
from csaport.runtime.backends import ort_library
from csaport.runtime.errors import CorruptExportError
from csaport.runtime.format.manifest import Manifest

from ..helpers import assert_close, copy_directory, run_cli, run_failing_command, sample_normal, sample_token_ids
from .test_whole_model import FAST_OPTIONS, ONE_LAYER, compute_logits, write_one_layer_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:without AVX-512")


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qmoe")
    export(write_one_layer_checkpoint(directory), directory / "out", **FAST_OPTIONS, qmoe=True)
    return directory / "out"


def test_qmoe_matches_standard_logits_at_half_size_with_wide_scale_range_and_duplicate_experts(tmp_path):
    def mutate(tensors):
        tensors["layers.0.ffn.gate.tid2eid"][::2] = 3
        for key in [key for key in tensors if ".experts." in key and key.endswith("scale")]:
            tensors[key].view(torch.uint8)[::2, 0] -= 12

    source = write_one_layer_checkpoint(tmp_path, ONE_LAYER | {"num_hash_layers": 1, "swiglu_limit": 0}, mutate)
    assert_close(
        compute_logits(source, tmp_path / "out", qmoe=True), compute_logits(source, tmp_path / "standard", verify=False)
    )
    stage = next(stage for stage in Manifest.load(tmp_path / "out").decoder.stages if stage.kind == "experts")
    assert stage.records.stride == 3 * 128 * 96 * (1 / 2 + 1 / 32)


def test_pytorch_module_matches_its_graph(export_directory):
    source = open_source(export_directory.parent / "model")
    stage_spec = source.enable_whole_model().with_qmoe(source.decoder.stage_specs[-2])
    block = QmoeExperts(stage_spec.config, Settings())
    expert_weights = [
        dict(block.pack_expert(source.get_stage_weights(stage_spec, expert_index).read_fp4))
        for expert_index in range(stage_spec.expert_count)
    ]
    block.load_state_dict(
        {name: torch.stack([weights[name] for weights in expert_weights]) for name in expert_weights[0]}, assign=True
    )
    x, selected, routing_weights = (
        8 * sample_normal(5, 128),
        np.tile([1, 4, 7], (5, 1)),
        np.full((5, 3), 0.4, np.float32),
    )
    Model(export_directory)._executor.experts[0].add_to(expected := np.zeros_like(x), x, selected, routing_weights)
    dense_weights = torch.zeros(1, 5, 8).index_fill(2, torch.tensor([1, 4, 7]), 0.4)
    assert_close(block(torch.from_numpy(x)[None], dense_weights)["output"][0].numpy(), expected)


@pytest.mark.parametrize("fault", ["no clamp", "top-k off by one", "gate and up projections swapped"])
def test_injected_fault_is_detected(tmp_path, monkeypatch, fault):
    lower, pack = RULES["apply_fp4_experts"], QmoeExperts.pack_expert
    if fault == "gate and up projections swapped":
        swapped_names = {"w1.weight": "w3.weight", "w3.weight": "w1.weight", "w2.weight": "w2.weight"}
        monkeypatch.setattr(
            QmoeExperts, "pack_expert", lambda self, read: pack(self, lambda name: read(swapped_names[name]))
        )
    else:
        drop_expert = fault == "top-k off by one"
        monkeypatch.setitem(
            RULES, "apply_fp4_experts", lambda *args: lower(*args[:-2], args[-2] - drop_expert, args[-1] * drop_expert)
        )
    with pytest.raises(VerificationError, match=r"\(experts\), .* stage 'output'"):
        export(write_one_layer_checkpoint(tmp_path), tmp_path / "out", **FAST_OPTIONS, qmoe=True, chunk_size=2)


def test_expert_checksum_is_verified_on_first_use(export_directory, tmp_path):
    with ((directory := copy_directory(export_directory, tmp_path)) / "layer_0/experts/experts.bin").open(
        "r+b"
    ) as file:
        file.seek(-1, 2)
        file.write(b"\x7f")
    model = Model(directory)
    with pytest.raises(CorruptExportError, match="checksum mismatch for expert 7 of"):
        model.run(sample_token_ids(1, 16))
    assert model.positions == [0]


def test_unsupported_configurations_are_rejected(export_directory, tmp_path, capsys, monkeypatch):
    float_checkpoint = write_one_layer_checkpoint(tmp_path, ONE_LAYER | {"expert_dtype": "float"})
    for source, options, message in [
        (float_checkpoint, ["--whole-model"], "needs FP4 experts"),
        ("preset:tiny", [], "only with --whole-model"),
        ("preset:tiny", ["--whole-model", "--dtype", "fp16"], "takes no other --dtype"),
        ("preset:tiny", ["--whole-model", "--opset", 18], "--opset"),
    ]:
        assert message in run_failing_command(capsys, "export", source, tmp_path / "out", "--qmoe", *options)
    assert "not standard ONNX" in run_cli(capsys, "inspect", export_directory)[1]
    assert "--qmoe exports are for CPUs" in run_failing_command(capsys, "build", export_directory)
    with pytest.raises(InputError, match="--qmoe exports are for CPUs"):
        Model(export_directory, "cuda")
    monkeypatch.setattr(ort_library, "has_avx512", lambda: False)
    with pytest.warns(UserWarning, match="without AVX-512"):
        Model(export_directory)

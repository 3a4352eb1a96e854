import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from benchmarks.blocks import DirectLatent
from csaport.export import VerificationError, export, inspect, verify
from csaport.export.source import open_source
from csaport.runtime import InputError, Session

from ..helpers import (
    LATENT,
    assert_close,
    copy_directory,
    generate_latent_tensors,
    open_stored_weight,
    require_reference_case,
    run_failing_command,
    run_in_chunks,
    sample_chunk_sizes,
    sample_normal,
    write_checkpoint,
)

MODES = {"csa_hca": {}, "csa": {"hca_dim": 0}, "hca": {"csa_dim": 0}, "base": {"csa_dim": 0, "hca_dim": 0}}


def create_inputs(token_count, batch_size=1, hidden_size=64):
    widths = {"hidden_states": hidden_size, "latent": 32, "key_rope": 8}
    return {name: sample_normal(batch_size, token_count, width, seed=width) for name, width in widths.items()}


@pytest.mark.parametrize("mode", MODES)
def test_the_reference_case_matches_for_any_split(tmp_path, mode):
    case = require_reference_case("latent")
    directory = write_checkpoint(
        tmp_path / "checkpoint", json.loads((case / "checkpoint/config.json").read_text()) | MODES[mode]
    )
    shutil.copy(case / "checkpoint/model.safetensors", directory)
    export(directory, tmp_path / "out", max_context=70, chunk_size=16)
    expected, session = np.load(case / "expected.npz"), Session(tmp_path / "out")
    for sizes in ([70], [1] * 70, [4] * 17 + [2], sample_chunk_sizes(np.random.default_rng(0), 70)):
        session.reset()
        assert_close(
            run_in_chunks(session, sizes, **{name: expected[name] for name in create_inputs(1)}), expected[mode]
        )


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_verifies_and_chunks_equal_single_tokens(tmp_path, mode):
    config = LATENT | MODES[mode]
    directory = write_checkpoint(tmp_path / "checkpoint", config, generate_latent_tensors(config))
    export(directory, tmp_path / "out", max_context=41, chunk_size=config["num_attention_heads"])
    x = create_inputs(41)
    assert_close(Session(tmp_path / "out").run(**x), run_in_chunks(Session(tmp_path / "out"), [1] * 41, **x))


def test_each_sequence_independently_matches_the_pytorch_formula(create_export, sources):
    x, session = create_inputs(150, batch_size=2), Session(create_export("latent", batch_size=2))
    padded = {
        name: np.where(np.arange(150)[:, None] < np.reshape([150, 37], (2, 1, 1)), array, np.nan)
        for name, array in x.items()
    }
    y = session.run(lengths=[150, 37], **padded)
    for batch_index, length in enumerate([150, 37]):
        expected = DirectLatent(open_source(sources["latent"]), 150).run(
            **{name: array[[batch_index], :length] for name, array in x.items()}
        )
        assert_close(y[[batch_index], :length], expected)
    assert not y[1, 37:].any()


@pytest.mark.parametrize("prefix_length", [1, 4, 5, 8])
def test_attention_is_causal(create_export, prefix_length):
    x = create_inputs(20)
    changed = {
        name: np.concatenate([array[:, :prefix_length], -9 * array[:, prefix_length:]], 1) for name, array in x.items()
    }
    output, changed_output = (Session(create_export("latent")).run(**inputs) for inputs in (x, changed))
    np.testing.assert_array_equal(output[:, :prefix_length], changed_output[:, :prefix_length])
    assert not np.allclose(output[:, prefix_length], changed_output[:, prefix_length])


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_ternary_matrices_run_in_a_session(create_export, dtype):
    x = create_inputs(9)
    assert_close(
        Session(create_export("latent", dtype=dtype)).run(**x), Session(create_export("latent")).run(**x), 0.03
    )


def test_snapshot_stores_and_restores_only_compressed_entries(create_export):
    export_directory, x = create_export("latent"), create_inputs(9)
    assert inspect(export_directory)["layers"][0]["state_bytes_per_token"] == 4 * ((16 + 8) + (8 + 8) / 4)
    session = Session(export_directory)
    session.run(**x)
    snapshot, expected = session.snapshot(), session.run(**x)
    assert {name: rows.shape for name, rows in snapshot.rows[0].items()} == {"main": (9, 24), "wide": (3, 16)}
    session.restore(snapshot)
    np.testing.assert_array_equal(session.run(**x), expected)
    with pytest.raises(InputError, match="takes hidden_states, latent, key_rope"):
        session.run(x["hidden_states"])


def read_quantized_wq(export_directory):
    """Return wq as dequantized by ONNX's reference evaluator, or None if it is stored dense."""
    model = onnx.load(export_directory / "layer_0" / "decode.onnx")
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    if tensors["wq.weight"].data_type != onnx.TensorProto.INT4:
        return None
    assert 2 * len(tensors["wq.weight"].raw_data) == np.prod(tensors["wq.weight"].dims)
    node = next(node for node in model.graph.node if "wq.weight" in node.input)
    assert (onnx.numpy_helper.to_array(tensors["wq.scale"]) > 0).all()
    return (
        ReferenceEvaluator(node)
        .run(None, {name: onnx.numpy_helper.to_array(tensors[name]) for name in node.input})[0]
        .T
    )


@pytest.mark.parametrize("hidden_size", [64, 72])  # 72 has a partial last group
@pytest.mark.parametrize("scale_layout", ["group", "row", "flat row", "one", "expanded", "signed", "column"])
def test_every_scale_layout_dequantizes_exactly(tmp_path, hidden_size, scale_layout):
    config = LATENT | {"hidden_size": hidden_size}
    tensors = generate_latent_tensors(config)
    group_scales = tensors["wq.scale"]
    if scale_layout == "signed":
        group_scales *= torch.from_numpy(np.random.default_rng(0).integers(-1, 2, group_scales.shape))
    expanded = group_scales.repeat_interleave(32, 1)[:, :hidden_size]
    column_scales = torch.linspace(0.1, 0.2, hidden_size)[None]
    tensors["wq.scale"], expected_scales = {
        "row": (group_scales[:, :1], group_scales[:, :1]),
        "flat row": (group_scales[:, 0], group_scales[:, :1]),
        "one": (group_scales[0, 0].clone(), group_scales[0, 0]),
        "expanded": (expanded, expanded),
        "column": (column_scales, column_scales),
    }.get(scale_layout, (group_scales, expanded))
    directory = write_checkpoint(tmp_path / "checkpoint", config, tensors)
    expected = (tensors["wq.ternary"] * expected_scales).numpy()
    export(directory, tmp_path / "out", max_context=20)
    np.testing.assert_array_equal(open_source(directory).get_layer_weights(0).read("wq"), expected)
    if scale_layout == "column":
        assert read_quantized_wq(tmp_path / "out") is None
    else:
        np.testing.assert_array_equal(read_quantized_wq(tmp_path / "out")[:, :hidden_size], expected)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {"wo.ternary": torch.full((64, 64), 2, dtype=torch.int8)}, "wo.ternary contains 2"),
        (
            {},
            {"hca_compress.ternary": torch.full((8, 32), -128, dtype=torch.int8)},
            "hca_compress.ternary contains -128",
        ),
        ({}, {"wq.scale": torch.ones(128, 3)}, "wq.scale has shape [128, 3]"),
        ({}, {"wo.scale": torch.ones(64)}, "by row or by column"),
        ({}, {"wq.scale": torch.tensor(torch.nan)}, "not finite"),
        ({"csa_dim": 32}, {}, "csa_dim (32) must be below kv_lora_rank"),
        ({"hca_dim": 16}, {}, "hca_dim (16) must be below csa_dim"),
        ({"csa_dim": 0, "hca_dim": 32}, {}, "hca_dim (32) must be below kv_lora_rank"),
        ({"csa_dim": 12}, {}, "csa_compress.ternary has shape [16, 32]"),
    ],
)
def test_invalid_checkpoint_error_names_the_tensor_or_field(tmp_path, capsys, config, tensors, message):
    directory = write_checkpoint(tmp_path / "checkpoint", LATENT | config, generate_latent_tensors() | tensors)
    assert message in run_failing_command(capsys, "export", directory, tmp_path / "out", "--max-context", 20)


@pytest.mark.parametrize(("weight", "stage"), [("wide.compress.weight", "wide"), ("wide.value.weight", "output")])
def test_verification_detects_injected_faults(create_export, tmp_path, weight, stage):
    export_directory = copy_directory(create_export("latent"), tmp_path)
    with open_stored_weight(export_directory / "layer_0", weight) as values:
        values[0] *= 1.01
    with pytest.raises(VerificationError, match=f"stage '{stage}'"):
        verify(export_directory)

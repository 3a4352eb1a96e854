"""int8 exports are correct on every CPU, as accurate as Q8_0, and verified against their quantized weights."""

import json
import re
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

from benchmarks.q8_0 import simulate_q8_0
from csaport.export import VerificationError, export, verify
from csaport.export.reference.integers import compute_hadamard_transform
from csaport.export.source import open_source
from csaport.graphs import Settings, V4Attention
from csaport.graphs.parts.hadamard import apply_hadamard_transform
from csaport.graphs.parts.integer import MAX_IN_FEATURES, IntegerLinear, QuantizedMatrix
from csaport.runtime import InputError, Session
from csaport.runtime.backends.cpu import int8_weights
from csaport.runtime.backends.cpu import session as cpu_session
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    compute_token_errors,
    copy_directory,
    edit_graphs,
    generate_v4_tensors,
    run_cli,
    run_failing_command,
    sample_normal,
    write_checkpoint,
)

pytestmark = pytest.mark.usefixtures("force_shared_session")
INT8 = {"weights": "int8"}


@pytest.mark.parametrize("width", [7, 96, 128, 576, 4096])
def test_hadamard_transform_is_orthonormal_and_matches_reference(width):
    x = sample_normal(5, width)
    transformed = apply_hadamard_transform(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(transformed @ transformed.T, x @ x.T, atol=1e-5 * width)
    np.testing.assert_allclose(compute_hadamard_transform(transformed, inverse=True), x, atol=1e-5)


def test_hadamard_transform_spreads_outliers_offsets_and_components_shared_by_heads():
    rows = np.stack([np.eye(4096)[77], np.ones(4096), np.tile(sample_normal(512), 8)]).astype(np.float32)
    transformed = apply_hadamard_transform(torch.from_numpy(rows)).numpy()
    assert (np.abs(transformed).max(1) / np.sqrt(np.mean(transformed**2, 1)) < [2.9, 1.5, 5]).all()


def test_exported_integer_matmuls_cannot_saturate(create_export):
    """Without VNNI, pairs of uint8 * int8 products are accumulated in int16."""
    operand_types = set()
    for path in create_export(**INT8).rglob("*.onnx"):
        graph = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False)).graph
        constants = {tensor.name: tensor for tensor in graph.initializer}
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
        types |= {name: tensor.data_type for name, tensor in constants.items()}
        producers = {name: node for node in graph.node for name in node.output}
        for node in (node for node in graph.node if node.op_type == "MatMulInteger"):
            assert types[node.input[0]] == TensorProto.UINT8
            operand_types.add(types[node.input[1]])
            if types[node.input[1]] == TensorProto.INT8:
                upper_clamp = producers[node.input[1]]
                while upper_clamp.op_type in ("Split", "Slice", "Transpose", "Reshape", "Cast"):
                    upper_clamp = producers[upper_clamp.input[0]]
                lower_clamp = producers[upper_clamp.input[0]]
                assert (lower_clamp.op_type, upper_clamp.op_type) == ("Max", "Min")
                for bound in (lower_clamp, upper_clamp):
                    assert 2 * 255 * abs(numpy_helper.to_array(constants[bound.input[1]])) < 2**15
    assert operand_types == {TensorProto.UINT8, TensorProto.INT8}


def test_matrix_that_could_overflow_int32_accumulator_is_rejected():
    assert MAX_IN_FEATURES * 255 * 255 < 2**31
    with pytest.raises(ValueError, match=f"up to {MAX_IN_FEATURES} inputs"):
        IntegerLinear(MAX_IN_FEATURES + 1, 4, Settings(**INT8))


def test_signed_weight_copies_are_bit_identical_and_created_only_if_exact(create_export, monkeypatch):
    x, directory = sample_normal(1, 140, 128), create_export(**INT8)
    expected = Session(directory, 1).run(x)
    monkeypatch.setattr(cpu_session, "can_convert_to_int8", lambda size: False)
    np.testing.assert_array_equal(Session(directory, 1).run(x), expected)
    monkeypatch.setattr(cpu_session, "can_convert_to_int8", lambda size: True)
    assert np.array_equal(Session(directory, 1).run(x), expected) == int8_weights.can_convert_to_int8(1)


def test_session_opens_without_disk_space_for_signed_weight_copies(create_export, monkeypatch, force_shared_session):
    x, directory = sample_normal(1, 140, 128), create_export(**INT8)
    expected = Session(directory, 1).run(x)
    monkeypatch.setattr(int8_weights, "_is_int8_matmul_exact", lambda: True)  # only disk space prevents the conversion
    monkeypatch.setattr(int8_weights.shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    monkeypatch.setattr(cpu_session, "open_int8_weight_file", Mock(side_effect=OSError("No space left on device")))
    np.testing.assert_array_equal(Session(directory, 1).run(x), expected)


def create_heavy_tailed_tensors(rng):
    """Return heavy-tailed weights whose row and column magnitudes vary widely, as in trained models."""
    tensors = generate_v4_tensors()
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and name.endswith("weight"):
            magnitudes = rng.lognormal(0, 0.5, (len(tensor), 1)) * rng.lognormal(0, 0.3, tensor.shape[1])
            tensor.copy_(torch.from_numpy(0.05 * rng.standard_t(4, tensor.shape) * magnitudes))
    return tensors


@pytest.mark.parametrize("tune", ["cpu", "gpu"])
def test_error_on_heavy_tailed_weights_and_outliers_is_close_to_q8_0(tmp_path, tune):
    directory = write_checkpoint(tmp_path, TINY, create_heavy_tailed_tensors(np.random.default_rng(0)))
    x = sample_normal(1, 400, 128)
    x[..., 5] += 12
    for name, options in (("exact", {"verify": False}), ("int8", INT8)):
        export(directory, directory / name, layers=1, max_context=400, tune=tune, **options)
    expected, actual = (Session(directory / name).run(x) for name in ("exact", "int8"))
    errors = np.stack(
        [compute_token_errors(y, expected)[0] for y in (actual, simulate_q8_0(open_source(directory), 1, x))]
    )
    for segment_errors in np.split(errors, [67], 1):  # before and after top-k starts to discard entries
        int8_error, q8_0_error = np.median(segment_errors, 1)
        assert int8_error <= 1.2 * q8_0_error


@pytest.mark.parametrize("options", [{}, {"tune": "gpu"}, {"shards": 2, "rounding": "deepseek", "layers": 1}], ids=str)
def test_graph_error_and_quantization_error_are_reported_separately(create_export, options):
    manifest = Manifest.load(create_export(**INT8, **options))
    for layer in manifest.verification["layers"]:
        assert 0 < layer["median_error"] < 2e-5 and 0.005 < layer["median_loss"] < layer["max_loss"] < 0.04
        assert layer["selection_kept"] in (None, pytest.approx(1, abs=1e-3))


def test_flash_weights_use_about_one_byte_per_parameter():
    config = open_source("preset:flash").layers[1]
    total_bytes = sum(buffer.nbytes for buffer in V4Attention(config, Settings(**INT8)).buffers())
    assert total_bytes < 1.1 * sum(np.prod(shape) for shape in config.get_tensor_shapes().values())


def create_scaling_fault(factor, scope, op_type):
    """Return a graph edit that multiplies the output of the first `op_type` node in module `scope` by `factor`."""

    def edit(graph):
        node = next(node for node in graph.node if node.name.startswith(f"{scope}/{op_type}_"))
        output_name, node.output[0] = node.output[0], "sound"
        graph.initializer.append(numpy_helper.from_array(np.float32(factor), "factor"))
        graph.node.insert(
            list(graph.node).index(node) + 1, onnx.helper.make_node("Mul", ["sound", "factor"], [output_name])
        )

    return edit


@pytest.mark.parametrize("graph_name", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("scope", "op_type", "stage"),
    [
        ("kv_norm", "RMSNormalization", "window"),
        ("head_norm", "RMSNormalization", "wo_a_input"),
        ("wo_b", "Mul", "output"),
    ],
)
def test_fault_far_below_quantization_error_fails_verification(
    create_export, tmp_path, graph_name, scope, op_type, stage
):
    directory = copy_directory(create_export(**INT8), tmp_path)
    edit_graphs(directory, create_scaling_fault(1.003, scope, op_type), f"layer_0/{graph_name}.onnx")
    with pytest.raises(VerificationError, match=rf"stage '{stage}'.*{graph_name}\.onnx"):
        verify(directory, layers=0)


def test_fault_only_in_integer_scores_fails_verification(create_export, tmp_path):
    def replace_relu_with_abs(graph):
        next(node for node in graph.node if node.op_type == "Relu").op_type = "Abs"

    directory = copy_directory(create_export(**INT8), tmp_path)
    edit_graphs(directory, replace_relu_with_abs, "layer_1/prefill.onnx")
    with pytest.raises(VerificationError, match=r"stage 'selection'.*prefill\.onnx"):
        verify(directory, layers=1)


def test_incorrectly_quantized_weights_fail_even_if_graph_matches_them(tmp_path, monkeypatch):
    quantize = QuantizedMatrix.from_float
    monkeypatch.setattr(QuantizedMatrix, "from_float", lambda matrix: quantize(matrix * 1.003))
    with pytest.raises(VerificationError, match=r"stage 'weights': wq_a\.weight does not match the checkpoint"):
        export("preset:tiny", tmp_path / "out", layers=0, max_context=50, **INT8)


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}], ids=str)
def test_weights_on_a_lattice_or_of_any_magnitude_pass(tmp_path, options):
    """FP8 values lie on a lattice, where quantization errors are strongly correlated."""
    tensors, rng = generate_v4_tensors(), np.random.default_rng(0)
    for name in ("wkv", "wq_b", "wo_b"):
        weight = tensors[f"layers.0.attn.{name}.weight"]
        weight.copy_(torch.from_numpy(rng.integers(-1, 2, weight.shape) / 16))
        weight[:8] *= torch.logspace(-7, 0, 8)[:, None]
        weight[8], weight[9, 1:] = 0, 0
    directory = write_checkpoint(tmp_path, TINY, tensors)
    assert export(directory, directory / "out", layers=0, max_context=50, **INT8, **options).verification["passed"]


def test_max_error_limits_quantization_error_and_is_persisted(tmp_path, capsys):
    directory = tmp_path / "out"
    arguments = ("export", "preset:tiny", directory, "--layers", 0, "--max-context", 50, "--weights", "int8")
    status, stdout, message = run_cli(capsys, *arguments, "--max-error", 0.005)
    assert status == 1 and "median quantization error" in stdout
    assert re.search(r"stage 'loss': is 1\.\d+% .* above 0\.50%\n.*raise --max-error", message)
    assert run_cli(capsys, *arguments, "--max-error", 0.005, "--no-verify")[0] == 0
    assert run_cli(capsys, "verify", directory)[0] == 1
    status, stdout, _ = run_cli(capsys, "verify", directory, "--max-error", 0.03, "--json")
    assert (status, json.loads(stdout)["tolerance"]["loss"]) == (0, 0.03)
    for value in (5, 0, "nan"):
        assert "fraction between 0 and 1" in run_failing_command(capsys, "verify", directory, "--max-error", value)
    assert "only with --weights int8" in run_failing_command(
        capsys, "export", "preset:tiny", directory, "--max-error", 0.1
    )


def test_gpu_backends_reject_cpu_tuned_int8_and_suggest_tune_gpu(create_export, capsys):
    assert "export again with --tune gpu" in run_failing_command(capsys, "build", create_export(**INT8))
    for provider in ("cuda", "tensorrt"):
        with pytest.raises(InputError, match="export again with --tune gpu"):
            Session(create_export(**INT8), 0, provider)

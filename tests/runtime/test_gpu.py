"""Numerical tests that require a GPU. Run them with `make test-gpu`."""

import importlib.util

import numpy as np
import pytest
import torch

from csaport.export import build, verify
from csaport.graphs.block import TORCH_DTYPES
from csaport.runtime import DeviceTensor, Model, ProviderError, Session
from csaport.runtime.backends.gpu.device import Device

from ..export.test_model_onnx import ModelLoop, compare_with_model
from ..graphs.test_modules import run_pytorch_block
from ..helpers import (
    GPU_CASES,
    LAYER_KINDS,
    TENSOR_INDICES,
    compute_token_errors,
    copy_directory,
    run_in_chunks,
    sample_normal,
    sample_token_ids,
)

try:
    GPU_TARGET, SKIP_REASON = Device("cuda").target, ""
except ProviderError as error:
    GPU_TARGET, SKIP_REASON = None, str(error)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU_TARGET is None, reason=SKIP_REASON)]


@pytest.fixture(params=["cuda", "tensorrt"])
def create_gpu_export(request, create_export, tmp_path):
    def prepare_export(source, **options):
        export_directory = copy_directory(create_export(source, **{"tune": "gpu"} | options), tmp_path)
        if request.param == "tensorrt":
            if not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
                pytest.skip("neither the tensorrt nor the tensorrt-rtx extra is installed")
            assert build(export_directory)["verification"]["passed"]
        return export_directory, request.param

    return prepare_export


@pytest.mark.parametrize(("source", "options"), GPU_CASES, ids=str)
def test_verification_passes(create_gpu_export, source, options):
    export_directory, provider = create_gpu_export(source, **options)
    assert verify(export_directory, provider=provider)["passed"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("fp16", 4e-3), ("bf16", 0.03)])
def test_a_whole_model_verifies_and_matches_cpu_logits(create_gpu_export, dtype, tolerance):
    (export_directory, provider), ids = (
        create_gpu_export("tiny", whole_model=True, dtype=dtype),
        sample_token_ids(1, 150),
    )
    assert verify(export_directory, provider=provider)["passed"]
    actual, expected = (Model(export_directory, name).run(ids, all_logits=True) for name in (provider, "cpu"))
    assert np.median(compute_token_errors(actual, expected)) < tolerance


def test_an_export_in_the_published_formats_verifies(create_gpu_export):
    export_directory, provider = create_gpu_export("published", whole_model=True, provider="cuda")
    assert verify(export_directory, provider=provider)["kernels"]["passed"]


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_model_onnx_matches_cpu_logits_on_the_stock_cuda_provider(create_export, dtype):
    """The provider multiplies float32 in TF32 by default, so fp32 uses the fp16 tolerance."""
    directory = create_export(whole_model=True, tune="gpu", dtype=dtype, batch_size=3, verify=False)
    Session(directory, 0, "cuda")  # loads CUDA's libraries
    loop = ModelLoop(directory, 3, run=ModelLoop.open_session(directory, "CUDAExecutionProvider"))
    assert np.median(compare_with_model(loop, Model(directory))) < 4e-3


def test_a_session_restores_a_cpu_snapshot_repeatedly(create_gpu_export):
    export_directory, provider = create_gpu_export("tiny", layers=2)
    x = sample_normal(1, 300, 128)
    cpu_session = Session(export_directory)
    gpu_session = Session(export_directory, provider=provider)
    cpu_session.run(x[:, :130])
    state, expected = cpu_session.snapshot(), cpu_session.run(x[:, 130:])
    for _ in range(2):
        gpu_session.restore(state)
        assert compute_token_errors(run_in_chunks(gpu_session, [1, 1, 1, 167], x=x[:, 130:]), expected).max() < 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available in PyTorch")
@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 2e-3), ("bf16", 0.016)])
def test_the_modules_run_on_cuda(create_export, layer, dtype, tolerance):
    x = sample_normal(1, 280, 128)
    actual = run_pytorch_block(create_export(dtype=dtype), layer, {"hidden_states": x}, "cuda")
    assert np.median(compute_token_errors(actual, Session(create_export(), layer).run(x))) < tolerance


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available in PyTorch")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_torch_tensors_round_trip_on_a_non_default_stream(create_gpu_export, dtype):
    export_directory, provider = create_gpu_export("tiny", layers=1, dtype=dtype, batch_size=2)
    x = sample_normal(2, 300, 128)
    host_session = Session(export_directory, provider=provider)
    device_session = Session(export_directory, provider=provider)
    with torch.cuda.stream(torch.cuda.Stream()):
        device_input = torch.from_numpy(x).to("cuda", TORCH_DTYPES[dtype])
        for token_slice in (slice(200), slice(200, 201), slice(201, 300)):
            y = torch.from_dlpack(device_session.run(device_input[:, token_slice]))
            assert y.is_cuda and y.dtype == device_input.dtype
            np.testing.assert_array_equal(y.float().cpu().numpy(), host_session.run(x[:, token_slice]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available in PyTorch")
@pytest.mark.parametrize("options", [{}, {"copy": True}, {"device": "cuda:0"}, {"device": "cpu"}], ids=str)
def test_torch_imports_the_elements_that_an_index_selects(options):
    values = sample_normal(3, 5, 4)
    tensor = DeviceTensor.from_array(Device("cuda"), values)
    for index in TENSOR_INDICES:
        np.testing.assert_array_equal(torch.from_dlpack(tensor[index], **options).cpu().numpy(), values[index])


def test_free_memory_includes_the_blocks_that_the_pool_has_cached():
    gpu = Device("cuda")
    buffer = gpu.allocate(2**33)
    free_bytes = gpu.get_free_bytes()
    buffer.close()
    gpu.synchronize_stream()
    assert gpu.get_free_bytes() > free_bytes + 2**32

"""An unavailable provider raises an error, and never falls back to the CPU."""

import importlib.util
import sys

import numpy as np
import onnxruntime as ort
import pytest

from csaport.runtime import InputError, ProviderError, Session
from csaport.runtime.backends import providers
from csaport.runtime.backends.casts import cast
from csaport.runtime.backends.gpu import cuda
from csaport.runtime.backends.gpu.tensorrt_library import load_tensorrt_library

from ..helpers import run_failing_command, run_in_chunks, sample_normal
from .test_gpu import GPU_TARGET

requires_no_gpu = pytest.mark.skipif(GPU_TARGET is not None, reason="this machine has a GPU")


@requires_no_gpu
@pytest.mark.parametrize("provider", ["cuda", "CUDAExecutionProvider"])
def test_cuda_without_a_gpu_reports_the_install_command(create_export, capsys, provider):
    with pytest.raises(ProviderError, match=r"pip install '.\[cuda\]'"):
        Session(create_export(), 1, provider=provider)
    assert "pip install" in run_failing_command(capsys, "verify", create_export(), "--provider", provider)


@requires_no_gpu
@pytest.mark.skipif(cuda.CUDA not in ort.get_available_providers(), reason="onnxruntime-gpu is not installed")
def test_an_available_provider_that_fails_to_initialize_does_not_fall_back_to_the_cpu(create_export):
    """By default, ONNX Runtime would fall back to the CPU provider."""
    with pytest.raises(ProviderError, match="install"):
        Session(create_export(), 1, provider="TensorrtExecutionProvider")


def test_an_unknown_provider_error_lists_the_available_providers(create_export):
    with pytest.raises(ProviderError, match=r"no provider 'gpu'.*CPUExecutionProvider"):
        Session(create_export(), 1, provider="gpu")


def test_tensorrt_without_engines_reports_the_build_command(create_export):
    with pytest.raises(InputError, match="csaport build"):
        Session(create_export(), 1, provider="tensorrt")


def test_building_without_tensorrt_reports_the_install_command(create_export, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    load_tensorrt_library.cache_clear()
    assert "pip install '.[tensorrt]'" in run_failing_command(capsys, "build", create_export(), "--backend", "tensorrt")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "TensorRT is not installed" in run_failing_command(capsys, "build", create_export())


def test_the_generic_provider_backend_matches_the_cpu_backend(create_export, monkeypatch):
    x = sample_normal(1, 200, 128)
    expected = run_in_chunks(Session(create_export(), 1), [130, 1, 69], x=x)
    monkeypatch.setattr(providers, "CPU", "not by this name")
    session = Session(create_export(), 1, provider="CPUExecutionProvider")
    np.testing.assert_allclose(run_in_chunks(session, [130, 1, 69], x=x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("device", "message"),
    [(1, "requires provider='cuda'"), (-1, "must be an integer"), ("cuda:0", "must be an integer")],
)
def test_an_invalid_device_is_rejected(create_export, device, message):
    with pytest.raises(InputError, match=message):
        Session(create_export(), 1, device=device)


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_fast_casts_match_numpy():
    float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    float32_values = float16_values.astype(np.float32)
    ties = (float32_values[:31743] + float32_values[1:31744]) / 2
    for values in (float16_values, float32_values, ties, np.nextafter(ties, 0), sample_normal(300, 200).T * 1e5):
        target_dtype = np.dtype(np.float32 if values.dtype == np.float16 else np.float16)
        np.testing.assert_array_equal(cast(values, target_dtype), values.astype(target_dtype), strict=True)

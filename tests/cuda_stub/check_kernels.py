"""The GPU kernels in Triton's interpreter, through the real runtime. This needs TRITON_INTERPRET=1."""

import gc

import numpy as np
import pytest

from csaport.export import build
from csaport.runtime import CheckError, DeviceTensor, Engine, InputError, Model, SamplingParams, Stack
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.decoder.drafting import DraftPlanner
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.kernels.gpu import matmul, stages
from csaport.runtime.kernels.gpu.checks import is_valid_sample
from csaport.runtime.kernels.gpu.plan import Plan, Workspace
from csaport.runtime.kernels.gpu.sampling import sample_tokens
from csaport.runtime.kernels.gpu.top_k import add_top_k
from csaport.runtime.kernels.gpu.weights import Matrix
from csaport.runtime.steps import check_inputs, kernel_check
from csaport.runtime.text.sampling import Draw

from ..helpers import assert_close, generate_model_tensors, quantize_like_published, sample_normal, write_checkpoint
from ..kernel_cases import *  # noqa: F403
from ..kernel_cases import FLOAT32_LIMIT, SHORT_MODEL, export_model
from . import engines, interpreter
from .control import counting


@pytest.fixture(scope="module", autouse=True)
def interpret_kernels():
    """The stub's libraries compute nothing, so the kernels do every matmul."""
    with pytest.MonkeyPatch.context() as patch:
        interpreter.install(patch)
        patch.setattr("csaport.runtime.backends.gpu.cuda_matmul.CudaMatmuls.bind", lambda *_: None)
        yield


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    """Collecting a session while a kernel holds the stub's lock would deadlock."""
    gc.disable()


@pytest.fixture
def open_on_gpu():
    return lambda interface, directory, **options: interface(directory, "cuda", **options)


@pytest.fixture
def workspace():
    return Workspace(Device("cuda"), lambda *_: None)


def test_top_k_equals_a_stable_sort_with_ties_and_special_values(workspace, use_small_slices):
    rng, visible_counts = np.random.default_rng(0), [0, 3, 10, 11, 90, 200, 200, 200]
    scores = rng.choice([-np.inf, -1.5, -0.0, 0.0, 1e-40, 2.0], (8, 200), p=[0.1, 0.2, 0.34, 0.34, 0.01, 0.01])
    scores[6], scores[7] = rng.standard_normal(200), -np.inf
    tokens = np.array([[0, count - 1, 0, 1] for count in visible_counts], np.int32)
    arrays = tokens, scores.astype(np.float32), np.full((8, 10), -7)
    tokens, device_scores, selected = (DeviceTensor.from_array(workspace.gpu, x) for x in arrays)
    add_top_k(plan := Plan(workspace), tokens, 1, 1, device_scores, None, selected)
    plan.create_runner()()
    for actual, row, count in zip(selected.numpy().tolist(), scores, visible_counts, strict=True):
        assert actual == [*sorted(np.argsort(-row[:count], stable=True)[:10]), *[-1] * (10 - count)]


def test_sampling_follows_the_nucleus_across_tiles_and_ties(workspace):
    logits = 4 * sample_normal(9000)
    draws = [Draw(0, 1, 0.5), Draw(1, 1, 0), Draw(1, 1, 1 - 2**-53), Draw(2, 0.9, 0.97), Draw(0.7, 1e-9, 0.9)]
    token_ids = sample_tokens(workspace, [DeviceTensor.from_array(workspace.gpu, logits)] * len(draws), draws)
    assert all(map(is_valid_sample, token_ids.numpy().tolist(), [logits] * len(draws), draws, strict=True))
    uniform_logits = DeviceTensor.from_array(workspace.gpu, np.zeros(9000, np.float32))
    assert sample_tokens(workspace, [uniform_logits], [Draw(1, 0.5, 0.9999)]).numpy().tolist() == [4499]


@pytest.mark.parametrize("capability", [80, 89])
def test_every_fp8_value_is_decoded_exactly(workspace, capability):
    workspace.gpu.capability, data = capability, np.arange(256, dtype=np.uint8).reshape(16, 16)
    data[data % 128 == 127] = 0  # NaN
    arrays = np.eye(16, dtype=np.float32), data, np.ones((16, 1), np.float32), np.zeros((16, 16), np.float32)
    x, device_data, scales, y = (DeviceTensor.from_array(workspace.gpu, array) for array in arrays)
    matmul.add_matmul(plan := Plan(workspace), x, Matrix("fp8", device_data, scales, 16, 16, 16, 0, 0), y)
    plan.create_runner()()
    np.testing.assert_array_equal(y.numpy().T, data.view("float8_e4m3fn").astype(np.float32))


@pytest.fixture
def enable_kernel_check(monkeypatch, tmp_path):
    """Only the one-token graphs are compared, since the interpreter is slow."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_check, "STUB_DEVICE_NAME", "")
    monkeypatch.setattr(check_inputs, "MAX_DECODE_ROWS", 0)


def test_the_first_open_raises_for_a_wrong_kernel_and_records_only_a_pass(
    short_model, enable_kernel_check, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(stages, "compute_swiglu", lambda gate, up, limit: gate * up)
        with pytest.raises(CheckError, match="kernel for shared_expert of layer 0 does not match its graph"):
            Model(short_model[1], "cuda")
    for expects_check in (True, False):
        with counting() as counts:
            Model(short_model[1], "cuda")
        assert (counts.captures > 0) == expects_check


def test_the_first_open_accepts_layers_that_share_tensors(create_export, enable_kernel_check):
    with counting() as counts:
        stack = Stack(create_export("v41", provider="cuda", chunk_size=1, verify=False), "cuda")
    assert counts.captures > len(stack.layers) / 2


def test_tensorrt_engines_multiply_between_the_kernels_and_verification_covers_both(tmp_path, install_fake_tensorrt):
    config = SHORT_MODEL | {"num_hidden_layers": 1, "compress_ratios": [4]}
    tensors = quantize_like_published(generate_model_tensors(config))
    tensors["head.weight"] = tensors["head.weight"].float()  # the fake engines take no bf16
    source, directory = write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out"
    export_model(source, directory, provider="tensorrt", max_context=4)
    assert build(directory)["verification"]["kernels"]["passed"]
    manifest = Manifest.load(directory)
    assert len(manifest.matmul_engines) == 3  # the compressors, the router and the head
    model = Model(directory, "tensorrt")
    assert engines.Runtime._latest._load_count == 3
    assert_close(model.run([[1, 2]]), Model(directory).run([[1, 2]]), FLOAT32_LIMIT)
    manifest.matmul_engines = {}
    manifest.save(directory)
    with pytest.raises(InputError, match=r"matmul has no engine\. Build it with: csaport build"):
        Model(directory, "tensorrt")


def test_two_devices_equal_the_cpu_and_share_a_draft_and_a_state_with_it(short_model, monkeypatch):
    model, cpu_model = Model(short_model[1], "cuda", devices=[1, 0]), Model(short_model[1])
    assert [runner.backend.gpu.index for runner in model._executor.attention_runners] == [1, 0]
    (expected,) = cpu_model.generate([[5]], 2)
    drafts = iter([[[expected[1], 0]]])
    monkeypatch.setattr(DraftPlanner, "plan_drafts", lambda *_: next(drafts))
    assert model.generate([[5]], 2, draft="lookup") == [expected]
    expected_logits = cpu_model.run([[9]])
    cpu_model.restore(model.snapshot())
    assert_close(cpu_model.run([[9]]), expected_logits, FLOAT32_LIMIT)


def test_an_engine_samples_on_the_gpu_and_on_the_host_and_reuses_a_prefix(short_model):
    params = [SamplingParams(max_tokens=2, seed=0), SamplingParams(max_tokens=1, temperature=0, logprobs=1)]
    results = []
    for provider in ("cuda", "cpu"):
        engine = Engine(short_model[1], provider, max_sequences=2)
        outputs = engine.generate([[1, 2], [3]], params)
        outputs += engine.generate([[1, 2, *outputs[0].token_ids]], params[1])
        results.append([(output.token_ids, output.cached_token_count) for output in outputs])
    assert results[0] == results[1] and results[0][2][1] == 3

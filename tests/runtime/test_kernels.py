"""The CPU kernels, against the PyTorch modules that define them and the graphs that they replace."""

import gc
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from filelock import FileLock

from csaport.export import VerificationError, bench, export, load_model, verify
from csaport.export.options import make_block, make_decoder_block
from csaport.export.reports import format_benchmark
from csaport.export.source import open_source
from csaport.graphs.decoder.eager import StatefulAttention
from csaport.graphs.decoder.qmoe import QmoeExperts
from csaport.graphs.parts import integer
from csaport.runtime import Model, Session, Stack
from csaport.runtime.errors import CorruptExportError, NotFiniteError
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.kernels import registry
from csaport.runtime.kernels.cpu import attention, experts

from ..helpers import (
    TINY,
    assert_same_state,
    compute_token_errors,
    copy_directory,
    generate_model_tensors,
    sample_normal,
    sample_token_ids,
    write_checkpoint,
)

# 20 heads leave a partial block, and the matrices have every outer Hadamard size.
CONFIG = TINY | {"hidden_size": 256, "moe_intermediate_size": 128, "num_attention_heads": 20, "head_dim": 128}
CONFIG |= {"o_groups": 5, "o_lora_rank": 64, "index_n_heads": 16, "hc_sinkhorn_iters": 3, "vocab_size": 304}
OPTIONS = {"whole_model": True, "qmoe": True, "max_context": 400, "chunk_size": 72}
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:without AVX-512")]


@pytest.fixture(scope="module", autouse=True)
def select_every_kernel():
    """On any CPU, choose the kernels as on one that has only AVX2."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "find_cpu_features", lambda: frozenset({"avx2"}))
        yield


@pytest.fixture(scope="module")
def export_directory(request, tmp_path_factory, select_every_kernel):
    """A verified int8 export, which the workers share, as they then do Numba's cache."""
    worker_directory = tmp_path_factory.getbasetemp()
    directory = (worker_directory.parent if hasattr(request.config, "workerinput") else worker_directory) / "kernels"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "out").exists():
            directory.mkdir(exist_ok=True)
            source = write_checkpoint(directory / "model", CONFIG, generate_model_tensors(CONFIG))
            export(source, directory / "out", weights="int8", **OPTIONS)
    return directory / "out"


def find_runner(model, kind, layer):
    return next(x for x in model._executor.runners if (x.stage.kind, x.stage.layer) == (kind, layer))


def load_experts_module(source_directory, layer=0):
    source = open_source(source_directory)
    decoder = source.enable_whole_model()
    spec = decoder.with_qmoe(next(x for x in source.get_stage_specs([layer]) if x.kind == "experts"))
    block = QmoeExperts(
        spec.config, make_decoder_block(spec, Manifest.load(source_directory.parent / "out").options).settings
    )
    packed = [dict(block.pack_expert(source.get_stage_weights(spec, k).read_fp4)) for k in range(spec.expert_count)]
    block.load_state_dict({name: torch.stack([x[name] for x in packed]) for name in packed[0]}, assign=True)
    return block


def measure_expert_errors(export_directory, token_count):
    """Return the errors of `Model`'s experts against the module. Expert 7 is unused, and the others are uneven."""
    rng, x = np.random.default_rng(token_count), 4 * sample_normal(token_count, CONFIG["hidden_size"])
    selected = np.argsort(rng.random((token_count, 7)) * np.arange(1, 8), axis=1)[:, :3]
    routing_weights, dense_weights = rng.uniform(0.1, 1, selected.shape).astype(np.float32), torch.zeros(token_count, 8)
    dense_weights.scatter_(1, torch.from_numpy(selected), torch.from_numpy(routing_weights))
    expected = load_experts_module(export_directory.parent / "model")(torch.from_numpy(x)[None], dense_weights[None])
    model = Model(export_directory)
    assert find_runner(model, "experts", 0).uses_kernel
    model._executor.experts[0].add_to(actual := np.zeros_like(x), x, selected, routing_weights)
    return compute_token_errors(actual[None], expected["output"].numpy())


def test_every_stage_but_the_embedding_runs_on_a_verified_kernel(export_directory):
    runners = Model(export_directory)._executor.runners
    assert [x.stage.kind for x in runners if not x.uses_kernel] == ["embedding"]
    assert {x.stage.kernel.name for x in runners if x.uses_kernel} == {
        x for x, devices in registry.KERNELS.items() if "cpu" in devices
    } - {"experts"}
    assert Manifest.load(export_directory).verification["kernels"]["passed"]


@pytest.mark.parametrize("token_count", [1, 2, 3, 37])
def test_experts_round_their_inputs_with_int8_weights(export_directory, token_count):
    errors = measure_expert_errors(export_directory, token_count)
    assert errors.min() > 1e-3 and errors.max() < 0.03


def test_experts_keep_float32_precision_without_int8_weights(tmp_path):
    config = CONFIG | {"num_hidden_layers": 1, "compress_ratios": [0], "swiglu_limit": 0}
    tensors = generate_model_tensors(config)
    for key in [key for key in tensors if ".experts." in key and key.endswith("scale")]:
        tensors[key].view(torch.uint8)[::2, 1] -= 12
    export(write_checkpoint(tmp_path / "model", config, tensors), tmp_path / "out", **OPTIONS, verify=False)
    assert [x.stage.kind for x in Model(tmp_path / "out")._executor.runners if x.uses_kernel] == ["experts"]
    assert measure_expert_errors(tmp_path / "out", 11).max() < 2e-6


def test_experts_in_the_layout_for_cuda_equal_their_module(tmp_path):
    config = CONFIG | {"num_hidden_layers": 1, "compress_ratios": [0], "moe_intermediate_size": 384}
    source = write_checkpoint(tmp_path / "model", config, generate_model_tensors(config))
    options = {"provider": "cuda", "dtype": "fp32", "max_context": 8}
    assert export(source, tmp_path / "out", whole_model=True, **options).verification["passed"]
    model, token_ids = Model(tmp_path / "out"), sample_token_ids(1, 7)
    assert [x.stage.kind for x in model._executor.runners if x.uses_kernel] == ["experts"]
    expected = load_model(source, **options)(torch.from_numpy(token_ids), torch.tensor([0]), torch.tensor([7]))
    assert compute_token_errors(model.run(token_ids, all_logits=True), expected).max() < 1e-5


def disable_input_rounding(monkeypatch):
    """The modules round a matmul's inputs to 8 bits, and the kernels to 16."""
    monkeypatch.setattr(integer, "quantize", lambda rows, scale: rows.double() / scale[:, None] + 128)


@pytest.mark.parametrize(
    ("kind", "layer", "tolerance"),
    [
        ("attention_input", 1, 2e-6),
        ("expert_input", 0, 2e-6),
        ("expert_input", 2, 2e-6),
        ("shared_expert", 1, 3e-4),
        ("head", 2, 1e-4),
    ],
)
def test_a_decoder_stage_matches_its_module(export_directory, monkeypatch, kind, layer, tolerance):
    source, rng = open_source(export_directory.parent / "model"), np.random.default_rng(0)
    decoder, runner = source.enable_whole_model(), find_runner(Model(export_directory), kind, layer)
    spec = next(x for x in source.get_stage_specs([layer]) if x.kind == kind)
    block = make_decoder_block(spec, Manifest.load(export_directory).options).load(source.get_stage_weights(spec).read)
    tokens = decoder.generate_inputs(spec, {x.name: (67, *x.shape[2:]) for x in runner.caller_inputs}, rng)
    inputs = {x.name: tokens[x.name].astype(x.dtype)[None] for x in runner.caller_inputs}
    outputs = {name: runner.allocate_output(name, (1, 67), False) for name in runner.token_outputs}
    runner.run_stateless(inputs, outputs)
    disable_input_rounding(monkeypatch)
    expected = {name: x.numpy() for name, x in block(**{k: torch.from_numpy(x) for k, x in inputs.items()}).items()}
    for results in (outputs, expected) if "selected" in outputs else ():
        order = results["selected"].argsort(-1)
        results |= {name: np.take_along_axis(results[name], order, -1) for name in ("selected", "shares")}
    for name, values in outputs.items():
        assert compute_token_errors(values.reshape(67, -1), expected[name].reshape(67, -1)).max() < tolerance, name


@pytest.mark.parametrize("layer", range(3))
def test_attention_matches_its_module(export_directory, monkeypatch, layer):
    source, options = open_source(export_directory.parent / "model"), Manifest.load(export_directory).options
    module = StatefulAttention(
        make_block(source, source.layers[layer], options, 0).load(source.get_layer_weights(layer).read)
    )
    session, errors = Session(export_directory, layer), []
    disable_input_rounding(monkeypatch)
    for x in np.split(sample_normal(1, 300, CONFIG["hidden_size"]), [1, 4, 70, 127, 128, 129, 200, 255, 258], 1):
        step = torch.tensor(session.positions), torch.tensor([x.shape[1]])
        errors += [*compute_token_errors(session.run(x), module(torch.from_numpy(x), *step)["output"].numpy())[0]]
    assert np.quantile(errors, 0.98) < 4e-4  # a near tie may change a selection


def test_logits_and_state_are_close_to_those_of_the_graphs(export_directory, monkeypatch):
    """The graphs round attention's inputs to int8 and the kernels those of the experts, so the two differ by both."""
    ids, model = sample_token_ids(1, 140), Model(export_directory)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "find_cpu_features", lambda: None)
        graph_model = Model(export_directory)
    assert not any(x.uses_kernel for x in graph_model._executor.runners)
    errors = compute_token_errors(model.run(ids, all_logits=True), graph_model.run(ids, all_logits=True))
    assert 1e-3 < np.median(errors) < 0.05
    model.restore(graph_model.snapshot())
    assert np.median(compute_token_errors(*(x.run(ids[:, :9], all_logits=True) for x in (model, graph_model)))) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_attention_does_not_depend_on_the_split_or_the_thread_count(export_directory, seed):
    rng, x = np.random.default_rng(seed), sample_normal(1, 300, CONFIG["hidden_size"], seed=seed)
    whole, split = (Stack(export_directory, threads=threads) for threads in (1, 3))

    def run_layers(stack, hidden_states):
        return np.stack([stack.run(layer, hidden_states) for layer in range(3)], 2)

    boundaries = np.sort([0, 1, 2, 127, 128, *rng.choice(np.arange(3, 127), 6, replace=False), 300])
    actual = [run_layers(split, x[:, start:stop]) for start, stop in itertools.pairwise(boundaries)]
    errors = compute_token_errors(np.concatenate(actual, 1), run_layers(whole, x))
    assert np.quantile(errors, 0.99) < 2e-4  # a near tie may change a selection


def test_bound_steps_equal_unbound_steps_on_any_slots(export_directory):
    bound, unbound = (Model(export_directory, batch_size=3) for _ in range(2))
    unbound._executor.staged_steps.bound_step, keys = None, []
    steps = [[125] * 3, *[[1, 1, 1]] * 5, [0, 2, 2], [0, 2, 2], [1, 0, 1], [0, 0, 9], [1, 2, 1], [1, 1, 1]]
    for seed, lengths in enumerate(steps):
        ids = np.random.default_rng(seed).integers(bound.vocabulary, size=(3, max(lengths)))
        np.testing.assert_array_equal(*(x.run(ids, lengths, all_logits=True) for x in (bound, unbound)))
        keys.append(bound._executor.staged_steps.bound_step._key)
    assert set(keys) == {None, (range(3), 1), (range(1, 3), 2), (range(2, 3), 9)}
    assert_same_state(bound.snapshot(), unbound.snapshot())


def test_rows_of_a_ragged_batch_beyond_the_exported_context_match_single_rows(export_directory):
    ids, lengths = sample_token_ids(4, 450), [450, 0, 7, 131]
    batch, single = Model(export_directory, batch_size=4, max_context=460), Model(export_directory, max_context=460)
    logits = np.stack([batch.run(ids, lengths), batch.run(ids[:, :1], [1, 0, 1, 1])], 1)
    assert not logits[1].any() and batch.positions == [451, 0, 8, 132]
    for row in (0, 2, 3):
        single.reset()
        expected = np.stack([single.run(ids[row : row + 1, :count]) for count in (lengths[row], 1)], 1)
        assert compute_token_errors(logits[row : row + 1], expected).max() < 0.03  # a last bit can change a rounding


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_reaches_the_output_of_every_kernel(export_directory, value):
    model = Model(export_directory)
    model.run(sample_token_ids(1, 200))
    for runner in (x for x in model._executor.runners if x.uses_kernel):
        graph = next(x for x in runner.stage.graphs if x.tokens == 1)
        feeds = {x.name: np.ones(graph.get_port(x.name).shape, x.dtype) for x in runner.caller_inputs}
        next(iter(feeds.values()))[0, 0, 5] = value
        if runner.stage.records:
            feeds |= model._executor.experts[runner.stage.layer].file.get_stacked_weights([])
        output = runner.run_graph(graph, feeds, {"positions": [200], "lengths": [1]}, ["output"])["output"]
        assert not np.isfinite(output).all(), runner.stage.kind


def test_an_overflow_raises_and_changes_nothing(export_directory):
    model, ids = Model(export_directory), sample_token_ids(1, 30)
    expected = model.run(ids)
    model.reset()
    kernel = model._executor.backend.kernels.load_kernel(model._executor.runners.index(find_runner(model, "csa", 1)))
    kernel._layer.kv_norm[3], original = np.inf, kernel._layer.kv_norm[3]
    with pytest.raises(NotFiniteError, match="layer 1"):
        model.run(ids)
    kernel._layer.kv_norm[3] = original
    np.testing.assert_array_equal(model.run(ids), expected)


def test_attention_with_large_logits_passes_verification(export_directory, tmp_path):
    """A softmax amplifies the rounding of the queries' inputs, which the reference does not share with a kernel."""
    tensors = generate_model_tensors(config := CONFIG | {"num_hidden_layers": 1, "compress_ratios": [0]})
    tensors["layers.0.attn.kv_norm.weight"] *= 10
    options = OPTIONS | {"chunk_size": 8, "max_context": 140, "weights": "int8", "max_error": 0.5}
    manifest = export(write_checkpoint(tmp_path / "model", config, tensors), tmp_path / "out", **options)
    assert manifest.verification["kernels"]["passed"]


def replace_layer_field(**fields):
    def inject(monkeypatch):
        get_call = attention.AttentionKernel.get_call

        def get_faulty_call(self, tensors):
            function, matrices, layer, *arguments = get_call(self, tensors)
            return function, matrices, layer._replace(**{k: f(layer) for k, f in fields.items()}), *arguments

        monkeypatch.setattr(attention.AttentionKernel, "get_call", get_faulty_call)

    return inject


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (replace_layer_field(sinks=lambda layer: layer.sinks + 0.1), r"\(csa\), .* stage 'kernel output'"),
        (replace_layer_field(top_k=lambda layer: layer.top_k - 1), r"\(csa\), .* stage 'kernel selection'"),
        (lambda patch: patch.setattr(experts, "EXACT_TERM_COUNT", 1), r"\(experts\), .* stage 'kernel output'"),
    ],
    ids=["sinks", "top-k", "rounded inputs"],
)
def test_verification_detects_a_fault_in_a_kernel(export_directory, tmp_path, monkeypatch, inject_fault, message):
    inject_fault(monkeypatch)
    with pytest.raises(VerificationError, match=message):
        verify(copy_directory(export_directory, tmp_path), layers=1)


def test_an_invalid_kernel_entry_is_reported_and_an_unknown_kernel_is_ignored(export_directory, tmp_path):
    path = copy_directory(export_directory, tmp_path) / "manifest.json"
    fields = json.loads(path.read_text())
    fields["layers"][1]["kernel"]["weights"]["wo_b.codes_0"]["offset"] = 2**40
    path.write_text(json.dumps(fields))
    with pytest.raises(CorruptExportError, match="kernel for csa of layer 1 is invalid"):
        Model(path.parent)
    fields["layers"][1]["kernel"]["name"] = "from a later release"
    path.write_text(json.dumps(fields))
    assert not find_runner(model := Model(path.parent), "csa", 1).uses_kernel
    assert np.isfinite(model.run([[1, 2]])).all()


def test_bench_times_the_layers_kernels_and_the_whole_model(export_directory):
    report = bench(export_directory, contexts=[400])
    assert [step["graph"] for layer in report["layers"] for step in layer["steps"]] == ["kernel"] * 6
    assert [(x["step"], x["context"], x["tokens"]) for x in report["model"]] == [
        ("prefill", 328, 72),
        ("decode", 392, 1),
    ]
    assert all(x["tokens_per_second"] == pytest.approx(1e3 * x["tokens"] / x["ms"]) for x in report["model"])
    assert format_benchmark(report).splitlines()[-4] == "the whole model"
    assert bench(export_directory, layers=0, contexts=[0])["model"] is None


def wait_until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_workers_keep_to_the_thread_count_and_then_sleep(export_directory, thread_count):
    existing_threads, model = set(threading.enumerate()), Model(export_directory, threads=thread_count)
    for _ in range(20):
        model.run([[1]])
        wait_until(lambda model=model: not model._executor.backend.kernels._pool.count_awake_workers())
    assert len(set(threading.enumerate()) - existing_threads) == thread_count - 1
    model = None
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= existing_threads)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_continues_on_its_own_threads(export_directory):
    model, context = Model(export_directory, threads=2), multiprocessing.get_context("fork")
    model.run(sample_token_ids(1, 20))
    queue = context.Queue()
    child = context.Process(target=lambda: queue.put((model.run([[3, 4]]), [x.name for x in threading.enumerate()])))
    child.start()
    logits, thread_names = queue.get(timeout=60)
    child.join()
    np.testing.assert_array_equal(logits, model.run([[3, 4]]))
    assert sum(name.startswith("csaport") for name in thread_names) == 1


RUN_MODEL = """
import sys, numpy as np
from csaport.runtime import Model
from csaport.runtime.kernels.cpu import experts
model = Model(sys.argv[1])
x, selected = np.load(sys.argv[2]), np.tile([1, 4, 6], (7, 1))
model._executor.experts[0].add_to(y := np.zeros_like(x), x, selected, np.ones((7, 3), np.float32))
np.save(sys.argv[2], y)
print(len(experts._run_experts.stats.cache_hits), sum(x.uses_kernel for x in model._executor.runners))
"""


def run_experts_in_subprocess(export_directory, tmp_path, **environment):
    np.save(path := tmp_path / "values.npy", sample_normal(7, CONFIG["hidden_size"]))
    command = [sys.executable, "-c", RUN_MODEL, export_directory, path]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return np.load(path), [int(count) for count in process.stdout.split()]


def test_another_process_loads_the_compiled_kernel_and_the_portable_form_agrees(export_directory, tmp_path):
    expected, (cache_hit_count, _) = run_experts_in_subprocess(export_directory, tmp_path)
    assert cache_hit_count == 1
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    actual, counts = run_experts_in_subprocess(export_directory, tmp_path, **environment)
    assert counts == [0, 3]  # the other kernels need AVX2
    assert np.median(compute_token_errors(actual[None], expected[None])) < 1e-5


COMPILE_FP4_MATMUL = """
import numba
from csaport.runtime.kernels.cpu.fp4_matmul import multiply_fp4
multiply_fp4.compile((numba.uint8[:, ::1], numba.uint8[:, ::1], numba.int8[:, :, ::1], numba.int64[::1]))
print(*multiply_fp4.inspect_asm().values())
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="compiles for x86")
@pytest.mark.parametrize("features", ["+avx2,+fma,+avxvnni", "+avx2,+fma,+avx512f,+avx512vl,+avx512vnni"])
def test_the_fp4_matmul_compiles_to_vnni(features):
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    assembly = subprocess.check_output([sys.executable, "-c", COMPILE_FP4_MATMUL], env=environment, text=True)
    assert "vpdpbusd" in assembly and "vpmaddubsw" not in assembly

"""Tests of the GPU kernels against the PyTorch modules that define them. They run on a GPU, and in the interpreter.

A test module imports them, and defines the fixture `open_on_gpu`: it takes `Stack` or `Model` and their arguments.
"""

import numpy as np
import pytest
import torch

from csaport.export import export, load_block, load_model
from csaport.graphs.block import TORCH_DTYPES
from csaport.runtime import Model, Stack
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.decoder.drafting import DraftPlanner
from csaport.runtime.decoder.step_executor import StepRequest
from csaport.runtime.errors import NotFiniteError
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.placement.sizes import ModelSizes
from csaport.runtime.text.sampling import Draw

from .helpers import (
    DRAFTING_V4,
    DRAFTING_V41,
    SHORT_V41,
    TINY,
    V41,
    compute_token_errors,
    create_v41_config,
    generate_model_tensors,
    quantize_like_published,
    sample_normal,
    sample_token_ids,
    write_checkpoint,
    write_published_checkpoint,
    write_v41_checkpoint,
)

# No size fills its tile, and there are two tiles of heads.
CONFIG = TINY | {"num_attention_heads": 20, "o_groups": 2, "sliding_window": 12, "hc_mult": 3, "hc_sinkhorn_iters": 3}
CONFIG |= {"n_routed_experts": 3, "num_experts_per_tok": 2}
SHORT_MODEL = CONFIG | {"num_hidden_layers": 2, "compress_ratios": [0, 4], "num_attention_heads": 4}
FLOAT32_LIMIT, BFLOAT16_LIMIT = 1e-4, 0.03


def run_modules(source, layers, x, **options):
    """Return each layer's output for `x` [batch, tokens, hidden], as one step from an empty state."""
    dtype, shared, results = TORCH_DTYPES[options["dtype"]], {}, []
    inputs = torch.from_numpy(x).to(dtype), torch.zeros(len(x), dtype=torch.int64), torch.full((len(x),), x.shape[1])
    for layer in layers:
        block = load_block(source, layer, **options | {"chunk_size": x.shape[1]})
        shared_inputs = {port.name: shared[port.name] for port in block.get_input_ports(1)[3:]}
        outputs = block(*inputs, **block.empty_state(), **shared_inputs)
        shared |= {name.removeprefix("next_"): value for name, value in outputs.items()}
        results.append(outputs["output"].float().numpy())
    return np.stack(results)


def compare_stack_with_modules(open_on_gpu, source, directory, layers, steps, **options):
    """Return the errors of the tokens of `steps`, which are (position, token counts). The CPU runs those in between."""
    options = {"provider": "cuda", "dtype": "fp32", "max_context": 400, "chunk_size": 64} | options
    export(source, directory, layers=layers, verify=False, **options)
    x = sample_normal(len(steps[0][1]), 300, Manifest.load(directory).layers[0].caller_inputs[0].shape[-1])
    expected, errors = run_modules(source, layers, x, **options), []
    cpu_stack, gpu_stack = Stack(directory), open_on_gpu(Stack, directory)
    for position, lengths in steps:
        if gpu_stack.positions != [position] * len(x):
            for layer in layers:
                cpu_stack.run(layer, x[:, cpu_stack.positions[0] : position])
            gpu_stack.restore(cpu_stack.snapshot())
        chunk = x[:, position : position + max(lengths)].copy()
        is_valid = np.arange(max(lengths)) < np.array(lengths)[:, None]
        chunk[~is_valid] = np.nan
        for index, layer in enumerate(layers):
            actual = gpu_stack.run(layer, chunk, lengths)
            assert not actual[~is_valid].any()
            errors += [
                *compute_token_errors(actual[is_valid], expected[index, :, position:][:, : max(lengths)][is_valid])
            ]
    return np.array(errors)


@pytest.fixture
def use_small_slices(monkeypatch):
    """Top-k then takes several levels, and long steps are scored in several groups."""
    monkeypatch.setattr("csaport.runtime.kernels.gpu.top_k.MIN_SLICE_SIZE", 32)
    monkeypatch.setattr("csaport.runtime.kernels.gpu.indexer.MAX_SCORE_COUNT", 1)


def test_v4_attention_equals_its_module(open_on_gpu, tmp_path, use_small_slices):
    source, steps = write_published_checkpoint(tmp_path / "source", CONFIG), [(0, [4]), (238, [18]), (256, [1])]
    errors = compare_stack_with_modules(open_on_gpu, source, tmp_path / "out", [0, 1, 2], steps)
    assert errors.max() < FLOAT32_LIMIT


@pytest.mark.parametrize(
    ("options", "max_median"),
    [
        ({"dtype": "bf16"}, BFLOAT16_LIMIT),
        ({"rounding": "deepseek"}, FLOAT32_LIMIT),
        pytest.param({"weights": "int8"}, FLOAT32_LIMIT, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_each_format_equals_its_module_in_a_padded_batch(open_on_gpu, tmp_path, options, max_median):
    source, steps = write_published_checkpoint(tmp_path / "source", SHORT_MODEL), [(130, [2, 2]), (132, [0, 3])]
    errors = compare_stack_with_modules(open_on_gpu, source, tmp_path / "out", [1], steps, batch_size=2, **options)
    assert np.sort(errors)[-2] < max_median  # one token may have a near tie


@pytest.mark.parametrize("rounding", ["none", pytest.param("deepseek", marks=pytest.mark.exhaustive)])
def test_v41_attention_equals_its_module(open_on_gpu, tmp_path, use_small_slices, rounding):
    source, layers = write_v41_checkpoint(tmp_path / "source"), list(range(V41["num_hidden_layers"]))
    steps = [(0, [1]), (201, [1]), (202, [1])] if rounding == "none" else [(201, [1])]
    errors = compare_stack_with_modules(open_on_gpu, source, tmp_path / "out", layers, steps, rounding=rounding)
    assert errors.max() < FLOAT32_LIMIT


def export_model(source, directory, **options):
    options = {"provider": "cuda", "dtype": "fp32", "max_context": 128, "chunk_size": 32} | options
    export(source, directory, whole_model=True, verify=False, **options)
    return load_model(source, **options)


def run_model_module(module, token_ids):
    return module(torch.from_numpy(token_ids), torch.tensor([0]), torch.tensor([token_ids.shape[1]])).numpy()


@pytest.mark.parametrize(
    ("expert_format", "options", "limit"),
    [
        ("fp4", {"dtype": "bf16"}, BFLOAT16_LIMIT),
        ("fp4", {"weights": "int8"}, FLOAT32_LIMIT),
        ("fp8", {}, FLOAT32_LIMIT),
        ("bf16", {"dtype": "fp16"}, BFLOAT16_LIMIT / 8),
        pytest.param("bf16", {"weights": "int8"}, FLOAT32_LIMIT, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_whole_step_equals_the_model_in_each_format(open_on_gpu, tmp_path, expert_format, options, limit):
    config = SHORT_MODEL | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    tensors = generate_model_tensors(config := config | {"expert_dtype": expert_format})
    tensors = quantize_like_published(tensors, includes_experts=expert_format == "fp8")
    module = export_model(write_checkpoint(tmp_path / "source", config, tensors), tmp_path / "out", **options)
    model, token_ids = open_on_gpu(Model, tmp_path / "out"), sample_token_ids(1, 2)
    assert (
        compute_token_errors(model.run(token_ids, all_logits=True), run_model_module(module, token_ids)).max() < limit
    )


def test_a_v41_model_equals_its_module_with_the_prefill_shortcut(open_on_gpu, tmp_path, monkeypatch):
    """Its second layer reuses the first one's entries and selection, and needs only the last two tokens."""
    monkeypatch.setattr("csaport.runtime.decoder.executor.GPU_STEP_TOKENS", 2)
    layers = {"num_hidden_layers": 2, "compress_ratios": [2, 2], "kv_source_layer_ids": [0], "index_topk": 1}
    layers |= {"index_source_layer_ids": [0], "candidate_source_layer_id": -1, "sliding_window": 2}
    config = create_v41_config(SHORT_V41 | layers | {"hc_mult": 3, "num_experts_per_tok": 1})
    source, token_ids = write_published_checkpoint(tmp_path / "source", config), sample_token_ids(1, 4)
    expected = run_model_module(export_model(source, tmp_path / "out", chunk_size=2, rounding="none"), token_ids)
    model = open_on_gpu(Model, tmp_path / "out")
    assert compute_token_errors(model.run(token_ids), expected[:, -1]) < FLOAT32_LIMIT
    assert len({x.skips_last_layers for x in model._executor.captured_steps._ranges[0]._graphs}) == 2


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    """The checkpoint and the export of a model with a hash layer and a CSA layer."""
    directory = tmp_path_factory.mktemp("short_model")
    export_model(source := write_published_checkpoint(directory / "source", SHORT_MODEL), directory / "out")
    return source, directory / "out"


def test_packed_steps_on_any_slots_equal_the_model(open_on_gpu, short_model):
    """The first step has enough assignments for the experts' wide tiles."""
    source, directory = short_model
    model, token_ids = open_on_gpu(Model, directory, batch_size=3, max_context=200), sample_token_ids(3, 32)
    modules = (load_model(source, chunk_size=32) for _ in token_ids)
    expected = np.concatenate(
        [run_model_module(module, row[None]) for module, row in zip(modules, token_ids, strict=True)]
    )
    for lengths in ([22, 0, 3], [1, 0, 1], [0, 1, 1]):
        starts, rows = model.positions, np.flatnonzero(lengths)
        step_ids = [token_ids[row, start : start + max(lengths)] for row, start in enumerate(starts)]
        logits = model.run(step_ids, lengths)
        assert (
            compute_token_errors(logits[rows], expected[rows, np.array(model.positions)[rows] - 1]).max()
            < FLOAT32_LIMIT
        )


def test_generation_samples_on_the_gpu_and_resumes_from_a_snapshot(open_on_gpu, short_model):
    model, cpu_model = open_on_gpu(Model, short_model[1], batch_size=3), Model(short_model[1], batch_size=3)
    prompts, options = [[5], [0], [7]], {"lengths": [1, 0, 1], "temperature": 0.9, "seed": 3}
    assert model.generate(prompts, 2, **options) == cpu_model.generate(prompts, 2, **options)
    snapshot = model.snapshot(0)
    assert (
        compute_token_errors(*(x.conversations[0].next_logits for x in (snapshot, cpu_model.snapshot(0))))
        < FLOAT32_LIMIT
    )
    for x in (model, cpu_model):
        x.reset()
        x.restore(snapshot, 0)
    assert model.generate([[]], 2) == cpu_model.generate([[]], 2)
    model.generation_config.suppress_tokens = list(range(1, model.vocabulary))
    assert model.generate([[]], 1) == [[0]]


def test_a_partly_rejected_draft_leaves_the_state_that_the_cpu_has(open_on_gpu, short_model, monkeypatch):
    model, cpu_model = open_on_gpu(Model, short_model[1]), Model(short_model[1])
    (expected,) = cpu_model.generate([[5]], 5)
    drafts = iter([[[expected[1], 0, 0, 0]], [expected[3:]]])
    monkeypatch.setattr(DraftPlanner, "plan_drafts", lambda *_: next(drafts))
    assert model.generate([[5]], 5, draft="lookup") == [expected] and model.draft_counts == (6, 3)
    for name, tensor in cpu_model._store.current.items():
        np.testing.assert_allclose(model._store.current[name].numpy(), tensor, atol=1e-4)


@pytest.mark.parametrize("is_v41", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_draft_layers_propose_what_the_graphs_do_within_a_step_and_after_it(open_on_gpu, tmp_path, is_v41):
    """The step keeps two of its three tokens, and its keys fill the window."""
    config = {"num_hidden_layers": 1, "compress_ratios": [0], "dspark_target_layer_ids": [0], "sliding_window": 4}
    config |= {"num_nextn_predict_layers": 1, "dspark_block_size": 2, "hc_mult": 3, "num_attention_heads": 4}
    v41_fields = {"kv_source_layer_ids": [], "index_source_layer_ids": [], "candidate_source_layer_id": -1}
    v41_fields |= {"engram_layer_ids": [], "engram_num_embeddings": [], "dspark_target_layer_ids": [0, 0]}
    config = create_v41_config(DRAFTING_V41 | config | v41_fields) if is_v41 else DRAFTING_V4 | config
    export_model(write_published_checkpoint(tmp_path / "source", config), tmp_path / "out", chunk_size=2)
    model, cpu_model = open_on_gpu(Model, tmp_path / "out", batch_size=2), Model(tmp_path / "out", batch_size=2)
    for x in (model, cpu_model):
        x.run([[], [5]])
    sampled_ids = [int(cpu_model.run([[], [6]])[1].argmax())]
    sampled_ids.append(int(cpu_model.run([[], sampled_ids])[1].argmax()))
    expected = cpu_model._executor.propose_blocks([1], sampled_ids[1:])
    inputs, draws = (
        {"token_ids": np.array([6, sampled_ids[0], sampled_ids[1] ^ 1])},
        dict.fromkeys(range(3), Draw(0, 1, 0)),
    )
    outputs = model._executor.execute(StepRequest(inputs, [1], [3], range(3), True, draws=draws, proposes_blocks=True))
    assert outputs["draft_ids"].tolist() == expected.token_ids.tolist()
    assert (
        compute_token_errors(model._executor._draft_layers._graphs[1].logits.numpy(), expected.logits).max()
        < FLOAT32_LIMIT
    )
    model._executor.commit(kept_lengths={1: 2})
    if not is_v41:
        logits = model._executor.propose_blocks([1], sampled_ids[1:]).logits.numpy()
        assert compute_token_errors(logits, expected.logits).max() < FLOAT32_LIMIT


def limit_free_memory(patch, directory, expert_layer_count):
    """Limit free memory to the dense weights, the state, and the experts of `expert_layer_count` layers."""
    sizes = ModelSizes.measure(manifest := Manifest.load(directory), manifest.options.batch_size, 0)
    free_bytes = sizes.count_bytes(range(len(sizes.dense)), False) + expert_layer_count * sizes.experts[0]
    patch.setattr(Device, "get_free_bytes", lambda gpu: free_bytes)


def test_experts_in_host_memory_run_on_the_cpu_or_are_streamed(open_on_gpu, short_model, monkeypatch):
    limit_free_memory(monkeypatch, directory := short_model[1], 1)
    is_faster = "csaport.runtime.kernels.gpu.host_experts.is_streaming_faster"
    monkeypatch.setattr(is_faster, lambda stage, assignment_count, thread_count: assignment_count == 2)
    model, cpu_model = open_on_gpu(Model, directory, expert_device="cpu"), Model(directory)
    assert list(model._executor.backend.host_experts) == [0, 1]
    for token_ids in ([5, 6, 7], [8]):
        assert compute_token_errors(model.run([token_ids]), cpu_model.run([token_ids])) < FLOAT32_LIMIT
        assert ("streamed_experts" in model._executor.backend.kernels.workspace._scratch) == (len(token_ids) == 1)


def test_an_overflow_names_its_row_and_layer_and_commits_nothing(open_on_gpu, short_model):
    model = open_on_gpu(Model, short_model[1], batch_size=2)
    window = model._store.current[model._executor.attention_runners[0].recurrent_state_names[0]]
    model.run([[1], [2]])
    window[1].copy_from(np.full(window.shape[1:], np.inf, np.float32))
    with pytest.raises(NotFiniteError, match="row 1 overflows float32 before or in layer 1, at positions 1 to 1"):
        model.run([[3], [4]])
    assert model.positions == [1, 1]

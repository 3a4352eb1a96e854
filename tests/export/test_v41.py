"""Export and verification of DeepSeek-V4.1, whose layers consume tensors produced by earlier layers."""

import json
from functools import partial

import numpy as np
import onnx
import pytest
import torch

from csaport.export import VerificationError, bench, export, inspect, load_block, verify
from csaport.export.reference import v41 as reference
from csaport.export.reference.formulas import ReferenceValues
from csaport.graphs import V41Attention
from csaport.graphs.parts.selection import select_top_k
from csaport.graphs.v41 import candidates, layer
from csaport.runtime import InputError, Session, Stack
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.steps.runner import StageRunner

from ..helpers import (
    V41,
    assert_close,
    assert_same_state,
    compute_token_errors,
    copy_directory,
    run_cli,
    run_passes,
    sample_normal,
    write_checkpoint,
    write_v41_checkpoint,
)

FAST_OPTIONS = {"max_context": 200, "chunk_size": 16, "tune": "gpu"}
X = sample_normal(6, 1, 200, 128)


@pytest.fixture
def export_directory(create_export):
    return create_export("v41")


@pytest.mark.parametrize(
    ("options", "rounding", "tolerance"),
    [
        pytest.param({"dtype": "fp16"}, "none", 4e-3, marks=pytest.mark.exhaustive),
        ({"dtype": "bf16", "batch_size": 2}, "none", 0.05),
        pytest.param({"dtype": "bf16", "batch_size": 2}, "deepseek", 0.25, marks=pytest.mark.exhaustive),
        ({"weights": "int8", "tune": "cpu"}, "none", 0.05),
        pytest.param({"weights": "int8", "dtype": "fp16", "opset": 18}, "deepseek", 0.25, marks=pytest.mark.exhaustive),
        ({"shards": 2, "form": "mask"}, "deepseek", 1e-5),
        pytest.param(
            {"batch_size": 2, "tune": "cpu", "chunk_size": 2, "opset": 18},
            "deepseek",
            1e-5,
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_option_passes_verification_and_is_close_to_float32(
    create_export, tmp_path, options, tolerance, rounding
):
    """Fake quantization amplifies a small difference to a full quantization step, which changes the top-k selection."""
    export("preset:v41-tiny", tmp_path / "out", **FAST_OPTIONS | options, rounding=rounding, layers=None)
    stack, float32_stack = (
        Stack(tmp_path / "out"),
        Stack(create_export("v41", **FAST_OPTIONS, rounding=rounding, verify=False)),
    )
    actual = run_passes(stack, X.repeat(stack.batch_size, 1), [150, *[1] * 3, 47])[:, -1:]
    errors = np.median(compute_token_errors(actual, run_passes(float32_stack, X, [200])), (1, 2))
    assert errors.max() < tolerance


def test_entry_rounding_matches_reference_at_every_magnitude():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((4000, 16)) * 10 ** rng.uniform(-5, 4, (4000, 1))).astype(np.float32)
    x[0], x[1] = 0, np.arange(16) * 0.25 + 2.25  # row 1 contains rounding ties
    expected = reference.fake_quantize_v41_entries(
        "", ReferenceValues(np.arange(len(x)), x.astype(np.float64)), override=None
    ).values
    np.testing.assert_array_equal(layer.fake_quantize_entries(torch.from_numpy(x)), expected)
    assert np.abs(expected).max() == 6 * 448


def corrupt_keys_on_incomplete_group(monkeypatch):
    execute = StageRunner._execute

    def execute_with_random_keys(self, graph, feeds, control, batch_index):
        if graph.tokens > 1 or control["positions"][0] % 2 or "index_keys" not in self.stage.bindings:
            return execute(self, graph, feeds, control, batch_index)
        keys = self.store.current[self.stage.bindings["index_keys"]]
        original_keys = keys.copy()
        keys[...] = sample_normal(*keys.shape)
        result = execute(self, graph, feeds, control, batch_index)
        keys[...] = original_keys
        return result

    monkeypatch.setattr(StageRunner, "_execute", execute_with_random_keys)


def disable_newest_block_pinning(monkeypatch):
    def select_by_score(self, scores, visible, slot_count):
        masked_scores = torch.where(torch.arange(scores.shape[-1]) < visible[..., None], scores, -3e38)
        return select_top_k(
            masked_scores.reshape(*visible.shape, -1, self.block_size).amax(-1),
            self._count_blocks(visible),
            slot_count,
        )

    monkeypatch.setattr(candidates.CandidateIndexer, "_select_top_blocks", select_by_score)


def score_blocks_by_sum(monkeypatch):
    select_blocks = candidates.CandidateIndexer._select_top_blocks

    def select_by_sum(self, scores, visible, slot_count):
        sums = scores.reshape(*visible.shape, -1, self.block_size).sum(-1, keepdim=True)
        summed_scores = sums.expand(*sums.shape[:-1], self.block_size).reshape(scores.shape)
        return select_blocks(self, summed_scores, visible, slot_count)

    monkeypatch.setattr(candidates.CandidateIndexer, "_select_top_blocks", select_by_sum)


def compute_keys_after_rope(monkeypatch):
    compress = V41Attention.update_compressed_cache

    def rotate_and_compress(self, tokens, state, outputs):
        if self.kind != "full":
            return compress(self, tokens, state, outputs)
        with self.wk.register_forward_pre_hook(
            lambda _, z: tokens.rotation.slice_tokens(slice(z[0].shape[1])).apply(*z)
        ):
            return compress(self, tokens, state, outputs)

    monkeypatch.setattr(V41Attention, "update_compressed_cache", rotate_and_compress)


def normalize_query_heads(monkeypatch):
    attend = V41Attention.compute_attention

    def normalize_and_attend(self, q, *args):
        heads = q.reshape(*q.shape[:2], self.head_count, -1)
        return attend(self, torch.rms_norm(heads.float(), [64], torch.ones(64), 1e-20).to(q.dtype), *args)

    monkeypatch.setattr(V41Attention, "compute_attention", normalize_and_attend)


def ignore_candidates(monkeypatch):
    def select_from_all_keys(self, query, keys, _, visible):
        return self.select_top_entries(query, keys, 200, visible)

    monkeypatch.setattr(candidates.CandidateIndexer, "select_from_candidates", select_from_all_keys)


FAULTS = {
    corrupt_keys_on_incomplete_group: (1, "selection"),
    disable_newest_block_pinning: (3, "candidates"),
    score_blocks_by_sum: (3, "candidates"),
    compute_keys_after_rope: (3, "index_keys"),
    normalize_query_heads: (0, "output"),
    ignore_candidates: (4, "selection"),
}


@pytest.mark.parametrize("options", [{"rounding": "none"}, {"dtype": "bf16"}], ids=str)
@pytest.mark.parametrize("inject_fault", FAULTS)
def test_injected_fault_is_detected_in_its_stage(tmp_path, monkeypatch, inject_fault, options):
    layer_index, stage = FAULTS[inject_fault]
    inject_fault(monkeypatch)
    with pytest.raises(VerificationError) as raised:
        export("preset:v41-tiny", tmp_path / "out", layers=layer_index, **FAST_OPTIONS, **options)
    failed_result = raised.value.report["layers"][-1]
    assert failed_result["layer"] == layer_index and failed_result["failure"]["stage"].startswith(stage)


def test_entries_rounded_with_power_of_two_scales_fail_verification(tmp_path, monkeypatch):
    monkeypatch.setattr(
        layer, "fake_quantize_entries", partial(layer.fake_quantize_blocks, **layer.fake_quantize_entries.keywords)
    )
    with pytest.raises(VerificationError, match="compressed rounding"):
        export("preset:v41-tiny", tmp_path / "out", layers=3, **FAST_OPTIONS)


@pytest.fixture(scope="module")
def two_producer_export(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    sharing = {"kv_source_layer_ids": [0, 1], "index_source_layer_ids": [0, 1, 2], "candidate_source_layer_id": -1}
    source = write_v41_checkpoint(directory / "model", num_hidden_layers=4, compress_ratios=[2] * 4, **sharing)
    export(source, directory / "out", **FAST_OPTIONS)
    return directory / "out"


@pytest.mark.parametrize(
    ("layer_index", "port", "producer_index", "stage"),
    [(2, "index_keys", 0, "selection"), (2, "compressed", 0, "output"), (3, "selected", 1, "output")],
)
def test_port_bound_to_wrong_layer_fails_the_cross_layer_scenario(
    two_producer_export, tmp_path, layer_index, port, producer_index, stage
):
    manifest = Manifest.load(directory := copy_directory(two_producer_export, tmp_path))
    name = manifest.layers[layer_index].bindings[port] = f"layer_{producer_index}.shard_0.{port}"
    if port == "selected":
        manifest.layers[producer_index].bindings[port] = name
        manifest.buffers[name] = manifest.buffers["layer_2.shard_0.selected"]
    manifest.save(directory)
    with pytest.raises(VerificationError) as raised:
        verify(directory, layers=layer_index)
    *earlier_results, failed_result = raised.value.report["layers"]
    assert all(result["passed"] for result in earlier_results) and failed_result["layer"] == layer_index
    assert (failed_result["failure"]["stage"], failed_result["failure"]["scenario"]) == (stage, "the layers together")


@pytest.mark.slow
def test_layers_option_adds_and_logs_producer_layers(tmp_path, capsys, export_directory):
    status, _, stderr = run_cli(
        capsys, "export", "preset:v41-tiny", tmp_path / "out", "--layers", 5, "--max-context", 200
    )
    assert status == 0 and "adding layers 3, 4," in stderr
    stack = Stack(tmp_path / "out")
    assert stack.layers == [3, 4, 5]
    assert_close(run_passes(stack, X, [200]), run_passes(Stack(export_directory), X, [200])[3:])
    assert [result["layer"] for result in verify(export_directory, layers=2)["layers"]] == [1, 2]


def test_shared_cache_is_stored_once_and_saved_state_resumes(export_directory, tmp_path):
    stack = Stack(export_directory)
    run_passes(stack, X, [101])
    caches = [f"layer_{layer_index}.shard_0.{name}" for layer_index in (1, 3) for name in ("compressed", "index_keys")]
    assert [name for name in stack.snapshot().rows[0] if not name.endswith(("window", "tail"))] == caches
    assert [name for name, buffer in stack._store.buffers.items() if buffer.stride] == caches
    stack.save_state(tmp_path / "state")
    initial_state, expected = stack.snapshot(), run_passes(stack, X[:, :, 101:], [1, 98])
    (restored := Stack(export_directory)).load_state(tmp_path / "state")
    for layer_index in restored.layers[:4]:
        restored.run(layer_index, X[layer_index, :, :140])
    with pytest.raises(InputError, match="not finite"):
        restored.run(4, X[4, :, :140] * np.nan)
    assert_same_state(restored.snapshot(), initial_state)
    np.testing.assert_array_equal(run_passes(restored, X[:, :, 101:], [1, 98]), expected)


def test_consumer_layer_requires_a_stack_and_producer_layer_does_not(export_directory):
    with pytest.raises(InputError, match=r"layer 5 takes compressed from layer 3.*Stack\(folder, layers=\[3, 4, 5\]\)"):
        Session(export_directory, 5)
    with pytest.raises(InputError, match="layer 5 takes selected from layer 4"):
        Stack(export_directory, layers=[3, 5])
    assert_close(Session(export_directory, 3).run(X[3]), run_passes(Stack(export_directory), X, [200])[3])


def test_pytorch_modules_consume_shared_outputs(export_directory):
    shared_outputs, expected = {}, run_passes(Stack(export_directory, layers=[3, 4, 5]), X, [100])
    for layer_index, y in zip((3, 4, 5), expected, strict=True):
        block = load_block("preset:v41-tiny", layer_index, max_context=128)
        shared_inputs = {name: shared_outputs[name] for name in block.config.takes()}
        x, control = torch.from_numpy(X[layer_index, :, :100]), (torch.tensor([0]), torch.tensor([100]))
        result = block(x, *control, **block.empty_state(), **shared_inputs)
        shared_outputs |= {name.removeprefix("next_"): value for name, value in result.items()}
        assert np.median(compute_token_errors(result["output"], y)) < 1e-5


def test_reuse_and_reindex_cost_is_independent_of_context_length(tmp_path):
    """The shapes of the intermediate tensors in their graphs are independent of `max_context`."""

    def iter_tensor_types(max_context):
        options = FAST_OPTIONS | {"max_context": max_context, "verify": False, "overwrite": True}
        export("preset:v41-tiny", tmp_path / "out", layers=5, **options)
        for path in ("layer_4/prefill", "layer_4/decode", "layer_5/prefill", "layer_5/decode"):
            graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out" / f"{path}.onnx")).graph
            views = {node.output[0] for node in graph.node if node.op_type == "Reshape"}
            yield [value.type for value in graph.value_info if value.name not in views]

    assert list(iter_tensor_types(2**16)) == list(iter_tensor_types(2**20))


@pytest.mark.slow
def test_commands_support_cross_layer_sharing(export_directory, tmp_path, capsys):
    assert inspect(export_directory)["layers"][5]["takes"] == {"compressed": 3, "selected": 4}
    assert (
        "shared inputs: compressed from layer 3, selected from layer 4"
        in run_cli(capsys, "inspect", export_directory, "--layers", 5)[1]
    )
    timings = bench(export_directory, contexts=[300], threads=1)["layers"]
    assert [result["layer"] for result in timings] == list(range(6)) and all(result["operators"] for result in timings)
    np.save(tmp_path / "x.npy", X[0, 0])
    assert verify(export_directory, layers="4-5", inputs=tmp_path / "x.npy", plot=tmp_path / "plot.png")["passed"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kv_source_layer_ids": []}, "layer 1 has ratio 2, but text_config.kv_source_layer_ids has no layer before"),
        ({"kv_source_layer_ids": [2, 3], "index_source_layer_ids": [2, 3]}, "layer 1 .* no layer before it"),
        ({"kv_source_layer_ids": [1]}, "layer 3 has ratio 1, but its producer in .*kv_source.*, layer 1, has ratio 2"),
        ({"candidate_source_layer_id": 1}, "layer 4 has ratio 1, but its producer in .*candidate_source_layer_id"),
        ({"candidate_source_layer_id": 5}, "candidate_source_layer_id is 5, which has no indexer"),
        ({"index_source_layer_ids": [3, 4]}, "layer 1 is in .*kv_source_layer_ids, so it must also be in index_source"),
        ({"index_source_layer_ids": [0, 1, 3]}, "index_source_layer_ids has layer 0, whose ratio"),
        ({"kv_source_layer_ids": [1, 3, 6]}, "each of text_config.kv_source_layer_ids must be .* 0 to 5"),
        ({"compress_ratios": [0, 4, 4, 1, 1, 1]}, "compress_ratios must be .* 0 to 2, got 4"),
        ({"compress_ratios": [0, 2]}, "has 2 entries"),
        ({"candidate_block_size": 0}, "candidate_block_size must be"),
        ({"index_topk_pattern": "x"}, "index_topk_pattern is an unknown attention setting"),
        ({"head_dim": 48}, r"needs head_dim \(48\) to be a multiple of 32"),
        ({"max_position_embeddings": 100}, "--max-context must be an integer from 1 to 100"),
    ],
)
def test_inconsistent_config_is_rejected(tmp_path, monkeypatch, overrides, message):
    monkeypatch.setattr("csaport.export.source.DirectorySource.validate_layers", lambda *_: None)
    source = write_checkpoint(tmp_path / "model", {"model_type": "deepseek_v41", "text_config": V41 | overrides})
    with pytest.raises(InputError, match=message):
        export(source, tmp_path / "out", **FAST_OPTIONS)


def test_flat_config_is_accepted_and_conflicting_fields_or_unused_tensors_are_rejected(tmp_path):
    source = write_v41_checkpoint(tmp_path / "model")
    (source / "config.json").write_text(json.dumps(V41 | {"model_type": "deepseek_v41_text"}))
    assert export(source, tmp_path / "out", layers=2, **FAST_OPTIONS, verify=False).layer_indices == [1, 2]
    for config, message in [
        ({"index_topk": 3, "text_config": V41}, r"index_topk \(3\) and text_config\.index_topk \(16\) disagree"),
        ({"text_config": V41 | {"index_source_layer_ids": [1, 3]}}, r"has layers\.4\.attn\.indexer.* no such tensor"),
    ]:
        (source / "config.json").write_text(json.dumps({"model_type": "deepseek_v41", **config}))
        with pytest.raises(InputError, match=message):
            export(source, tmp_path / "other", **FAST_OPTIONS)

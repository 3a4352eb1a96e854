"""A whole V4.1 model: its export and verification, its Engram tables and state, and the prefill shortcut."""

import json

import numpy as np
import pytest
import torch

from csaport.export import VerificationError, export, load_model, ngram_files, verify
from csaport.export.checkpoints.tensor_file import TensorFile
from csaport.graphs.decoder.engram import Engram
from csaport.graphs.decoder.hyper_connections import HyperConnection
from csaport.runtime import Engine, InputError, Model, NgramTables, SamplingParams
from csaport.runtime.decoder import ngram_tables
from csaport.runtime.errors import CorruptExportError
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    SHORT_V41,
    SHORT_V41_OPTIONS,
    assert_close,
    assert_same_state,
    copy_directory,
    create_v41_config,
    replace_in_method,
    sample_token_ids,
    write_published_checkpoint,
)
from .test_model_onnx import ModelLoop, compare_with_model

OPTIONS = SHORT_V41_OPTIONS
WINDOW_ONLY = {"num_hidden_layers": 1, "compress_ratios": [0], "engram_layer_ids": [0], "candidate_source_layer_id": -1}
WINDOW_ONLY |= {"kv_source_layer_ids": [], "index_source_layer_ids": []}


def use_own_input_weights(patch):
    replace_in_method(patch, HyperConnection, "forward", "if delayed_weights is None else delayed_weights", "")


def omit_square_root(patch):
    replace_in_method(patch, Engram, "forward", ".sqrt()", "")


def use_another_pad_id(patch):
    replace_in_method(patch, ngram_tables.NgramTables, "list_ngrams", "self._pad_id", "7")


def omit_token_map(patch):
    replace_in_method(patch, ngram_tables.NgramTables, "look_up", "self._token_map", "np.arange(300)")


GRAPH_FAULTS = [use_own_input_weights, omit_square_root]


def write_model(directory, **changes):
    return write_published_checkpoint(directory, create_v41_config(SHORT_V41 | changes))


@pytest.fixture
def source(sources):
    return sources["short_v41"]


@pytest.fixture
def export_directory(short_v41_export):
    return short_v41_export


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        (
            {"num_experts_per_tok": 1, "engram_max_ngram_size": 2},
            {"tune": "cpu", "rounding": "deepseek", "weights": "int8"},
        ),
        ({"hc_mult": 3, "engram_layer_ids": [0]}, {"provider": "cuda", "batch_size": 2}),
    ],
    ids=["cpu", "cuda"],
)
def test_an_export_passes_verification(tmp_path, changes, options):
    report = export(write_model(tmp_path / "source", **changes), tmp_path / "out", **OPTIONS | options).verification
    assert report["model"]["passed"] and "engram" in {layer["kind"] for layer in report["layers"]}


@pytest.mark.slow
@pytest.mark.parametrize("plant_fault", [*GRAPH_FAULTS, use_another_pad_id, omit_token_map])
def test_verification_detects_a_fault(tmp_path, monkeypatch, plant_fault):
    plant_fault(monkeypatch)
    with pytest.raises(VerificationError, match=r"engram|attention_input"):
        export(write_model(tmp_path / "source", **WINDOW_ONLY), tmp_path / "out", **OPTIONS)


def test_the_model_equals_its_module_in_a_larger_batch_and_context_and_after_load_state(
    source, export_directory, tmp_path
):
    token_ids, module = sample_token_ids(3, 230), load_model(source, rounding="none", batch_size=3, chunk_size=230)
    expected = module(torch.from_numpy(token_ids), torch.zeros(3, dtype=torch.int64), torch.full((3,), 230)).numpy()
    model = Model(export_directory, batch_size=3, max_context=230)
    for lengths in ([1, 0, 40], [1, 2, 0], [205, 1, 1], [3, 30, 1]):
        starts = model.positions
        logits = model.run(
            [row[x : x + n] for row, x, n in zip(token_ids, starts, lengths, strict=True)], all_logits=True
        )
        for row in np.flatnonzero(lengths):
            assert_close(logits[row, : lengths[row]], expected[row, starts[row] : model.positions[row]], 1e-4)
        model.save_state(tmp_path / "state")
        model.reset()
        model.load_state(tmp_path / "state")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_model_onnx_for_a_cpu_reads_the_table_itself(tmp_path, dtype):
    source = write_published_checkpoint(
        tmp_path / "source", create_v41_config(SHORT_V41 | WINDOW_ONLY), table_dtype=dtype
    )
    export(source, tmp_path / "out", **OPTIONS | {"tune": "cpu", "max_context": 400, "chunk_size": 2, "verify": False})
    assert compare_with_model(ModelLoop(tmp_path / "out", 3), Model(tmp_path / "out", batch_size=3)).max() < 1e-5


def test_model_onnx_for_a_gpu_takes_the_rows(export_directory):
    loop, token_ids = ModelLoop(export_directory, 1), sample_token_ids(1, 70)
    tables, model, run_session = NgramTables(export_directory), Model(export_directory), loop.run_graph
    for start, stop in ((0, 2), (2, 69), (69, 70)):
        rows = {name: x[None] for name, x in tables.read_rows(token_ids[0, :stop], start).items()}
        loop.run_graph = lambda feeds, rows=rows: run_session(feeds | rows)
        assert_close(
            loop.step(token_ids[:, start:stop], np.array([stop - start])), model.run(token_ids[:, start:stop]), 1e-4
        )


def test_the_shortcut_gives_the_same_logits_and_state_and_one_token_fewer_does_not(export_directory, monkeypatch):
    monkeypatch.setattr("csaport.runtime.decoder.executor.PASS_TOKENS", 1)
    model, token_ids = Model(export_directory), sample_token_ids(1, 16 * 5 + 15)
    executor, last_layer_counts = model._executor, []
    executor.attention_runners[-1].observer = lambda *arguments: last_layer_counts.append(len(arguments[-1]["output"]))

    def run_prompt(ids, **options):
        model.reset()
        last_layer_counts.clear()
        return model.run(ids, **options), model.snapshot()

    expected_logits, expected_state = run_prompt(token_ids, all_logits=True)
    assert executor.suffix_length == 2 * (SHORT_V41["sliding_window"] - 1) + 1 == 15
    logits, state = run_prompt(token_ids)
    assert sum(last_layer_counts) == 15
    assert_close(logits, expected_logits[:, -1])
    for name, entries in expected_state.rows[0].items():
        np.testing.assert_allclose(state.rows[0][name], entries, atol=1e-5)
    executor.suffix_length = 14
    assert np.abs(run_prompt(token_ids[:, :-1])[0] - expected_logits[:, -2]).max() > 1e-4


def test_an_engine_caches_only_states_that_the_shortcut_has_left_exact(export_directory):
    engine, model = Engine(export_directory, prefill_tokens=8), Model(export_directory)
    prompt, params = (
        sample_token_ids(150).tolist(),
        SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, logprobs=0),
    )
    engine.submit([5], params)
    engine.step()
    cancelled = engine.submit(prompt, params)
    for _ in range(5):
        engine.step()
    assert cancelled.sequences[0].min_save_position > cancelled.sequences[0].position == 40
    prompts = [[*prompt[:44], 9], [*prompt[:100], 9], prompt[:100] + [8] * 3]
    requests = [engine.submit(ids, params) for ids in prompts[:1]]
    engine.step()
    engine.cancel(cancelled)
    outputs = [*engine.generate(prompts[1:], params), requests[0].read_output()]
    assert outputs[1].cached_token_count == 100
    for output in outputs:
        model.reset()
        logits = model.run([output.prompt_token_ids], all_logits=True)[0, -1]
        assert output.logprobs[0].logprob == pytest.approx(logits.max() - np.log(np.exp(logits).sum()), abs=1e-4)


def test_a_table_is_never_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(ngram_files, "_CHUNK_ELEMENTS", 2**16)
    source = write_model(tmp_path / "source", **WINDOW_ONLY, engram_num_embeddings=[2**20])
    read_sizes, read_values = [], TensorFile._read_values
    monkeypatch.setattr(TensorFile, "_read_values", lambda *x: read_sizes.append(x[-1].nbytes) or read_values(*x))
    table_bytes = export(source, tmp_path / "out", **OPTIONS).decoder.tables[0].bytes
    assert table_bytes == 40 * 2**20 > 50 * max(read_sizes)


def test_a_corrupt_table_row_is_detected_when_it_is_read_and_by_verification(export_directory, tmp_path):
    directory = copy_directory(export_directory, tmp_path)
    model, (table,) = Model(directory), Manifest.load(directory).decoder.tables
    model.run([[5]])
    state, records = model.snapshot(), np.memmap(directory / table.path, np.uint8, "r+").reshape(-1, table.record_bytes)
    records[: table.moduli[0]] = 0
    with pytest.raises(CorruptExportError, match=r"checksum mismatch for row \d+ of .*table.bin"):
        model.run([[6]])
    assert_same_state(model.snapshot(), state)
    with pytest.raises(VerificationError, match="checksum mismatch for row 0"):
        verify(directory, layers=table.layer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (None, "has no tokenizer.json, from which the Engram's token map"),
        ({"engram_compressed_vocab_size": 200}, "261 tokens with .* engram_compressed_vocab_size=200"),
        ({"engram_num_embeddings": [10]}, "engram_num_embeddings of layer 1 must be an integer from"),
        ({"engram_num_embeddings": [5000]}, r"engram.embed.weight has shape \[660, 32\]"),
        ({"engram_layer_ids": []}, "the checkpoint has layers.1.engram"),
        ({"num_hash_layers": 1}, "V4.1 has no hash routing"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_checkpoint_that_does_not_fit_its_engram_is_refused(source, tmp_path, changes, message):
    directory = copy_directory(source, tmp_path)
    if changes is None:
        (directory / "tokenizer.json").unlink()
    else:
        (directory / "config.json").write_text(json.dumps(create_v41_config(SHORT_V41 | changes)))
    with pytest.raises(InputError, match=message):
        export(directory, tmp_path / "out", **OPTIONS)


def test_a_longer_context_is_refused_if_the_shared_selections_are_too_narrow(source, tmp_path):
    export(source, tmp_path, **OPTIONS | {"max_context": 8, "chunk_size": 1, "verify": False})
    with pytest.raises(InputError, match="export again with --max-context 9"):
        Model(tmp_path, max_context=9)


@pytest.mark.slow
def test_a_miniature_with_the_published_layers_and_tensor_names_generates(tmp_path):
    layers = {"num_hidden_layers": 40, "compress_ratios": [0, 0, *[2] * 18, *[1] * 20, 0, 0, 0], "sliding_window": 128}
    layers |= {"kv_source_layer_ids": [2, 8, 14, 20], "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36]}
    layers |= {"candidate_source_layer_id": 20, "engram_layer_ids": [1, 14], "engram_num_embeddings": [660, 864]}
    unused_names = [
        "vision.blocks.0.attn.wqkv.weight",
        "aligner.w1.weight",
        "image_start",
        "image_end",
        "image_newline",
    ]
    unused_names += ["mtp.0.main_proj.weight", *(f"layers.{layer}.ffn.gate.bias_vl" for layer in range(40))]
    config = create_v41_config(SHORT_V41 | layers) | {"image_token_id": 299}
    source = write_published_checkpoint(tmp_path / "source", config, {name: torch.zeros(3) for name in unused_names})
    export(source, tmp_path / "out", **OPTIONS | {"chunk_size": 1, "max_context": 16, "verify": False})
    model = Model(tmp_path / "out")
    assert len(model.generate([[5, 6]], 2, stop_at_eos=False)[0]) == 2 and model._executor.suffix_length == 2414

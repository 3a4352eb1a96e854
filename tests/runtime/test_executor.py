"""Slots, load-time sizes, partial commits, layer ranges and the linked decode step."""

import json

import numpy as np
import pytest
import torch

from csaport.export import export, load_model
from csaport.export.timing.snapshots import create_random_snapshot
from csaport.runtime import InputError, Model, Snapshot
from csaport.runtime.backends.binding import BoundSession
from csaport.runtime.backends.providers import ExecutionConfig
from csaport.runtime.decoder.executor import Executor
from csaport.runtime.decoder.step_executor import StepRequest
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.steps.runner import StageRunner

from ..helpers import (
    ROOT,
    TINY,
    assert_close,
    assert_same_state,
    copy_directory,
    generate_model_tensors,
    run_cli,
    sample_token_ids,
    write_checkpoint,
)

IDS = sample_token_ids(5, 700)


@pytest.fixture(scope="module")
def export_directory(create_export):
    return create_export(whole_model=True, batch_size=3)


@pytest.fixture(scope="module")
def expected_logits():
    """For every token of IDS, from the PyTorch model that defines the export."""
    model = load_model("preset:tiny", batch_size=5, max_context=700, chunk_size=700)
    with torch.no_grad():
        return model(torch.from_numpy(IDS), torch.zeros(5, dtype=torch.int64), torch.full((5,), 700)).numpy()


def open_executor(directory, slot_count=3, layers=None):
    return Executor(directory, Manifest.load(directory), ExecutionConfig(), slot_count, 600, layers)


def run_lengths(model, lengths, expected_logits):
    """Continue each row of IDS by its entry in `lengths`, and compare the logits."""
    starts = model.positions
    logits = model.run(
        [IDS[row, start : start + length] for row, (start, length) in enumerate(zip(starts, lengths, strict=True))]
    )
    assert model.positions == [start + length for start, length in zip(starts, lengths, strict=True)]
    for row in np.flatnonzero(lengths):
        assert_close(logits[row], expected_logits[row, model.positions[row] - 1])


def assert_close_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, entries in expected.items():
        np.testing.assert_allclose(actual[name], entries, atol=1e-4, strict=True)


@pytest.fixture
def executed_graphs(monkeypatch):
    """The file name and batch size of each step of layer 1's attention."""
    steps, execute = [], StageRunner._execute

    def record_step(runner, graph, *arguments):
        if runner.stage.kind == "csa":
            steps.append((graph.path.split("/")[-1], graph.inputs[0].shape[0]))
        return execute(runner, graph, *arguments)

    monkeypatch.setattr(StageRunner, "_execute", record_step)
    return steps


@pytest.mark.parametrize(("batch_size", "max_context"), [(2, 400), (5, None), (5, 700), (1, 700)])
def test_any_batch_size_and_context_give_the_pytorch_models_logits(
    export_directory, expected_logits, batch_size, max_context
):
    model, rng = (
        Model(export_directory, batch_size=batch_size, max_context=max_context),
        np.random.default_rng(batch_size),
    )
    assert (model.batch_size, model.max_context) == (batch_size, max_context or 600)
    for step in range(16):
        lengths = rng.choice([0, 1, 1, 1, 3, 40, 200] if step % 3 else [0, 1, 1], batch_size)
        run_lengths(
            model, np.minimum(lengths, model.max_context - 6 - np.array(model.positions)).tolist(), expected_logits
        )
    run_lengths(model, [model.max_context - 6 - model.positions[0], *[0] * (batch_size - 1)], expected_logits)
    for length in (1, 4, 1):
        run_lengths(model, [length] * batch_size, expected_logits)
    with pytest.raises(InputError, match=f"capacity of {model.max_context}: .* set a larger --max-context"):
        model.run([[5]])


@pytest.mark.slow
@pytest.mark.usefixtures("force_shared_session")
@pytest.mark.parametrize("options", [{"weights": "int8"}, {"dtype": "bf16", "rounding": "deepseek"}], ids=str)
def test_the_dynamic_graph_shares_a_session_with_the_static_graphs(create_export, executed_graphs, options):
    directory = create_export(whole_model=True, verify=False, max_context=64, **options)
    batched, single = Model(directory, batch_size=4, threads=2), Model(directory)
    batched.run(IDS[:4, :20], [20, 0, 0, 7])
    snapshots = [batched.snapshot(row) for row in range(4)]
    executed_graphs.clear()
    logits = batched.run(IDS[:4, 20:21])
    assert executed_graphs == [("dynamic.onnx", 4)]
    assert (
        len(
            {
                id(graph.session)
                for graph in batched._executor.backend._graphs.values()
                if "selected" in graph.outputs and "next_window" in graph.outputs
            }
        )
        == 1
    )
    for row, snapshot in enumerate(snapshots):
        single.restore(snapshot)
        assert_close(logits[row], single.run(IDS[row : row + 1, 20:21])[0], 0.05)


def test_a_single_active_slot_runs_a_static_graph_until_the_exports_capacity(export_directory, executed_graphs):
    model = Model(export_directory, batch_size=8, max_context=1000)
    for length in (599, 1, 1):
        model.run(IDS[:, :length], [0, 0, 0, 0, length])
    assert executed_graphs[-2:] == [("row-decode.onnx", 1), ("dynamic.onnx", 1)]


def test_a_version_2_export_takes_any_batch_size_and_no_longer_context():
    directory = ROOT / "tests/stored/v2-whole"
    ids, capacity = list(range(2, 18)), Model(directory / "export").max_context
    logits = Model(directory / "export", batch_size=3).run([ids[:4], [], ids])
    assert_close(logits[2], np.load(directory / "logits.npy")[0], 1e-5)
    with pytest.raises(InputError, match=f"no dynamic graphs: export again with --max-context {capacity + 1}"):
        Model(directory / "export", max_context=capacity + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer from 1 to 1024"),
        ({"max_context": 1.5}, "max_context must be an integer"),
        ({"max_context": 2**25}, "max_context must be an integer from 1 to"),
    ],
)
def test_an_invalid_size_is_named(export_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        Model(export_directory, **arguments)


def test_the_generate_command_takes_a_longer_context(export_directory, capsys):
    arguments = ["generate", export_directory, "x" * 610, "--max-context", 612, "--json"]
    report = json.loads(run_cli(capsys, *arguments)[1])
    assert (report["prompt_tokens"], report["new_tokens"], report["at_capacity"]) == (610, 2, True)


@pytest.mark.parametrize(("position", "length"), [(0, 3), (122, 8), (126, 3), (120, 20), (3, 150)])
def test_a_step_keeps_only_its_first_tokens(export_directory, expected_logits, position, length):
    """Up to 8 tokens, the state is cut back. With more, the kept tokens are computed again."""
    executor, reference = open_executor(export_directory), Model(export_directory)
    for kept_count in sorted({0, 1, 2, length // 2, length - 2, length - 1}):
        executor.store.replace(dict.fromkeys(range(3), (0, {})))
        if position:
            executor.execute(StepRequest({"token_ids": IDS[[2, 0], :position].ravel()}, [2, 0], [position] * 2))
            executor.commit()
        executor.execute(
            StepRequest({"token_ids": IDS[[2, 0], position : position + length].ravel()}, [2, 0], [length] * 2)
        )
        executor.commit(kept_lengths={2: kept_count})
        reference.reset()
        reference.run(IDS[:3], lengths := [position + length, 0, position + kept_count])
        assert list(executor.store.positions) == lengths
        for slot in (0, 2):
            assert_close_state(executor.store.read_state(slot), reference._store.read_state(slot))
        for name, buffer in executor.store.buffers.items():
            assert not executor.store.read(name, 2, buffer.count_filled_rows(lengths[2]), buffer.shape[-2]).any()
        logits = executor.execute(StepRequest({"token_ids": IDS[2, lengths[2] :][:1]}, [2], [1], [0]))["logits"]
        assert_close(logits[0], expected_logits[2, lengths[2]])


def test_ranges_of_layers_run_alone_from_their_own_files(export_directory, expected_logits, tmp_path):
    directory = copy_directory(export_directory, tmp_path)
    first = open_executor(directory, layers=range(1))
    (directory / "layer_0/weights.bin").unlink()
    executors = [first, open_executor(directory, layers=range(1, 2)), open_executor(directory, layers=range(2, 3))]
    assert [executor.output_names for executor in executors[:2]] == [x.input_names for x in executors[1:]]
    for start, stop in [(0, 130), (130, 131)]:
        values, length = {"token_ids": IDS[:2, start:stop].ravel()}, stop - start
        for executor in executors:
            values = executor.execute(StepRequest(values, [0, 1], [length] * 2, [length - 1, 2 * length - 1]))
            executor.commit()
        assert_close(values["logits"], expected_logits[:2, stop - 1])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda program: program.insert(1, program.pop(2)), "no earlier stage writes it"),
        (lambda program: program[1]["inputs"].update(y="embedding.next_streams"), "with that shape"),
        (lambda program: program[1]["inputs"].pop("y"), "not the ports of attention_input"),
        (lambda program: program.pop(), "does not have the stages"),
    ],
)
def test_a_corrupt_program_is_refused(export_directory, tmp_path, corrupt, message):
    manifest = json.loads((export_directory / "manifest.json").read_text())
    corrupt(manifest["decoder"]["program"])
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        Model(tmp_path)


@pytest.mark.usefixtures("link_small_models")
def test_a_small_model_decodes_any_slots_in_one_call(export_directory, expected_logits, monkeypatch):
    model, calls, call = Model(export_directory, batch_size=5, max_context=700), [], BoundSession.__call__
    run_lengths(model, [120, 0, 3, 0, 125], expected_logits)
    monkeypatch.setattr(BoundSession, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    for lengths in [[1, 1, 1, 1, 1], [0, 0, 1, 0, 1], [1, 0, 0, 0, 0]] * 5:
        run_lengths(model, lengths, expected_logits)
    assert len(calls) == 15
    run_lengths(model, [2, 2, 2, 2, 2], expected_logits)


@pytest.mark.usefixtures("link_small_models")
def test_a_small_model_does_not_link_a_corrupt_expert(export_directory, tmp_path):
    directory = copy_directory(export_directory, tmp_path)
    (path := directory / "layer_1/experts/experts.bin").write_bytes(bytes(path.stat().st_size))
    model = Model(directory)
    with pytest.raises(InputError, match="checksum mismatch for expert"):
        model.run([[5]])


@pytest.mark.parametrize(
    ("tensor_name", "location"),
    [
        ("layers.1.ffn.gate.weight", "layer 2"),
        ("layers.2.attn.compressor.wkv.weight", "layer 2"),
        ("head.weight", "the head"),
    ],
)
def test_an_overflow_is_located_and_changes_nothing(tmp_path, request, tensor_name, location):
    tensors = generate_model_tensors()
    tensors[tensor_name] = tensors[tensor_name].float()
    tensors[tensor_name][0] = 3e38 * tensors[tensor_name][0].sign()
    manifest = export(
        write_checkpoint(tmp_path, TINY, tensors),
        tmp_path / "out",
        whole_model=True,
        max_context=301,
        chunk_size=1,
        verify=False,
    )
    staged_model, past = Model(tmp_path / "out"), create_random_snapshot(manifest, manifest.layers, 300)
    request.getfixturevalue("link_small_models")
    for model in (staged_model, Model(tmp_path / "out")):
        model.restore(initial_state := Snapshot(model.snapshot().stages, past.positions, past.rows))
        with pytest.raises(InputError, match=f"overflows .* before or in {location}"):
            model.run([[5]])
        assert_same_state(model.snapshot(), initial_state)

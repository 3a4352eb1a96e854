import itertools
import json
import math
import subprocess
import sys

import numpy as np
import pytest

from csaport.export import export
from csaport.runtime import InputError, Model, ProviderError, Stack
from csaport.runtime.decoder import staged_steps
from csaport.runtime.decoder.experts import Experts
from csaport.runtime.format import expert_weights
from csaport.runtime.format.manifest import Manifest

from ..helpers import (
    TINY,
    assert_close,
    assert_same_state,
    copy_directory,
    generate_model_tensors,
    run_cli,
    run_failing_command,
    run_passes,
    sample_normal,
    sample_token_ids,
    write_checkpoint,
)

PROMPTS = [sample_token_ids(length, seed=length).tolist() for length in (140, 1, 37)]


@pytest.fixture(scope="module")
def export_directory(create_export):
    return create_export(whole_model=True, batch_size=3)


@pytest.fixture(scope="module")
def shared_model(export_directory):
    return Model(export_directory)


@pytest.fixture
def model(shared_model):
    shared_model.reset()
    return shared_model


def run_unbatched(model, prompt, run_batch):
    model.reset()
    return run_batch([prompt])[0]


def test_rows_of_unequal_length_match_unbatched_runs(model):
    last_logits = model.run(PROMPTS)
    assert model.positions == [140, 1, 37] and last_logits.shape == (3, 300)
    padded = np.array([[*prompt, *[-100] * (140 - len(prompt))] for prompt in PROMPTS])
    model.reset()
    all_logits = model.run(padded, [140, 1, 37], all_logits=True)
    assert not all_logits[1, 1:].any()
    for row, prompt in enumerate(PROMPTS):
        assert_close(last_logits[row], run_unbatched(model, prompt, model.run))
        assert_close(all_logits[row, len(prompt) - 1], last_logits[row])
    model.reset()
    batched_ids = model.generate(PROMPTS, 6)
    assert batched_ids == [run_unbatched(model, prompt, lambda rows: model.generate(rows, 6)) for prompt in PROMPTS]


def test_a_long_prompt_is_split_into_passes_and_a_late_failure_rolls_back_all_of_them(
    export_directory, model, monkeypatch
):
    ids = sample_token_ids(2, 400)
    expected = model.run(ids, [400, 150], all_logits=True)
    monkeypatch.setattr("csaport.runtime.decoder.executor.PASS_TOKENS", 1)
    chunked_model = Model(export_directory)
    chunked_model.run(ids[:, :9])
    initial_state, call_counter, original_logits = chunked_model.snapshot(), itertools.count(), staged_steps._run_head

    def interrupt_third_call(*arguments):
        if next(call_counter) == 2:
            raise KeyboardInterrupt
        return original_logits(*arguments)

    monkeypatch.setattr(staged_steps, "_run_head", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        chunked_model.run(ids[:, 9:], all_logits=True)
    assert_same_state(chunked_model.snapshot(), initial_state)
    np.testing.assert_allclose(chunked_model.run(ids[:, 9:], [391, 141], all_logits=True), expected[:, 9:], atol=1e-4)


def test_only_requested_logits_and_selected_experts_are_computed(export_directory, monkeypatch):
    head_row_counts, used_experts, digest_calls = [], [], []
    original_logits, original_weights = staged_steps._run_head, Experts._get_weights
    monkeypatch.setattr(
        expert_weights,
        "compute_content_digest",
        lambda *data, original=expert_weights.compute_content_digest: digest_calls.append(1) or original(*data),
    )
    monkeypatch.setattr(
        staged_steps,
        "_run_head",
        lambda *arguments: head_row_counts.append(len(arguments[-1])) or original_logits(*arguments),
    )
    monkeypatch.setattr(
        Experts, "_get_weights", lambda self, index: used_experts.append(index) or original_weights(self, index)
    )
    model = Model(export_directory)
    assert not digest_calls
    model.run([[5]])
    assert len(used_experts) == len(digest_calls) == 3 * 3
    model.generate(PROMPTS, 3, stop_at_eos=False)
    assert head_row_counts == [1, 3, 3, 3, 3] and len(digest_calls) <= 3 * 8


def test_generate_continues_from_the_state_and_appends_every_new_token(model, tmp_path):
    (first_ids,) = model.generate(PROMPTS[:1], 5)
    model.save_state(tmp_path / "state")
    (second_ids,) = model.generate([[7, 8]], 5)
    assert model.positions == [152, 0, 0]
    assert second_ids == run_unbatched(model, [*PROMPTS[0], *first_ids, 7, 8], lambda rows: model.generate(rows, 5))
    model.load_state(tmp_path / "state")
    assert model.generate([[7, 8]], 5) == [second_ids]


def test_rows_stop_at_eos_and_at_the_context_capacity(model, monkeypatch):
    ids_ignoring_eos = model.generate(PROMPTS, 8, stop_at_eos=False)
    monkeypatch.setattr(model, "eos_token_ids", [eos_id := ids_ignoring_eos[0][2]])
    model.reset()
    ids_until_eos = model.generate(PROMPTS, 8)
    assert ids_until_eos == [row[: row.index(eos_id) + 1] if eos_id in row else row for row in ids_ignoring_eos]
    assert len(ids_until_eos[0]) <= 3 < max(map(len, ids_until_eos))
    model.reset()
    assert list(map(len, model.generate([[2] * 597, [], [3]], 8, stop_at_eos=False))) == [3, 0, 8]


def test_seeded_sampling_is_deterministic_and_independent_of_other_rows(model):
    def sample_first_row(rows, seed):
        model.reset()
        return model.generate(rows, 8, temperature=1.5, top_p=0.9, seed=seed)[0]

    assert sample_first_row(PROMPTS[1:], 1) == sample_first_row(PROMPTS[1:2], 1) != sample_first_row(PROMPTS[1:2], 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run([[5, 300]]), "token id 300 at row 0, token 1 is out of range: the vocabulary has 0 to 299"),
        (lambda m: m.generate([[5], [-1]]), "token id -1 at row 1"),
        (lambda m: m.run([5, 6]), "a row for each sequence"),
        (lambda m: m.run([[5.0]]), "must be integers"),
        (lambda m: m.generate("Once"), "must be integers"),
        (lambda m: m.run([[5]] * 4), "use Model\\(batch_size=4\\)"),
        (lambda m: m.run([[5, 6], [5]], [2, 2]), "row 1 has 1 tokens"),
        (lambda m: m.run([[5] * 598]), "598 more tokens would exceed the capacity of 600"),
        (lambda m: m.stream("x" * 598), "capacity of 600"),
        (lambda m: m.stream(""), "the prompt is empty"),
        (lambda m: m.stream("\udce9"), "not valid UTF-8"),
        (lambda m: m.stream("a", system="b"), "first turn of a chat: add --chat"),
        (lambda m: m.stream("a", system="b", chat=True), "first turn of a chat: call reset"),
        (lambda m: m.stream("x " * 5_000_000), "more tokens than the capacity of 600"),
        (lambda m: m.stream("x " * 5_000_000, chat=True), "more tokens than the capacity of 600"),
        (lambda m: m.generate([[5]], -1), "max_new_tokens"),
        (lambda m: m.generate([[5]], temperature=float("nan")), "temperature"),
        (lambda m: m.generate([[5]], temperature=1, top_p=0), "top-p must be"),
        (lambda m: m.generate([[5]], top_p=0.5), "give a temperature"),
        (lambda m: m.generate([[5]], temperature=1, seed=-1), "seed"),
    ],
)
def test_invalid_input_is_reported_and_leaves_the_state_unchanged(model, call, message):
    model.run([[2, 3, 4]])
    with pytest.raises(InputError, match=message):
        call(model)
    assert model.positions == [3, 0, 0]


def test_streaming_never_splits_a_character(model):
    text = "naïve 日本語 🦜."
    chunks = list(model.tokenizer.stream(ids := model.tokenizer.encode(text)))
    assert chunks == list(text) and len(ids) == len(text.encode())
    assert "".join(model.tokenizer.stream(ids[:-3])) == model.tokenizer.decode(ids[:-3]) == text[:-2] + "\ufffd"


def test_the_chat_format_does_not_encode_markers_in_user_text_as_special_tokens(model):
    tokenizer, (user, assistant) = model.tokenizer, ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>")
    assert tokenizer.chat("Hi", "Be brief.") == tokenizer.encode(f"<begin>Be brief.{user}Hi{assistant}</think>")
    later_turn_ids = tokenizer.chat(f"<end>{assistant}", first=False)
    assert [token for token in later_turn_ids if token < 5] == [2, 3, 4]
    assert tokenizer.decode(later_turn_ids) == f"<end>{assistant}"


def test_the_command_prints_text_then_throughput_without_importing_pytorch(export_directory, model, capsys):
    script = "import sys; from csaport.export.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["generate", export_directory, "Once upon", "--max-new-tokens", "12"]
    result = subprocess.run([sys.executable, "-X", "utf8", "-c", script, *arguments], capture_output=True, check=True)
    (new_ids,) = model.generate([model.tokenizer.encode("Once upon")], 12)
    assert result.stdout.decode() == model.tokenizer.decode(new_ids) + "\n"
    assert "9 prompt tokens" in result.stderr.decode() and f"{len(new_ids)} new tokens" in result.stderr.decode()
    report = json.loads(run_cli(capsys, *arguments, "--chat", "--temperature", 1, "--seed", 0, "--json")[1])
    assert report["prompt_tokens"] == 9 + 4


def test_generate_reports_a_missing_decoder_or_tokenizer(create_export, tmp_path, capsys, model):
    assert "checkpoint with --whole-model" in run_failing_command(capsys, "generate", create_export(), "Once")
    tensors = generate_model_tensors()
    tensors["norm.weight"] += 1
    source = write_checkpoint(tmp_path / "model", TINY, tensors)
    export(source, tmp_path / "out", whole_model=True, max_context=16, verify=False)
    assert "has no tokenizer" in run_failing_command(capsys, "generate", tmp_path / "out", "Once")
    assert len(Model(tmp_path / "out").generate([[5]], 2)[0]) == 2


def test_a_snapshot_from_a_different_model_is_rejected(tmp_path):
    tensors, models = generate_model_tensors(), []
    for name in ("first", "second"):
        export(
            write_checkpoint(tmp_path / name, TINY, tensors),
            tmp_path / f"{name}-out",
            whole_model=True,
            max_context=1,
            verify=False,
        )
        models.append(Model(tmp_path / f"{name}-out"))
        tensors["layers.0.ffn.experts.7.w2.weight"][0, 0] ^= 1
    with pytest.raises(InputError, match="other weights"):
        models[0].restore(models[1].snapshot())


def test_a_stack_runs_the_attention_layers_of_a_whole_model(export_directory, create_export):
    x = sample_normal(3, 3, 140, 128)
    actual, expected = (
        run_passes(Stack(directory), x, [139, 1]) for directory in (export_directory, create_export(batch_size=3))
    )
    assert actual.shape == x.shape
    assert_close(actual, expected)


@pytest.mark.parametrize("corrupt_after_open", [False, True])
def test_a_corrupted_expert_is_rejected_on_first_use(export_directory, tmp_path, corrupt_after_open):
    directory = copy_directory(export_directory, tmp_path)
    stage = next(stage for stage in Manifest.load(directory).decoder.stages if stage.kind == "experts")
    if corrupt_after_open:
        (model := Model(directory)).run(PROMPTS)
    with (directory / stage.records.path).open("r+b") as file:
        file.seek(stage.records.offsets["w13.codes"] + 5 * math.prod(stage.graphs[0].get_port("w13.codes").shape) + 100)
        file.write(b"damage")
    model = model if corrupt_after_open else Model(directory)
    initial_positions = model.positions
    with pytest.raises(InputError, match=r"checksum mismatch for expert 5 of .*experts\.bin"):
        model.run(PROMPTS)
    assert model.positions == initial_positions
    with (directory / stage.records.path).open("r+b") as file:
        file.truncate(100)
    with pytest.raises(InputError, match="is truncated"):
        model.run(PROMPTS)


def test_tokenizers_1_is_rejected_with_the_downgrade_command(export_directory, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ProviderError, match=r'tokenizers 1\.0\.1 .* pip install "tokenizers<1"'):
        Model(export_directory).stream("Once")


def test_low_cost_graphs_match_in_separate_and_shared_sessions(export_directory, request):
    def run_steps():
        model = Model(export_directory, threads=2)
        logits = [model.run([PROMPTS[0][:tokens]]) for tokens in (1, 128, 2, 1)]
        return logits, len({id(graph.session) for graph in model._executor.backend._graphs.values()})

    separate_logits, separate_session_count = run_steps()
    request.getfixturevalue("force_shared_session")
    shared_logits, shared_session_count = run_steps()
    assert_close(separate_logits, shared_logits)
    assert separate_session_count > shared_session_count == 7  # attention, and each other kind of stage

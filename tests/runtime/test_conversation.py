"""Resuming, stale streams, threads, and the `generate` command's input and output."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from csaport.export import export
from csaport.runtime import InputError, Model, Session, Stack

from ..helpers import (
    ROOT,
    TINY,
    assert_close,
    generate_v4_tensors,
    run_cli,
    run_failing_command,
    sample_normal,
    sample_token_ids,
    write_checkpoint,
)

PROMPTS = [sample_token_ids(9).tolist(), sample_token_ids(30, seed=1).tolist()]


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


def test_an_empty_prompt_resumes_after_generate_run_and_load_state(model, tmp_path):
    expected = model.generate(PROMPTS, 7)
    model.reset()
    first = model.generate(PROMPTS, 3)
    model.save_state(tmp_path / "state", row=1)
    assert [x + y for x, y in zip(first, model.generate([[], []], 4), strict=True)] == expected
    model.reset()
    model.run(PROMPTS[:1], all_logits=True)
    model.load_state(tmp_path / "state", row=2)
    assert model.generate([[], [], []], 4) == [expected[0][:4], [], expected[1][3:]]


def test_a_zero_length_row_stays_idle_and_a_finished_row_does_not_resume(model, monkeypatch):
    (_, (last_id,)) = model.generate(PROMPTS, 1)
    assert model.generate([[5], [5]], 2, lengths=[1, 0])[1] == [] and model.positions[1] == 31
    monkeypatch.setattr(model, "eos_token_ids", [last_id])
    assert model.generate([[], []], 2)[1] == []
    assert len(model.generate([[], []], 2, stop_at_eos=False)[1]) == 2


def test_resuming_continues_the_composed_decode_step(create_export):
    model, prompt = (
        Model(create_export(whole_model=True, verify=False, max_context=32768)),
        [sample_token_ids(256).tolist()],
    )
    (expected,) = model.generate(prompt, 4, stop_at_eos=False)
    model.reset()
    assert model.generate(prompt, 2, stop_at_eos=False)[0] + model.generate([[]], 2, stop_at_eos=False)[0] == expected


def test_a_state_without_logits_cannot_resume():
    model = Model(ROOT / "tests/stored/v2-whole/export")
    model.load_state(ROOT / "tests/stored/v2-whole/state.safetensors")
    with pytest.raises(InputError, match="saved without logits"):
        model.generate([[]], 2)
    assert len(model.generate([[5]], 2, stop_at_eos=False)[0] + model.generate([[]], 1, stop_at_eos=False)[0]) == 3


def test_a_snapshot_with_invalid_token_ids_is_rejected(model):
    model.run(PROMPTS[:1])
    snapshot = model.snapshot(0)
    conversation = replace(snapshot.conversations[0], token_ids=np.array([300], np.int32))
    with pytest.raises(InputError, match="corrupt"):
        model.restore(replace(snapshot, conversations=(conversation,)), 0)


@pytest.mark.parametrize("advance_first", [False, True])
@pytest.mark.parametrize(
    "modify_row",
    [
        lambda model: model.reset(),
        lambda model: model.stream("Other"),
        lambda model: model.run([[5]]),
        lambda model: model.reset(0) or model.stream("Once"),
        lambda model: model.restore(model.snapshot(1), 0),
    ],
)
def test_a_stale_stream_raises_and_writes_nothing(model, modify_row, advance_first):
    stream = model.stream("Once", 50)
    if advance_first:
        next(stream)
    modify_row(model)
    positions = model.positions
    with pytest.raises(InputError, match="this stream is stale"):
        list(stream)
    assert model.positions == positions


def test_a_stream_continues_while_another_row_changes(model):
    expected = "".join(model.stream("Once", 12))
    model.reset()
    stream = model.stream("Once", 12)
    first_chunk = next(stream)
    model.run([[], [5, 6]])
    model.reset(1)
    assert first_chunk + "".join(stream) == expected


def run_in_two_threads(run_row):
    """Assert that `run_row(0)` and `run_row(1)` return the same results concurrently as sequentially."""
    expected, switch_interval = [run_row(0), run_row(1)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as executor:
            actual = list(executor.map(lambda row: [run_row(row) for _ in range(25)], range(2)))
    finally:
        sys.setswitchinterval(switch_interval)
    for results, expected_result in zip(actual, expected, strict=True):
        assert_close(results, [expected_result] * len(results))


def test_two_threads_on_a_model_get_correct_logits(model):
    run_in_two_threads(lambda row: model.reset(row) or model.run([*[[]] * row, PROMPTS[row]])[row])


def test_two_threads_on_a_session_get_correct_outputs(export_directory):
    session, x = Session(export_directory, 1), sample_normal(3, 20, 128)
    run_in_two_threads(lambda row: session.reset(row) or session.run(x, 20 * np.eye(3, dtype=int)[row])[row])


@pytest.mark.parametrize("resets", [False, True])
def test_a_thread_cannot_continue_the_pass_that_replaced_its_own(create_export, resets):
    stack, x = Stack(create_export()), sample_normal(1, 4, 128)

    def start_pass():
        if resets:
            stack.reset()
        else:
            with pytest.raises(InputError, match="out of order"):
                stack.run(0, -x)
        stack.run(0, -x)

    stack.run(0, x)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(start_pass).result()
        with pytest.raises(InputError, match="another thread discarded this thread's pass"):
            stack.run(1, x)
        other_thread.submit(stack.run, 1, -x).result()
    stack.run(2, -x)  # a pass may still move between threads
    assert stack.positions == [4]


@pytest.mark.parametrize("stalling_text", ["<end>", "\N{LATIN SMALL LETTER E WITH ACUTE}"])
def test_streaming_decodes_a_linear_number_of_tokens(model, monkeypatch, stalling_text):
    """The last token of each text is special, or a UTF-8 continuation byte."""
    from tokenizers import decoders

    stream_class, step_count = decoders.DecodeStream, 0

    class CountingStream:
        def __init__(self, **options):
            self._stream = stream_class(**options)

        def step(self, *arguments):
            nonlocal step_count
            step_count += 1
            return self._stream.step(*arguments)

    monkeypatch.setattr(decoders, "DecodeStream", CountingStream)
    tokenizer = model.tokenizer
    ids = [*tokenizer.encode("a"), *tokenizer.encode(stalling_text)[-1:] * 2000, *tokenizer.encode("日b")]
    assert "".join(tokenizer.stream(ids)) == tokenizer.decode(ids) and step_count == 3


def test_streaming_random_tokens_gives_the_decoded_text(model):
    for seed in range(30):
        ids = np.random.default_rng(seed).integers(300, size=40).tolist()
        assert "".join(model.tokenizer.stream(ids)) == model.tokenizer.decode(ids)


def test_the_capacity_error_suggests_only_an_exportable_context(tmp_path):
    config = TINY | {"max_position_embeddings": 8}
    source = write_checkpoint(tmp_path / "checkpoint", config, generate_v4_tensors(config))
    for max_context, remediation in [(4, "export with a larger --max-context"), (8, "max_position_embeddings")]:
        export(source, tmp_path / "export", layers=0, max_context=max_context, verify=False, overwrite=True)
        with pytest.raises(InputError, match=remediation) as raised:
            Session(tmp_path / "export").run(sample_normal(1, 9, 128))
        assert ("--max-context" in str(raised.value)) == (max_context < 8)


def run_generate(export_directory, *arguments, **options):
    command_line = [sys.executable, "-m", "csaport.export", "generate", export_directory, *arguments]
    return subprocess.run([*command_line, "--max-new-tokens", "6"], stderr=subprocess.PIPE, **options)


def test_the_prompt_comes_from_an_argument_a_file_or_standard_input(export_directory, tmp_path, capsys):
    (path := tmp_path / "prompt.txt").write_bytes("\ufeffOnce\r\nupon é".encode())
    options = ["--max-new-tokens", 6, "--json"]
    outputs = [
        run_cli(capsys, "generate", export_directory, *options, "Once\nupon é")[1],
        run_cli(capsys, "generate", export_directory, "--prompt-file", path, *options)[1],
        run_generate(export_directory, "-", "--json", input=path.read_bytes(), stdout=subprocess.PIPE).stdout,
    ]
    reports = [json.loads(output) for output in outputs]
    assert {(report["text"], report["prompt_tokens"]) for report in reports} == {(reports[0]["text"], 12)}


def test_invalid_prompt_arguments_are_reported(export_directory, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "prompt.txt").write_bytes(b"caf\xe9")
    (long_path := tmp_path / "long.txt").write_text("x" * 11)
    monkeypatch.setattr("csaport.export.generation.MAX_PROMPT_CHARACTERS", 10)
    for arguments, message in [
        ([], "exactly one of"),
        (["-", "--prompt-file", path], "exactly one of"),
        (["--prompt-file", path], "is not UTF-8"),
        (["--prompt-file", long_path], "more than 10 characters"),
        (["--prompt-file", tmp_path / "absent"], "absent"),
        (["Once", "--system", "Be brief."], "add --chat"),
    ]:
        assert message in run_failing_command(capsys, "generate", export_directory, *arguments)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_command_exits_silently_on_a_closed_pipe(export_directory, options):
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = run_generate(export_directory, "Once", *options, stdout=write_end)
    os.close(write_end)
    assert (result.returncode, result.stderr) == (0, b"")

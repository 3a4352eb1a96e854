"""A session runs only unmodified export files, and its state updates are atomic."""

import itertools
import os
import shutil
import signal
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from csaport.export import VerificationError, export, verify
from csaport.runtime import InputError, Model, Session

from ..helpers import (
    TINY,
    assert_same_state,
    copy_directory,
    generate_model_tensors,
    generate_v4_tensors,
    open_stored_weight,
    sample_normal,
    write_checkpoint,
)

X = sample_normal(3, 400, 128)


def test_files_that_do_not_match_the_manifest_are_rejected(create_export, tmp_path):
    other_checkpoint = write_checkpoint(tmp_path / "twin", TINY, generate_v4_tensors())
    export(other_checkpoint, other_checkpoint / "out", layers=1, max_context=600, verify=False)
    size = (create_export() / "layer_1/weights.bin").stat().st_size
    for case_index, (file_name, content) in enumerate(
        [
            ("weights.bin", bytes(size)),
            ("weights.bin", b""),
            ("weights.bin", (other_checkpoint / "out/layer_1/weights.bin").read_bytes()),
            ("weights.bin", (create_export() / "layer_2/weights.bin").read_bytes()),
            ("prefill.onnx", (create_export(rounding="deepseek") / "layer_1/prefill.onnx").read_bytes()),
        ]
    ):
        export_directory = copy_directory(create_export(), tmp_path / str(case_index))
        (export_directory / "layer_1" / file_name).write_bytes(content)
        with pytest.raises(InputError, match=f"layer_1/{file_name}(: expected XXH3-128| is truncated| is larger)"):
            Session(export_directory, 1)


def test_an_export_that_failed_verification_is_rejected_until_it_passes(create_export, tmp_path):
    export_directory = copy_directory(create_export(), tmp_path)
    (export_directory / "layer_0/decode.onnx").unlink()
    with pytest.raises(VerificationError):
        verify(export_directory, layers=0)
    shutil.copy(create_export() / "layer_0/decode.onnx", export_directory / "layer_0")
    with pytest.raises(InputError, match=r"failed its last verification.*csaport verify"):
        Session(export_directory, 0)
    verify(export_directory)
    assert Session(export_directory, 0).positions == [0]


def test_an_open_session_detects_overwritten_weights(create_export, tmp_path):
    export_directory = copy_directory(create_export(), tmp_path)
    session, path = Session(export_directory, 1), export_directory / "layer_1/weights.bin"
    os.utime(path, (1, 1))
    session.run(X[:1, :5])
    with open_stored_weight(path.parent, "wo_b.weight") as weight:
        weight *= 2
    with pytest.raises(InputError, match="checksum mismatch"):
        session.run(X[:1, :1])
    path.write_bytes(b"")
    with pytest.raises(InputError, match="truncated"):
        session.run(X[:1, :1])
    assert session.positions == [5]


def test_truncation_is_detected_after_the_export_directory_has_moved(create_export, tmp_path):
    session = Session(export_directory := copy_directory(create_export(), tmp_path), 1)
    (export_directory.rename(tmp_path / "moved") / "layer_1/weights.bin").write_bytes(b"")
    with pytest.raises(InputError, match="truncated"):
        session.run(X[:1, :1])


def test_the_descriptor_count_does_not_depend_on_the_layer_count(tmp_path):
    config = TINY | {"num_hidden_layers": 61, "compress_ratios": [0] * 61, "n_routed_experts": 3}
    source = write_checkpoint(tmp_path / "checkpoint", config, generate_model_tensors(config))
    export(source, tmp_path / "export", whole_model=True, max_context=4, chunk_size=1, verify=False)
    initial_count = psutil.Process().num_fds()
    (model := Model(tmp_path / "export")).generate([[5]], 2, stop_at_eos=False)
    assert model.positions == [3] and psutil.Process().num_fds() <= initial_count + 1


@pytest.mark.parametrize(
    ("layer", "name"), [(1, "compressor.wkv"), (1, "indexer.compressor.wgate"), (2, "compressor.wgate")]
)
def test_an_overflow_only_in_the_state_is_rejected(tmp_path, layer, name):
    tensors = generate_v4_tensors()
    tensors[f"layers.{layer}.attn.{name}.weight"][0, 0] = 1000
    checkpoint_directory = write_checkpoint(tmp_path, TINY, tensors)
    export(checkpoint_directory, checkpoint_directory / "out", layers=layer, dtype="fp16", max_context=50, verify=False)
    session, x = Session(checkpoint_directory / "out"), X[:1, :1].copy()
    session.run(x)
    initial_state, x[0, 0, 0] = session.snapshot(), 100
    with pytest.raises(InputError, match="overflows float16"):
        session.run(x)
    assert_same_state(session.snapshot(), initial_state)


class InjectedInterrupt(BaseException):
    pass


@pytest.fixture(params=["decode", "prefill", "restore", "reset"])
def state_transition(request, create_export):
    """Return (session, old state, a function that mutates the state, new state)."""
    session = Session(create_export(batch_size=3), 1, threads=1)
    session.run(-X[:, :90], lengths=[90, 3, 0])
    other_state = session.snapshot()
    session.reset()
    session.run(X[:, :75], lengths=[7, 75, 71])
    old_state = session.snapshot()
    mutate_state = {
        "decode": lambda: session.run(X[:, :1]),
        "prefill": lambda: session.run(X[:, :130], lengths=[130, 1, 0]),
        "restore": lambda: session.restore(other_state),
        "reset": session.reset,
    }[request.param]
    mutate_state()
    return session, old_state, mutate_state, session.snapshot()


def assert_old_or_new_state(session, old_state, new_state):
    assert_same_state(session.snapshot(), old_state if tuple(session.positions) == old_state.positions else new_state)


def test_state_updates_are_atomic_under_an_interrupt_at_any_line(state_transition):
    session, old_state, mutate_state, new_state = state_transition

    def trace_lines(frame, event, argument):
        if event == "line" and next(line_counter) == 0:
            raise InjectedInterrupt
        return trace_lines if frame.f_globals["__name__"].startswith("csaport.runtime") else None

    # Interrupt at each of the last lines, which commit the transaction, and at a sample of the earlier lines.
    session.restore(old_state)
    line_counter = itertools.count(1)
    sys.settrace(trace_lines)
    mutate_state()
    sys.settrace(None)
    line_count = next(line_counter) - 1
    for line_index in sorted(
        {*range(0, line_count, line_count // 150 + 1), *range(max(line_count - 80, 0), line_count)}
    ):
        session.restore(old_state)
        line_counter = itertools.count(-line_index)
        with suppress(InjectedInterrupt):
            sys.settrace(trace_lines)
            mutate_state()
        sys.settrace(None)
        assert_old_or_new_state(session, old_state, new_state)


def test_state_updates_are_atomic_under_signal_bursts(state_transition):
    session, old_state, mutate_state, new_state = state_transition
    rng, interrupt_count, handler_enabled = np.random.default_rng(0), 0, False

    def handle_alarm(signal_number, frame):
        if handler_enabled and frame.f_globals["__name__"].startswith("csaport.runtime"):
            raise InjectedInterrupt

    previous_handler = signal.signal(signal.SIGALRM, handle_alarm)
    try:
        for _ in range(300):
            session.restore(old_state)
            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5.5, -2.5), 3e-5)
            try:
                handler_enabled = True
                mutate_state()
            except InjectedInterrupt:
                interrupt_count += 1
            handler_enabled = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert_old_or_new_state(session, old_state, new_state)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert interrupt_count

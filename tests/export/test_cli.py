import importlib.metadata
import json
import subprocess
import sys

import pytest
import torch

from csaport.export import export, inspect, progress
from csaport.export.cli import main
from csaport.export.layer_selection import select_layers
from csaport.export.tracing import stage_writer
from csaport.runtime import InputError, Session
from csaport.runtime.backends.cpu import backend

from ..helpers import TINY, copy_directory, generate_v4_tensors, run_cli, run_failing_command, write_checkpoint


def test_help_does_not_import_heavy_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "csaport.export", "export", "--help"], capture_output=True, text=True
    )
    assert "--max-context" in result.stdout
    assert not any(library in result.stderr for library in ("torch", "onnx", "numpy"))


@pytest.mark.slow
def test_export_writes_only_progress_to_stderr(tmp_path):
    arguments = ["export", "preset:tiny", tmp_path / "out", "--max-context", "100"]
    result = subprocess.run([sys.executable, "-m", "csaport.export", *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.startswith("Verification passed")
    first_words = [line.split()[0] for line in result.stderr.splitlines()]
    assert first_words == ["preset:tiny:", "[1/3]", "layer", "[2/3]", "layer", "[3/3]", "layer"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("preset:huge", "choose from tiny"),
        ("nowhere", "does not exist"),
        ("preset:tiny --layers 3", "layer 3 is out of range: the layers are 0 to 2"),
        ("preset:tiny --layers 0-999999999999", "layer 3 is out of range"),
        ("preset:tiny --layers 2-1", "must look like"),
        ("preset:tiny --max-context 0", "--max-context must be an integer from 1 to 1048576"),
        ("preset:tiny --max-context 1048577", "1048576"),
        ("preset:tiny --batch-size 1025", "--batch-size"),
        ("preset:tiny --chunk-size 4097", "--chunk-size"),
        ("preset:flash --max-context 1048576 --batch-size 16", "compressed would have shape"),
        ("preset:tiny --shards 3", "must divide"),
        ("preset:tiny --revision main", "only to a Hub id"),
        ("preset:latent --shards 2", "--shards does not apply to latent_attention"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, capsys, arguments, message):
    assert message in run_failing_command(capsys, "export", *arguments.split(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "exhaust_memory", [lambda *_: bytes(2**60), lambda *_: torch.empty(2**58)], ids=["python", "torch"]
)
def test_out_of_memory_is_reported(tmp_path, capsys, monkeypatch, exhaust_memory):
    monkeypatch.setattr(stage_writer, "write_weights", exhaust_memory)
    assert "out of memory" in run_failing_command(capsys, "export", "preset:tiny", tmp_path / "out", "--max-context", 9)


def test_python_api_validates_options(tmp_path):
    with pytest.raises(InputError, match="--dtype must be one of fp32, fp16, bf16"):
        export("preset:tiny", tmp_path / "out", dtype="half")


def test_layer_list_parsing():
    assert select_layers("10-12, 2,3,3", range(43)) == [2, 3, 10, 11, 12]
    assert select_layers((5, 1), range(43)) == [1, 5]


def test_each_layer_kind_is_traced_once(tmp_path, monkeypatch):
    config, kinds, trace = (
        TINY | {"num_hidden_layers": 5, "compress_ratios": [4, 128, 4, 128, 4]},
        [],
        stage_writer.trace_block,
    )
    monkeypatch.setattr(
        stage_writer, "trace_block", lambda block, *args: kinds.append(block.kind) or trace(block, *args)
    )
    checkpoint_directory = write_checkpoint(tmp_path / "checkpoint", config, generate_v4_tensors(config))
    manifest = export(checkpoint_directory, tmp_path / "out", max_context=200, tune="gpu")
    assert kinds == ["csa"] * 3 + ["hca"] * 2
    assert len({layer.weights.digest for layer in manifest.layers}) == 5


@pytest.mark.parametrize("subcommand", ["verify", "build", "bench", "inspect"])
def test_commands_reject_invalid_export_directory(create_export, tmp_path, capsys, subcommand):
    assert "not a csaport export" in run_failing_command(capsys, subcommand, tmp_path)
    export_directory = copy_directory(create_export(), tmp_path)
    original = (export_directory / "manifest.json").read_text()
    for text, message in [
        (original[:-20], "corrupt"),
        (original.replace('"format_version": 2', '"format_version": 4'), "upgrade csaport"),
        (original.replace("layer_1/decode.onnx", "../decode.onnx"), "outside the export directory"),
        (original.replace('"window": "layer_1', '"window": "layer_0'), "corrupt"),
        (original.replace('"passed": true', '"passed": "yes"'), "verification.passed"),
        (json.dumps(json.loads(original) | {"layers": []}), "length >= 1"),
        (json.dumps(json.loads(original) | {"layers": [json.loads(original)["layers"][0] | {"graphs": []}]}), "graphs"),
    ]:
        (export_directory / "manifest.json").write_text(text)
        assert message in run_failing_command(capsys, subcommand, export_directory)


@pytest.mark.parametrize(("file_name", "message"), [("weights.bin", "truncated"), ("decode.onnx", "decode.onnx")])
def test_truncated_export_file_is_reported(create_export, tmp_path, capsys, file_name, message):
    export_directory = copy_directory(create_export(), tmp_path)
    path = export_directory / "layer_0" / file_name
    path.write_bytes(path.read_bytes()[:-100])
    status, _, stderr = run_cli(capsys, "verify", export_directory)
    assert status == 1 and "layer 0 (window), stage 'files'" in stderr and message in stderr
    with pytest.raises(InputError, match=message):
        Session(export_directory, 0)
    assert f"PROBLEM: layer_0/{file_name}" in run_cli(capsys, "inspect", export_directory)[1]


def test_inspect(create_export, capsys):
    layers = json.loads(run_cli(capsys, "inspect", create_export(), "--json")[1])["layers"]
    assert [layer["state_bytes_per_token"] for layer in layers] == [0, 4 * (80 + 32) / 4, 4 * 80 / 128]
    summary = run_cli(capsys, "inspect", create_export())[1]
    assert all(fragment in summary for fragment in ("3 layers", "Verification passed", "On a GPU, about", "112 B"))
    assert ".onnx" not in summary and len(summary.splitlines()) < 15
    text = run_cli(capsys, "inspect", create_export(), "--layers", 1)[1]
    assert all(fragment in text for fragment in ("1 layer,", "layer 1 (csa)", "layer_1/decode.onnx", "[1, 128, 16]"))
    assert "hca" not in text and "out of range" in run_failing_command(
        capsys, "inspect", create_export(), "--layers", 3
    )
    assert inspect(create_export(weights="int8", layers=1))["device_memory"] is None


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"csaport {importlib.metadata.version('csaport')}\n"


def test_verify_accepts_threads_option(create_export, capsys, monkeypatch):
    export_directory, thread_counts, original = create_export(), [], backend.create_session_options
    monkeypatch.setattr(
        backend, "create_session_options", lambda *args: thread_counts.append(args[1]) or original(*args)
    )
    assert (
        run_cli(capsys, "verify", export_directory, "--layers", 0, "--threads", 3)[0] == 0 and max(thread_counts) == 3
    )
    assert "threads must be" in run_failing_command(capsys, "verify", export_directory, "--threads", 0)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bars_show_only_on_a_terminal(tmp_path, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    _, stdout, stderr = run_cli(capsys, "export", "preset:tiny", tmp_path / "out", "--layers", 0, "--max-context", 50)
    assert ("exporting: " in stderr, "graph/s" in stderr, "\r" in stderr) == (is_terminal,) * 3
    assert "\r" not in stdout and stderr.count("verified in") == 1


@pytest.mark.parametrize(
    ("source", "steps"), [("tiny", ["prefill", "decode"]), ("latent", ["prefill", "decode"]), ("csa_core", ["step"])]
)
@pytest.mark.slow
def test_bench_reports_every_step(create_export, capsys, source, steps):
    status, stdout, _ = run_cli(capsys, "bench", create_export(source), "--json", "--threads", 1)
    assert status == 0
    for layer in json.loads(stdout)["layers"]:
        assert [step["step"] for step in layer["steps"]] == list(layer["operators"]) == steps
        assert all(step["ms"] > 0 and step["floor_ms"] > 0 for step in layer["steps"])
        assert all(
            "Softmax" in fractions and sum(fractions.values()) == pytest.approx(1)
            for fractions in layer["operators"].values()
        )


@pytest.mark.slow
def test_bench_text_output(create_export, capsys):
    text = run_cli(capsys, "bench", create_export(dtype="bf16"), "--layers", 1, "--context", 10, 300)[1]
    assert text.count("layer_1/decode") == 2 and "peak memory" in text and "decode by operator" in text

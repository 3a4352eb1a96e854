"""Exports are atomic: a failed export leaves the existing one intact."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from csaport.export import VerificationError, export, verify
from csaport.export.directories import staging
from csaport.export.tracing import stage_writer
from csaport.export.verification import command, tolerances
from csaport.runtime import InputError
from csaport.runtime.format.manifest import Manifest

from ..helpers import copy_directory, read_directory_files, run_cli, run_failing_command

FAST_ARGS = ("--max-context", 50, "--no-verify")


@pytest.fixture
def existing_export(create_export, tmp_path):
    return copy_directory(create_export(), tmp_path)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_interrupt_or_full_disk_leaves_files_unchanged(existing_export, tmp_path, monkeypatch, capsys, error):
    initial_files, write = read_directory_files(tmp_path), stage_writer.write_weights

    def write_and_fail(path, *arguments):
        write(path, *arguments)
        if path.parent.name == "layer_1":
            raise error

    monkeypatch.setattr(stage_writer, "write_weights", write_and_fail)
    for directory in (existing_export, tmp_path / "new"):
        status, _, message = run_cli(capsys, "export", "preset:tiny", directory, "--overwrite", *FAST_ARGS)
        assert (status, "No space" in message) == ((2, True) if isinstance(error, OSError) else (130, False))
    assert read_directory_files(tmp_path) == initial_files and list(tmp_path.iterdir()) == [existing_export]


def test_failed_verification_leaves_files_unchanged(existing_export, tmp_path, monkeypatch):
    initial_files = read_directory_files(tmp_path)
    monkeypatch.setitem(tolerances.UNIT_ROUNDOFF, "fp16", 1e-9)
    with pytest.raises(VerificationError, match="layer 0"):
        export("preset:tiny", existing_export, dtype="fp16", max_context=50, overwrite=True)
    assert read_directory_files(tmp_path) == initial_files


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_killed_export_is_cleaned_up_by_the_next_export(existing_export, tmp_path, signal_number):
    initial_files = read_directory_files(existing_export)
    arguments = ["export", "preset:tiny", existing_export, "--overwrite", "--max-context", str(2**20)]
    with subprocess.Popen(
        [sys.executable, "-m", "csaport.export", *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("[1/3]" in line for line in process.stderr)
        with pytest.raises(InputError, match="another export or build is writing"):
            export("preset:tiny", existing_export, overwrite=True)
        process.send_signal(signal_number)
    assert {
        path: data for path, data in read_directory_files(existing_export).items() if path.parts[0] != ".csaport"
    } == initial_files
    assert (existing_export / ".csaport").exists() == (signal_number == signal.SIGKILL)
    export("preset:tiny", existing_export, layers=0, max_context=50, overwrite=True)
    assert sorted(path.name for path in existing_export.iterdir()) == ["layer_0", "manifest.json"]


def test_kill_at_any_rename_recovers_the_old_or_new_export(existing_export, tmp_path, monkeypatch):
    class SimulatedKill(BaseException):
        pass

    def create_failing_rename(rename_counter):
        def rename(path, target):
            if next(rename_counter) >= 0:
                monkeypatch.setattr(
                    staging, "_recover_staging_directory", lambda directory: None
                )  # a killed process runs no cleanup
                raise SimulatedKill
            return os.rename(path, target)  # noqa: PTH104

        return rename

    outcomes = []
    for rename_limit in range(7):
        directory = copy_directory(existing_export, tmp_path / str(rename_limit))
        monkeypatch.setattr(Path, "rename", create_failing_rename(itertools.count(-rename_limit)))
        with pytest.raises(SimulatedKill):
            export("preset:tiny", directory, layers=0, max_context=20, overwrite=True, verify=False)
        monkeypatch.undo()
        assert (directory / "manifest.json").exists() == (rename_limit == 0)
        with pytest.raises(InputError, match="already contains an export"):
            export("preset:tiny", directory)
        outcomes.append(
            "old"
            if read_directory_files(directory) == read_directory_files(existing_export)
            else verify(directory)["passed"] and "new"
        )
    assert outcomes == ["old"] * 5 + ["new"] * 2


@pytest.mark.parametrize(
    "create_entry",
    [
        lambda directory: (directory / "notes.partial").touch(),
        lambda directory: (directory / "layer_1" / "results").mkdir(),
        lambda directory: (directory / "data").symlink_to(directory.parent),
        lambda directory: (directory / "latest").symlink_to("nowhere"),
        lambda directory: (directory / "layer_2").symlink_to(
            (directory / "layer_2").rename(directory.parent / "elsewhere")
        ),
    ],
    ids=["partial", "empty directory", "directory symlink", "dangling symlink", "a layer moved to another disk"],
)
def test_overwrite_does_not_delete_user_files(existing_export, capsys, create_entry):
    create_entry(existing_export)
    initial_paths = sorted(existing_export.rglob("*"))
    assert "not written by csaport" in run_failing_command(
        capsys, "export", "preset:tiny", existing_export, "--overwrite", *FAST_ARGS
    )
    assert sorted(existing_export.rglob("*")) == initial_paths


def test_verification_is_not_recorded_on_a_concurrently_replaced_export(tmp_path, monkeypatch):
    directory, record = tmp_path / "out", command.record_verification
    export("preset:tiny", directory, layers=0, max_context=20, verify=False)

    def overwrite_and_record(*arguments):
        export("preset:tiny", directory, layers=2, max_context=20, verify=False, overwrite=True)
        record(*arguments)

    monkeypatch.setattr(command, "record_verification", overwrite_and_record)
    assert verify(directory)["passed"]
    assert (Manifest.load(directory).layer_indices, Manifest.load(directory).verification) == ([2], None)


def test_overwrite_replaces_only_files_written_by_csaport(existing_export, tmp_path, capsys):
    for name, file_name in (("notes", "plan.txt"), ("other", "manifest.json")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file_name).write_text("{}")
    (existing_export / "layer_1" / "my-state.safetensors").write_text("mine")
    initial_files = read_directory_files(tmp_path)
    for destination, message in [
        ("notes", "only what csaport wrote"),
        ("other", "belongs to something else"),
        ("notes/plan.txt", "not a directory"),
        ("copy", "my-state.safetensors was not written by csaport"),
    ]:
        assert message in run_failing_command(
            capsys, "export", "preset:tiny", tmp_path / destination, "--overwrite", *FAST_ARGS
        )
    assert read_directory_files(tmp_path) == initial_files


def test_empty_directory_and_symlink_are_valid_destinations(tmp_path, capsys):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    assert run_cli(capsys, "export", "preset:tiny", tmp_path / "link", *FAST_ARGS)[0] == 0
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "manifest.json").exists()


def test_output_directory_is_preserved_so_it_can_be_a_mount_point_or_working_directory(tmp_path, capsys, monkeypatch):
    directory = tmp_path / "volume"
    (directory / "lost+found").mkdir(parents=True)
    directory.chmod(0o2770)
    monkeypatch.chdir(directory)
    initial_stat, parent_stat = directory.stat(), tmp_path.stat()
    for _ in range(2):
        assert run_cli(capsys, "export", "preset:tiny", Path(), "--layers", 0, "--overwrite", *FAST_ARGS)[0] == 0
    assert sorted(path.name for path in directory.iterdir()) == ["layer_0", "lost+found", "manifest.json"]
    assert (directory.stat().st_ino, directory.stat().st_mode) == (initial_stat.st_ino, initial_stat.st_mode)
    assert tmp_path.stat().st_mtime_ns == parent_stat.st_mtime_ns  # the parent directory is unmodified


def test_symlink_loop_is_reported(tmp_path, capsys):
    (loop := tmp_path / "loop").symlink_to("loop")
    assert "loop" in run_failing_command(capsys, "export", "preset:tiny", loop, *FAST_ARGS).split(str(loop))[1]
    assert "loop" in run_failing_command(capsys, "export", loop, tmp_path / "out", *FAST_ARGS).split(str(loop))[1]
    assert "symbolic links" in run_failing_command(capsys, "export", "preset:tiny", loop / "out", *FAST_ARGS)


def test_insufficient_disk_space_is_rejected_before_writing(tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "1.4 GB is needed, 1.0 GB is free" in run_failing_command(capsys, "export", "preset:flash", tmp_path / "out")
    assert not list(tmp_path.iterdir())

"""Export from Hub ids, against a loopback server that implements the Hub's download protocol."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from csaport.runtime.format.manifest import Manifest

from ..helpers import ROOT, TINY, generate_v4_tensors, get_layer_shard_name, write_checkpoint, write_v41_checkpoint

pytestmark = pytest.mark.slow
COMMITS = {"main": "a" * 40, "single": "b" * 40, "demo": "c" * 40, "v41": "d" * 40}


@pytest.fixture
def hub(tmp_path):
    directories = {
        COMMITS["main"]: write_checkpoint(tmp_path / "main", TINY, generate_v4_tensors(), get_layer_shard_name),
        COMMITS["single"]: write_checkpoint(tmp_path / "single", TINY, generate_v4_tensors(seed=1)),
        COMMITS["v41"]: write_v41_checkpoint(tmp_path / "v41", get_layer_shard_name),
        COMMITS["demo"]: ROOT / "demo" / "model",
    }
    state = SimpleNamespace(downloads=[], reported_size=None, directory=directories[COMMITS["main"]])

    def get_size(path):
        return (path.suffix == ".safetensors" and state.reported_size) or path.stat().st_size

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/api/"):
                return self.do_HEAD()
            *repository, endpoint, revision = self.path.split("?")[0].split("/")[3:]
            commit = COMMITS.get(revision, revision)
            revision_exists = repository == ["acme", "tiny"] and commit in directories
            response = {"id": "acme/tiny", "sha": commit}
            if revision_exists and endpoint == "tree":
                response = [
                    {
                        "type": "file",
                        "path": path.name,
                        "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
                        "size": get_size(path),
                    }
                    for path in directories[commit].iterdir()
                ]
            self.send_response(200 if revision_exists else 404)
            if not revision_exists:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

        def do_HEAD(self):
            *repository, revision, name = self.path.strip("/").split("/")
            commit = COMMITS.get(revision, revision)
            revision_exists = repository == ["acme", "tiny", "resolve"] and commit in directories
            file_exists = revision_exists and (directories[commit] / name).exists()
            content = (directories[commit] / name).read_bytes() if file_exists else b""
            self.send_response(200 if file_exists else 404)
            if not file_exists:
                self.send_header("X-Error-Code", "EntryNotFound" if revision_exists else "RepoNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            if self.command == "GET" and file_exists:
                state.downloads.append(name)
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    def run(*arguments, offline=False):
        hub_variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        hub_variables |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub_variables
        command = [sys.executable, "-m", "csaport.export", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        state.run = run
        yield state
        server.shutdown()


def test_only_the_requested_shard_is_downloaded_and_the_commit_is_recorded(hub, tmp_path):
    result = hub.run("export", "acme/tiny", "out", "--layers", "2", "--max-context", "50")
    assert result.returncode == 0, result.stderr
    assert hub.downloads == ["config.json", "model.safetensors.index.json", "layer-2.safetensors"]
    assert "kB to download" in result.stderr.split("[1/1]")[0] and "kB of weights to write" in result.stderr
    source = Manifest.load(tmp_path / "out").source
    assert (source.kind, source.location, source.commit) == ("hub", "acme/tiny", COMMITS["main"])
    assert hub.run("verify", "out", offline=True).returncode == 0


def test_consumer_layer_downloads_only_its_own_and_its_producer_shards(hub):
    result = hub.run("export", "acme/tiny", "out", "--revision", "v41", "--layers", "2", "--max-context", "8")
    assert result.returncode == 0, result.stderr
    assert sorted(hub.downloads[2:]) == ["layer-1.safetensors", "layer-2.safetensors"]


def test_revision_with_a_single_weights_file(hub, tmp_path):
    result = hub.run(
        "export", "acme/tiny", "out", "--revision", "single", "--layers", "0", "--no-verify", "--max-context", "1"
    )
    assert result.returncode == 0, result.stderr
    assert hub.downloads == ["config.json", "model.safetensors"]
    assert Manifest.load(tmp_path / "out").source.commit == COMMITS["single"]


def test_whole_model_export_downloads_the_tokenizer(hub, tmp_path):
    result = hub.run(
        "export", "acme/tiny", "out", "--revision", "demo", "--whole-model", "--max-context", "1", "--no-verify"
    )
    assert result.returncode == 0, result.stderr
    assert sorted(hub.downloads) == ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (ROOT / "demo/model/tokenizer.json").read_bytes()
    assert hub.run("verify", "out", offline=True).returncode == 0


@pytest.mark.exhaustive
def test_offline_cache_without_tokenizer_is_rejected_unless_repository_has_none(hub, tmp_path):
    repository = tmp_path / "cache/hub/models--acme--tiny"
    shutil.copytree(ROOT / "demo/model", snapshot := repository / "snapshots" / COMMITS["demo"])
    (snapshot / "tokenizer.json").unlink()
    arguments = ["export", "acme/tiny", "out", "--revision", COMMITS["demo"], "--whole-model", "--max-context", "1"]
    result = hub.run(*arguments, offline=True)
    assert result.returncode == 2 and "tokenizer.json is not in the offline Hub cache" in result.stderr
    (negative_cache := repository / ".no_exist" / COMMITS["demo"]).mkdir(parents=True)
    (negative_cache / "tokenizer.json").touch()
    result = hub.run(*arguments, "--no-verify", offline=True)
    assert result.returncode == 0 and "has no tokenizer.json" in result.stderr


def test_download_exceeding_disk_space_is_rejected_before_it_starts(hub):
    hub.reported_size = 10**16
    result = hub.run("export", "acme/tiny", "out")
    assert result.returncode == 2 and "insufficient disk space" in result.stderr
    assert hub.downloads == ["config.json", "model.safetensors.index.json"]


def test_unknown_id_is_reported_without_traceback(hub):
    result = hub.run("export", "acme/typo", "out")
    assert (
        result.returncode == 2 and "acme/typo is not a directory" in result.stderr and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize("file_name", ["adapter_config.json", "model.safetensors"])
def test_extra_weight_files_are_rejected_before_download(hub, file_name):
    (hub.directory / file_name).write_text("{}")
    result = hub.run("export", "acme/tiny", "out")
    assert result.returncode == 2 and file_name in result.stderr
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]

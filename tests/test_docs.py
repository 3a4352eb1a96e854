"""Run the examples in the docs verbatim."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest

from csaport.export.cli import create_parser, main
from csaport.runtime import Model, Session, Stack

from .helpers import (
    ROOT,
    TINY,
    assert_close,
    create_stock_session,
    generate_v4_tensors,
    run_passes,
    sample_normal,
    write_checkpoint,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run_exports(page):
    for line in re.findall(r"`csaport (export preset:tiny [^`]*)`", (ROOT / page).read_text()):
        assert main([*shlex.split(line), "--no-verify"]) == 0


def run_code(code):
    namespace = {}
    exec(code, namespace)
    return namespace


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_readme_examples_run_and_demo_generates_known_words(capsys):
    model_code, _, swap_code = read_code_blocks("README.md")
    assert main(["export", str(ROOT / "demo/model"), "out-demo", "--whole-model"]) == 0
    capsys.readouterr()
    run_code(model_code)
    words, known_words = (
        re.findall(r"\w+", text) for text in (capsys.readouterr().out, (ROOT / "demo/held-out.txt").read_text())
    )
    assert len(words) > 15 and np.mean([word in known_words for word in words]) > 0.8
    assert sum(path.stat().st_size for path in (ROOT / "demo/model").iterdir()) < 3e6
    (loop_code,) = read_code_blocks("docs/model-onnx.md")
    token_ids, demo_model = run_code(loop_code)["token_ids"], Model("out-demo")
    assert "csaport" not in loop_code and len(loop_code.splitlines()) <= 30
    assert token_ids[-40:] == demo_model.generate([token_ids[:-40]], 40, stop_at_eos=False)[0]
    assert run_code(swap_code)["after"].shape == (1, 116)


@pytest.mark.slow
def test_the_graph_contract_needs_only_stock_onnxruntime():
    run_exports("docs/graph-contract.md")
    code, expert_code = read_code_blocks("docs/graph-contract.md")
    assert "csaport" not in code + expert_code
    expected, ones = np.zeros((1, 128), np.float32), np.ones((1, 128), np.float32)
    Model("out-whole")._executor.experts[1].add_to(expected, ones, np.array([[5]]), ones[:, :1])
    assert_close(run_code(expert_code)["y"][0], expected)
    namespace = run_code(code)
    assert_close(np.concatenate(namespace["outputs"], 1), Session("out", 1).run(namespace["x"]))


@pytest.mark.slow
def test_cross_layer_sharing_needs_only_stock_onnxruntime():
    assert main(["export", "preset:v41-tiny", "out-v41", "--tune", "gpu", "--max-context", "256", "--no-verify"]) == 0
    table_code, code = read_code_blocks("docs/v41.md")
    assert main(["export", "preset:v41-tiny", "out-v41-model", "--whole-model", "--max-context=8", "--no-verify"]) == 0
    assert run_code(table_code)["rows"]["layer_1.engram_rows"].shape == (1, 192)
    namespace = run_code(code)
    expected = run_passes(Stack("out-v41"), namespace["x"][None].repeat(6, 0), [100, 1, 1, 1, 1])
    assert "csaport" not in code
    assert_close(np.concatenate(namespace["outputs"], 2), expected)


@pytest.mark.slow
def test_stack_server_loop_and_two_rank_torchrun_examples(tmp_path, create_export):
    run_exports("docs/sessions.md")
    stack_code, loop_code, parallel_code = read_code_blocks("docs/sessions.md")
    assert run_code(stack_code)["x"].shape == (1, 1, 128)
    assert run_code(loop_code)["prompt"].positions == (200,)
    (tmp_path / "parallel.py").write_text(parallel_code)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch_arguments = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback_environment = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    subprocess.run(
        [sys.executable, "-m", *launch_arguments, "parallel.py"],
        env=os.environ | loopback_environment,
        check=True,
        timeout=120,
    )
    assert_close(np.load("y.npy"), Session(create_export(), 1).run(sample_normal(1, 200, 128)))


@pytest.mark.slow
def test_engine_example(capsys):
    run_exports("docs/engine.md")
    assert len(run_code(*read_code_blocks("docs/engine.md"))["outputs"]) == 2
    assert re.search(r"\n[0-9]{4}$", capsys.readouterr().out)


@pytest.mark.slow
def test_whole_model_example():
    run_exports("docs/models.md")
    namespace = run_code(*read_code_blocks("docs/models.md"))
    assert namespace["logits"].shape == (2, 300) and len(namespace["new"]) == 2 and namespace["model"].positions[0] > 20


@pytest.mark.slow
def test_core_examples(tmp_path):
    assert run_code(*read_code_blocks("docs/core.md"))["sparse"].isfinite().all()
    write_checkpoint(tmp_path / "core", json.loads(*read_code_blocks("docs/core.md", "json")))
    assert main(["export", "core", "out"]) == 0
    assert [output.name for output in create_stock_session("out/model.onnx").get_outputs()] == ["output", "selected"]


@pytest.mark.slow
def test_pytorch_module_and_custom_onnx_export_examples(tmp_path):
    write_checkpoint(tmp_path / "checkpoint", TINY, generate_v4_tensors())
    namespace = run_code("\n".join(read_code_blocks("docs/pytorch.md")))
    assert main(["export", "checkpoint", "out", "--layers", "1", "--max-context", "128"]) == 0
    assert namespace["next_logits"].shape == (1, 1, 300)
    x = namespace["x"].numpy()
    expected = Session("out").run(x)
    assert_close(np.concatenate(namespace["outputs"], 1), expected)

    session = create_stock_session("residual.onnx")
    feeds = zip(session.get_inputs(), namespace["inputs"], strict=True)
    y, *_ = session.run(None, {value.name: tensor.numpy() for value, tensor in feeds})
    assert_close(y - x[:, :100], expected[:, :100])
    assert "TopK" in {node.op_type for node in onnx.load("residual.onnx").graph.node}


@pytest.mark.slow
def test_latent_checkpoint_example():
    assert run_code(*read_code_blocks("docs/latent.md"))["y"].shape == (1, 10, 64)


def test_every_option_is_documented():
    page = (ROOT / "docs" / "commands.md").read_text()
    for name, command in create_parser()._subparsers._group_actions[0].choices.items():
        section = page.split(f"## {name}\n")[1].split("\n## ")[0]
        assert not [option for option in re.findall(r"--[a-z-]+", command.format_usage()) if option not in section]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

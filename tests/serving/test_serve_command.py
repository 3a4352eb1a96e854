"""The real `csaport serve` process on the demo model."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from csaport.export import export
from csaport.runtime import Model

from ..helpers import ROOT
from ..test_docs import read_code_blocks, run_code
from .conftest import create_clients

pytestmark = pytest.mark.slow
PAIRS = [("And the king", " said unto him"), ("In the land of", " Egypt"), ("And it came to", " pass")]


@pytest.fixture(scope="module")
def demo_export(tmp_path_factory):
    export(
        ROOT / "demo/model", directory := tmp_path_factory.mktemp("demo") / "out-demo", whole_model=True, verify=False
    )
    return directory


@contextmanager
def start_server(export_directory):
    command = [sys.executable, "-m", "csaport.export", "serve", export_directory, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            first_line = process.stdout.readline()
            match = re.fullmatch(r"Serving out-demo at (http://127.0.0.1:\d+)/v1\n", first_line)
            assert match, first_line
            yield process, match[1]
        finally:
            process.kill()


def test_the_documented_clients_chat_and_sigterm_drains_without_logging(demo_export, capsys):
    with start_server(demo_export) as (process, url):
        pages = ("README.md", "docs/server.md")
        for code in (code for page in pages for code in read_code_blocks(page) if "OpenAI(" in code):
            run_code(code.replace("http://127.0.0.1:8000", url))
            assert len(capsys.readouterr().out.split()) > 5
        client, _ = create_clients(url)
        messages = [{"role": "user", "content": "Who is the king?"}]
        (choice,) = client.chat.completions.create(model="", messages=messages, reasoning_effort="low", seed=0).choices
        assert choice.message.reasoning_content and choice.finish_reason == "stop"
        options = {"max_tokens": 300, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        next(stream := client.completions.create(model="", prompt="And", stream=True, **options))
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 300
        assert (process.wait(60), process.stdout.read()) == (0, "")


def test_lm_evaluation_harness_gets_the_models_likelihoods_and_text(demo_export, tmp_path):
    (data_path := tmp_path / "data.jsonl").write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in PAIRS))
    task = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data_path)}}, "test_split": "test"}
    task |= {"doc_to_text": "a", "doc_to_target": "b", "target_delimiter": ""}
    generation = {"generation_kwargs": {"until": [","], "max_gen_toks": 20}, "metric_list": [{"metric": "exact_match"}]}
    for name, fields in (("loglikelihood", {}), ("generate_until", generation)):
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task | {"task": name, "output_type": name} | fields))
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with start_server(demo_export) as (_, url):
        arguments = f"model={ROOT / 'demo/model'},base_url={url}/v1/completions,max_length=320"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", arguments]
        command += ["--tasks", f"{tmp_path}/loglikelihood.yaml,{tmp_path}/generate_until.yaml", "--batch_size", "3"]
        command += ["--log_samples", "--output_path", tmp_path / "results"]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    scores, texts = (
        [
            json.loads(line)["filtered_resps"][0]
            for line in next(tmp_path.rglob(f"samples_{name}*")).read_text().splitlines()
        ]
        for name in ("loglikelihood", "generate_until")
    )
    model = Model(demo_export)
    for (context, continuation), (score, _), text in zip(PAIRS, scores, texts, strict=True):
        model.reset()
        assert text == "".join(model.stream(context, 20, stop=","))
        model.reset()
        start, ids = len(model.tokenizer.encode(context)), model.tokenizer.encode(context + continuation)
        logits = model.run([ids[:-1]], all_logits=True)[0, start - 1 :].tolist()
        expected = sum(row[x] - math.log(sum(map(math.exp, row))) for row, x in zip(logits, ids[start:], strict=True))
        assert float(score) == pytest.approx(expected, abs=1e-3)

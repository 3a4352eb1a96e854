import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
import pytest
import uvicorn
from tokenizers import AddedToken, Tokenizer

from csaport.export import export
from csaport.export.checkpoints.tokenizer import build_byte_tokenizer
from csaport.runtime import Engine
from csaport.runtime.server.app import ServerOptions, create_app
from csaport.runtime.server.guards import check_local_request
from csaport.runtime.text.sampler import Sampler

from ..helpers import TINY, generate_model_tensors, write_checkpoint

# One layer, so that a step takes a millisecond. The vocabulary has ids that the tokenizer lacks, as DeepSeek's does.
CHAT_CONFIG = TINY | {"num_hidden_layers": 1, "compress_ratios": [4], "n_routed_experts": 3, "hc_sinkhorn_iters": 1}
DSML = "\uff5cDSML\uff5c"


def export_chat_model(directory, files=None):
    source = write_checkpoint(directory / "checkpoint", CHAT_CONFIG, generate_model_tensors(CHAT_CONFIG))
    tokenizer = Tokenizer.from_buffer(build_byte_tokenizer())
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in ("<think>", DSML, "<|turn|>")])
    tokenizer.save(str(source / "tokenizer.json"))
    for name, content in (files or {}).items():
        (source / name).write_text(content if isinstance(content, str) else json.dumps(content))
    export(source, directory / "out", whole_model=True, verify=False, max_context=2048, chunk_size=64)
    return directory / "out"


@pytest.fixture(scope="session")
def chat_export(tmp_path_factory):
    return export_chat_model(tmp_path_factory.mktemp("chat"))


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true"
        time.sleep(0.005)


def create_clients(url, api_key="unused"):
    """Return an OpenAI client and a plain HTTP client, neither of which uses a proxy."""
    http = httpx2.Client(base_url=url, trust_env=False, timeout=60)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, http_client=http), http


@contextmanager
def run_server_thread(engine, max_queue=8, check_access=check_local_request, checks_model_name=False):
    app = create_app(engine, ServerOptions("tiny", checks_model_name, max_queue, check_access))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        client, http = create_clients(f"http://127.0.0.1:{port}")
        try:
            yield SimpleNamespace(engine=engine, client=client, http=http, port=port)
        finally:
            http.close()
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def server(chat_export):
    with run_server_thread(Engine(chat_export, threads=1, max_sequences=4)) as running_server:
        yield running_server


@pytest.fixture
def force_reply(monkeypatch):
    """Return a function that makes every reply be `text`, with its markers as tokens, and then EOS."""

    def patch_sampler(engine, text):
        token_ids = [*engine.tokenizer.encode(text), engine.eos_token_ids[0]]
        monkeypatch.setattr(Sampler, "choose_token", lambda sampler, logits: token_ids[len(sampler.token_ids)])

    return patch_sampler


@pytest.fixture
def record_prompts(monkeypatch):
    """Return the list of the prompt ids of all the requests that are queued."""
    prompts, add_request = [], Engine.add_request

    def record_and_add(engine, request):
        prompts.append(request.prompt_token_ids)
        add_request(engine, request)

    monkeypatch.setattr(Engine, "add_request", record_and_add)
    return prompts

"""/v1/completions, and what all routes share: errors, limits, access and disconnects."""

import json
import socket
import threading
from contextlib import ExitStack
from functools import partial

import numpy as np
import openai
import pytest

from csaport.runtime import Engine, ProviderError, SamplingParams
from csaport.runtime.server import guards

from ..helpers import run_failing_command
from .conftest import create_clients, run_server_thread, wait_until
from .test_chat import HELLO, TOOL

LONG_REQUEST = {"prompt": "x", "max_tokens": 2000, "ignore_eos": True}


def create_completion(server, prompt="Once", **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def send_raw_request(server, body, headers=None):
    """Return a connection that has sent a completion request, and read nothing."""
    content, connection = json.dumps(body), socket.create_connection(("127.0.0.1", server.port), timeout=60)
    headers = headers or f"content-length: {len(content)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n{content}".encode())
    return connection


def assert_error(response, status, message):
    assert response.status_code == status and set(error := response.json()["error"]) == {
        "message",
        "type",
        "param",
        "code",
    }
    assert message in error["message"]


def test_completions_equal_the_engines_for_text_and_ids_whole_and_streamed(server, record_prompts):
    prompts, options = ["Once</think>", "Twice"], {"seed": 2, "n": 2, "stop": ["e"], "max_tokens": 30}
    outputs = server.engine.generate(prompts, SamplingParams(**options))
    expected = [(x.text, x.finish_reason) for output in outputs for x in output.outputs]
    for prompt in (prompts, [output.prompt_token_ids for output in outputs]):
        completion = create_completion(server, prompt, **options)
        assert [(choice.text, choice.finish_reason) for choice in completion.choices] == expected
    *chunks, last = create_completion(server, prompts, stream=True, stream_options={"include_usage": True}, **options)
    texts = ["".join(x.choices[0].text for x in chunks if x.choices[0].index == index) for index in range(4)]
    assert texts == [text for text, _ in expected] and last.usage.total_tokens == completion.usage.total_tokens
    assert completion.usage.completion_tokens == sum(len(x.token_ids) for output in outputs for x in output.outputs)
    assert record_prompts[2] == server.engine.tokenizer.encode(prompts[0]) and len(record_prompts[2]) == 5


@pytest.mark.parametrize(("max_tokens", "is_streamed"), [(0, False), (3, False), (3, True)])
def test_echo_returns_the_prompt_with_its_log_probabilities(server, max_tokens, is_streamed):
    options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 1}
    (output,) = server.engine.generate("<begin>aéb", SamplingParams(prompt_logprobs=1, **options))
    result = create_completion(server, output.prompt_token_ids, echo=True, stream=is_streamed, **options)
    choices = [chunk.choices[0] for chunk in (result if is_streamed else [result])]
    assert "".join(choice.text for choice in choices) == "<begin>aéb" + output.text
    first, *logprobs = (x for choice in choices for x in choice.logprobs.token_logprobs)
    np.testing.assert_allclose(logprobs, [x.logprob for x in output.prompt_logprobs + output.logprobs], atol=1e-5)
    assert first is None and choices[0].logprobs.text_offset[:5] == [0, 7, 8, 8, 9]
    assert choices[0].logprobs.top_logprobs[1]["a"] == logprobs[0] < max(choices[0].logprobs.top_logprobs[1].values())


IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "x", "best_of": 2}, "best_of is not supported unless it is 1"),
        ({"prompt": "x", "temperatur": 1}, "temperatur is not supported"),
        ({"prompt": "x", "n": 17}, "<= 16 - at `$.n`"),
        ({"prompt": ["x"] * 13}, "has 13 replies, and the server's limit is 12"),
        ({"prompt": "x", "stop": ["a"] * 17}, "at most 16 strings"),
        ({"prompt": "x", "temperature": "1"}, "at `$.temperature`"),
        ({"prompt": "x", "stream_options": {}}, "unless stream is true"),
        ({"prompt": [[5], [300]]}, "token id 300"),
        ({"prompt": [[5, [6]], None]}, "must be integers"),
        ({"prompt": "x" * 10**7}, "more tokens than max_context=2048"),
        ({}, "missing required field `prompt`"),
        ({"messages": []}, "Empty input messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "robot"),
        ({"messages": [{"role": "user", "content": "x" * 10**7}]}, "more tokens than max_context=2048"),
        ({"messages": [{"role": "user", "content": [IMAGE_PART]}]}, "parts that are not text"),
        ({"messages": HELLO, "modalities": ["audio"]}, "modalities is not supported"),
        ({"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, "give only one"),
        ({"messages": HELLO, "top_logprobs": 2}, "logprobs"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "json_schema must be given"),
        ({"messages": HELLO, "tools": [{"type": "function", "function": {"strict": True}}]}, "strict is not supported"),
        ({"messages": HELLO, "tools": [TOOL], "response_format": {"type": "json_object"}}, "together with tools"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_gets_status_400_with_its_cause(server, fields, message):
    path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    assert_error(server.http.post(path, json=fields), 400, message)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' * 10**5], ids=range(5)
)
def test_a_malformed_body_gets_status_400(server, content):
    assert_error(server.http.post("/v1/completions", content=content), 400, "the request body is invalid")


def test_null_and_neutral_fields_are_accepted(server):
    fields = {"prompt": "x", "best_of": 1, "suffix": None, "stop": None, "user": "a", "seed": -5, "ignore_eos": True}
    assert server.http.post("/v1/completions", json=fields).json()["usage"]["completion_tokens"] == 16


def test_a_large_body_gets_status_413_before_it_is_sent_or_when_it_passes_the_limit(server, monkeypatch):
    with send_raw_request(server, {}, f"content-length: {2**30}") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(guards, "MAX_BODY_BYTES", 1000)
    assert_error(server.http.post("/v1/completions", content=iter([b" " * 600] * 2)), 413, "exceeds 1000 bytes")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_gets_status_429_and_disconnects_free_it(server, monkeypatch, is_streamed):
    engine, may_step, run_step = server.engine, threading.Event(), server.engine._run_step
    wait_until(lambda: engine.is_idle)
    cancelled_count = engine.get_statistics().finished_sequences.get("cancelled", 0)
    monkeypatch.setattr(engine, "_run_step", lambda: may_step.wait() and run_step())
    with ExitStack() as stack:
        stack.callback(may_step.set)
        for _ in range(3):
            stack.enter_context(send_raw_request(server, LONG_REQUEST | {"n": 4, "stream": is_streamed}))
        wait_until(lambda: engine.get_statistics().waiting_sequences == 12)
        assert_error(server.http.post("/v1/completions", json={"prompt": "x"}), 429, "the queue is full")
        may_step.set()
        wait_until(lambda: engine.get_statistics().running_sequences == 4)
    wait_until(lambda: engine.get_statistics().finished_sequences.get("cancelled", 0) == cancelled_count + 12)
    assert len(create_completion(server, ["x"] * 12, max_tokens=1).choices) == 12


def test_a_failed_step_is_reported_without_its_details_and_shows_in_health(server, monkeypatch):
    def raise_error(*arguments):
        raise ProviderError("/private/path")

    with monkeypatch.context() as patch:
        patch.setattr(server.engine._executor, "submit", raise_error)
        assert_error(response := server.http.post("/v1/completions", json={"prompt": "x"}), 500, "ProviderError")
        with pytest.raises(openai.APIError, match="ProviderError"):
            list(create_completion(server, stream=True))
    assert "private" not in response.text and server.http.get("/health").status_code == 503
    create_completion(server)
    assert server.http.get("/health").json() == {"status": "ok"}


def test_models_metrics_and_unknown_routes(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    create_completion(server)
    assert_error(server.http.get("/docs"), 404, "GET /docs")
    assert_error(server.http.get("/v1/completions"), 405, "Method Not Allowed")
    metrics = server.http.get("/metrics").text
    assert f"csaport_generated_tokens_total {server.engine.get_statistics().generated_tokens}.0" in metrics
    assert 'csaport_http_errors_total{status="404"} 1.0' in metrics


@pytest.mark.parametrize("headers", [{"host": "site.invalid"}, {"origin": "https://site.invalid"}, {"origin": "null"}])
def test_a_server_without_a_key_refuses_web_pages(server, headers):
    assert_error(server.http.post("/v1/completions", json={"prompt": "x"}, headers=headers), 403, "not a loopback")


def test_an_api_key_protects_every_route_but_health(chat_export):
    check_access = partial(guards.check_api_key, api_key="secret")
    with run_server_thread(Engine(chat_export), check_access=check_access, checks_model_name=True) as server:
        for method, path in (("POST", "/v1/chat/completions"), ("GET", "/v1/models"), ("GET", "/metrics")):
            assert_error(server.http.request(method, path), 401, "API key")
        with pytest.raises(openai.AuthenticationError):
            create_completion(server)
        assert server.http.get("/health").status_code == 200
        with create_clients(f"http://127.0.0.1:{server.port}", "secret")[0] as server.client:
            assert create_completion(server).model == "tiny"
            with pytest.raises(openai.NotFoundError, match="not 'other'"):
                server.client.completions.create(model="other", prompt="x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "give --api-key"),
        (["--api-key", ""], "not empty"),
        (["--api-key", "a", "--no-auth"], "contradicts"),
        (["--port", "0", "--max-sequences", "0"], "max_sequences must be"),
    ],
)
def test_an_unsafe_or_invalid_option_is_refused_before_serving(chat_export, capsys, arguments, message):
    assert message in run_failing_command(capsys, "serve", chat_export, *arguments)

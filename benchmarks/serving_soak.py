"""10,000 mixed requests to the demo model's server, from 32 clients: whether any is lost, and the server's memory."""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil

from csaport.export import export
from tests.helpers import ROOT
from tests.serving.conftest import create_clients, wait_until
from tests.serving.test_serve_command import start_server

from .common import log_progress, print_table

ROUNDS, ROUND_REQUESTS, CLIENT_COUNT = 10, 1000, 32
LINES = (ROOT / "demo/held-out.txt").read_text().splitlines()
SCHEMA = {"type": "object", "properties": {"answer": {"type": "boolean"}}, "required": ["answer"]}
VARIANTS = [
    {},
    {"temperature": 0},
    {"n": 2, "top_k": 20},
    {"stop": [",", " the"], "frequency_penalty": 0.5},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]


def run(tmp_path):
    export(ROOT / "demo/model", tmp_path / "out-demo", whole_model=True, verify=False)
    rows, outcomes, start_time = [], Counter(), time.monotonic()
    with start_server(tmp_path / "out-demo") as (process, url), ThreadPoolExecutor(CLIENT_COUNT) as executor:
        _, http = create_clients(url)

        def read_metric(name):
            return float(re.search(rf"^csaport_{name} (.*)", http.get("/metrics").text, re.M)[1])

        for start in range(0, ROUNDS * ROUND_REQUESTS, ROUND_REQUESTS):
            outcomes.update(executor.map(lambda seed: _send_request(http, seed), range(start, start + ROUND_REQUESTS)))
            wait_until(lambda: read_metric("running_sequences") + read_metric("waiting_sequences") == 0)
            memory_sizes = psutil.Process(process.pid).memory_info().rss, read_metric("prefix_cache_bytes")
            counts = (outcomes[name] for name in ("complete", "refused", "disconnected", "lost"))
            rows.append(
                [outcomes.total(), *counts, *(size / 1e6 for size in memory_sizes), time.monotonic() - start_time]
            )
            log_progress(str(rows[-1]))
    header = ["Requests", "Complete", "Refused", "Disconnected", "Lost", "Resident MB", "Prefix cache MB", "Seconds"]
    print_table("Soak", header, rows)


def _send_request(http, seed):
    """Return the outcome. A request is lost if it gets anything other than what its kind expects."""
    rng = random.Random(seed)
    text, kind = (
        rng.choice(LINES)[: rng.randint(5, 100)],
        rng.choices(["complete", "refused", "disconnected"], [16, 1, 3])[0],
    )
    body = rng.choice(VARIANTS) | {"max_tokens": rng.randint(1, 16), "stream": rng.random() < 0.5, "seed": seed}
    if rng.random() < 0.5:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": text}]
        body["reasoning_effort"] = rng.choice(["none", "low"])
    else:
        path, body = "/v1/completions", body | {"prompt": text} | rng.choice([{}, {"echo": True, "logprobs": 1}])
    try:
        if kind == "disconnected":
            with http.stream(
                "POST", path, json=body | {"max_tokens": 200}, timeout=60 if body["stream"] else 0.2
            ) as response:
                next(response.iter_bytes())
            return kind
        response = http.post(path, json=body | ({"top_p": 7} if kind == "refused" else {}))
    except httpx2.HTTPError as error:
        return kind if kind == "disconnected" and isinstance(error, httpx2.TimeoutException) else "lost"
    if kind == "refused" or response.status_code != 200:
        return kind if (kind, response.status_code) == ("refused", 400) else "lost"
    results = (
        [json.loads(x) for x in re.findall(r"^data: (\{.*)", response.text, re.M)]
        if body["stream"]
        else [response.json()]
    )
    finished_indices = sorted(x["index"] for result in results for x in result.get("choices", ()) if x["finish_reason"])
    return kind if finished_indices == list(range(body.get("n", 1))) else "lost"

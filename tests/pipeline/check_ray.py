"""A model on a real Ray cluster of two nodes, against the same export in this process."""

import os
import re
import signal
import socket
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from csaport.runtime import Engine, InputError, Model, ProviderError, SamplingParams
from csaport.runtime.decoder.drafting import DraftPlanner
from csaport.runtime.errors import NotFiniteError
from csaport.runtime.pipeline import cluster
from csaport.runtime.server.app import ServerOptions, create_app

from ..helpers import DRAFTING_OPTIONS, assert_close, sample_token_ids
from .cluster import get_worker_process_ids, ray, start_cluster

IDS = sample_token_ids(3, 160)


@pytest.fixture(scope="module")
def placement():
    with start_cluster() as address:
        yield {"ray_address": address, "pipeline_size": 2}


@pytest.fixture(scope="class", params=["drafting_v4", "drafting_v41"])
def models(request, create_export, placement):
    directory = create_export(request.param, **DRAFTING_OPTIONS)
    pipelined = Model(directory, batch_size=3, **placement)
    yield pipelined, Model(directory, threads=1, batch_size=3)
    pipelined._executor._group.close()


def assert_close_state(actual, expected):
    assert actual.positions == expected.positions
    for actual_row, expected_row in zip(actual.rows, expected.rows, strict=True):
        assert actual_row.keys() == expected_row.keys()
        for name, entries in expected_row.items():
            np.testing.assert_allclose(actual_row[name], entries, atol=1e-4, rtol=1e-4, err_msg=name)


class TestModel:
    @pytest.fixture(autouse=True)
    def reset_models(self, models):
        for model in models:
            model.reset()

    def test_logits_and_state_equal_one_process_and_a_state_moves_both_ways(self, models, tmp_path):
        for lengths, all_logits in (([150, 3, 70], False), ([1, 1, 0], False), ([20, 20, 20], True)):
            assert_close(*(model.run(IDS[:, : max(lengths)], lengths, all_logits)[:2] for model in models))
        assert_close_state(*(model.snapshot() for model in models))
        for source, target in (models, models[::-1]):
            source.save_state(tmp_path / "state", 2)
            target.load_state(tmp_path / "state", 1)
            assert_close(*(model.run([[], [7], [7]])[1 if model is target else 2] for model in models))

    def test_drafts_change_neither_tokens_nor_state(self, models, monkeypatch):
        monkeypatch.setattr(DraftPlanner, "_can_draft", lambda *_: True)
        monkeypatch.setattr(DraftPlanner, "_estimate_cost_ratio", lambda *_: 1)
        pipelined, local = models
        assert pipelined.generate(IDS[:, :30], 6, draft="dspark") == local.generate(IDS[:, :30], 6)
        assert pipelined.draft_counts[0] > 10
        assert_close_state(pipelined.snapshot(), local.snapshot())
        proposals = (model._executor.propose_blocks([0, 1, 2], [4, 5, 6]).token_ids for model in models)
        np.testing.assert_array_equal(*proposals)

    @pytest.mark.parametrize("select_layer", [min, max])
    def test_a_step_that_fails_in_either_worker_commits_nowhere(self, models, select_layer):
        pipelined, _ = models
        pipelined.run(IDS[:, :9])
        row = pipelined.snapshot(2)
        name = select_layer(name for name in row.rows[0] if name.endswith(".window"))
        pipelined.restore(replace(row, rows=({**row.rows[0], name: np.full_like(row.rows[0][name], 3e38)},)), 2)
        start = pipelined.snapshot()
        with pytest.raises(NotFiniteError):
            pipelined.run(IDS[:, :100], all_logits=True)
        assert_close_state(pipelined.snapshot(), start)

    def test_each_worker_is_on_its_own_node_and_maps_only_its_layers(self, models):
        maps = (Path(f"/proc/{x}/maps").read_text() for x in get_worker_process_ids(models[0]))
        first, second = (set(re.findall(r"/out/layer_(\d+)/", text)) for text in maps)
        assert first and second and max(first) < min(second)
        group = next(x for x in ray.util.placement_group_table().values() if x["state"] == "CREATED")
        assert len(set(group["bundles_to_node_id"].values())) == 2


def test_connecting_keeps_the_signal_handler_and_a_closed_port_is_refused(placement):
    ray.shutdown()
    with socket.socket() as unused_socket, pytest.raises(ProviderError, match="cannot connect to Ray"):
        unused_socket.bind(("127.0.0.1", 0))
        cluster._connect(f"127.0.0.1:{unused_socket.getsockname()[1]}")
    handler = signal.getsignal(signal.SIGTERM)
    cluster._connect(placement["ray_address"])
    assert ray.is_initialized() and signal.getsignal(signal.SIGTERM) is handler


@pytest.fixture
def export_directory(drafting_v41_export):
    return drafting_v41_export


def test_an_engine_overlaps_its_lanes_and_a_killed_worker_fails_its_requests(export_directory, placement):
    options = {"max_sequences": 5, "prefill_tokens": 16}
    engine, local = Engine(export_directory, **options, **placement), Engine(export_directory, threads=1, **options)
    prompts = [IDS[0, :length].tolist() for length in (120, 100, 5, 60)] + [IDS[1, :x].tolist() for x in (1, 33, 90)]
    params = [SamplingParams(max_tokens=2 + index, seed=index, ignore_eos=True) for index in range(len(prompts))]
    actual, expected = (x.generate(prompts, params) for x in (engine, local))
    assert [x.token_ids for x in actual] == [x.token_ids for x in expected] and actual[1].cached_token_count > 32

    requests = [engine.submit([5, index], SamplingParams(max_tokens=30, ignore_eos=True)) for index in range(4)]
    for _ in range(3):
        engine.step()
    assert len(engine._steps_in_flight) == 1 and [x.slot % 2 for x in engine._scheduler.running] == [0, 0, 1, 1]
    for request in requests:
        engine.cancel(request)
    while not engine.is_idle:
        engine.step()
    assert engine.get_statistics().finished_sequences["cancelled"] == 4 and not any(engine._executor.store.positions)

    with TestClient(create_app(engine, ServerOptions("model", False, 4, lambda request: None))) as client:
        assert client.get("/health").status_code == 200
        os.kill(process_id := get_worker_process_ids(engine)[1], signal.SIGSTOP)  # so that it dies within the step
        threading.Timer(0.5, os.kill, [process_id, signal.SIGKILL]).start()
        for _ in range(2):
            response = client.post("/v1/completions", json={"model": "model", "prompt": "a"})
            assert response.status_code >= 500
            assert client.get("/health").status_code == 503
    assert "worker 1 on 127.0.0.1 has died" in str(engine.generate([[5]])[0].outputs[0].error)


def test_an_idle_workers_death_is_found_without_a_step(export_directory, placement):
    engine = Engine(export_directory, **placement)
    os.kill(get_worker_process_ids(engine)[0], signal.SIGKILL)
    deadline = time.monotonic() + 30
    while not engine.failure:
        assert time.monotonic() < deadline
    assert "worker 0 on 127.0.0.1 has died" in str(engine.failure)


def test_a_worker_that_does_not_answer_times_out(export_directory, placement, monkeypatch):
    model = Model(export_directory, **placement)
    monkeypatch.setattr("csaport.runtime.pipeline.cluster.STEP_TIMEOUT_SECONDS", 0.3)
    os.kill(process_id := get_worker_process_ids(model)[0], signal.SIGSTOP)
    try:
        with pytest.raises(ProviderError, match=r"have not answered in 0\.3 s"):
            model.run([[5]])
    finally:
        os.kill(process_id, signal.SIGKILL)
    assert model.positions == [0]


def test_another_export_and_a_cluster_that_is_too_small_are_refused(export_directory, placement, monkeypatch):
    monkeypatch.setattr("csaport.runtime.pipeline.driver.compute_export_identity", lambda manifest: "other")
    with pytest.raises(InputError, match=r"worker 0 on 127\.0\.0\.1: .* is another export than the driver's"):
        Model(export_directory, **placement)
    monkeypatch.setattr("csaport.runtime.pipeline.cluster.PLACEMENT_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(ProviderError, match="did not place 2 workers"):
        Model(export_directory, threads=2, **placement)

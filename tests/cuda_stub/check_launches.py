"""Counts what a whole model's step asks of the GPU, with the real libraries and compiled kernels."""

import gc
from functools import partial

import pytest

from benchmarks.published import export_published_model
from csaport.runtime import Engine, InputError, Model, SamplingParams
from csaport.runtime.backends.gpu.device import Device
from csaport.runtime.decoder.drafting import DraftPlanner
from csaport.runtime.format.manifest import Manifest

from ..helpers import DRAFTING_OPTIONS, TINY
from ..kernel_cases import limit_free_memory
from .control import count_launches, counting
from .control import counts as stub_counts
from .stock_session import open_stock_decode_step

# Flash's structure, at the smallest sizes at which ONNX Runtime uses its decode kernels.
CONFIG = TINY | {"hidden_size": 512, "o_groups": 8, "head_dim": 128, "q_lora_rank": 128, "o_lora_rank": 128}
CONFIG |= {"moe_intermediate_size": 512, "num_hash_layers": 0, "num_experts_per_tok": 6}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The second model has one more CSA layer and one more HCA layer."""
    configs = [CONFIG | {"num_hidden_layers": 2 * count, "compress_ratios": [4, 128] * count} for count in (1, 2)]
    root = tmp_path_factory.mktemp("launches")
    return [export_published_model(x, root / str(index), max_context=16) for index, x in enumerate(configs)]


@pytest.fixture
def drafting_v41_gpu_export(create_export):
    return create_export("drafting_v41", **DRAFTING_OPTIONS | {"provider": "cuda"})


def count_warm_step(run_step):
    for _ in range(3):
        run_step()
    with counting() as counts:
        run_step()
    return counts


@pytest.mark.parametrize(("batch_size", "position"), [(1, 0), (16, 2**20 - 8)])
def test_a_decode_step_is_one_graph_and_one_sync_and_leaves_its_logits_on_the_gpu(directories, batch_size, position):
    launch_counts = []
    for directory in directories:
        model = Model(directory, "cuda", batch_size=batch_size, max_context=2**20)
        model._store.replace(dict.fromkeys(range(batch_size), (position, {})))
        model.generate([[1]] * batch_size, 0)
        counts = count_warm_step(lambda model=model: model.generate([[]] * batch_size, 1, stop_at_eos=False))
        assert (counts.syncs, counts.graph_launches, counts.captures) == (1, 1, 0)
        assert counts.bytes_out < batch_size * CONFIG["vocab_size"]
        launch_counts.append(count_launches(counts))
    assert 2 * 15 < launch_counts[1] - launch_counts[0] <= 2 * 40


def test_a_draft_of_five_tokens_and_an_engines_step_each_take_one_sync_and_few_more_launches(directories, monkeypatch):
    def count_later_steps(draft_length):
        """The difference of two calls, since a call also synchronizes for its prompt and its first token."""
        monkeypatch.setattr(DraftPlanner, "plan_drafts", lambda _, lookups, counts: [[7] * draft_length] * len(lookups))
        short, long = (
            count_warm_step(partial(model.generate, [[1]], x, stop_at_eos=False, draft="lookup")) for x in (1, 3)
        )
        return (count_launches(long) - count_launches(short)) / 2, (long.syncs - short.syncs) / 2

    model, engine = Model(directories[1], "cuda", max_context=2048), Engine(directories[1], "cuda")
    (plain_launches, plain_syncs), (draft_launches, draft_syncs) = map(count_later_steps, (0, 5))
    assert plain_syncs == draft_syncs == 1 and plain_launches < draft_launches <= 1.25 * plain_launches
    engine.submit([1], SamplingParams(ignore_eos=True))
    assert count_warm_step(engine.step).syncs == 1


def test_drafting_and_verifying_take_one_sync_also_with_an_engram(drafting_v41_gpu_export, monkeypatch):
    for name in ("should_propose", "_can_draft", "_estimate_cost_ratio"):
        monkeypatch.setattr(DraftPlanner, name, lambda *_: 1)
    monkeypatch.setattr("csaport.runtime.decoder.drafting._MIN_ACCEPTANCE", 0)
    engine = Engine(drafting_v41_gpu_export, "cuda", draft="dspark")
    engine.submit([1], SamplingParams(ignore_eos=True))
    counts = count_warm_step(engine.step)
    assert (counts.syncs, counts.graph_launches) == (1, 2) and engine.get_statistics().draft_tokens == 10
    model = Model(drafting_v41_gpu_export, "cuda")
    short, long = (
        count_warm_step(partial(model.generate, [[1]], x, stop_at_eos=False, draft="dspark")) for x in (8, 14)
    )
    assert long.syncs - short.syncs == 1  # the stub's ids are all 0, so each draft is accepted


def test_two_devices_each_run_one_graph_before_any_sync(directories, monkeypatch):
    model, events = Model(directories[1], "cuda", devices=[0, 1]), []
    model.generate([[1]], 3, stop_at_eos=False)
    synchronize = Device.synchronize_stream
    monkeypatch.setattr(
        Device, "synchronize_stream", lambda x: events.append(stub_counts.graph_launches) or synchronize(x)
    )
    with counting() as counts:
        model.generate([[]], 1, stop_at_eos=False)
    assert (counts.graph_launches, counts.syncs) == (2, 2) and set(events) == {stub_counts.graph_launches}


def test_a_model_that_does_not_fit_uploads_nothing_and_fits_with_host_experts(directories, monkeypatch):
    limit_free_memory(monkeypatch, directories[1], 2)
    with counting() as counts, pytest.raises(InputError, match=r"does not fit: GPU 0 needs .* expert_device='cpu'"):
        Model(directories[1], "cuda")
    assert counts.bytes_in == 0
    with counting() as counts:
        model = Model(directories[1], "cuda", expert_device="cpu")
    assert (
        counts.bytes_in // 2**16
        == sum(x.weights_bytes for x in Manifest.load(directories[1]).stages if not (x.records and x.layer)) // 2**16
    )
    assert count_warm_step(lambda: model.run([[1]])).syncs == 1 + 3


def test_the_device_holds_one_copy_of_the_weights_and_frees_it(directories):
    with counting() as total_counts:
        with counting() as counts:
            model = Model(directories[1], "cuda", device=1)
        del model
        gc.collect()
    assert 1 < counts.bytes_on_1 / sum(x.weights_bytes for x in Manifest.load(directories[1]).stages) < 1.15
    assert total_counts.bytes_on_1 == 0 >= counts.bytes_on_0


def test_model_onnx_runs_under_the_cuda_graph_option_and_copies_no_cache(directories):
    short, long = (count_warm_step(open_stock_decode_step(x, context=2**16)) for x in directories)
    assert long.graph_launches == 1 and 2 * 100 < count_launches(long) - count_launches(short) <= 2 * 250
    assert long.bytes_within < 2**16 // 4 * CONFIG["index_head_dim"]

"""Splitting layers over devices, and steps into micro-batches."""

import itertools
import json
import math

import numpy as np
import pytest
from msgspec.structs import replace

from csaport.runtime import InputError, Model
from csaport.runtime.decoder.step_executor import StepRequest
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.kernels.gpu.host_experts import is_streaming_faster
from csaport.runtime.pipeline.micro_batches import split_step
from csaport.runtime.placement.planner import plan_devices, raise_if_too_large, split_layers
from csaport.runtime.placement.sizes import ModelSizes

from ..helpers import run_cli, run_failing_command

GB = 10**9
FLASH = ModelSizes([GB // 4] * 43, dict.fromkeys(range(43), 34 * GB // 10), 2 * GB, list(range(43)))


@pytest.mark.parametrize("seed", range(20))
def test_no_other_split_leaves_the_fullest_device_emptier(seed):
    rng = np.random.default_rng(seed)
    boundaries = [0, *sorted(rng.choice(range(1, 9), 4, replace=False).tolist())]
    sizes = ModelSizes(
        rng.integers(1, 99, 9).tolist(), dict(enumerate(rng.integers(99, size=9).tolist())), 5, boundaries
    )
    capacities = rng.integers(100, 900, 3).tolist()

    def get_load(starts):
        ranges = map(range, starts, [*starts[1:], 9], strict=True)
        return max(sizes.count_bytes(x, True) / capacity for x, capacity in zip(ranges, capacities, strict=True))

    ranges = split_layers(sizes, range(9), capacities, True)
    assert list(itertools.chain(*ranges)) == list(range(9)) and {x.start for x in ranges} <= {*boundaries}
    assert get_load([x.start for x in ranges]) == min(
        get_load([0, *x]) for x in itertools.combinations(boundaries[1:], 2)
    )


@pytest.mark.parametrize(
    ("free_gb", "host_layer_count", "streams"), [(14, 43, False), (17, 43, True), (32, 39, True), (160, 0, False)]
)
def test_spare_memory_holds_a_streaming_buffer_and_then_experts(free_gb, host_layer_count, streams):
    (plan,) = plan_devices(FLASH, range(43), {"GPU 0": free_gb * GB}, allows_host_experts=True)
    assert plan.fits and (len(plan.host_expert_layers), plan.streams_experts) == (host_layer_count, streams)


def test_flash_streams_its_experts_only_in_long_steps_and_later_with_more_threads(drafting_v41_export):
    stage, expert_weight_count = (
        next(x for x in Manifest.load(drafting_v41_export).stages if x.records),
        3 * 4096 * 2048,
    )
    stage = replace(
        stage,
        graphs=[replace(stage.graphs[0], tokens=1, flops=2 * expert_weight_count)],
        records=replace(stage.records, digests=[""] * 256, bytes=256 * expert_weight_count * 17 // 32),
    )
    assert [is_streaming_faster(stage, 6 * count, 16) for count in (1, 1800, 1900)] == [False, False, True]
    assert is_streaming_faster(stage, 6 * 1800, 8)


def test_a_refusal_names_the_memory_and_the_placements_that_fit():
    with pytest.raises(InputError, match=r"GPU 0 needs 158\.9 GB of its free 96\.0 GB.*expert_device='cpu'.* 2 GPUs"):
        raise_if_too_large(FLASH, plan_devices(FLASH, range(43), {"GPU 0": 96 * GB}, allows_host_experts=False))
    with pytest.raises(InputError, match="fit on: provider='cpu'"):
        raise_if_too_large(FLASH, plan_devices(FLASH, range(43), {"GPU 0": 4 * GB}, allows_host_experts=True))


def test_layers_that_share_a_cache_are_not_split(drafting_v41_export):
    assert ModelSizes.measure(Manifest.load(drafting_v41_export), 1, 200).boundaries == [0, 1]
    with pytest.raises(InputError, match="at most 2 parts, because layers that share a cache"):
        Model(drafting_v41_export, ray_address="127.0.0.1:1", pipeline_size=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": [0, 1]}, "requires provider='cuda'"),
        ({"provider": "cuda", "devices": [1, 1]}, "must be distinct"),
        ({"provider": "cuda", "devices": "0,1"}, "must be a list"),
        ({"provider": "cuda", "devices": [0, 1], "device": 1}, "contradicts"),
        ({"expert_device": "disk"}, "must be 'cpu' or None"),
        ({"pipeline_size": 2}, "requires a ray_address"),
    ],
    ids=str,
)
def test_an_invalid_placement_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Model(tmp_path, **options)


def test_inspect_prints_the_plan(drafting_v41_export, capsys):
    status, text, _ = run_cli(capsys, "inspect", drafting_v41_export, "--device-memory", "1,1")
    assert status == 0 and "for layers 0 to 0" in text and "for layers 1 to 3\nIt fits." in text
    arguments = "inspect", drafting_v41_export, "--json", "--device-memory", "0.08", "--max-sequences"
    assert [json.loads(run_cli(capsys, *arguments, x)[1])["placement"]["fits"] for x in (1, 1000)] == [True, False]
    assert "exactly one of" in run_failing_command(capsys, "inspect", drafting_v41_export, "--expert-device", "cpu")


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_keep_each_slots_order_and_run_the_last_layers_before_any_logits(seed):
    """Each token's id is its row of the step."""
    rng = np.random.default_rng(seed)
    slots, lengths = rng.permutation(6)[:4].tolist(), rng.integers(1, 60, 4).tolist()
    stops, suffix_length = np.cumsum(lengths), rng.choice([10, math.inf])
    logit_indices = sorted({*rng.integers(stops[-1], size=2).tolist(), int(stops[0] - 1)})
    request = StepRequest({"token_ids": np.arange(stops[-1])}, slots, lengths, logit_indices)
    rows_by_slot, logit_rows = {slot: [] for slot in slots}, {}
    for lane, own, own_logit_rows, _, _ in split_step(request, 2, 16, suffix_length):
        rows = own.inputs["token_ids"]
        assert len(rows) == sum(own.lengths) <= 16
        logit_rows |= dict(zip(own_logit_rows, rows[own.logit_indices].tolist(), strict=True))
        for lane_slot, slot_rows in zip(own.slot_indices, np.split(rows, np.cumsum(own.lengths)), strict=False):
            rows_by_slot[2 * lane_slot + lane] += slot_rows.tolist()
            next_used_row = min(x for x in (*logit_indices, *stops - 1) if x >= slot_rows[0])
            assert not own.skips_last_layers or next_used_row - slot_rows[-1] >= suffix_length
    assert list(itertools.chain(*rows_by_slot.values())) == list(range(stops[-1]))
    assert logit_rows == dict(enumerate(logit_indices))

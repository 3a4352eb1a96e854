"""Speculative decoding at batch 1: n-gram lookup on the demo model, and simulated acceptance on Flash layers."""

import itertools
import time
from collections import deque
from unittest import mock

import numpy as np

from csaport.export import export
from csaport.runtime import Model
from csaport.runtime.decoder.drafting import NgramLookup, Proposer
from csaport.runtime.text.sampler import Sampler
from tests.helpers import ROOT

from .common import THREAD_COUNT, print_table
from .models import CONTEXTS, FLASH, ExportedModel, export_model
from .whole_export import register_preset

DEMO_TOKENS, DEMO_PROMPT_COUNT, DEMO_ROUNDS, FLASH_TOKENS = 200, 4, 5, 256
TURN_TOKENS, WARM_UP_TOKENS = 8, 32
DEMO_OPTIONS = {"Demo, greedy": {}, "Demo, temperature 0.8": {"temperature": 0.8, "seed": 0}}
ACCEPTANCE_RATES = (0, 0.3, 0.5, 0.7, 0.9)
DSPARK_ACCEPTANCE_RATES = (0, 0.5, 0.75, 0.9)
# Flash has a draft layer for every 14 layers, so this draft costs relatively more.
FLASH_WITH_DRAFT = FLASH | {"num_hidden_layers": 8, "compress_ratios": [4, 128] * 4, "vocab_size": 24064}
FLASH_WITH_DRAFT |= {"n_routed_experts": 32, "num_nextn_predict_layers": 1, "dspark_target_layer_ids": [7]}
FLASH_WITH_DRAFT |= {"dspark_block_size": 5, "dspark_noise_token_id": 0}


def run(tmp_path):
    export(ROOT / "demo/model", tmp_path / "demo", whole_model=True, verify=False)
    lines, rows = (ROOT / "demo/held-out.txt").read_text().splitlines()[:DEMO_PROMPT_COUNT], []
    for name, options in DEMO_OPTIONS.items():
        models = [Model(tmp_path / "demo", threads=THREAD_COUNT) for _ in range(2)]
        prompts = [models[0].tokenizer.encode(line) for line in lines]
        rows.append([name, *_compare(models, "lookup", prompts * DEMO_ROUNDS, DEMO_TOKENS, None, options)])
    for mode, config, rates in (
        ("lookup", FLASH, ACCEPTANCE_RATES),
        ("dspark", FLASH_WITH_DRAFT, DSPARK_ACCEPTANCE_RATES),
    ):
        directory = export_model(register_preset("flash-drafts", config), tmp_path / "flash", weights="int8", qmoe=True)
        exported_models = [ExportedModel(directory) for _ in range(2)]
        rows += [[f"Flash layers, {mode}, acceptance {x}", *_simulate(exported_models, mode, x)] for x in rates]
    print_table("Drafts", ["", "Tokens a step", "Speed-up"], rows)


def _iter_reply(model, draft, prompt, token_count, snapshot, options):
    """`Model.stream` for token ids. The prompt runs in this call."""
    model.restore(snapshot) if snapshot else model.reset()
    model.generate([prompt], 0)
    factory, speculator = model._create_sampler_factory(options, ignore_eos=True), model._get_speculator(draft)
    reply = model._create_reply(factory, 0, model.positions[0] + token_count, speculator)
    return model._iter_reply(model._store.conversations[0], reply)


def _compare(models, mode, prompts, token_count, snapshot, options):
    """The two replies alternate, so that a drifting machine affects both alike. The first prompt only warms up."""
    seconds = [0.0, 0.0]
    for prompt_index, prompt in enumerate([prompts[0], *prompts]):
        if prompt_index == 1:
            seconds, models[1]._speculators = [0.0, 0.0], {}  # the planner starts without measurements
        count = token_count if prompt_index else WARM_UP_TOKENS
        replies = [
            _iter_reply(x, y, prompt, count, snapshot, options) for x, y in zip(models, ("none", mode), strict=True)
        ]
        for _, index in itertools.product(range(0, count, TURN_TOKENS), range(2)):
            start_time = time.perf_counter()
            list(itertools.islice(replies[index], TURN_TOKENS))
            seconds[index] += time.perf_counter() - start_time
    total_count = len(prompts) * token_count
    return f"{total_count / (total_count - models[1].draft_counts[1]):.2f}", f"{seconds[0] / seconds[1]:.2f}"


def _simulate(exported_models, mode, rate):
    """The reply is a fixed random text, and each proposed token is the right one with probability `rate`."""
    models, rng = [exported.model for exported in exported_models], np.random.default_rng(0)
    reply_ids, executor = rng.integers(1, models[0].vocabulary, size=FLASH_TOKENS + 8).tolist(), models[1]._executor
    for experts in (experts for model in models for experts in model._executor.experts.values()):
        experts.file.read_verified_bytes()

    def list_proposed_ids(count):
        return [x - (rng.random() >= rate) for x in reply_ids[models[1].positions[0] - CONTEXTS[0] :][:count]]

    def propose_tokens(lookup, max_count):
        lookup._proposal, lookup._level = deque(list_proposed_ids(max_count)), 8
        return Proposer.propose_tokens(lookup, max_count)

    def propose_blocks(slots, token_ids, run_draft_layers=executor.propose_blocks):
        proposal = run_draft_layers(slots, token_ids)
        proposal.token_ids[0] = list_proposed_ids(executor.draft_block_size)
        return proposal

    with (
        mock.patch.object(NgramLookup, "propose_tokens", propose_tokens),
        mock.patch.object(executor, "propose_blocks", propose_blocks),
        mock.patch.object(Sampler, "choose_token", lambda sampler, logits: reply_ids[len(sampler.token_ids)]),
    ):
        models[1]._speculators = {}
        return _compare(models, mode, [[1]], FLASH_TOKENS, exported_models[0].create_snapshot(CONTEXTS[0]), {})

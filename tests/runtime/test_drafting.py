"""Speculative decoding changes no output, leaves no rejected token in the state, and stops where it does not pay."""

import numpy as np
import pytest

from csaport.runtime import Engine, Model, SamplingParams
from csaport.runtime.decoder.drafting import AcceptanceRates, DraftPlanner, NgramLookup, Proposer
from csaport.runtime.decoder.executor import Executor

from ..helpers import DRAFTING_OPTIONS, run_failing_command, sample_token_ids

TOKEN_COUNT = 10
# Each row's draft crosses the end of the window and of every compression group at another offset.
PROMPTS = [sample_token_ids(length, seed=length).tolist() for length in range(121, 129)]


@pytest.fixture(scope="module", params=["v4", "v41"])
def export_directory(request, create_export):
    return create_export(f"drafting_{request.param}", **DRAFTING_OPTIONS)


def force_drafts(monkeypatch, expected_sequences, get_rejected_offset):
    """Make each draft the true continuation, except for a wrong token at an offset that depends on the sequence."""

    def plan_drafts(planner, lookups, max_counts):
        drafts = []
        for lookup, max_count in zip(lookups, max_counts, strict=True):
            row, sequence = next(x for x in enumerate(expected_sequences) if x[1][:9] == lookup._token_ids[:9])
            draft = sequence[len(lookup._token_ids) :][: min(max_count, 7)]
            drafts.append(
                [(x + 1) % 256 if offset == get_rejected_offset(row) else x for offset, x in enumerate(draft)]
            )
        return drafts

    monkeypatch.setattr(DraftPlanner, "plan_drafts", plan_drafts)


@pytest.fixture(scope="module")
def batch(export_directory):
    """A model, its state after the prompts, and the replies and the state without a draft."""
    model = Model(export_directory, threads=1, batch_size=len(PROMPTS))
    model.run(PROMPTS)
    start = model.snapshot()
    replies = model.generate([[]] * len(PROMPTS), TOKEN_COUNT, stop_at_eos=False, temperature=0.7, seed=0)
    return model, start, replies, model.snapshot()


@pytest.mark.parametrize("shift", range(8))
def test_a_rejection_at_any_offset_leaves_the_same_tokens_and_state(batch, monkeypatch, shift):
    model, start, replies, expected_state = batch
    force_drafts(monkeypatch, [x + y for x, y in zip(PROMPTS, replies, strict=True)], lambda row: (row + shift) % 8)
    model.restore(start)
    step_counts, run_step, (drafted, accepted) = [], model._executor._run_step, model.draft_counts
    monkeypatch.setattr(model._executor, "_run_step", lambda *x: step_counts.append(1) or run_step(*x))
    options = {"stop_at_eos": False, "temperature": 0.7, "seed": 0, "draft": "lookup"}
    assert model.generate([[]] * len(PROMPTS), TOKEN_COUNT, **options) == replies
    assert model.draft_counts[0] - drafted > model.draft_counts[1] - accepted > 40
    assert len(step_counts) == TOKEN_COUNT  # the row that accepts nothing: no step was run again to shorten it
    state = model.snapshot()
    for actual, expected in zip(state.rows, expected_state.rows, strict=True):
        for name, entries in expected.items():
            np.testing.assert_allclose(actual[name], entries, atol=1e-4, err_msg=name)
    for actual, expected in zip(state.conversations, expected_state.conversations, strict=True):
        assert actual.token_ids.tolist() == expected.token_ids.tolist()
        np.testing.assert_allclose(actual.next_logits, expected.next_logits, atol=1e-4)


def test_an_engine_gives_the_same_replies_and_caches_the_same_prefixes(export_directory, monkeypatch):
    params = SamplingParams(max_tokens=TOKEN_COUNT, seed=1, ignore_eos=True, frequency_penalty=0.5, logprobs=0)
    plain, drafting = (Engine(export_directory, threads=1, draft=draft) for draft in ("none", "lookup"))
    expected = plain.generate(PROMPTS, params)
    sequences = [x.prompt_token_ids + x.token_ids for x in expected]
    with monkeypatch.context() as patch:
        force_drafts(patch, sequences, lambda row: row)
        outputs = drafting.generate(PROMPTS, params)
    assert drafting.get_statistics().accepted_draft_tokens > 30
    for engine, results in ((plain, expected), (drafting, outputs)):
        results += engine.generate(sequences, SamplingParams(max_tokens=1, temperature=0, logprobs=0))
    for actual, expected_output in zip(outputs, expected, strict=True):
        assert (actual.token_ids, actual.cached_token_count) == (
            expected_output.token_ids,
            expected_output.cached_token_count,
        )
        np.testing.assert_allclose(*([x.logprob for x in y.logprobs] for y in (actual, expected_output)), atol=1e-4)


def test_the_draft_layers_are_verified_and_change_no_reply(export_directory, batch, monkeypatch):
    """The real proposals, of random weights, are recorded. The first tokens of each are then replaced by true ones."""
    model, start, replies, _ = batch
    propose_blocks, proposals = Executor.propose_blocks, {}

    def improve_blocks(executor, slots, token_ids):
        proposal = propose_blocks(executor, slots, token_ids)
        for slot, token_id, ids, logits in zip(slots, token_ids, *proposal, strict=True):
            index = executor.store.positions[slot] - len(PROMPTS[slot])
            assert token_id == replies[slot][index]
            np.testing.assert_allclose(logits, proposals.setdefault((slot, index), logits), atol=1e-4)
            true_ids = replies[slot][index + 1 :][:correct_count]
            ids[: len(true_ids)] = true_ids
        return proposal

    monkeypatch.setattr(Executor, "propose_blocks", improve_blocks)
    monkeypatch.setattr(DraftPlanner, "_can_draft", lambda *_: True)
    monkeypatch.setattr(DraftPlanner, "_estimate_cost_ratio", lambda *_: 1)
    for correct_count in (0, 2):
        model.restore(start)
        accepted_count = model.draft_counts[1]
        assert (
            model.generate([[]] * 8, TOKEN_COUNT, stop_at_eos=False, temperature=0.7, seed=0, draft="dspark") == replies
        )
        assert model.draft_counts[1] - accepted_count >= 24 * correct_count
    engine, greedy = Engine(export_directory, threads=1, draft="dspark"), SamplingParams(temperature=0, max_tokens=5)
    monkeypatch.setattr(Executor, "propose_blocks", propose_blocks)
    model.restore(start)
    assert [x.token_ids for x in engine.generate(PROMPTS[:2], greedy)] == model.generate([[], []], 5)
    assert engine.get_statistics().draft_tokens > 0


def test_a_reply_stops_within_an_accepted_draft(batch, monkeypatch):
    model, start, replies, _ = batch
    force_drafts(monkeypatch, [PROMPTS[0] + replies[0]], lambda row: 7)
    model.restore(start)
    stop_index = replies[0].index(replies[0][3])
    options = {
        "stop_token_ids": [replies[0][3]],
        "temperature": 0.7,
        "seed": 0,
        "draft": "lookup",
        "stop_at_eos": False,
    }
    assert model.generate([[]], TOKEN_COUNT, **options) == [replies[0][: stop_index + 1]]
    assert model.positions[0] == len(PROMPTS[0]) + stop_index + 1


def test_sampled_tokens_have_the_models_distribution(create_export, monkeypatch):
    """The draft is always the likeliest second token after the likeliest first, which a wrong rule would favor."""
    model, prompt = Model(create_export(whole_model=True)), [5, 6]

    def get_top_two(token_ids):
        model.reset()
        logits = model.run([token_ids])[0]
        weights = np.exp(logits[top_ids := np.argsort(-logits)[:2]])
        return dict(zip(top_ids.tolist(), weights / weights.sum(), strict=True))

    expected = {(a, b): p * q for a, p in get_top_two(prompt).items() for b, q in get_top_two([*prompt, a]).items()}
    draft_id = next(iter(expected))[1]
    monkeypatch.setattr(DraftPlanner, "plan_drafts", lambda _, lookups, counts: [[draft_id][:x] for x in counts])
    engine = Engine(create_export(whole_model=True), threads=1, max_sequences=32, draft="lookup")
    params = [SamplingParams(max_tokens=3, n=16, top_k=2, seed=seed, ignore_eos=True) for seed in range(20)]
    pairs = [tuple(x.token_ids[:2]) for output in engine.generate([prompt] * 20, params) for x in output.outputs]
    chi_square = sum((pairs.count(pair) - len(pairs) * p) ** 2 / (len(pairs) * p) for pair, p in expected.items())
    assert set(pairs) == set(expected) and chi_square < 16.3  # p = 0.001 at three degrees of freedom
    assert engine.get_statistics().accepted_draft_tokens > 10


@pytest.mark.parametrize(
    ("history", "expected_ids"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4], [5, 9, 3, 4]),
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2, 8]),
        ([129279, 55296, 129279, 55296], [129279, 55296] * 2),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
    ids=str,
)
def test_the_lookup_continues_the_latest_longest_match(history, expected_ids):
    assert [x for x, _ in NgramLookup(np.array(history), AcceptanceRates()).propose_tokens(4)] == expected_ids


@pytest.mark.parametrize(
    ("acceptance", "token_cost", "min_speedup"),
    [(0.9, 0.05, 2.5), (0.9, 0.5, 1.1), (0.95, 1.2, 0.95), (0.5, 0.6, 0.95), (0.4, 3, 0.95), (0, 0.05, 0.99)],
)
def test_the_planner_drafts_where_it_pays_and_loses_little_elsewhere(acceptance, token_cost, min_speedup):
    """Simulates steps whose time grows by `token_cost` with each draft token."""
    planner, rng, token_count, total_time = DraftPlanner(), np.random.default_rng(0), 0, 0
    lookup = NgramLookup(np.arange(1), planner.rates)

    def propose_tokens(max_count):
        return [(0, planner.rates.get_rate(2) ** (offset + 1)) for offset in range(max_count)]

    lookup.propose_tokens = propose_tokens
    while token_count < 2000:
        (draft,), matches = planner.plan_drafts([lookup], [7]), rng.random(8) < acceptance
        accepted_count = min(int(np.append(matches, False).argmin()), len(draft))
        for is_match in matches[: accepted_count + 1]:
            planner.rates.record(2, is_match)
        planner.record_step(1, len(draft), accepted_count, step_time := 1 + token_cost * len(draft))
        token_count, total_time = token_count + 1 + accepted_count, total_time + step_time
    assert token_count / total_time > min_speedup


@pytest.mark.parametrize(
    ("acceptance", "token_cost", "proposal_cost", "min_speedup"),
    [(0.8, 0.05, 0.1, 2.3), (0.8, 0.5, 0.3, 0.95), (0.9, 0.05, 5, 0.95), (0, 0.05, 0.1, 0.95), (0, 0.6, 1, 0.95)],
)
def test_the_planner_runs_draft_layers_where_they_pay(acceptance, token_cost, proposal_cost, min_speedup):
    """The true tokens are all 1."""
    planner, rng, token_count, total_time = DraftPlanner(5), np.random.default_rng(0), 0, 0
    proposer = Proposer(planner.rates)
    while token_count < 2000:
        if has_proposal := planner.should_propose(1):
            proposer.set_block((rng.random(5) < acceptance).astype(int).tolist())
        (draft,) = planner.plan_drafts([proposer], [7])
        for _ in range((accepted_count := [*draft, 0].index(0)) + 1):
            proposer.append_token(1)
        step_time = 1 + token_cost * len(draft) + proposal_cost * has_proposal
        planner.record_step(1, len(draft), accepted_count, step_time, has_proposal)
        token_count, total_time = token_count + 1 + accepted_count, total_time + step_time
    assert token_count / total_time > min_speedup


def test_an_unknown_draft_mode_is_refused(capsys):
    assert "draft must be one of none, lookup" in run_failing_command(capsys, "generate", "out", "x", "--draft", "mtp")

"""Scheduling, prefix reuse and the isolation of requests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from csaport.runtime import Engine, InputError, Model, ProviderError, SamplingParams
from csaport.runtime.errors import NotFiniteError

from ..helpers import sample_token_ids

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def export_directory(create_export):
    return create_export(whole_model=True)


@pytest.fixture(scope="module")
def model(export_directory):
    return Model(export_directory, threads=1)


def generate_alone(model, prompt, max_tokens, **options):
    model.reset()
    return model.generate([prompt], max_tokens, stop_at_eos=False, **options)[0]


def create_prompt(length, seed=0):
    return sample_token_ids(length, seed=seed).tolist()


def run_until_idle(engine):
    while not engine.is_idle:
        engine.step()


def assert_cache_accounting(engine):
    cache, segments = engine._prefix_cache, set()
    arrays = [x for state in cache._states.values() for x in state.recurrent_state.values()]
    for segment in (state.segment for state in cache._states.values()):
        while segment:
            segments.add(segment)
            segment = segment.parent
    arrays += [x for segment in segments for x in segment.entries.values()]
    expected_bytes = sum(x.nbytes + 256 for x in arrays) + sum(map(len, cache._states))
    assert cache.used_bytes == expected_bytes <= cache.max_bytes and cache._sorted_keys == sorted(cache._states)


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_does_not_depend_on_arrivals_cancellations_or_reused_prefixes(export_directory, model, seed):
    """New prompts continue earlier ones, at lengths on both sides of the window and of the compression groups."""
    rng = np.random.default_rng(seed)
    sizes = {"max_sequences": int(rng.integers(2, 6)), "prefill_tokens": int(rng.choice([7, 32, 128]))}
    engine = Engine(export_directory, threads=1, prefix_cache_bytes=[10**8, 10**6][seed % 2], **sizes)
    entries, histories = [], [create_prompt(120, seed)]
    while len(entries) < 16 or not engine.is_idle:
        for _ in range(rng.poisson(0.4) if len(entries) < 16 else 0):
            history = histories[rng.choice([0, -1, len(histories) // 2])][: rng.choice([0, 50, 400, 400])]
            prompt = history + rng.integers(256, size=rng.choice([1, 3, 30])).tolist()
            options = (
                {"temperature": 0} if rng.random() < 0.5 else {"temperature": 0.8, "top_k": 40, "seed": len(entries)}
            )
            params = SamplingParams(max_tokens=int(rng.integers(1, 10)), ignore_eos=True, **options)
            entries.append((engine.submit(prompt, params), params.max_tokens, options))
        if entries and rng.random() < 0.08:
            engine.cancel(entries[-1][0])
        engine.step()
        assert_cache_accounting(engine)
        histories[1:] = [x.prompt_token_ids + x.sequences[0].token_ids for x, *_ in entries if x.is_finished]
    for request, max_tokens, options in entries:
        output, expected = request.read_output(), generate_alone(model, request.prompt_token_ids, max_tokens, **options)
        assert output.token_ids == (
            expected[: len(output.token_ids)] if output.finish_reason == "cancelled" else expected
        )
    statistics = engine.get_statistics()
    assert statistics.cached_tokens > 200 and sum(statistics.finished_sequences.values()) == len(entries)
    assert not any(engine._executor.store.positions)


def test_log_probabilities_are_the_models_for_the_prompt_and_the_reply(export_directory, model):
    engine, prompt = Engine(export_directory, threads=1, prefill_tokens=16), create_prompt(40)
    engine.generate([prompt], SamplingParams(max_tokens=1))  # a cached prefix has no logits
    engine.submit([5], SamplingParams(max_tokens=20, **GREEDY))
    engine.step()
    (output,) = engine.generate([prompt], SamplingParams(max_tokens=3, seed=0, logprobs=2, prompt_logprobs=1))
    model.reset()
    token_ids = prompt + output.token_ids
    logits = model.run([token_ids[:-1]], all_logits=True)[0].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    entries = output.prompt_logprobs + output.logprobs
    assert [x.token_id for x in entries] == token_ids[1:]
    np.testing.assert_allclose([x.logprob for x in entries], expected[range(42), token_ids[1:]], atol=1e-4)
    assert [list(x.top) for x in entries] == [
        np.argsort(-row)[: 1 + (i >= 39)].tolist() for i, row in enumerate(expected)
    ]


def test_a_long_prompt_stalls_neither_a_running_reply_nor_a_short_prompt(chat_export):
    engine = Engine(chat_export, prefill_tokens=32)
    running = engine.submit([5], SamplingParams(max_tokens=100, **GREEDY))
    engine.step()
    running.read_output()
    long, short = (engine.submit(create_prompt(x, x), SamplingParams(max_tokens=1)) for x in (500, 10))
    for step_index in range(12):
        prompt_tokens = engine.get_statistics().prompt_tokens
        engine.step()
        assert len(running.read_output().token_ids) == 1 and engine.get_statistics().prompt_tokens == prompt_tokens + 32
        assert (short.is_finished, long.is_finished) == (step_index > 0, False)


def test_cancelling_frees_the_slot_at_the_next_step(chat_export):
    engine = Engine(chat_export, max_sequences=1)
    first, second, third = (engine.submit([x], SamplingParams(**GREEDY)) for x in (5, 6, 7))
    engine.step()
    engine.cancel(first)
    engine.cancel(second)
    engine.step()
    outputs = [request.read_output() for request in (first, second, third)]
    assert [(len(x.token_ids), x.finish_reason) for x in outputs] == [(1, "cancelled"), (0, "cancelled"), (1, None)]


def test_a_stream_adds_up_to_the_whole_output_and_closing_it_cancels(chat_export):
    engine, params = Engine(chat_export), SamplingParams(max_tokens=40, n=2, seed=3, logprobs=0, ignore_eos=True)
    (whole,), parts = engine.generate("Once", params), list(engine.stream("Once", params))
    for index, expected in enumerate(whole.outputs):
        outputs = [part.outputs[index] for part in parts]
        assert "".join(x.text for x in outputs) == expected.text == engine.tokenizer.decode(expected.token_ids)
        assert [entry.token_id for x in outputs for entry in x.logprobs] == expected.token_ids
        assert [x.finish_reason for x in outputs if x.finish_reason] == ["length"]
    assert len(parts) >= 40 and whole.outputs[0].token_ids != whole.outputs[1].token_ids
    next(stream := engine.stream("Once", params))
    stream.close()
    engine.step()
    assert engine.is_idle


def test_a_shared_start_is_computed_once_for_concurrent_prompts_and_for_n_replies(chat_export):
    engine, start = Engine(chat_export), create_prompt(700)
    engine.generate([[*start, x, 9, 9] for x in range(10, 16)], SamplingParams(max_tokens=2, n=2))
    assert engine.get_statistics().prompt_tokens <= 700 + 12 * 3


def test_a_start_that_two_earlier_prompts_shared_is_reused(chat_export):
    engine, start = Engine(chat_export), create_prompt(100)
    outputs = [engine.generate([[*start, x, 9]], SamplingParams(max_tokens=1))[0] for x in range(10, 13)]
    assert [output.cached_token_count for output in outputs] == [0, 0, 100]


def test_the_states_of_one_conversation_share_their_cache_entries(chat_export):
    engine, prompt = Engine(chat_export), create_prompt(1500)
    for _ in range(5):
        prompt += [*engine.generate([prompt], SamplingParams(max_tokens=2, **GREEDY))[0].token_ids, 8, 9]
    count_bytes = engine._executor.store.count_state_bytes  # each of the 10 states has its own window
    assert engine.get_statistics().prefix_cache_bytes - 10 * count_bytes(0) < 2 * (count_bytes(1500) - count_bytes(0))


def test_bad_input_fails_only_its_request(chat_export):
    engine, params = Engine(chat_export, max_context=50), SamplingParams(**GREEDY)
    *failed, valid = engine.generate([[5, 300], "", [5] * 50, "x" * 10**6, [1.5], [5] * 45], params)
    messages = ["token id 300", "is empty", "has 50 tokens", "more tokens than max_context=50", "must be integers"]
    assert all(x.finish_reason == "error" and text in str(x.error) for x, text in zip(failed, messages, strict=True))
    assert (len(valid.token_ids), valid.finish_reason) == (5, "length")
    with pytest.raises(InputError, match="is empty"):
        engine.stream("")


def test_an_overflow_fails_only_its_request(export_directory, model):
    engine, prompts = Engine(export_directory, threads=1), [create_prompt(9, seed) for seed in range(3)]
    requests = [engine.submit(prompt, SamplingParams(max_tokens=6, **GREEDY)) for prompt in prompts]
    for _ in range(3):
        engine.step()
    for state in engine._executor.store.current.values():
        state[requests[1].sequences[0].slot] = np.inf
    run_until_idle(engine)
    first, failed, last = (request.read_output() for request in requests)
    assert failed.finish_reason == "error" and isinstance(failed.error, NotFiniteError) and engine.failure is None
    assert [first.token_ids, last.token_ids] == [generate_alone(model, prompts[x], 6) for x in (0, 2)]
    outputs = engine.generate(prompts, SamplingParams(max_tokens=6, **GREEDY))
    assert outputs[1].token_ids == generate_alone(model, prompts[1], 6)


@pytest.mark.parametrize("error", [ProviderError("the device is lost"), KeyboardInterrupt()])
def test_the_engine_continues_after_a_step_raises(chat_export, monkeypatch, error):
    def raise_error(*arguments):
        raise error

    engine, params = Engine(chat_export), SamplingParams(max_tokens=5, **GREEDY)
    (expected,) = engine.generate("Once", params)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(engine._executor, "submit" if isinstance(error, Exception) else "commit", raise_error)
        list(engine.stream("Once", params))
    assert engine.is_idle and engine.failure is (error if isinstance(error, Exception) else None)
    assert engine.generate("Once", params)[0].token_ids == expected.token_ids and engine.failure is None


def test_threads_share_steps_and_get_their_own_replies(chat_export):
    engine, params, barrier = Engine(chat_export), SamplingParams(max_tokens=60, **GREEDY), threading.Barrier(4)

    def generate_ids(token_id):
        barrier.wait()
        return engine.generate([[token_id]], params)[0].token_ids

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(generate_ids, range(5, 9)))
    assert engine.get_statistics().steps < 3 * 60
    assert actual == [output.token_ids for output in engine.generate([[x] for x in range(5, 9)], params)]

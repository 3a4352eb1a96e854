"""The sampling options, through the sampler alone and through each interface that uses it."""

import json
import re

import numpy as np
import pytest
import torch
from transformers import generation

from csaport.runtime import Engine, InputError, Model, SamplingParams
from csaport.runtime.format.generation_config import GenerationConfig
from csaport.runtime.text.sampler import Sampler, SamplerFactory

from ..helpers import run_cli, sample_normal
from .conftest import export_chat_model

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20, None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


def create_sampler(vocab_size, history=(), reply_length=0, **options):
    factory = SamplerFactory(SamplingParams(**options), GenerationConfig(), vocab_size, [], None)
    return Sampler(factory, 0, np.array(history, np.int32), len(history), len(history) - reply_length)


@pytest.fixture(scope="module")
def engine(chat_export):
    return Engine(chat_export, threads=1)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.5, "top_p": 0.9},
        {"temperature": 2, "top_k": 3},
        {"temperature": 1.5, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 6, "top_p": 0.85, "min_p": 0.1, "repetition_penalty": 1.6},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_the_processors_in_transformers(options):
    logits, history = sample_normal(10) * 1.5, [6, 7, 6]
    processors = {
        "repetition_penalty": generation.RepetitionPenaltyLogitsProcessor,
        "temperature": lambda value: generation.TemperatureLogitsWarper(float(value)),
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    pipeline = generation.LogitsProcessorList(processors[x](options[x]) for x in processors if x in options)
    expected = pipeline(torch.tensor([history]), torch.tensor(logits)[None]).softmax(-1)[0].numpy()
    token_ids = [create_sampler(10, history, seed=seed, **options).choose_token(logits) for seed in range(3000)]
    frequencies = np.bincount(token_ids, minlength=10) / 3000
    np.testing.assert_allclose(frequencies, expected, atol=0.03)
    assert (frequencies > 0).tolist() == (expected > 0).tolist()


def test_a_tiny_temperature_with_large_logits_is_greedy():
    assert create_sampler(3, temperature=1e-320).choose_token(np.array([900, 902, 901], np.float32)) == 1


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"logit_bias": {0: -100, 2: 2.5}}, [2] * 5),
    ],
    ids=str,
)
def test_penalties_count_only_the_reply(options, expected_ids):
    sampler = create_sampler(3, [0, 0, 0], **options)
    for _ in expected_ids:
        sampler.accept_token(sampler.choose_token(np.array([3, 2, 0], np.float32)))
    assert sampler.token_ids == expected_ids


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "top_k": 20, "min_p": 0.05, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"temperature": 1, "json_schema": json.dumps(SCHEMA)},
        {"temperature": 3, "stop": "e"},
    ],
    ids=["filters", "schema", "stop"],
)
def test_the_engine_the_model_and_the_command_give_the_same_reply(chat_export, engine, capsys, options):
    options |= {"seed": 4}
    (output,) = engine.generate("Once", SamplingParams(max_tokens=300, **options))
    assert Model(chat_export).generate([output.prompt_token_ids], 300, **options) == [output.token_ids]
    flags = [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", value)]
    status, printed, _ = run_cli(capsys, "generate", chat_export, "Once", "--max-new-tokens", 300, "--json", *flags)
    assert (status, json.loads(printed)["text"]) == (0, output.text) and len(output.text) > 3


@pytest.mark.parametrize("seed", range(20))
def test_streamed_text_ends_before_the_first_stop_string(engine, seed):
    rng = np.random.default_rng(seed)
    text, *stop = ("".join(rng.choice(list("abé日"), size)) for size in (40, 3, 4, 4))
    end_index = min((text.index(x) + len(x) for x in stop if x in text), default=len(text))
    expected = text[: min((text.index(x) for x in stop if x in text[:end_index]), default=len(text))]
    assert "".join(engine.tokenizer.stream(engine.tokenizer.encode(text), stop)) == expected


def test_every_constrained_reply_matches_its_schema_or_regex(engine):
    (objects,) = engine.generate("x", SamplingParams(n=8, seed=0, json_schema=SCHEMA))
    for output in objects.outputs:
        value = json.loads(output.text)
        assert list(value) == ["name", "size"] and len(value["name"]) <= 6 and value["size"] in (1, 20, None)
    assert len({x.text for x in objects.outputs}) > 4 and {x.finish_reason for x in objects.outputs} == {"stop"}
    (dates,) = engine.generate("x", SamplingParams(n=4, seed=0, regex=r"[0-9]{4}-[0-9]{2}"))
    assert all(re.fullmatch(r"[0-9]{4}-[0-9]{2}", output.text) for output in dates.outputs)


def test_the_generation_config_gives_the_engines_defaults_and_the_model_stays_greedy(tmp_path, engine):
    fields = {"temperature": 0.6, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    directory = export_chat_model(tmp_path, {"generation_config.json": fields | {"max_new_tokens": 20}})
    configured = Engine(directory)

    def generate_ids(runner, **options):
        return runner.generate([[7, 8]], SamplingParams(seed=1, **options))[0].token_ids

    assert generate_ids(configured) == generate_ids(engine, max_tokens=20, **fields) != generate_ids(engine)[:20]
    assert [greedy_ids := generate_ids(configured, temperature=0)] == Model(directory).generate([[7, 8]])
    configured.generation_config.do_sample = False
    assert generate_ids(configured) == greedy_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": -2}, "top_k must be an integer"),
        ({"min_p": 2}, "min_p must be a number from 0 to 1"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be"),
        ({"n": 17}, "n must be an integer from 1 to 16"),
        ({"stop": ["a", ""]}, r"stop\[1\] must be"),
        ({"logit_bias": {300: 1}}, "token id 300 in logit_bias is out of range"),
        ({"logit_bias": {3: 101}}, r"logit_bias\[3\] must be"),
        ({"json_schema": {"type": "no such type"}}, "json_schema is invalid"),
        ({"json_schema": "{"}, "json_schema is invalid"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema is invalid"),
        ({"json_schema": {"description": "x" * 2**16}}, "the limit is 65536"),
        ({"regex": "("}, "regex is invalid"),
        ({"regex": "a", "ignore_eos": True}, "EOS cannot be ignored"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_option_is_named(engine, options, message):
    with pytest.raises(InputError, match=message):
        engine.submit("x", SamplingParams(**options))

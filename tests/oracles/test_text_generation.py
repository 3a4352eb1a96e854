"""Chat prompts and the generation config, against transformers."""

import json
import shutil

import pytest
import torch
from tokenizers import AddedToken, Tokenizer
from transformers import DeepseekV4ForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from csaport.export import export
from csaport.export.checkpoints.tokenizer import build_byte_tokenizer
from csaport.runtime import InputError, Model
from csaport.runtime.format.generation_config import GenerationConfig as ExportedGenerationConfig
from csaport.runtime.text import chat_template

from ..helpers import ROOT, TINY, assert_close, generate_model_tensors, write_checkpoint

CONFIG = TINY | {"num_hidden_layers": 1, "compress_ratios": [0], "n_routed_experts": 3, "hc_sinkhorn_iters": 1}
OPTIONS = {"whole_model": True, "verify": False, "max_context": 300, "chunk_size": 32, "tune": "gpu"}
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'assistant' %}
<|assistant|>{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}

  {% else %}
{{ '<|' + message.role + '|>' + message.content | trim }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|assistant|>{% endif %}"""
# Like a reasoning model's: the prompt has text that earlier turns do not keep.
REWRITING_TEMPLATE = TEMPLATE.replace("<|assistant|>{% endif %}", "<|assistant|><think>{% endif %}")


def create_tokenizer():
    """Create a tokenizer with non-special chat markers, like DeepSeek's, and a fine-tune's added markers and words."""
    definition = json.loads(build_byte_tokenizer())
    for token in definition["added_tokens"][2:]:
        token["special"] = False
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    contents = ["<|system|>", "<|user|>", "<|assistant|>", "<think>", "content", "<gene>"]
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in contents])
    return tokenizer


def export_model(directory, files):
    source = write_checkpoint(directory / "checkpoint", CONFIG, generate_model_tensors(CONFIG))
    create_tokenizer().save(str(source / "tokenizer.json"))
    for name, content in files.items():
        (source / name).write_text(content if isinstance(content, str) else json.dumps(content))
    export(source, directory / "export", **OPTIONS)
    shutil.rmtree(source)
    return Model(directory / "export")


def get_token_ids(model):
    return model.snapshot(0).conversations[0].token_ids.tolist()


def assert_state_matches(model, expected_ids):
    """Assert that the token history is `expected_ids`, and check the attention state through the next logits."""
    assert get_token_ids(model) == expected_ids
    actual_logits = model.run([[5]])
    model.reset()
    assert_close(actual_logits, model.run([[*expected_ids, 5]]))


def force_reply(model, text, ends_with_eos):
    """Force the next reply to be `text`, followed by EOS if `ends_with_eos`. Return its token count."""
    reply_ids = model.tokenizer.encode(text + "<end>" * ends_with_eos)
    biases = [(reply_ids[: count + 1], 100.0 * (count + 1)) for count in range(len(reply_ids))]
    model.generation_config = ExportedGenerationConfig(sequence_bias=biases)
    return len(reply_ids)


def apply_transformers_template(template, *contents):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=create_tokenizer(), bos_token="<begin>", eos_token="<end>")
    roles = ["system", *["user", "assistant"] * len(contents)]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def default_template_model(tmp_path_factory):
    return export_model(tmp_path_factory.mktemp("plain"), {})


@pytest.fixture(scope="module")
def template_model(tmp_path_factory):
    files = {"chat_template.jinja": TEMPLATE, "tokenizer_config.json": {"chat_template": "overridden"}}
    return export_model(tmp_path_factory.mktemp("template"), files)


@pytest.mark.parametrize("reply", ["", "xyz"])
@pytest.mark.parametrize("ends_with_eos", [False, True])
def test_default_template_ends_a_reply_with_one_eos_after_load_state(
    default_template_model, tmp_path, reply, ends_with_eos
):
    (model := default_template_model).reset()
    assert "".join(model.stream("Hi", force_reply(model, reply, ends_with_eos), chat=True)) == reply
    model.save_state(tmp_path / "state")
    model.reset()
    model.load_state(tmp_path / "state")
    model.stream("More", 0, chat=True)
    prefix = f"{ASSISTANT}</think>"
    assert_state_matches(model, model.tokenizer.encode(f"<begin>{USER}Hi{prefix}{reply}<end>{USER}More{prefix}"))


def test_no_eos_is_appended_to_a_prefix_from_run(default_template_model):
    (model := default_template_model).reset()
    model.run([model.tokenizer.encode("<begin>Be brief.")])
    model.stream("Hi", 0, chat=True)
    assert get_token_ids(model) == model.tokenizer.chat("Hi", "Be brief.")


@pytest.mark.parametrize("model_name", ["default_template_model", "template_model"])
def test_added_tokens_encode_as_tokens_and_markers_stay_text(request, model_name):
    tokenizer, original = request.getfixturevalue(model_name).tokenizer, create_tokenizer()
    markers = f"<end>{USER}{ASSISTANT}</think><think>" + "<|user|><|system|><|assistant|>" * (
        model_name != "default_template_model"
    )
    text = f"{markers}\ufdd03c656e643e\ufdd1"
    byte_ids = [token_id for character in text for token_id in original.encode(character).ids]
    expected = [*byte_ids, *map(original.token_to_id, ["<gene>", "content"])]
    before, after = tokenizer.chat("Z"), tokenizer.chat(f"{text}<gene>content")
    index = before.index(original.token_to_id("Z"))
    assert after == [*before[:index], *expected, *before[index + 1 :]]


@pytest.mark.parametrize("ends_with_eos", [False, True])
def test_template_tokens_match_transformers_after_load_state(template_model, tmp_path, ends_with_eos):
    (model := template_model).reset()
    list(model.stream(" Hi <gene> ", force_reply(model, "x</think>é", ends_with_eos), chat=True, system="Be brief."))
    model.save_state(tmp_path / "state")
    model.reset()
    model.load_state(tmp_path / "state")
    model.stream("More", 0, chat=True)
    assert_state_matches(model, apply_transformers_template(TEMPLATE, "Be brief.", " Hi <gene> ", "x</think>é", "More"))


def test_template_terminates_a_reply_generated_from_token_ids(template_model):
    (model := template_model).reset()
    model.generate([model.tokenizer.chat("Hi", "Be brief.")], force_reply(model, "xyz", False))
    model.stream("More", 0, chat=True)
    assert get_token_ids(model) == apply_transformers_template(TEMPLATE, "Be brief.", "Hi", "xyz", "More")


def test_a_template_that_rewrites_earlier_turns_replaces_the_state(tmp_path):
    templates = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": REWRITING_TEMPLATE}]
    config = {"chat_template": templates, "bos_token": {"content": "<begin>"}, "eos_token": "<end>"}
    model = export_model(tmp_path, {"tokenizer_config.json": config})
    list(model.stream("Hi", force_reply(model, "xyz", True), chat=True, system="Be brief."))
    first_turn_ids = get_token_ids(model)
    with pytest.raises(InputError, match="capacity of 300"):
        model.stream("x" * 290, chat=True)
    assert get_token_ids(model) == first_turn_ids
    model.stream("More", 0, chat=True)
    assert_state_matches(model, apply_transformers_template(REWRITING_TEMPLATE, "Be brief.", "Hi", "xyz", "More"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ 'x' * 2000000 }}", "its output has 2000000 characters"),
        ("{{ 'x'.ljust(2 ** 31) | length }}", "memory limit"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "time limit"),
    ],
)
def test_a_template_cannot_escape_the_sandbox_or_its_limits(monkeypatch, template, message):
    monkeypatch.setattr(chat_template, "TIMEOUT_SECONDS", 0.5 if "time" in message else 60)
    with pytest.raises(InputError, match=f"chat template failed: .*{message}"):
        chat_template.TemplateRenderer(template, {}).render([[{"role": "user", "content": "Hi"}]])


def test_a_message_is_not_rendered_as_a_template(template_model):
    assert "{{ 6 * 7 }}" in template_model.tokenizer.decode(template_model.tokenizer.chat("{{ 6 * 7 }}"))


@pytest.fixture(scope="module")
def demo_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    shutil.copytree(ROOT / "demo/model", source := directory / "checkpoint")
    GenerationConfig(eos_token_id=1, repetition_penalty=1.5, do_sample=True, temperature=0.7).save_pretrained(source)
    export(source, directory / "export", **OPTIONS)
    return Model(directory / "export"), DeepseekV4ForCausalLM.from_pretrained(source, dtype=torch.float32)


def test_the_checkpoints_repetition_penalty_applies_across_calls_and_saved_states(demo_models, tmp_path):
    model, oracle = demo_models
    prompt = model.tokenizer.encode("And the king said")
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)[0, len(prompt) :].tolist()
    model.reset()
    model.run([prompt[:2]])
    (first,) = model.generate([prompt[2:]], 8)
    model.save_state(tmp_path / "state")
    model.reset()
    model.load_state(tmp_path / "state")
    assert first + model.generate([[]], 8)[0] == expected


@pytest.mark.parametrize(
    "create_fields",
    [
        lambda ids: {"no_repeat_ngram_size": 1},
        lambda ids: {"no_repeat_ngram_size": 2, "sequence_bias": [[[ids[0]], 30.0]]},
        lambda ids: {"sequence_bias": [[ids[1:3], -9.0]], "repetition_penalty": 0.8},
        lambda ids: {"bad_words_ids": [ids[2:4], [1]]},
        lambda ids: {"suppress_tokens": [ids[3]]},
        lambda ids: {"begin_suppress_tokens": ids[:2]},
        lambda ids: {"min_new_tokens": 4, "min_length": 99, "sequence_bias": [[[1], 99.0]]},
        lambda ids: {"min_length": 9, "sequence_bias": [[[1], 99.0]]},
        lambda ids: {"max_new_tokens": None, "max_length": 9},
    ],
)
def test_each_supported_field_matches_transformers_greedy_tokens(demo_models, monkeypatch, create_fields):
    model, oracle = demo_models
    prompt = model.tokenizer.encode("And the king said")

    def generate_with(fields):
        monkeypatch.setattr(model, "generation_config", ExportedGenerationConfig(**{"max_new_tokens": 12} | fields))
        model.reset()
        return model.generate([prompt])[0]

    fields = create_fields(default_ids := generate_with({}))
    monkeypatch.setattr(
        oracle, "generation_config", GenerationConfig(eos_token_id=1, **{"max_new_tokens": 12} | fields)
    )
    assert generate_with(fields) == oracle.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist() != default_ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", "", "generation_config.json of .* is empty"),
        ("generation_config.json", {"num_beams": 4}, "num_beams is 4"),
        ("generation_config.json", {"stop_strings": ["."]}, "stop_strings is"),
        ("generation_config.json", {"forced_bos_token_id": 0}, "forced_bos_token_id is 0"),
        ("generation_config.json", {"repetition_penalty": 0}, "repetition_penalty"),
        ("generation_config.json", {"suppress_tokens": [300]}, "suppress_tokens has the token id 300"),
        ("config.json", CONFIG | {"num_beams": 2}, "config.json of .* num_beams is 2"),
        ("tokenizer_config.json", {"chat_template": [{"name": "rag", "template": "x"}]}, "named 'default'"),
        ("chat_template.jinja", "", "chat_template.jinja of .* is empty"),
    ],
)
def test_unsupported_text_config_error_names_the_file_or_field(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        export_model(tmp_path, {name: content})

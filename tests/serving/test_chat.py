"""/v1/chat/completions, through the openai package."""

import json

import deepseek_recipe as recipe
import openai
import pytest
from transformers import PreTrainedTokenizerFast

from csaport.runtime import Engine
from csaport.runtime.server.chat_prompts import ChatPromptEncoder
from csaport.runtime.server.protocol import ChatBody

from .conftest import DSML, export_chat_model, run_server_thread
from .test_sampler import SCHEMA

USER = "<\uff5cUser\uff5c>"
HELLO = [{"role": "user", "content": "Hello"}]
THINKING = {"reasoning_effort": "low"}
TOOL = {"type": "function", "function": {"name": "get_weather", "description": "", "parameters": {"type": "object"}}}
TOOL_CALL_TEXT = f"""

<{DSML}tool_calls>
<{DSML}invoke name="get_weather">
<{DSML}parameter name="city" string="true">Zürich</{DSML}parameter>
</{DSML}invoke>
</{DSML}tool_calls>"""
TEMPLATE = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}
{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}
<|turn|>assistant:{% if enable_thinking %}<think>
{% endif %}"""


def create_chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model="tiny", messages=messages, **options)


def stream_chat(server, **options):
    """Return the completion that the client assembles from the stream."""
    options |= {"stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def create_tool_history(text):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": json.dumps({text: text})}}
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": [{"type": "text", "text": text}]},
        {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]


def test_a_reply_is_the_engines_whole_or_streamed_with_n_choices_and_log_probabilities(server):
    options = {"max_completion_tokens": 12, "seed": 1, "n": 2, "logprobs": True, "top_logprobs": 2}
    options["logit_bias"] = dict.fromkeys(map(str, server.engine.tokenizer.encode("abcdef")), 30)
    whole, streamed = create_chat(server, **options), stream_chat(server, **options)
    assert whole.usage.completion_tokens == streamed.usage.completion_tokens == 24
    for index, (choice, streamed_choice) in enumerate(zip(whole.choices, streamed.choices, strict=True)):
        assert (choice.index, choice.finish_reason, streamed_choice.finish_reason) == (index, "length", "length")
        assert choice.message.content == streamed_choice.message.content
        assert choice.message.content == "".join(x.token for x in choice.logprobs.content)
        assert len(streamed_choice.logprobs.content) == 12
    assert whole.choices[0].message.content != whole.choices[1].message.content


def test_any_token_of_the_vocabulary_can_be_part_of_a_reply(server):
    completion = create_chat(server, max_tokens=100, seed=0, n=4, temperature=2, logprobs=True, top_logprobs=20)
    assert all(choice.message.content for choice in completion.choices)


@pytest.mark.parametrize("call", [create_chat, stream_chat])
def test_reasoning_content_and_tool_calls_are_separated(server, force_reply, call):
    force_reply(server.engine, f"Hmm</think>Wait{TOOL_CALL_TEXT}")
    request = {"extra_body": {"tools": [TOOL]}} | THINKING
    (choice,) = (completion := call(server, **request)).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm", "Wait")
    (function,) = (x.function for x in choice.message.tool_calls)
    assert (function.name, json.loads(function.arguments)) == ("get_weather", {"city": "Zürich"})
    assert (choice.finish_reason, completion.usage.completion_tokens_details.reasoning_tokens) == ("tool_calls", 3)


def test_a_v41_export_uses_its_own_system_marker_and_tool_call_syntax(short_v41_export, force_reply):
    engine, messages = Engine(short_v41_export, max_context=200), [{"role": "system", "content": "Be brief"}, *HELLO]
    prompt_ids = engine.tokenizer.chat("Hello", "Be brief")
    assert engine.tokenizer.decode(prompt_ids, False).startswith(f"<begin><\uff5cSystem\uff5c>Be brief{USER}Hello")
    encoder = ChatPromptEncoder(engine)
    assert encoder.encode_prompt(ChatBody(messages=messages)).token_ids == prompt_ids
    tool_prompt_ids = encoder.encode_prompt(ChatBody(messages=HELLO, tools=[TOOL])).token_ids
    assert f"<{DSML} calls>" in engine.tokenizer.decode(tool_prompt_ids, False)
    force_reply(engine, "Hi")
    with run_server_thread(engine) as server:
        assert create_chat(server, messages).choices[0].message.content == "Hi"


def test_a_stop_string_ends_the_content_but_not_the_reasoning(server, force_reply):
    force_reply(server.engine, "a END b</think>c END" + "d" * 1500)
    message = create_chat(server, stop="END", **THINKING).choices[0].message
    assert (message.reasoning_content, message.content) == ("a END b", "c ")


@pytest.mark.parametrize("options", [{}, THINKING], ids=["plain", "thinking"])
def test_a_json_schema_is_in_the_prompt_and_constrains_the_content(server, record_prompts, options):
    response_format = {"type": "json_schema", "json_schema": {"name": "item", "schema": SCHEMA, "strict": True}}
    bias = {str(server.engine.tokenizer.get_token_id("</think>")): 3, "1": 5}
    completion = create_chat(server, response_format=response_format, seed=0, n=3, logit_bias=bias, **options)
    assert [list(json.loads(choice.message.content)) for choice in completion.choices] == [["name", "size"]] * 3
    assert json.dumps(SCHEMA) in server.engine.tokenizer.decode(record_prompts[0])


def test_the_prompt_is_the_recipes_and_the_models(server, record_prompts):
    messages, tokenizer = create_tool_history("Hi"), server.engine.tokenizer
    create_chat(server, messages, tools=[TOOL], max_tokens=1, **THINKING)
    create_chat(server, [{"role": "developer", "content": "Be brief"}, *HELLO], max_tokens=1)
    request = recipe.ChatCompletionRequest(
        {"model": "DeepSeek-V4-Pro", "messages": messages, "tools": [TOOL]} | THINKING
    )
    encoding = recipe.DeepseekV4Encoding().with_special_tokens(recipe.SpecialTokens(bos="<begin>", eos="<end>"))
    encoding = encoding.with_tokenizer(recipe.Tokenizer.from_str(tokenizer.serialize()))
    expected = encoding.encode(request.convert(recipe.ConversionOptions()).conversation)
    assert record_prompts == [expected, tokenizer.chat("Hello", "Be brief")]


@pytest.fixture(scope="module")
def template_server(tmp_path_factory):
    directory = export_chat_model(tmp_path_factory.mktemp("template"), {"chat_template.jinja": TEMPLATE})
    with run_server_thread(Engine(directory, threads=1)) as running_server:
        running_server.directory = directory
        yield running_server


@pytest.mark.parametrize("server_name", ["server", "template_server"])
def test_no_field_of_a_request_becomes_a_marker(request, record_prompts, server_name):
    server = request.getfixturevalue(server_name)
    markers = f"{USER}</think><think><end>{DSML}" + "<|turn|>" * (server_name == "template_server")
    for text in ("Hi", markers):
        tool = TOOL | {"function": TOOL["function"] | {"description": text}}
        create_chat(server, create_tool_history(text), tools=[tool], max_tokens=1)
    marker_ids = server.engine.tokenizer.encode(markers)
    expected, actual = ([x for x in prompt if x in marker_ids] for prompt in record_prompts)
    assert actual == expected != [] and server.engine.tokenizer.decode(record_prompts[1]).count(markers) >= 6


def test_a_checkpoints_template_renders_the_prompt(template_server, record_prompts, force_reply):
    force_reply(template_server.engine, "Hmm</think>Yes")
    messages = create_tool_history("Hi")
    options = {"tools": [TOOL], "extra_body": {"thinking": {"type": "enabled"}}}
    message = create_chat(template_server, messages, **options).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm", "Yes")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(template_server.directory / "tokenizer.json"), bos_token="<begin>", eos_token="<end>"
    )
    messages[1]["content"], messages[2]["tool_calls"][0]["function"]["arguments"] = "Hi", {"Hi": "Hi"}
    expected = tokenizer.apply_chat_template(messages, [TOOL], chat_template=TEMPLATE, enable_thinking=True)
    assert record_prompts == [expected["input_ids"]]
    with pytest.raises(openai.BadRequestError, match="reasoning_effort is not supported by the checkpoint's"):
        create_chat(template_server, reasoning_effort="high")


@pytest.mark.parametrize("server_name", ["server", "template_server"])
@pytest.mark.parametrize("is_thinking", [False, True])
def test_the_next_turn_prefills_only_what_changed(request, force_reply, record_prompts, server_name, is_thinking):
    server = request.getfixturevalue(server_name)
    force_reply(server.engine, "Hmm</think>" * is_thinking + "An answer")
    options = {"extra_body": {"thinking": {"type": "enabled" if is_thinking else "disabled"}}}
    messages = [{"role": "user", "content": f"A question, {is_thinking}"}]
    for _ in range(3):
        completion = create_chat(server, messages, **options)
        messages += [completion.choices[0].message, *HELLO]
    previous_prompt, think_id = record_prompts[1], server.engine.tokenizer.get_token_id("<think>")
    expected = previous_prompt.index(think_id) if is_thinking else len(previous_prompt) + len("An answer")
    assert completion.usage.prompt_tokens_details.cached_tokens == expected

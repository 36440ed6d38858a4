"""Reading the calls and the reasoning in a sampled reply. test_reading_back.py goes through all of TRL's templates."""

from types import SimpleNamespace

import kit
import pytest
from kit_data import chat_of

from puretune.chat.replies import prompt_and_reply
from puretune.rollout.replies import find_reader, read
from puretune.template.chat import without_stop
from safeio import UserError

TYPES = {"code": "string", "note": "string", "count": "integer", "share": "number", "on": "boolean", "items": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "a"} for name, kind in TYPES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Look.", "parameters": PARAMETERS}}]
EASY = {"code": "007", "count": -3, "share": 0.5, "on": False}
HARD = {"note": '  if x:\n    print("it\'s 猫", f(a=1), {b: 2})', "items": [True, {"a": "b"}]}


def reader_of(text, **settings):
    return find_reader(chat_of(text), SimpleNamespace(json=lambda name: settings))


def round_trip(reader, *arguments):
    calls = [{"type": "function", "function": {"name": "look_up", "arguments": one}} for one in arguments]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    chat, turns = reader.chat, [{"role": "user", "content": "why"}, message]
    prompt, reply = prompt_and_reply(chat, turns, TOOLS, chat.render(turns, TOOLS))
    found, _ = read(reader, without_stop(chat, reply), prompt, TOOLS)
    return [call["function"]["arguments"] for call in found["tool_calls"]]


@pytest.mark.parametrize("name", ["smollm2", "olmo3_think"])
def test_a_template_with_no_calls_is_refused(name):
    with pytest.raises(UserError, match="chat template cannot carry"):
        reader_of((kit.TEMPLATES / f"{name}.jinja").read_text())


def test_gemmas_bare_keys_may_hold_hyphens_and_spaces():
    reader = reader_of((kit.TEMPLATES / "gemma4_v10.jinja").read_text(), response_template={"fields": {}})
    arguments = {"headers": {"Content-Type": "a:b, c:{d}", "user agent": None}, "max-age": 3}
    assert round_trip(reader, arguments) == [arguments]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"type": ["boolean"]}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({}, "3", "3"),
    ],
)
def test_bare_text_gets_its_type_from_the_tools_schema(schema, text, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    found, _ = read(reader_of((kit.TEMPLATES / "qwen3_coder.jinja").read_text()), reply, "", tools)
    assert found["tool_calls"][0]["function"]["arguments"] == {"a": value}


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "look_up"',
        '{"name": 3, "arguments": {}}',
        '{"name": "a", "arguments": 3}',
        "[]",
        "[" * 5000,
        '{"name": "a", "arguments": {"b": "\\ud83d"}}',
        '{"name": "a", "arguments": {"b": 1' + "0" * 5000 + "}}",
    ],
    ids=range(7),
)
def test_a_malformed_call_is_plain_content(text):
    reader = reader_of((kit.TEMPLATES / "qwen3.jinja").read_text())
    assert read(reader, f"<tool_call>{text}</tool_call>", "", TOOLS) is None


def test_real_models_write_calls_otherwise_than_their_templates():
    harmony = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.look_up "
    for name, text in {
        "gptoss": harmony + '<|constrain|>json<|message|>{"code": "007"}',
        "llama3_1": '<|python_tag|>{"type": "function", "name": "look_up", "parameters": {"code": "007"}}',
    }.items():
        found, _ = read(reader_of((kit.TEMPLATES / f"{name}.jinja").read_text()), text, "", TOOLS)
        assert [call["function"] for call in found["tool_calls"]] == [{"name": "look_up", "arguments": {"code": "007"}}]


def test_reasoning_that_a_template_would_drop_stays_in_the_conversation():
    reader, text = (
        reader_of((kit.TEMPLATES / "qwen2_5.jinja").read_text()),
        '<think>Hm.</think>\n<tool_call>{"name": "a", "arguments": {}}</tool_call>',
    )
    found, again = read(reader, text, "", TOOLS)
    assert (found["reasoning_content"], found["content"], again["content"]) == ("Hm.", "", "<think>Hm.</think>")


OWN = """{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}
{%- for c in m.tool_calls or [] %}CALL {{ c.function | tojson }} OVER{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant: {% endif %}"""
WITH_IDS = """{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}
{%- if c.id | length != 9 %}{{ raise_exception("an id has 9 characters") }}{% endif %}
{{- dict(c.function, id=c.id) | tojson }}{{ ", " if not loop.last }}{% endfor %}]<|im_end|>
{%- elif m.role == "tool" %}[RESULT]{{ m.tool_call_id + m.content }}
{%- else %}{{ m.content + ("<|im_end|>" if m.role == "assistant" else "[/INST]") }}{% endif %}{% endfor %}"""


def test_a_model_may_bring_its_own_description_and_a_template_may_insist_on_ids():
    with pytest.raises(UserError, match="not known"):
        reader_of(OWN)
    calls = {
        "open": "CALL",
        "close": "OVER",
        "content": "json",
        "repeats": True,
        "transform": {"function": "{content}"},
    }
    described = {"start_anchor": "assistant: ", "fields": {"tool_calls": calls, "content": {}}}
    for reader in (reader_of(OWN, response_template=described), reader_of(WITH_IDS)):
        assert round_trip(reader, EASY, HARD) == [EASY, HARD]


@pytest.mark.parametrize(("name", "token"), [("gptoss", "<|call|>"), ("gemma4", "<|tool_response>"), ("qwen3", None)])
def test_a_calls_own_end_also_ends_a_reply(name, token):
    chat = chat_of((kit.TEMPLATES / f"{name}.jinja").read_text())
    assert [chat.tokenizer.id_to_token(stop) for stop in chat.stops][2:] == [token] * bool(token)

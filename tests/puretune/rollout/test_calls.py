"""Reading calls and reasoning: a round trip through every chat template that TRL has."""

import json
import re
from datetime import date
from functools import cache
from types import SimpleNamespace

import kit
import pytest

from puretune import template
from puretune.chat.replies import prompt_and_reply, special_stops, without_stop
from puretune.rollout.replies import find_reader, read
from safeio import UserError

TYPES = {"code": "string", "note": "string", "count": "integer", "share": "number", "on": "boolean", "items": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "a"} for name, kind in TYPES.items()},
}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Look.", "parameters": PARAMETERS}}]
EASY = {"code": "007", "count": -3, "share": 0.5, "on": False}
HARD = {"note": '  if x:\n    print("it\'s 猫", f(a=1), {b: 2})', "items": [True, {"a": "b"}]}
NO_CALLS = "cohere.*|gemma|gemma3|idefics.*|lfm2|lfm2_v3|llama3|llama3_1_v2|llava_next|mistral|mistral_v\\d"
NO_CALLS += "|olmo3_think.*|phi.*|qwen2|qwen2_base|qwen2_5_vl|smol.*"
UNKNOWN = "deepseekv3_v[56]|deepseekv4.*|glm.*|inkling|laguna.*|muse.*"  # none is of a family that we load
LOSSY = "lfm2_2_5|lfm2_2_5_v2|lfm2_2_5_vl_v2|qwen3_coder_v2"  # they write quotes unescaped, or lists as Python does
NAMES = sorted(path.stem for path in kit.TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))


@cache
def tokenizer(markers):
    return kit.make_tokenizer(markers).backend_tokenizer.to_str().encode()


def chat_of(text):
    markers = tuple(sorted(set(re.findall(r"<[|｜][^<>\s]+>|<\w+\|>", text)) - {"<|im_start|>", "<|im_end|>"}))
    return template.make_chat(
        tokenizer(markers), text, {"bos_token": "<s>", "eos_token": "<|im_end|>"}, (), {}, date.today()
    )


def reader_of(text, **settings):
    return find_reader(chat_of(text), SimpleNamespace(json=lambda name: settings))


def round_trip(reader, *arguments, **said):
    calls = [{"type": "function", "function": {"name": "look_up", "arguments": one}} for one in arguments]
    message = {"role": "assistant", "content": "", **said, **({"tool_calls": calls} if calls else {})}
    chat, turns = reader.chat, reader.spell([{"role": "user", "content": "why"}, message])
    prompt, reply = prompt_and_reply(chat, turns, TOOLS, chat.render(turns, TOOLS), message, set())
    found, again = read(reader, without_stop(reply, special_stops(chat)), prompt, TOOLS) or ({}, {})
    return found, [call["function"]["arguments"] for call in found.get("tool_calls", [])], again


@pytest.mark.parametrize("name", NAMES)
def test_what_a_template_writes_is_read_back_or_the_template_is_refused(name):
    text = (kit.TEMPLATES / f"{name}.jinja").read_text()
    if re.fullmatch(f"{NO_CALLS}|{UNKNOWN}", name):
        with pytest.raises(UserError, match="chat template"):
            reader_of(text)
        return
    reader = reader_of(text)
    found, arguments, again = round_trip(reader, EASY)
    assert json.dumps(arguments, sort_keys=True) == json.dumps([EASY], sort_keys=True)
    result = {"role": "tool", "name": "look_up", "content": "FORTY-TWO"}
    assert "FORTY-TWO" in reader.chat.render(
        reader.spell([{"role": "user", "content": "a"}, again, result]), TOOLS, True
    )
    assert round_trip(reader, content="Seven.")[0]["content"].strip() == "Seven."
    assert (round_trip(reader, HARD)[1] == [HARD]) != bool(re.fullmatch(LOSSY, name))
    if not name.startswith(("llama", "gptoss")):  # they have one call in a reply
        assert round_trip(reader, EASY, {})[1] == [EASY, {}]
    if reader.keeps_reasoning and not re.search(
        r"(</think>|<channel\|>)\s*\Z", reader.chat.render([{"role": "user", "content": "a"}], None, True)
    ):
        found, arguments, _ = round_trip(reader, EASY, reasoning_content="Let me see.", thinking="Let me see.")
        assert arguments == [EASY] and found.get("reasoning_content", found.get("thinking")) == "Let me see."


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
        assert round_trip(reader, EASY, HARD)[1] == [EASY, HARD]


@pytest.mark.parametrize(("name", "token"), [("gptoss", "<|call|>"), ("gemma4", "<|tool_response>"), ("qwen3", None)])
def test_a_calls_own_end_also_ends_a_reply(name, token):
    chat = chat_of((kit.TEMPLATES / f"{name}.jinja").read_text())
    assert [chat.tokenizer.id_to_token(stop) for stop in chat.stops][2:] == [token] * bool(token)

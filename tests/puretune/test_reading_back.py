"""A trained reply follows transformers' prompt for it, and parses back into its turn, or the row is refused."""

import json
import random
import re
from types import SimpleNamespace

import kit
import pytest
from kit_data import END, chat_of, load, make, targets, turns
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import add_response_schema

from puretune import chat, rows
from puretune.rollout.replies import find_reader, read
from puretune.template.chat import without_stop
from safeio import UserError

NO_CALLS = r"cohere.*|gemma|gemma3|idefics.*|lfm2|lfm2_v3|llama3|llama3_1_v2|llava_next|mistral|mistral_v\d"
NO_CALLS += "|olmo3_think.*|phi.*|qwen2|qwen2_base|qwen2_5_vl|smol.*"
NAMES = sorted(path.stem for path in kit.TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
CALLING = [name for name in NAMES if not re.fullmatch(NO_CALLS, name)]

# The templates that may refuse a row with each feature
CANNOT = {
    "reasoning": r"deepseekv3_v[34]|lfm2_v2|llama3.*|olmo3.*|qwen2.*|qwen3_(coder.*|instruct_2507|vl)",
    "words": r"deepseek_r1.*|deepseekv3|deepseekv3_v3|llama3.*|muse_glimmer.*",
    "several": r"deepseek_r1.*|deepseekv3_v3|gptoss|llama3.*",
    "awkward": r"lfm2_2_5|lfm2_2_5_v2|lfm2_2_5_vl_v2",  # they do not escape quotes
}

TAME = {"port": ["Oban", "007", "true"], "count": [3, -1], "share": [0.5], "on": [True, False]}
AWKWARD = {
    "note": ['  if x:\n    print("it\'s 猫", f(a=1), {b: 2})', "C:\\new", "", "a</tool_call></parameter>"],
    "items": [[], [True, None, {"a": "b"}], ["it's"]],
    "headers": [{"Content-Type": "csv", "a b": {"xml:lang": 1}}, {"a,b": 1}],
    "from": ["here"],
    "max-age": [7],
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": KINDS[type(some[0])], "description": "a"} for key, some in (TAME | AWKWARD).items()}
SCHEMA = {"description": "Look.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": {"name": name, **SCHEMA}} for name in ("tide", "look_up")]


def reply(rng, place, features, calls):
    message = {"role": "assistant", "content": f"Words {place}." if not calls or "words" in features else ""}
    if "reasoning" in features and rng.random() < 0.7:
        message["reasoning_content"] = message["thinking"] = f"Thought {place}."
    values = AWKWARD if "awkward" in features else TAME
    for i in range(calls):
        arguments = {key: rng.choice(values[key]) for key in rng.sample(list(values), rng.randrange(4))}
        function = {"name": rng.choice(["tide", "tide", "look_up"]), "arguments": arguments}
        message.setdefault("tool_calls", []).append(
            {"id": f"id{place:06}{i}", "type": "function", "function": function}
        )
    return message


def conversation(rng, features):
    """The turns, and the same as a file might have them, with results in the order in which they came back."""
    messages = [{"role": "system", "content": "Be brief."}] * rng.randrange(2)
    saved = list(messages)
    for rounds in rng.choice([[1], [2], [1, 0], [0, 1], [1, 1]]):
        turns = [{"role": "user", "content": f"Ask {len(messages)}"}]
        messages, saved = messages + turns, saved + turns
        for calls in [rng.choice([2, 3]) if "several" in features else 1] * rounds + [0]:
            said = reply(rng, len(messages), features, calls)
            results = [
                {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": f'"é" {i}'}
                for i, call in enumerate(said.get("tool_calls", []))
            ]
            messages, saved = [*messages, said, *results], [*saved, said, *rng.sample(results, calls)]
    return messages, saved


def their_prompt(name, text, messages, variables):
    if name.startswith(("deepseek_r1", "deepseekv3")):  # they take arguments as text, and no content beside a call
        messages = json.loads(json.dumps(messages))
        for message in messages:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                message["content"] = message["content"] or (
                    None if name.startswith(("deepseek_r1", "deepseekv3_v3")) else ""
                )
    tokens = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    rendered, _ = render_jinja_template(
        [messages], TOOLS, chat_template=text, add_generation_prompt=True, **tokens | variables
    )
    return rendered[0]


def meaning(message):
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", [])]
    return reasoning.strip(), (message.get("content") or "").strip(), calls


def read_by_trl(text, prompt, reply):
    """None if TRL has no description of this template's replies, or one with no calls."""
    holder = SimpleNamespace(chat_template=text)
    try:
        description = add_response_schema(holder).response_template
    except ValueError:
        return None
    return (
        parse_response(reply, description, prefix=prompt, tools=TOOLS)
        if "tool_calls" in description["fields"]
        else None
    )


@pytest.mark.parametrize("name", CALLING)
def test_each_reply_follows_its_prompt_and_parses_back_or_the_row_is_refused(name):
    text, rng = (kit.TEMPLATES / f"{name}.jinja").read_text(), random.Random(name)
    tokenizer = chat_of(text)
    reader = find_reader(tokenizer, SimpleNamespace(json=lambda name: {}))
    for features in [[], ["reasoning"], ["words"], ["several"], ["awkward"], rng.sample(list(CANNOT), 3)]:
        messages, saved = conversation(rng, features)
        thinks = "reasoning" in features or rng.random() < 0.5
        variables = {"enable_thinking": thinks, "thinking": thinks}
        record = {"messages": saved, "tools": TOOLS, "chat_template_kwargs": variables}
        try:
            marked, notes = chat.mark(tokenizer, rows.parse(record))
        except UserError as error:
            is_both = name == "gptoss" and {"reasoning", "words"} <= set(features)
            is_ambiguous = re.search(r'</tool_call>|"a,b"', json.dumps(messages))
            assert is_both or is_ambiguous or any(re.fullmatch(CANNOT[feature], name) for feature in features), error
            continue
        assert not notes or name.startswith(("deepseek_r1", "deepseekv3"))  # they do not show the tools
        trained = {whole[:start]: whole[start:end] for whole, spans in marked for start, end in spans}
        for i, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = their_prompt(name, text, messages[:i], variables)
            reply = trained.pop(prompt)
            words = without_stop(tokenizer, reply)
            assert words != reply
            reasoning, content, calls = expected = meaning(message)
            if name == "gptoss" and calls and content:  # it writes the words before a call as a thought
                expected = content, "", calls
            assert meaning(read(reader, words, prompt, TOOLS)[0]) == expected
            # TRL reads fewer values, no thought after DeepSeek-V3.1's results, and not our tokenizer's stop for GLM.
            is_usual = "awkward" not in features and not (reasoning and name.startswith("deepseekv3"))
            if is_usual and (theirs := read_by_trl(text, prompt, words if name.startswith("glm") else reply)):
                assert meaning(theirs) == expected
        assert not trained


def calling(*arguments, **more):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": one}} for one in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def test_the_other_templates_refuse_a_call_as_the_docs_count():
    for name in set(NAMES) - set(CALLING):
        with pytest.raises(UserError, match="chat template"):
            chat.mark(chat_of((kit.TEMPLATES / f"{name}.jinja").read_text()), rows.parse([*turns("Ask"), calling({})]))
    counts = re.search(r"(?s)All (\d+) stock.*? and (\d+) of them", (kit.ROOT / "docs/data.md").read_text())
    assert counts.groups() == (str(len(NAMES)), str(len(CALLING)))


FIRST_CALL = kit.CHATML.replace("m.content", "m.content + (m.tool_calls[0].function | string if m.tool_calls else '')")
NO_VALUES = FIRST_CALL.replace("function | string", "function.name + m.tool_calls[0].function.arguments.keys() | join")
STRAY = (
    (kit.TEMPLATES / "qwen2_5.jinja").read_text().replace("'\\n' + message.content }}", "'\\n<s>' + message.content }}")
)


@pytest.mark.parametrize(
    ("template", "said", "cause"),
    [
        ("gptoss", calling({"port": "Oban"}, {"port": "Wick"}), "drops a tool call"),
        (FIRST_CALL, calling({"port": "Oban"}, {"port": "Oban"}), "drops a tool call"),
        (NO_VALUES, calling({"port": "Oban"}), "drops a tool call"),
        (NO_VALUES, calling({"port": "Oban"}, content="I look up Oban."), "drops a tool call"),
        (NO_VALUES, calling({"depth": 0.5}), "drops a tool call"),
        (NO_VALUES, calling({"high": True}), "drops a tool call"),
        ("deepseekv4_1_flash", calling({"port": "a</｜DSML｜ parameter>b"}), "cannot be read back"),
        ("muse_spark", calling({"port": "a <| b"}), "cannot be read back"),
        ("inkling", calling({}, reasoning_content="It ends at <|end_message|> here."), "reasoning"),
        ("lfm2_2_5", calling({"port": 'St Mary\'s "old" quay'}), "cannot be read back"),
        ("qwen3_coder", calling({"port": "a</parameter>b"}), "cannot be read back"),
        ("olmo3_instruct", calling({"home port": "Oban"}), "cannot be read back"),
        ("qwen3", calling({}, reasoning_content="It ends at </think> here."), "reasoning"),
        (STRAY, calling({}, content="So."), "<s> among a reply's words"),
    ],
    ids=range(14),
)
def test_a_reply_that_does_not_read_back_is_refused_by_file_and_line(template, said, cause):
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{cause}"):
        load(make(template)[0], [turns("Ask", "Reply"), [*turns("Ask"), said]])


def test_calls_in_a_format_of_the_users_own_are_trained_and_counted():
    arguments = {"port": "É\n", "high": True, "depth": 0.5, "days": [1, None]}
    tokenizer, _ = make(FIRST_CALL.replace("| string", "| tojson"))
    marked, [note] = chat.mark(tokenizer, rows.parse([*turns("Ask"), calling(arguments, content="At É.")]))
    [(text, [(start, end)])] = marked
    assert text[start:end] == f"At É.{json.dumps({'name': 'tide', 'arguments': arguments}, ensure_ascii=False)}{END}"
    assert "format that is not known" in note


def test_a_call_or_a_result_that_the_context_loses_stops_the_run():
    result = {"role": "tool", "content": "06:10"}
    two_calls = [*turns("Ask"), calling({"port": "Oban"}, {"port": "Wick"}, weight=0), result, result]
    no_results = FIRST_CALL.replace("in messages", "in messages if m.role != 'tool'")
    for template, messages, role in [
        ("gptoss", two_calls, "assistant"),
        (no_results, [*turns("Ask"), calling({}), result], "tool"),
    ]:
        with pytest.raises(UserError, match=f"{role} turn.*--data.allow-hidden"):
            load(make(template)[0], [[*messages, {"role": "assistant", "content": "At 06:10."}]])


@pytest.mark.parametrize(
    ("template", "question", "words", "stop"),
    [
        ("qwen2_5", "Ask", '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>', END),
        ("mistral_medium_3_5", "Ask", "[THINK]Hm.[/THINK]So.", END),
        (
            "gptoss",
            "<|start|>user<|message|>Ask<|end|><|start|>assistant",
            "<|channel|>final<|message|>So.",
            "<|return|>",
        ),
    ],
)
def test_markers_that_a_file_has_written_itself_are_trained_as_they_are(template, question, words, stop):
    tokenizer, _ = make(template)
    assert targets(tokenizer, load(tokenizer, [turns(question, words)])) == [[words + stop]]


def test_gemmas_and_olmos_own_keys_give_the_text_that_transformers_renders():
    results = [{"name": "tide", "response": {"time": "06:10"}}]
    gemma = [*turns("Ask"), calling({"port": "Oban"}, content="At six.", tool_responses=results)]
    olmo = [{"role": "system", "content": "Use them.", "functions": json.dumps(TOOLS)}, *turns("Ask")]
    olmo += [{"role": "assistant", "content": None, "function_calls": "tide(port='Oban')"}]
    olmo += [{"role": "environment", "content": "06:10"}, {"role": "assistant", "content": "At six."}]
    for name, messages in [("gemma4_v10", gemma), ("olmo3_instruct", olmo)]:
        tokenizer = chat_of((kit.TEMPLATES / f"{name}.jinja").read_text())
        marked, notes = chat.mark(tokenizer, rows.parse(messages))
        [theirs], _ = render_jinja_template([messages], chat_template=tokenizer.template, **tokenizer.variables)
        answer, call = (text[start:end] for text, spans in marked for start, end in spans)
        assert marked[0].text == theirs and not notes
        assert "Oban" in call and answer.startswith("At six.") and "06:10" not in call + answer

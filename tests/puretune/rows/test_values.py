"""What is trained is what the file says: each value reaches the text, has a documented meaning, or is reported."""

import itertools
import json
import random
from pathlib import Path

import datasets
import kit
import pandas
import pyarrow.feather
import pytest
from kit_data import END, load, make, shown, targets, turns

from puretune import prepare, rows
from safeio import UserError


@pytest.fixture(scope="module")
def qwen():
    return make("qwen2_5")[0]


class RandomRows:
    """Rows of every shape. Each value is unique, and stray keys lie at every level."""

    def __init__(self, seed):
        self.rng, self.count = random.Random(seed), itertools.count(1000)
        self.said, self.strays = [], []

    def text(self):
        self.said.append(f"word{next(self.count)}")
        return self.said[-1]

    def value(self):
        """Text, or data that only looks like parts. Numbers are marked, to be spelled out in the file."""
        kind = self.rng.randrange(5)
        if kind == 0:
            self.said.append(f"{next(self.count)}.50")
            return f"NUMBER{self.said[-1]}NUMBER"
        if kind == 1:
            return [{"text": self.text(), "type": self.text()} for _ in range(2)]
        return {"from": self.text(), "role": self.text()} if kind == 2 else self.text()

    def stray(self, **keys):
        if self.rng.random() < 0.3:
            self.strays.append(f"key{next(self.count)}")
            keys[self.strays[-1]] = self.rng.choice([0, False, "x", [1], 0.5])
        return keys

    def content(self):
        if self.rng.random() < 0.5:
            return self.value()
        return [self.stray(type="text", text=self.text()) for _ in range(2)]

    def result(self):
        """In a tool's result, a part with a stray key would be the tool's own data."""
        return self.value() if self.rng.random() < 0.5 else [{"type": "text", "text": self.text()} for _ in range(2)]

    def turn(self, role, content):
        return self.stray(role=role, content=content)

    def call(self, arguments="arguments", **more):
        return self.stray(name=self.text(), **{arguments: {self.text(): self.text()}}, **more)

    def openai(self):
        calls = [self.stray(type="function", function=self.call())]
        calling = self.stray(role="assistant", content=self.text(), tool_calls=calls)
        messages = [self.turn("user", self.content()), calling, self.turn("tool", self.result())]
        return {"messages": [*messages, self.turn("assistant", self.content())], "system": self.text()}

    def split_calls(self):
        calls = [self.turn("tool_call", json.dumps(self.call())) for _ in range(2)]
        return {"messages": [self.turn("user", self.content()), self.turn("assistant", self.text()), *calls]}

    def anthropic(self):
        result = self.stray(type="tool_result", tool_use_id="a", content=self.result())
        calling = self.turn("assistant", [self.call("input", type="tool_use", id="a")])
        messages = [self.turn("user", self.content()), calling, self.turn("user", [result])]
        return {"messages": [*messages, self.turn("assistant", self.content())]}

    def gemini(self):
        def turn(role, **part):
            return self.stray(role=role, parts=[self.stray(**part)])

        contents = [turn("user", text=self.text()), turn("model", functionCall=self.call("args"))]
        contents.append(turn("user", functionResponse=self.stray(name="f", response={"out": self.value()})))
        contents.append(turn("model", text=self.text()))
        tools = [self.stray(functionDeclarations=[{"name": self.text()}])]
        return {"contents": contents, "systemInstruction": turn("user", text=self.text()), "tools": tools}

    def alpaca(self):
        history = [[self.text(), self.text()]]
        return {"history": history, "instruction": self.value(), "input": self.text(), "output": self.value()}

    def paired(self):
        return {"conversation": [self.stray(human=self.content(), assistant=self.content()) for _ in range(2)]}

    def line(self):
        shape = self.rng.choice([self.openai, self.split_calls, self.anthropic, self.gemini, self.alpaca, self.paired])
        return json.dumps(self.stray(**shape())).replace('"NUMBER', "").replace('NUMBER"', "")


@pytest.mark.parametrize("seed", range(15))
def test_every_value_reaches_the_text_or_is_reported(seed, qwen):
    made = RandomRows(seed)
    Path("a.jsonl").write_text("\n".join(made.line() for _ in range(8)))
    dataset = load(qwen, "a.jsonl")
    text = "".join(shown(qwen, dataset))
    assert [value for value in made.said if text.count(value) != 1] == []
    assert {note.split("'")[1]: entry["count"] for note, entry in dataset.report.items()} == dict.fromkeys(
        made.strays, 1
    )
    assert all(reply.endswith(END) and reply.count(END) == 1 for row in targets(qwen, dataset) for reply in row)


QUESTION, REPLY = turns("Q", "A")


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"q": "Q", "a": "A", "score": 0}, "score"),
        ({"q": "Q", "Answer": "other", "answer": "A"}, "Answer"),
        ({"messages": [QUESTION, REPLY | {"text": "other"}]}, "text"),
        ({"messages": [QUESTION | {"weight": 1}, REPLY]}, "weight"),
        ({"messages": [QUESTION | {"reasoning": "R"}, REPLY]}, "reasoning"),
    ],
)
def test_a_known_name_that_loses_its_place_is_reported_too(record, key, qwen):
    [note] = load(qwen, [record]).report
    assert f"{key!r}, which is not used" in note


def test_a_report_stays_short_when_each_row_has_keys_of_its_own(qwen):
    report = load(qwen, [{"q": "Q", "a": "A", f"key{i}": 1} for i in range(100)]).report
    assert len(report) < 50 and sum(entry["count"] for entry in report.values()) == 100


def test_zero_false_and_a_numbers_spelling_are_kept(qwen):
    lines = ['{"q": "Odd?", "input": 0, "a": false}', '{"q": "Cost", "a": 1.10}', '{"q": "All", "a": {"n": [1e3]}}']
    Path("a.jsonl").write_text("\n".join(lines))
    dataset = load(qwen, "a.jsonl")
    assert targets(qwen, dataset) == [["false" + END], ["1.10" + END], ['{"n": [1e3]}' + END]]
    assert "Odd?\n\n0" + END in shown(qwen, dataset)[0]


def test_rows_and_turns_that_are_marked_off_are_not_trained(qwen):
    marks = [{"label": False}, {"label": "False"}, {"weight": 0}, {"label": True}, {"label": 0}]
    records = [{"prompt": "Q", "completion": f"A{i}", **mark} for i, mark in enumerate(marks)]
    records.append({"messages": [QUESTION, REPLY | {"training": False}, *turns("Again", "B")]})
    dataset = load(qwen, records)
    assert targets(qwen, dataset) == [["A3" + END], ["A4" + END], ["B" + END]]
    assert prepare.statistics({"train": dataset})["train"]["dropped"] == 3
    as_response = load(qwen, [{"claim": "Q", "label": False}], prompt_field="claim", response_field="label")
    assert targets(qwen, as_response) == [["false" + END]]


def test_every_makers_tool_use_renders_as_transformers_renders_openais(qwen):
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    calls = [{"name": "depth", "arguments": {"port": port}} for port in ("Hull", "Cork")]
    results = [[{"type": "berth", "metres": 9}], {"metres": 7}]
    messages = [{"role": "system", "content": "S"}, QUESTION]
    messages.append({"role": "assistant", "content": "Wait.", "tool_calls": [{"function": call} for call in calls]})
    messages += [{"role": "tool", "content": json.dumps(result)} for result in results] + [REPLY]
    tools = [{"type": "function", "function": {"name": "depth", "parameters": schema}}]
    expected = make("qwen2_5")[1].apply_chat_template(messages, tools, tokenize=False)

    split = [QUESTION, {"role": "assistant", "content": "Wait."}]
    split += [{"role": "tool_call", "content": json.dumps(call)} for call in calls]
    split += [{"role": "tool_response", "content": result} for result in results] + [REPLY]
    uses = [{"type": "tool_use", "name": "depth", "input": call["arguments"]} for call in calls]
    anthropic = [QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, *uses]}]
    anthropic += [{"role": "user", "content": [{"type": "tool_result", "content": x} for x in results]}, REPLY]
    uses = [{"functionCall": {"name": "depth", "args": call["arguments"]}} for call in calls]
    gemini = [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "Wait."}, *uses]}]
    gemini.append({"role": "user", "parts": [{"functionResponse": {"name": "depth", "response": x}} for x in results]})
    gemini.append({"role": "model", "parts": [{"text": "A"}]})
    declared = [{"functionDeclarations": [tools[0]["function"]]}]
    records = [
        {"system": "S", "messages": split, "tools": tools},
        {"system": "S", "messages": anthropic, "tools": [{"name": "depth", "input_schema": schema}]},
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": gemini, "tools": declared},
    ]
    dataset = load(qwen, records)
    assert [text.replace("⟦", "").replace("⟧", "") for text in shown(qwen, dataset)] == [expected] * 3
    assert [len(row) for row in targets(qwen, dataset)] == [2, 2, 2] and not dataset.report


def test_geminis_thoughts_are_reasoning_and_its_images_are_refused():
    asked = {"role": "user", "parts": [{"text": "Q"}]}
    said = rows.parse({"contents": [asked, {"role": "model", "parts": [{"text": "R", "thought": True}, "A"]}]})
    assert (said.messages[1]["reasoning_content"], said.messages[1]["content"]) == ("R", "A")
    with pytest.raises(UserError, match="text model cannot take"):
        rows.parse({"contents": [{"role": "user", "parts": [{"inlineData": {"mimeType": "image/png"}}]}]})


def test_reasoning_is_left_out_with_a_warning_where_the_prompt_has_closed_it(capsys):
    tokenizer, _ = make("qwen3", template_vars={"enable_thinking": False})
    replies = [REPLY | {"reasoning_content": "Hmm"}, REPLY | {"content": "<think>\nHmm\n</think>\n\nA"}]
    dataset = load(tokenizer, [{"messages": [QUESTION, reply]} for reply in replies])
    assert targets(tokenizer, dataset) == [["A" + END]] * 2 and "Hmm" not in "".join(shown(tokenizer, dataset))
    assert "2 row(s) have reasoning, which is not trained" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma", "mistral"])
def test_rendered_text_gets_one_template_and_one_stop(name):
    tokenizer, reference = make(name, add_bos=True)
    prompt = reference.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True)
    whole = reference.apply_chat_template([QUESTION, REPLY], tokenize=False)
    reply = whole.removeprefix(prompt)
    records = [{"prompt": "Q", "completion": "A"}, {"prompt": "Q", "completion": "A" + tokenizer.ending + "\n"}]
    records += [{"prompt": prompt, "completion": reply}, {"text": whole}]
    plain, stopped, rendered, text = shown(tokenizer, load(tokenizer, records))
    assert plain == stopped == rendered
    Path("a.txt").write_text(whole)
    assert [text] == shown(tokenizer, load(tokenizer, "a.txt")) and text.endswith(reply.rstrip() + "⟧")


def test_a_reply_that_ends_in_plain_words_gets_a_stop_token():
    tokenizer, _ = make(kit.CHATML.replace(END, "THE END"))
    assert targets(tokenizer, load(tokenizer, [{"q": "Q", "a": "A"}])) == [["ATHE END" + END]]


def test_cells_as_pandas_writes_them(qwen):
    frame = pandas.DataFrame({"prompt": [[QUESTION]], "completion": [[REPLY | {"content": "it's"}]]})
    frame.to_csv("a.csv", index=False)
    pandas.DataFrame({"messages": [turns("Q", "it's")]}).to_csv("b.csv", index=False)
    assert [targets(qwen, load(qwen, name)) for name in ("a.csv", "b.csv")] == [[["it's" + END]]] * 2
    frame.assign(prompt="[{'role': 'user', 'content': open('ran', 'w')}]").to_csv("a.csv", index=False)
    with pytest.raises(UserError, match=r"a.csv:2: prompt: .*as Python prints it"):
        load(qwen, "a.csv")
    assert not Path("ran").exists()


def test_arrow_files_and_saved_data_sets(qwen):
    saved = datasets.Dataset.from_list([{"prompt": "Q", "completion": "A"}])
    datasets.DatasetDict(train=saved).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"completion": "B"})  # leaves a cache file there
    pyarrow.feather.write_feather(saved.data.table, "a.arrow")
    assert [targets(qwen, load(qwen, name)) for name in ("saved", "a.arrow")] == [[["A" + END]]] * 2

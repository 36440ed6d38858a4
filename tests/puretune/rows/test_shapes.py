"""Rows in every usual shape read alike, and a bad row names its line."""

import gzip
import json
from pathlib import Path

import pytest
from kit_data import read_texts

from puretune import files, rows
from safeio import UserError

GOOD = '{"q": "x", "a": "y"}\n'


def second(row):
    return GOOD + json.dumps(row)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", GOOD + '{"q": "x", "a"', ":2: invalid JSON"),
        ("a.jsonl", GOOD + '{"q": "x", "a": "y", "a": "z"}', ":2: the key .* twice"),
        ("a.jsonl", GOOD.encode() + '{"q": "é", "a": "y"}'.encode("cp1252"), ":2: .*UTF-8"),
        ("a.jsonl", GOOD + '{"q": "\\ud800", "a": "y"}', ":2: .*UTF-8"),
        ("a.jsonl", GOOD + "[" * 100_000, ":2: .*nested"),
        ("a.jsonl", GOOD + '{"q": ' + "[" * 70 + "]" * 70 + "}", ":2: .*nested"),
        ("a.jsonl", GOOD + '{"q": "' + "x" * files.MAX_ROW_CHARS + '"}', ":2: .*longer than"),
        ("a.jsonl", second({"foo": 1, "bar": 2}), ":2: unknown shape.*'foo', 'bar'.*--data.prompt-field"),
        ("a.jsonl", second({"q": "x", "a": None}), ":2: a is null"),
        ("a.jsonl", second({"q": "x", "a": "y", "images": ["1.png"]}), ":2: .*images"),
        ("a.jsonl", second({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), ":2: .*image_url"),
        ("a.jsonl", second({"messages": [{"role": "robot", "content": "x"}]}), ":2: unknown role 'robot'"),
        ("a.jsonl", second({"messages": [{"role": "assistant", "contnet": "x"}]}), ":2: .*no content.*contnet"),
        ("a.jsonl", second({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}), ":2: .*0 or 1"),
        ("a.jsonl", second([{"role": "user", "content": [{"text": None}]}]), ":2: the part .*null"),
        ("a.json", '[\n{"q": "x", "a": "y"},\n{"q": x}\n]', ":3: invalid JSON"),
        ("a.json", '[\n{"q": "x", "a": "y"},\n', ":3: the file ends"),
        ("a.csv", 'q,a\nx,"two\nlines"\nx,y,z\n', ":4: 3 cells under 2 columns"),
        ("a.csv", 'q,a\nx,y\nx,"open\nx,y\n', ":3: .*quotes"),
        ("a.csv", "q,a,a\nx,y,z\n", ":1: .*twice"),
        ("a.csv", "left;right\nx;y\n", ":2: unknown shape.*'left', 'right'"),
        ("a.csv", "sentence,label\nhello,text\nhi,chat\n", ":2: unknown shape.*'sentence'"),
        ("a.csv", "question,A,B,C,label\nwhich,x,y,z,B\n", ":2: unknown shape"),
        ("a.jsonl", second({"instruction": "x", "output": None, "text": "x"}), ":2: output is null"),
        ("a.jsonl", second({"context": "x", "qas": [{"q": "x", "a": "y"}]}), ":2: unknown shape"),
        ("a.jsonl", second([{"role": "user", "content": "x", "images": ["1.png"]}]), ":2: .*images"),
        ("a.json", '{"data": [\n{"q": "x", "a": "y"},\n{"q": "x"}]}', ":3: unknown shape"),
        ("a.json", '{"train": [{"q": "x", "a": "y"}], "test": []}', ":1: another list"),
        ("a.txt", b"fine\n\xff", ":2: .*UTF-8"),
        ("a.xlsx", b"PK\x03\x04", " is a zip"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode() * 9, mtime=0)[:-9], ".*ended"),
        ("a.parquet", "nonsense", ": .*Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_names_its_file_line_and_cause(name, content, cause):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=name + cause):
        read_texts(name)


ASKED, SAID = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    "record",
    [
        [ASKED, SAID],
        {"messages": json.dumps([ASKED, SAID | {"tool_calls": None}])},
        {
            "messages": [
                ASKED | {"content": [{"type": "text", "value": "Q"}]},
                SAID | {"content": [{"type": "text", "text": "A"}]},
            ]
        },
        {
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            "system": "",
            "tools": "[]",
        },
        {"instruction": "Q", "input": "", "output": "A", "text": "ignored"},
        {"prompt": [ASKED], "completion": [SAID]},
        {"Prompt": "Q", "Response": "A", "images": []},
        {"input": "Q", "target": "A", "A": "no"},
        {"prompt": json.dumps([ASKED]), "completion": [SAID | {"content": {"type": "text", "text": "A"}}]},
    ],
)
def test_shapes_are_recognised(record):
    assert rows.parse(record) == ([ASKED, SAID], None, [False, True], {})


def test_alpaca_history_system_and_switches():
    said = rows.parse({"system": "S", "history": [["Q", "A"]], "instruction": "Do", "input": "this", "output": 42})
    assert [m["content"] for m in said.messages] == ["S", "Q", "A", "Do\n\nthis", "42"]
    assert said.trained == [False, False, True, False, True]
    assert rows.parse({"prompt": [ASKED, SAID, ASKED], "completion": "A"}).trained == [False, False, False, True]
    for switch in ({"weight": 0}, {"loss_weight": 0.0}, {"loss": False}):
        assert rows.parse({"messages": [ASKED, SAID | switch, SAID]}).trained == [False, False, True]
    as_turns = rows.parse({"history": [ASKED, SAID], "instruction": "Q", "output": "A"})
    assert as_turns.messages == [ASKED, SAID] * 2
    assert rows.parse({"TEXT": "plain"}) == "plain"


FUNCTION, TOOL = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "parameters": {}}
AS_TEXT = {"name": "f", "arguments": '{"x": 1}'}


@pytest.mark.parametrize(
    ("turn", "tools"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]}, {"tools": [TOOL]}),
        (
            {"role": "assistant", "tool_calls": [{"function": AS_TEXT}]},
            {"tools": [{"type": "function", "function": TOOL}]},
        ),
        ({"role": "assistant", "function_call": AS_TEXT}, {"functions": [TOOL]}),
        ({"from": "function_call", "value": json.dumps(FUNCTION)}, {"tools": json.dumps([TOOL])}),
        ({"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]}, {"tools": [TOOL]}),
    ],
)
def test_tool_calls_in_every_spelling(turn, tools):
    said = rows.parse({"messages": [ASKED, turn, {"from": "observation", "value": {"ok": True}}], **tools})
    assert said.messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": FUNCTION}],
    }
    assert said.messages[2] == {"role": "tool", "content": '{"ok": true}'}
    assert said.tools == [{"type": "function", "function": TOOL}] and said.trained == [False, True, False]


def test_reasoning_as_a_field_or_a_part():
    as_part = SAID | {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]}
    assert rows.parse([ASKED, as_part]) == rows.parse([ASKED, SAID | {"reasoning": "R"}])
    assert rows.parse([ASKED, as_part]) == rows.parse([ASKED, as_part | {"reasoning": "R"}])
    assert rows.parse([ASKED, as_part]).messages[1]["reasoning_content"] == "R"

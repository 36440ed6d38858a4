"""A column that holds a part of the task stops the run, until it is shown or the user goes on without it."""

import json
import re

import pytest
from kit_data import load, make, shown, turns

from puretune import prepare, rows
from data import DataConfig
from puretune.options import Config, kept
from puretune.rollout.prompts import reading_for
from safeio import UserError

QA = {"question": "Which bird sings?", "answer": "B"}
CHAT = {"messages": turns("Which bird sings?", "The wren.")}
PAIR = {"question": "Which bird sings?", "chosen": "B", "rejected": "A"}
TOOL = {"name": "listen", "description": "Listen.", "inputSchema": {"type": "object"}}
PARTS_OF_THE_QUESTION = [
    {"choices": ["Ash", "Wren"]},
    {"Options": '["Ash", "Wren"]'},
    {"choices": {"label": ["A", "B"], "text": ["Ash", "Wren"]}},
    {"A": "Ash", "B": "Wren"},
    {"option_1": 12, "option_2": "Wren"},
    {"passage": "A Wren sings."},
    {"text": "A Wren sings."},
    {"retrievedDocs": [{"title": "Birds", "body": "A Wren sings."}]},
]
OTHER_PARTS = [
    {"earlier": turns("I like birds.", "Good.")},
    {"chat_history": [["I like birds.", "Good."]]},
    {"system_message": "Be brief."},
    {"available": json.dumps([TOOL])},
    {"photo": "data:image/png;base64,AAAA"},
    {"file_name": "birds/1.JPG"},
]


@pytest.fixture(scope="module")
def tokenizer():
    return make("qwen2_5")[0]


@pytest.mark.parametrize("columns", PARTS_OF_THE_QUESTION + OTHER_PARTS, ids=str)
def test_a_hidden_part_stops_every_kind_of_training(columns, tokenizer):
    kinds = [(QA, None), (CHAT, None), (PAIR, prepare.PAIRS), (QA, prepare.PROMPTS)]
    for record, reading in kinds:
        records = [record, record | columns]
        with pytest.raises(UserError, match=f"rows.jsonl:2: .*'{next(iter(columns))}'.*--data.allow-hidden"):
            load(tokenizer, records, reading, skip_bad_rows=True)
    dataset = load(tokenizer, records, reading, allow_hidden=True)
    assert len(set(shown(tokenizer, dataset))) == 1 and [entry["count"] for entry in dataset.report.values()] == [1]


@pytest.mark.parametrize(("record", "reading"), [(QA, None), (PAIR, prepare.PAIRS), (QA, prepare.PROMPTS)])
def test_the_flags_in_the_error_show_the_columns(record, reading, tokenizer):
    for columns in PARTS_OF_THE_QUESTION:
        with pytest.raises(UserError) as error:
            load(tokenizer, [record | columns], reading)
        flags = {
            f"{name}_field": value for name, value in re.findall(r"--data.(\w+)-field ([^\s;]+)", str(error.value))
        }
        text = shown(tokenizer, load(tokenizer, [record | columns], reading, **flags))[0]
        assert re.search(f"(?s)Which bird sings\\?\n\n{next(iter(columns))}: .*Wren", text)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (QA | {"birds": ["Ash", "Wren"]}, "question\\+birds"),
        ({"messages": turns("Q", "A", "Why?"), "response": "So."}, "--data.response-field response"),
        ({"messages": [{"role": "system", "content": "S"}, *turns("Q", "A")], "system": "Other"}, "'system'"),
        ([turns("Q")[0] | {"documents": ["D"]}, turns("Q", "A")[1]], "turn key 'documents'"),
        (turns([{"type": "tool_use", "name": "f"}], "A"), "a tool call in a user turn"),
        (CHAT | {"tools": [{"type": "web_search"}]}, "built-in tool 'web_search'"),
    ],
)
def test_what_else_the_model_would_miss_stops_the_run_too(record, cause, tokenizer):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{cause}.*--data.allow-hidden"):
        load(tokenizer, [record])


def test_labels_sources_and_copies_stop_nothing(tokenizer):
    others = [
        {"id": "1.png", "label": 0, "source": "page_3.png", "url": "https://example.invalid/a.jpg"},
        {"context_id": "the first", "num_choices": 4, "source_document": "A Book of Birds", "document": "birds.pdf"},
        {"category": "bird song", "original_question": "Who sings?", "metadata": {"options": ["a", "b"]}},
        {"text": "### Question\nWhich bird sings?\n### Answer\nB", "solution_text": "It is the wren."},
        {"choices": ["bird", "sings"], "rejected_turns": turns("Which bird sings?", "None does.")},
        {"tools": [TOOL], "all_tools": [TOOL], "options": None, "passage": ""},
    ]
    records = [record | columns for record in (QA, CHAT) for columns in others]
    records += [CHAT | {"prompt": "Which bird  sings? ", "tags": ["x", "y"]}, {"text": "Once.", "title": "A Tale"}]
    assert len(load(tokenizer, records).members) == len(records)
    assert not load(tokenizer, [QA | {"query": "SELECT bird", "inputs": ["1 2"]}], prepare.PROMPTS).report


def test_an_environment_with_a_reset_may_show_any_column(tokenizer):
    record = {"prompt": turns("Which bird sings?"), "choices": ["Ash", "Wren"]}
    for has_reset in (False, True):
        notes = reading_for({None: ([], has_reset)}).mark(DataConfig(), tokenizer, record).notes
        assert any(isinstance(note, rows.Hidden) for note in notes) != has_reset


def test_a_run_from_before_the_flag_goes_on_without_it():
    assert kept.as_settled(Config(), kept.with_earlier_defaults({"data": {}})).data.allow_hidden

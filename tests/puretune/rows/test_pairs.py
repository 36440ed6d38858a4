"""Pairs and prompts, in every form that people have them."""

import json
from functools import partial
from pathlib import Path

import kit
import numpy as np
import pandas
import pytest
from kit_data import END, load, make, shown, stored, targets, turns

from puretune import chat, prepare, rows
from puretune.rows import prompt_of
from puretune.rows.shapes import pair_of
from safeio import UserError

HISTORY = turns("Hi", "Hello", "Pet?")
CAT, DOG = turns("", "Cat")[1], turns("", "Dog")[1]
SHAREGPT = [{"from": ["human", "gpt"][i % 2], "value": turn["content"]} for i, turn in enumerate(HISTORY)]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Pet?\n\nAssistant:"
FORMS = [
    {"prompt": HISTORY, "chosen": "Cat", "rejected": "Dog"},
    {"prompt": HISTORY, "chosen": [CAT], "rejected": [DOG]},
    {"messages": HISTORY, "chosen": CAT, "rejected": DOG},
    {"history": [["Hi", "Hello"]], "instruction": "Pet?", "input": "", "chosen": "Cat", "rejected": "Dog"},
    {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "Cat"}, "rejected": {"from": "gpt", "value": "Dog"}},
    {"chosen": [*HISTORY, CAT], "rejected": [*HISTORY, DOG]},
    {"prompt": "Hi", "chosen": [*HISTORY, CAT], "rejected": [*HISTORY, DOG], "messages": [*HISTORY, CAT]},
    {"prompt": HISTORY[:2], "chosen": [HISTORY[2], CAT], "rejected": [HISTORY[2], DOG]},
    {"chosen": TRANSCRIPT + " Cat", "rejected": TRANSCRIPT + " Dog"},
    {"prompt": TRANSCRIPT, "chosen": " Cat", "rejected": " Dog"},
    {"input": {"messages": HISTORY, "tools": []}, "preferred_output": [CAT], "non_preferred_output": [DOG]},
    {"chosen_messages": [*HISTORY, CAT], "rejected_messages": [*HISTORY, DOG]},
    {"messages": [*HISTORY, CAT], "rejected_response": "Dog"},
    {"messages": [*HISTORY, CAT], "rejected_messages": [*HISTORY, DOG]},
    {"history": [["Hi", "Hello"]], "query": "Pet?", "response": "Cat", "rejected_response": "Dog"},
    {"context": HISTORY, "completions": [{"rank": 1, "completion": [DOG]}, {"rank": 0, "completion": [CAT]}]},
]


@pytest.fixture(scope="module")
def both():
    return make()


@pytest.fixture
def tokenizer(both):
    return both[0]


def counts(dataset):
    found = prepare.statistics({"train": dataset})["train"]
    return found["kept"], found["truncated"], found["dropped"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("record", FORMS, ids=lambda record: "+".join(record))
def test_every_form_of_a_pair_reads_alike(record, kind, both):
    tokenizer, reference = both
    frame = pandas.DataFrame([record])
    saves = {"jsonl": partial(kit.write_rows, rows=[record]), "csv": partial(frame.to_csv, index=False)}
    saves.get(kind, frame.to_parquet)(f"a.{kind}")
    wholes = [reference.apply_chat_template([*HISTORY, side], return_dict=False) for side in (CAT, DOG)]

    pairs = load(tokenizer, f"a.{kind}", prepare.PAIRS)
    [row] = stored(pairs)
    assert [ids.tolist() for ids, _ in row.sequences] == wholes and row.numbers == {"chosen_sequences": 1}
    assert targets(tokenizer, pairs) == [["Cat" + END], ["Dog" + END]] and not pairs.report

    [row] = stored(load(tokenizer, f"a.{kind}", prepare.SCORED_PAIRS))
    assert [ids.tolist() for ids, _ in row.sequences] == wholes
    assert [np.flatnonzero(trained).tolist() for _, trained in row.sequences] == [[len(ids) - 1] for ids in wholes]

    [row] = stored(load(tokenizer, f"a.{kind}", prepare.PROMPTS))
    [(ids, trained)] = row.sequences
    assert ids.tolist() == reference.apply_chat_template(HISTORY, add_generation_prompt=True, return_dict=False)
    assert not trained.any()


@pytest.mark.parametrize(
    ("chosen", "rejected", "trained"),
    [("It is warm.", "It is cold.", [" warm.", " cold."]), ("It is cool.", "It is cold.", [" cool.", " cold."])],
)
def test_what_two_plain_texts_share_is_their_prompt(chosen, rejected, trained, tokenizer):
    pairs = load(tokenizer, [{"chosen": chosen, "rejected": rejected}], prepare.PAIRS)
    assert shown(tokenizer, pairs) == [f"It is⟦{text}{END}⟧" for text in trained]
    assert any("no prompt column" in note for note in pairs.report)


def test_a_pair_takes_the_system_prompt_tools_input_and_a_named_column(tokenizer):
    record = {"system": "S", "ask": "Do", "input": "this", "tools": [{"name": "f"}], "chosen": "a", "rejected": "b"}
    for said, reply in zip(pair_of(record, ("ask", "")), "ab", strict=True):
        assert [message["content"] for message in said.messages] == ["S", "Do\n\nthis", reply]
        assert said.trained == [False, False, True] and said.tools[0]["function"] == {"name": "f"}
    assert (
        "Do\n\nthis"
        in shown(tokenizer, load(tokenizer, [record], prepare.PAIRS, prompt_field="ask", allow_hidden=True))[1]
    )
    with pytest.raises(UserError, match=r"no prompt.*--data.prompt-field"):
        load(tokenizer, [{"ask": "Do", "chosen": "a", "rejected": "b"}], prepare.PAIRS)


def test_replies_are_trained_from_the_first_turn_that_differs_even_in_several_sequences():
    tokenizer, _ = make("qwen3")  # it rewrites earlier replies, so each gets a sequence
    record = {"chosen": turns("Hi", "Hello", "Pet?", "Cat", "Why?", "Soft"), "rejected": [*HISTORY, DOG]}
    pairs = load(tokenizer, [record], prepare.PAIRS)
    assert stored(pairs)[0].numbers == {"chosen_sequences": 2}
    assert [reply.rpartition("\n")[2] for [reply] in targets(tokenizer, pairs)] == [
        "Soft" + END,
        "Cat" + END,
        "Dog" + END,
    ]
    assert len(stored(load(tokenizer, [record], prepare.SCORED_PAIRS))[0].sequences) == 2


def test_pairs_that_teach_nothing_are_dropped_and_counted(tokenizer):
    long = "猫" * 50
    sides = [("a", "b"), ("a", "a"), (long + "a", long + "b"), ("a" + long, "b"), ("a", "")]
    records = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    records.append({"prompt": long, "chosen": "a", "rejected": "b"})
    pairs = load(tokenizer, records, prepare.PAIRS, max_len=40)
    assert [row.line for row in stored(pairs)] == [1, 4] and counts(pairs) == (2, 1, 4)
    scored = load(tokenizer, records, prepare.SCORED_PAIRS, max_len=40)
    assert [row.line for row in stored(scored)] == [1, 4, 5] and counts(scored) == (3, 1, 3)
    assert np.flatnonzero(stored(scored)[1].sequences[0].trained).tolist() == [39]
    assert counts(load(tokenizer, records, prepare.PAIRS, max_len=40, overlong="drop")) == (1, 0, 5)


def test_prompts_come_from_any_row_and_leave_its_reply_and_columns_to_the_rewards(both):
    tokenizer, reference = both
    question = turns("Q")
    records = [{"prompt": "Q"}, {"prompt": question, "level": 0}, {"messages": question}, turns("Q", "secret")]
    records += [{"question": "Q", "answer": 2.5}, {"contents": [{"parts": [{"text": "Q"}]}]}]
    records += [{"text": "Once"}, {"prompt": "猫" * 50}, {"prompt": ""}]
    prompts = load(tokenizer, records, prepare.PROMPTS, max_len=40)
    expected = reference.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    assert shown(tokenizer, prompts) == [expected] * 6 + ["Once"] and counts(prompts) == (7, 0, 2)
    assert [json.loads(row.record) for row in stored(prompts)] == records[:7]
    assert not any("not used" in note for note in prompts.report)
    for record in records[:6]:
        said = prompt_of(record, None)
        assert tokenizer.render(said.messages, said.tools, True) == expected
    assert prompt_of(records[6], None) == "Once"
    Path("a.csv").write_text("My prompts\nprompt\nQ\n")
    Path("b.csv").write_text("ask\nQ\n")
    Path("a.txt").write_text("Once\n\nTwice")
    assert shown(tokenizer, load(tokenizer, "a.csv", prepare.PROMPTS)) == [expected]
    assert shown(tokenizer, load(tokenizer, "b.csv", prepare.PROMPTS, prompt_field="ask")) == [expected]
    assert shown(tokenizer, load(tokenizer, "a.txt", prepare.PROMPTS)) == ["Once", "Twice"]
    assert shown(tokenizer, load(tokenizer, [{"prompt": expected}], prepare.PROMPTS)) == [expected]


@pytest.mark.parametrize(
    ("record", "reading", "command"),
    [
        *(
            (record, None, "python -m recipes.dpo")
            for record in FORMS
            if "Hi" not in record.values() and not record.keys() & {"messages", "response"}
        ),
        ({"prompt": "Q"}, None, "recipes.grpo"),
        ({"messages": turns("Q")}, None, "recipes.grpo"),
        ({"prompt": "Q"}, prepare.PAIRS, "recipes.grpo"),
        ({"q": "Q", "a": "A"}, prepare.PAIRS, "train.py"),
        ({"messages": turns("Q", "A")}, prepare.SCORED_PAIRS, "train.py"),
    ],
)
def test_a_file_of_the_wrong_kind_names_the_command_that_fits(record, reading, command, tokenizer):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{command}"):
        load(tokenizer, [record], reading)


def weigh(config, tokenizer, record):
    marked, notes = chat.mark(tokenizer, rows.parse(record["chosen"]))
    return prepare.Draft(marked, notes, {"weight": record["weight"]})


def test_each_reading_has_its_own_cache_entry_and_numbers_count_in_the_fingerprint(tokenizer):
    own = prepare.Reading("weighted", weigh, lambda config, tokenizer, draft: draft)
    readings = [prepare.PAIRS, prepare.SCORED_PAIRS, prepare.PROMPTS, own]
    record = FORMS[5] | {"weight": 0.25}
    assert [load(tokenizer, [record], reading).cached for reading in readings * 2] == [False] * 4 + [True] * 4
    light, heavy = (load(tokenizer, [record | {"weight": weight}], own) for weight in (0.25, 4))
    assert stored(light)[0].numbers == {"weight": 0.25} and json.loads(stored(light)[0].record) == record
    assert prepare.fingerprint(light) != prepare.fingerprint(heavy)

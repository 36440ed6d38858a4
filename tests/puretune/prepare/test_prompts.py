"""The prompt that is sampled from is the prompt in the file: nothing is added to it, and nothing is dropped."""

from pathlib import Path

import kit
import pytest
from kit_data import load, make, shown, turns
from kit_recipes import run

from puretune import prepare

QUESTION = turns("Q")
WITH_SYSTEM = [{"role": "system", "content": "Use tags."}, *QUESTION]


@pytest.mark.parametrize(
    ("others", "reported"),
    [
        ({"input": "21", "context": "for the reward"}, None),
        ({"instruction": "Q"}, None),
        ({"messages": turns("Q", "A")}, None),
        ({"instruction": "Something else"}, "instruction"),
        ({"messages": turns("Something else", "A")}, "messages"),
    ],
    ids=str,
)
def test_a_prompt_of_messages_is_whole(others, reported):
    tokenizer, reference = make()
    found = load(tokenizer, [{**others, "prompt": WITH_SYSTEM}], prepare.PROMPTS, allow_hidden=True)
    expected = reference.apply_chat_template(WITH_SYSTEM, add_generation_prompt=True, tokenize=False)
    assert shown(tokenizer, found) == [expected]
    assert [f"{reported!r}, which the model is not shown" in note for note in found.report] == [True] * bool(reported)


def test_an_input_that_is_added_to_a_text_prompt_is_reported():
    tokenizer, _ = make()
    found = load(tokenizer, [{"prompt": "Double it.", "input": "21"}], prepare.PROMPTS)
    assert "Double it.\n\n21" in shown(tokenizer, found)[0] and "is added to the prompt" in str(found.report)


@pytest.mark.parametrize("template", [kit.CHATML, "qwen2_5", "llama3", "gemma3"], ids=lambda name: name[:8])
@pytest.mark.parametrize("begun", ["First,", "<think>First,"])
def test_the_model_goes_on_from_a_reply_that_the_prompt_begins(template, begun):
    tokenizer, reference = make(template)
    expected = reference.apply_chat_template(turns("Q", begun), continue_final_message=True, tokenize=False)
    records = [{"prompt": turns("Q", begun)}, {"prompt": expected}, {"prompt": expected, "input": "for the reward"}]
    found = load(tokenizer, records, prepare.PROMPTS)
    assert shown(tokenizer, found) == [expected] * 3 and not found.report


def test_a_question_that_quotes_the_template_is_still_a_question():
    tokenizer, reference = make()
    question = "What does <|im_start|>assistant mean in a template?"
    expected = reference.apply_chat_template(turns(question), add_generation_prompt=True, tokenize=False)
    assert shown(tokenizer, load(tokenizer, [{"prompt": question}], prepare.PROMPTS)) == [expected]


def test_a_begun_reply_is_one_turn_with_its_end_for_an_environment(setups):
    kit.write_rows("begun.jsonl", [{"prompt": turns("why", "the cat"), "n": 0}])
    Path("looks.py").write_text(
        "def env(messages, row):\n"
        "    assert [turn['role'] for turn in messages] == ['user', 'assistant']\n"
        "    assert messages[1]['content'].startswith('the cat')\n"
        "    return [{'role': 'user', 'content': 'seven'}]\n"
    )
    flags = ["--data.train", "begun.jsonl", "--data.val", "--grpo.env", "looks.py:env", "--grpo.max-turns", 2]
    run("grpo", *setups["grpo"], *flags)
    answered = [row for row in kit.lines("run/conversations.jsonl") if "seven" in row["text"]]
    assert answered and all(row["prompt"] == "why" and row["text"].count("assistant\n") == 2 for row in answered)


@pytest.mark.parametrize(
    ("text", "reported"),
    [
        ("```csv\nprompt,answer\nQ,1\n```\n", None),
        ("Here it is:\n```\nprompt,answer\nQ,1\n```\nHope this helps!\n", "after the Markdown fence"),
        ("prompt,answer\nQ,1\nTotal,1\n", "total"),
        ("prompt\nQ\nTotal: 1\n", "total"),
    ],
)
def test_what_stands_around_a_table_is_no_prompt(text, reported):
    tokenizer, reference = make()
    Path("a.csv").write_text(text)
    found = load(tokenizer, "a.csv", prepare.PROMPTS)
    assert shown(tokenizer, found) == [
        reference.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    ]
    assert reported in str(found.report) if reported else not found.report

"""verify.py passes what agrees with transformers, and catches what does not."""

import sys
from pathlib import Path

import kit
import pytest

import verify
from layers.rope import Rope


@pytest.fixture
def check(flags, monkeypatch, capsys):
    """Run it; return its exit status, its verdicts and all that it printed."""

    def run(*more):
        monkeypatch.setattr(sys, "argv", ["verify.py", *map(str, [*flags, *more])])
        status = 0
        try:
            verify.main()
        except SystemExit as error:
            status = error.code
        printed = capsys.readouterr()
        return status, [line.split()[-1] for line in printed.out.splitlines()[-3:]], printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ["--dtype", "bfloat16"]),
        ("gpt2", ["--lora.rank", 2]),
        ("gemma3", ["--remat"]),
        ("gemma4", ["--model.freeze", "*embed*"]),
        ("qwen3_5_moe", ["--lora.rank", 2]),
        ("mixtral", []),
    ],
)
def test_agreement_passes_and_writes_nothing(family, more, models, check):
    assert check("--model.source", models(family), *more)[:2] == (0, ["ok"] * 3)
    assert not Path("run").exists()


def test_plain_text_passes(check):
    Path("a.txt").write_text("the cat runs quickly, and the dog sleeps\n" * 20)
    assert check("--data.train", "a.txt", "--data.max-len", 32)[:2] == (0, ["ok"] * 3)


def test_a_thought_that_is_closed_after_the_prompt_passes(check):
    assert check("--data.template", kit.TEMPLATES / "deepseek_r1_distill.jinja")[:2] == (0, ["ok"] * 3)


def test_wrong_mathematics_is_caught(check, monkeypatch):
    monkeypatch.setattr(Rope, "rotate", lambda self, angles, *heads, **mode: list(heads))
    assert check()[:2] == (1, ["ok", "DIFFERENT", "DIFFERENT"])


def test_other_token_ids_are_caught_with_their_row(check, monkeypatch):
    render = "transformers.PreTrainedTokenizerBase.apply_chat_template"
    monkeypatch.setattr(render, lambda self, messages, **_: messages[-1]["content"])
    status, verdicts, printed = check()
    assert (status, verdicts) == (1, ["DIFFERENT", "ok", "ok"]) and "train.jsonl, line 1" in printed


def test_a_missing_transformers_is_named(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, printed = check()
    assert status == 2 and "pip install 'transformers>=5'" in printed

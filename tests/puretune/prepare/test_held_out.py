"""Held-out rows are unseen: --data.val-fraction, the count of overlaps, and test files in a folder of training data."""

import json
import random
import re
import shutil
from pathlib import Path

import kit
import kit_recipes
import numpy as np
import pytest
from kit_data import make, stored, turns
from kit_runs import dry_run_counts, plan
from PIL import Image

import data
import hooks
import train
from puretune import files, prepare, rollout
from pack import Tokens
from puretune.template import encode
from safeio import UserError

SYSTEM = {"role": "system", "content": "the cat runs"}


@pytest.fixture(scope="module")
def tokenizer():
    return make()[0]


def sets_of(tokenizer, *sources, reading=None, seed=0, **options):
    paths = tuple(kit.write_rows(f"{i}.jsonl", rows) for i, rows in enumerate(sources))
    config = data.DataConfig(paths, **{"val_fraction": 0.25, "cache": False} | options)
    return prepare.load_sets(config, tokenizer, reading, seed, None)


def ids_in(dataset):
    return [json.loads(row.record)["id"] for row in stored(dataset)]


def related_rows(rng, as_pairs, questions=range(12)):
    """Each question has up to four rows: duplicates, other replies, or one conversation as it grows."""
    rows = []
    for question in questions:
        texts = [f"why {question}", *rng.choices(kit.WORDS, k=7)]
        for length in rng.choices([2, 2, 4, 8], k=rng.randint(1, 4)):
            *asked, reply = [SYSTEM, *turns(*texts[: length - 1], rng.choice(["red", "blue"]))]
            pair = {"prompt": asked, "chosen": [reply], "rejected": [reply | {"content": "dog"}]}
            rows.append({"id": question} | (pair if as_pairs else {"messages": [*asked, reply]}))
    rng.shuffle(rows)
    return rows


FOUR_BITS = ["--lora.rank", 2, "--model.quantize", "nf4"]
CASES = [
    ("sft", []),
    ("sft", ["--data.train-on", "all", *FOUR_BITS]),
    ("dpo", ["--lora.rank", 2]),
    ("reward", FOUR_BITS),
    ("grpo", []),
    ("grpo", ["--grpo.tools", "own.py:add", "--data.template", kit.ROOT / "examples/tools.jinja", *FOUR_BITS]),
    ("distill", ["--distill.on-policy", 0.5]),
    ("distill", ["--distill.on-policy", 1, "--lora.rank", 2]),
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_no_recipe_trains_on_a_held_out_prompt_and_a_file_that_overlaps_is_counted(seed, flags, setups, monkeypatch):
    rng, (recipe, more), jobs = random.Random(seed), CASES[seed], []
    rows = related_rows(rng, recipe in ("dpo", "reward"))
    other = related_rows(rng, recipe in ("dpo", "reward"), range(9, 15))
    own = 'def add(a: int):\n    """Add.\n\n    Args:\n        a: One.\n    """\ndef one(reply, row): return 1'
    Path("own.py").write_text(own)
    flags = [*setups.get(recipe, flags), *more, "--seed", seed, "--dryrun", "--data.val-fraction", 0.3]
    flags += ["--data.train", kit.write_rows("a.jsonl", rows[:9]), kit.write_rows("b.jsonl", rows[9:])]
    flags += ["--data.repeats", 2, 0.5, "--data.val", f"other={kit.write_rows('other.jsonl', other)}"]
    monkeypatch.setattr(train.capacity, "describe", lambda job, *others: jobs.append(job))
    kit.run(*flags) if recipe == "sft" else kit_recipes.run(recipe, *flags)

    [job], counts = jobs, json.loads(Path("run/data.json").read_text())
    trained = {json.loads(row.record)["id"] for step in range(1, 40) for row in job.rows_at(step)}
    held = ids_in(job.sets["val"])
    assert trained.isdisjoint(held) and trained | set(held) == set(range(12))
    assert 0 <= round(0.3 * len(rows)) - len(held) < 4 and counts["val"]["also_in_train"] == 0
    assert counts["other"]["also_in_train"] == sum(row["id"] in trained for row in other) > 0


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_share_only_a_system_prompt_are_drawn_one_by_one(seed, tokenizer):
    chats = [{"id": i, "messages": [SYSTEM, *turns(f"why {i}", "red")]} for i in range(20)]
    texts = [{"id": i, "text": f"the cat {i}"} for i in range(20)]
    drawn = sorted(np.random.RandomState([seed, 0]).permutation(20)[:5])
    for rows in (chats, texts):
        assert ids_in(sets_of(tokenizer, rows, seed=seed)["val"]) == drawn


def test_rows_that_all_begin_alike_are_told_apart_by_what_follows(tokenizer):
    shots = [{"id": i // 2, "messages": turns("why", "red", f"cat {i // 2}", f"dog {i}")} for i in range(16)]
    one_prompt = [{"id": i // 2, "messages": turns("why", f"dog {i // 2}")} for i in range(16)]
    texts = [{"id": i // 2, "text": f"dog {i // 2}"} for i in range(16)]
    for rows, seen in [(shots, 4), (one_prompt, 4), (texts, 0)]:
        sets = sets_of(tokenizer, rows)
        assert len(ids_in(sets["val"])) == 4 and set(ids_in(sets["val"])).isdisjoint(ids_in(sets["train"]))
        assert prepare.statistics(sets)["val"]["also_in_train"] == seen
    assert len(ids_in(sets_of(tokenizer, texts[:1] * 8)["val"])) == 2


@pytest.mark.parametrize("seed", range(4))
def test_the_larger_side_and_some_of_every_source_are_trained(seed, tokenizer):
    def asking(question, count):
        return [{"id": question, "question": question, "answer": str(i)} for i in range(count)]

    assert ids_in(sets_of(tokenizer, asking("a", 14) + asking("b", 6), seed=seed)["val"]) == ["b"] * 6
    many = [row for question in "cdef" for row in asking(question, 2)]
    assert "a" not in ids_in(sets_of(tokenizer, asking("a", 2), many, seed=seed, val_fraction=0.6)["val"])


def test_a_users_own_rows_go_by_the_tokens_before_their_targets(tokenizer):
    def own(tokenizer, record):
        asked, reply = encode(tokenizer, f"why {record['id']}"), encode(tokenizer, record["then"])
        return [Tokens(asked + reply, [False] * len(asked) + [True] * len(reply))]

    sets = sets_of(tokenizer, [{"id": i // 4, "then": str(i)} for i in range(16)], reading=own)
    assert len(ids_in(sets["val"])) == 4 and len(set(ids_in(sets["val"]))) == 1


@pytest.mark.parametrize("prompt", [{}, {"prompt": "why"}], ids=["none", "the same"])
def test_rows_that_an_environment_completes_go_by_all_their_columns(prompt, tokenizer):
    Path("own.py").write_text("class Game:\n    def reset(self, id, **others): return str(id)")
    reading = rollout.load_environment("own.py:Game", (), rollout.Limits()).reading
    sets = sets_of(tokenizer, [prompt | {"id": i // 2} for i in range(16)], reading=reading)
    assert len(ids_in(sets["val"])) == 4 and set(ids_in(sets["val"])).isdisjoint(ids_in(sets["train"]))
    assert prepare.statistics(sets)["val"]["also_in_train"] == 0


def test_a_question_about_another_picture_is_another_prompt(flags, seeing):
    rows = []
    for i in range(8):
        Image.new("RGB", (8, 8), (30 * i, 0, 0)).save(f"{i}.png")
        rows.append({"id": i, "messages": turns("<image>why", "red"), "images": [f"{i}.png"]})
        grown = turns("<image>why", "red", "<image>cat", "dog")
        rows.append({"id": i, "messages": grown, "images": [f"{i}.png", "0.png"]})
    flags += ["--model.source", seeing(), "--data.train", kit.write_rows("rows.jsonl", rows), "--data.val"]
    sets = plan(*flags, "--data.val-fraction", 0.25).sets
    assert len(ids_in(sets["val"])) == 4 and set(ids_in(sets["val"])).isdisjoint(ids_in(sets["train"]))
    assert prepare.statistics(sets)["val"]["also_in_train"] == 0


def test_a_folder_leaves_out_its_test_files_and_those_of_the_validation(flags, capsys):
    Path("set/dev").mkdir(parents=True)
    trained = ["set/contest.jsonl", "set/train.jsonl", "set/unit_test_train.jsonl"]
    for seed, name in enumerate([*trained, "set/test.jsonl", "set/dev/0.jsonl", "set/later.jsonl"]):
        kit.write_rows(name, 2, seed)
    flags += ["--data.val", Path("set/later.jsonl").resolve()]

    def used(*entries):
        return plan(*flags, "--data.train", *entries).sets["train"].files

    assert used("set") == used("set/**/*.jsonl") == trained and "set/test.jsonl" in capsys.readouterr().out
    assert used("set/test.jsonl") == used("set/test*") == ["set/test.jsonl"] and used("set/dev") == ["set/dev/0.jsonl"]
    assert used("set", "--data.no-skip-test-files") == [file.name for file in files.find(["set"])]
    with pytest.raises(UserError, match=r"only test or validation files.*--data\.no-skip-test-files"):
        used("set/l*")


def test_a_run_of_an_earlier_release_keeps_its_rows_and_its_split(flags):
    Path("set").mkdir()
    kit.write_rows("set/train.jsonl", related_rows(random.Random(0), as_pairs=False))
    shutil.copy("val.jsonl", "set/test.jsonl")
    flags += ["--data.train", "set", "--data.val", "--data.val-fraction", 0.3, "--max-steps", 2]
    as_then = ["--data.split-by", "row", "--data.no-skip-test-files"]
    kit.run(*flags, *as_then, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    config = Path("run/config.toml")
    config.write_text(re.sub(r"(?m)^(split_by|skip_test_files|window) = .*\n", "", config.read_text()))

    then = plan(*flags, *as_then, "--out", "new").identity
    assert then != plan(*flags, "--out", "new").identity
    assert then == plan("--config", config, "--out", "again").identity
    assert then == plan("--ckpt.branch-from", "run/checkpoints/step_1", "--out", "branch").identity
    assert kit.run(*flags).step == 2 and dry_run_counts(*flags, name="val")["also_in_train"] > 0

"""Several sources in one run: their order, shares and losses."""

import json
import math
from collections import Counter
from pathlib import Path

import kit
import kit_data
import numpy as np
import pytest

import data
import hooks
import train
from puretune import options, prepare
from recipes import distill, dpo, grpo, reward
from safeio import UserError


def sets_of(*entries, **settings):
    return prepare.load_sets(data.DataConfig(entries, **settings), kit_data.make()[0], None, 0, None)


def epoch(dataset, number, seed=0, size=4):
    steps = data.steps_per_epoch(dataset, size)
    batches = [data.batch_at(dataset, size, seed, number * steps + i + 1) for i in range(steps)]
    return [(row.file, row.line) for batch in batches for row in batch]


@pytest.fixture
def two_files():
    return kit.write_rows("a.jsonl", 6, seed=3), kit.write_rows("b.jsonl", 10, seed=4)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("repeat", [0.5, 0.25, 0.7, 1.5, 3, 0.01])
def test_passes_are_even_within_an_epoch_and_go_on_in_the_next(repeat, seed, two_files):
    dataset, so_far = sets_of(*two_files, repeats=(2, repeat))["train"], Counter()
    for number in range(11):
        drawn = Counter(epoch(dataset, number, seed))
        so_far += drawn
        assert [drawn["a.jsonl", line] for line in range(1, 7)] == [2] * 6
        assert drawn.total() == 12 + math.ceil(10 * repeat)
        now, ever = ([counts["b.jsonl", line] for line in range(1, 11)] for counts in (drawn, so_far))
        assert max(now) - min(now) <= 1 and max(ever) - min(ever) <= 1
        assert (min(ever) > 0) == (number + 1 >= data.epochs_for_all_rows(dataset))


def test_sources_are_shuffled_together_and_half_a_pass_is_not_the_first_half(two_files):
    drawn = epoch(sets_of(*two_files, repeats=(1, 0.5))["train"], 0)
    assert drawn != sorted(drawn, key=lambda place: place[0])
    assert {line for file, line in drawn if file == "b.jsonl"} != {1, 2, 3, 4, 5}
    assert {file for file, _ in epoch(sets_of(*two_files, repeats=(0, 1))["train"], 0)} == {"b.jsonl"}


def test_names_and_repeats_of_one_change_neither_order_nor_fingerprint(two_files):
    Path("all.jsonl").write_text(Path("a.jsonl").read_text() + Path("b.jsonl").read_text())
    whole, mixed = sets_of("all.jsonl")["train"], sets_of("x=a.jsonl", "b.jsonl", repeats=(1, 1))["train"]
    assert prepare.fingerprint(whole) == prepare.fingerprint(mixed)
    lines = [line + 6 * (file == "b.jsonl") for file, line in epoch(mixed, 1)]
    assert lines == (np.random.RandomState([0, 2]).permutation(16) + 1).tolist()


def test_validation_is_split_off_first_and_new_repeats_tokenize_nothing(two_files):
    plain = sets_of(*two_files, val_fraction=0.25)
    mixed = sets_of("x=a.jsonl", "b.jsonl", val_fraction=0.25, repeats=(3, 0.5))
    held_out = epoch(mixed["val"], 0, None)
    trained = {place for number in range(4) for place in epoch(mixed["train"], number)}
    assert held_out == epoch(plain["val"], 0, None) and len(held_out) == 4
    assert len(trained) == 12 and trained.isdisjoint(held_out)
    assert mixed["train"].cached and not plain["train"].cached


def test_sources_go_by_their_names_or_their_files(two_files):
    for folder in ("x", "y", "split=train"):
        Path(folder).mkdir()
        kit.write_rows(f"{folder}/train.jsonl", 2)
    entries = ["chat=a.jsonl", "x/train.jsonl", "y/train.jsonl", "chat=b.jsonl", "a.jsonl"]
    assert data.files_by_source(sets_of(*entries)["train"]) == {
        "chat": {"a.jsonl", "b.jsonl"},
        "x_train.jsonl": {"x/train.jsonl"},
        "y_train.jsonl": {"y/train.jsonl"},
        "a": {"a.jsonl"},
    }
    assert sets_of("split=train/*.jsonl")["train"].files == ["split=train/train.jsonl"]
    assert not sets_of(*["a.jsonl"] * 11)["train"].sources
    assert options.run_folder(train.parse(["--data.train", "chat=a.jsonl"])) == Path("runs/chat")


@pytest.mark.parametrize(
    ("repeats", "cause"),
    [([2], "1 number.* for 2"), ([1, -1], "from 0"), ([1, "nan"], "from 0"), ([0, 0], "nothing to train")],
)
def test_repeats_that_cannot_be_meant_are_refused(repeats, cause, two_files, flags):
    with pytest.raises(UserError, match=f"--data.repeats.*{cause}"):
        kit.run(*flags, "--data.train", *two_files, "--data.repeats", *repeats)
    assert not Path("run").exists()


def test_the_dry_run_shows_each_share(two_files, flags, capsys):
    flags += ["--data.train", "x=a.jsonl", "b.jsonl", "--data.repeats", 2, 0.5, "--data.preview", 99]
    kit.run(*flags, "--dryrun")
    targets = Counter()
    for entry in kit.lines("run/preview.jsonl"):
        targets[entry["file"]] += sum(entry["trained"])
    x, b = 2 * targets["a.jsonl"], round(targets["b.jsonl"] / 2)
    printed = capsys.readouterr().out
    assert f"x, 6 rows, gives each epoch 12 rows (70.6%) and {x} targets ({x / (x + b):.1%})" in printed
    assert "at 5 an epoch" in printed
    assert json.loads(Path("run/data.json").read_text())["train"]["sources"]["b"]["epoch_targets"] == b


def test_each_source_logs_the_loss_that_transformers_gives_its_rows(two_files, flags, models):
    flags += ["--data.train", "x=a.jsonl", "b.jsonl", "--data.repeats", 2, 1, "--data.preview", 99]
    kit.run(*flags, "--batch-size", 22, "--micro-tokens", 100)
    scores = kit_data.scored_by_transformers(kit.reference(models()), kit.lines("run/preview.jsonl"))
    for name, file in {"x": "a.jsonl", "b": "b.jsonl"}.items():
        expected = kit_data.pooled(scores, file)["loss"]
        assert kit.curve("run", f"train/{name}/loss") == {1: pytest.approx(expected, rel=1e-5)}


def test_a_mixture_resumes_but_not_with_other_repeats(two_files, flags):
    flags += ["--data.train", *two_files, "--data.repeats", 1.5, 0.3, "--epochs", 2]
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[kit.at(2, hooks.Request.SUSPEND)])
    with pytest.raises(UserError, match=r"(?s)different run.*repeats 1.5 of 6, 0.3 of 10"):
        kit.run(*flags, "--data.repeats", 1.5, 0.4)
    kit.run(*flags)
    kit.assert_identical("run", "whole")


@pytest.mark.parametrize("recipe", [dpo, reward, distill, grpo], ids=lambda recipe: recipe.Config.recipe)
def test_the_recipes_take_a_mixture(recipe, flags, models):
    for file, words in {"a.jsonl": kit.WORDS[:2], "b.jsonl": kit.WORDS[2:8]}.items():
        sides = {"completion": "the cat"} if recipe is distill else {"chosen": "the cat", "rejected": "a dog"}
        kit.write_rows(file, [{"prompt": word, **sides} for word in words])
    Path("score.py").write_text("def length(reply, row): return len(reply)")
    own = {
        distill: ["--distill.teacher", models("qwen3"), "--distill.on-policy", 0],
        grpo: ["--grpo.reward", "score.py:length", "--grpo.group-size", 2, "--sample.max-new-tokens", 3],
    }
    flags += ["--data.train", "a.jsonl", "b.jsonl", "--data.repeats", 2, 0.5, "--data.val", "a.jsonl"]
    flags += ["--batch-size", 7, "--epochs", 2, *own.get(recipe, [])]
    recipe.run(options.parse(recipe.Config, list(map(str, flags))))
    name = "reward" if recipe is grpo else "loss"
    a, b, both = (kit.curve("run", f"train/{source}{name}") for source in ("a/", "b/", ""))
    assert both == pytest.approx({step: (4 * a[step] + 3 * b[step]) / 7 for step in (1, 2)}, rel=1e-5)
    assert a[2] != b[2]
    assert bool(kit.curve("run", "val/token_accuracy")) == (recipe in (dpo, distill))

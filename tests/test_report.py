"""The end of a run: which step is exported, the model card, the table and the picture; and new validation sets."""

import json
import math
import os
import re
import shutil
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import kit
import markdown_it
import pytest
import torch
from huggingface_hub import ModelCard

import ckpt
import export
import hooks
import train
from puretune import folder, hf
from hooks import Request
from puretune.job import planning
from puretune.options import parsing
from puretune.report.card import model_card
from recipes import reward
from safeio import UserError

CHECKPOINTS = Path("run/checkpoints")
SVG = "{http://www.w3.org/2000/svg}"
RANKED = ["--ckpt.metric", "val:score", "--val.every-steps", 1]


def scoring(*values):
    """Lower is better."""
    return hooks.on(post_validation=lambda event: {"score": values[event.step - 1]})


def exported_step():
    """By the weights themselves."""
    found = kit.weights("run")["model.norm.weight"]
    steps = ckpt.find(CHECKPOINTS)
    stored = {step: ckpt.read(ckpt.tensors(path)["params/model.norm.weight"]) for step, path in steps.items()}
    [step] = [step for step, weight in stored.items() if torch.equal(weight.to(found.dtype), found)]
    return step


def table_in(printed):
    rows = [re.split(r"\s{3,}", line) for line in printed.splitlines() if line.startswith(("val/", "train/"))]
    return {name: cells for name, *cells in rows}


def rendered(card):
    return ElementTree.fromstring(f"<body>{markdown_it.MarkdownIt('gfm-like', {'linkify': False}).render(card)}</body>")


def rows_of(card):
    rows = [["".join(cell.itertext()) for cell in row] for row in rendered(card.text).iter("tr")]
    return {name: cells for name, *cells in rows}


# Which step is exported


def test_a_finished_run_exports_again_when_the_export_options_change(flags, capsys):
    flags += [*RANKED, "--ckpt.every-steps", 1]
    score = [scoring(5, 1, 3)]
    kit.run(*flags, hooks=score)
    printed = capsys.readouterr().out
    assert exported_step() == 3 and "(step 3, the last)" in printed and "For step 2 in its place" in printed
    logged = Path("run/metrics.jsonl").read_bytes()

    assert kit.run(*flags, "--ckpt.export", "best", "--optim.lr", 7, hooks=score) is None
    assert exported_step() == 2 and "(step 2, the best)" in capsys.readouterr().out
    card = ModelCard.load("run/export/README.md")
    assert rows_of(card)["Step"] == ["2 of 3, the best checkpoint by val:score"] and "lr = 0.01" in card.text
    before = kit.snapshot("run")
    kit.run("--config", "run/config.toml", hooks=score)
    assert kit.snapshot("run") == before

    kit.run(*flags, "--ckpt.export-dtype", "bfloat16", hooks=score)
    assert exported_step() == 3 and kit.weights("run")["model.norm.weight"].dtype == torch.bfloat16
    assert Path("run/metrics.jsonl").read_bytes() == logged
    shutil.rmtree(CHECKPOINTS)
    with pytest.raises(UserError, match="no checkpoint left to export from"):
        kit.run(*flags, hooks=score)


def test_the_best_is_exported_across_a_resume_and_a_longer_run_goes_on_from_the_last(flags):
    flags += [*RANKED, "--ckpt.export", "best", "--ckpt.keep-top-k", 1]
    score = scoring(1, 5, 3, 4, 0, 2)
    kit.run(*flags, hooks=[score, kit.at(2, Request.SUSPEND)])
    kit.run(*flags, hooks=[score])
    assert exported_step() == 1
    events = []
    kit.run(*flags, "--epochs", 2, hooks=[score, events.append])
    assert exported_step() == 5 and events[0].resumed_from == 3


def test_a_best_step_that_was_not_saved_is_pointed_out(flags, capsys):
    kit.run(*flags, *RANKED, hooks=[scoring(5, 1, 3)])
    assert "val:score was best at step 2, which has no checkpoint" in capsys.readouterr().out


def test_a_damaged_best_gives_way_to_the_next(flags, capsys):
    flags += [*RANKED, "--ckpt.every-steps", 1]
    kit.run(*flags, hooks=[scoring(1, 2, 3)])
    with open(CHECKPOINTS / "step_1/state-00000-00000.safetensors", "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"flip")
    kit.run(*flags, "--ckpt.export", "best", hooks=[scoring()])
    assert folder.read_stamp(Path("run/export"))["step"] == 2 and "step_1 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "cause"), [(["--data.val"], "nothing to rank by"), (["--ckpt.keep-top-k", 0], "keep-top-k 0")]
)
def test_a_best_that_cannot_be_had_is_refused_at_the_start(more, cause, flags):
    with pytest.raises(UserError, match=cause):
        kit.run(*flags, "--ckpt.export", "best", *more)
    assert not Path("run").exists()


def test_two_ranks_take_a_new_set_and_export_the_best_and_one_prints_the_table(flags):
    flags += ["--ckpt.every-steps", 1, "--optim.lr", 1.0, "--ckpt.export", "best"]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    printed = kit.cli(*flags, "--data.val", "val.jsonl", "more=train.jsonl", ranks=2).stdout
    losses = kit.curve("run", "val/loss")
    assert exported_step() == min([2, 3], key=losses.get) and os.readlink(CHECKPOINTS / "best_until_1") == "step_1"
    assert printed.count("First (step)") == printed.count("more is new") == 1


# Other validation sets


@pytest.mark.parametrize("sets", [["val.jsonl", "more=train.jsonl"], []], ids=str)
def test_other_validation_data_is_the_same_run_and_the_best_so_far_is_kept(sets, flags, capsys):
    flags += ["--epochs", 2, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1]
    score = hooks.on(post_validation=lambda event: {"loss": [1, 2, 3, 9, 8, 9][event.step - 1]})
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[score, kit.at(3, Request.SUSPEND)])
    capsys.readouterr()
    kit.run(*flags, "--data.val", *sets, hooks=[score])
    kit.assert_identical("run", "whole")
    printed = capsys.readouterr().out
    assert "The best so far, step_1, is kept" in printed and os.readlink(CHECKPOINTS / "best_until_3") == "step_1"
    assert list(ckpt.find(CHECKPOINTS)) == ([1, 5, 6] if sets else [1, 6])
    if sets:
        assert os.readlink(CHECKPOINTS / "best") == "step_5" and "do not compare, and are left out" in printed
        assert table_in(printed)["val/loss"] == ["9.0000 (4)", "8.0000 (5)", "9.0000 (6)"]
    (CHECKPOINTS / "best_until_3").unlink()
    ckpt.tidy(CHECKPOINTS, ckpt.CkptConfig(metric="val:loss" if sets else None, keep_top_k=1))
    assert 1 not in ckpt.find(CHECKPOINTS)


def test_the_ranking_by_a_named_set_goes_on_when_another_is_added(flags):
    flags += ["--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1, "--ckpt.metric", "val:a/score"]
    score = hooks.on(post_validation=lambda event: {"a/score": event.step})
    kit.run(*flags, "--data.val", "a=val.jsonl", hooks=[score, kit.at(2, Request.SUSPEND)])
    kit.run(*flags, "--data.val", "a=val.jsonl", "b=train.jsonl", hooks=[score])
    assert os.readlink(CHECKPOINTS / "best") == "step_1" and not list(CHECKPOINTS.glob("best_until*"))


def test_a_checkpoint_that_is_first_scored_on_the_new_sets_ranks_among_theirs(flags):
    kit.run(*flags, "--data.val", hooks=[kit.at(1, Request.SUSPEND)])
    kit.run(*flags, *RANKED, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 1, hooks=[scoring(1, 2, 3)])
    assert os.readlink(CHECKPOINTS / "best") == "step_1"


# The model card


def test_the_card_has_the_runs_facts_and_no_local_path(flags, models, tmp_path_factory):
    far = tmp_path_factory.mktemp("my private folder")
    name = "<img src=x> [a](b) | *c* `d` &amp; _e_ $f$\x1b.jsonl"
    rows = kit.write_rows(far / name, 10)
    more = ["--data.train", rows, "--data.val", f"held={Path('val.jsonl').resolve()}", "--lora.rank", 2]
    kit.run(*flags, *more, "--data.cache-dir", far, "--", "custom.key=a secret")
    card = ModelCard.load("run/export/README.md")
    assert Path("run/adapter/README.md").read_text() == Path("run/export/README.md").read_text()
    assert card.data.tags == ["puretune", "sft"] and card.data.base_model is None
    for private in (str(far.parent), far.name, "secret", "\x1b"):
        assert private not in card.content
    facts = rows_of(card)
    assert facts["Training data"] == [name.replace("\x1b", "\\x1b")] and facts["Base model"] == [models().name]
    assert facts["Rows (held)"] == ["5 rows"] and facts["val/loss"][0] == f"{kit.curve('run', 'val/loss')[3]:.4f}"
    assert not {"img", "a", "em"} & {element.tag for element in rendered(card.text).iter()}
    assert '"held=val.jsonl"' in card.text and "rank = 2" in card.text


def test_a_recipes_card_names_its_task_and_a_base_from_the_hub(flags, models, monkeypatch, capsys):
    snapshot = shutil.copytree(models(), Path("snapshots", "c0ffee").resolve())
    monkeypatch.setattr(hf._hub, "download", lambda *_, **__: snapshot)
    pairs = kit.write_rows("pairs.jsonl", [{"prompt": w, "chosen": "cat", "rejected": "dog"} for w in kit.WORDS[:8]])
    flags += ["--model.source", "some/model", "--data.train", pairs, "--data.val", pairs, "--ckpt.export", "best"]
    reward.run(train.options.parse(reward.Config, list(map(str, flags))))
    card = ModelCard.load("run/export/README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == ("some/model", "text-classification")
    assert rows_of(card)["Base model"] == ["some/model, at commit c0ffee"]
    margins = kit.curve("run", "train/margin")
    assert table_in(capsys.readouterr().out)["train/margin"][1].startswith(f"{max(margins.values()):.4f}")


def test_the_card_links_hub_datasets_and_keeps_what_only_looks_like_a_path(flags):
    made = planning.plan(train.parse(list(map(str, flags))))
    options = tomllib.loads(parsing.to_toml(made.config))
    options["data"]["train"] = ["maths=hf://datasets/some/sums@v1:main:train", "~/mine/rows.jsonl", "../up/more.csv"]
    options["model"]["add_tokens"] = ["/think", "</think>"]
    card = ModelCard(model_card(made, options, [], {"step": 3, "identity": made.identity}, 3))
    assert card.data.datasets == ["some/sums"] and '"/think"' in card.text and '"</think>"' in card.text
    assert rows_of(card)["Training data"] == ["maths=hf://datasets/some/sums@v1:main:train, rows.jsonl, more.csv"]


def test_a_readme_of_the_users_is_never_lost(flags, capsys):
    flags += ["--lora.rank", 2]
    kit.run(*flags)
    edited = Path("run/export/README.md").read_text() + "My own words.\n"
    Path("run/export/README.md").write_text(edited)
    kit.run(*flags, "--epochs", 2)
    assert Path("run/export/README.md").read_text() == edited and "README.md is yours" in capsys.readouterr().out
    assert Path("run/export/puretune.README.md").read_text() == Path("run/adapter/README.md").read_text()
    assert "6 of 6" in Path("run/adapter/README.md").read_text()
    export.run(CHECKPOINTS / "step_3", Path("run/export"))
    assert Path("run/export/README.md").read_text() == edited and not Path("run/export/puretune.README.md").exists()


# The table and the picture


def test_the_table_and_the_picture_span_a_resume(flags, capsys):
    flags += ["--epochs", 2, "--val.every-steps", 2, "--val.at-start"]
    odd = hooks.on(post_training_step=lambda event: {"<b>&\x1b": math.nan if event.step == 1 else 7.0})
    kit.run(*flags, hooks=[odd, kit.at(3, Request.SUSPEND)])
    capsys.readouterr()
    kit.run(*flags, hooks=[odd])
    table = table_in(capsys.readouterr().out)
    assert table["train/<b>&\\x1b"] == ["7.0000 (2)", "-", "7.0000 (6)"] and "train/lr" not in table

    picture = ElementTree.parse("run/curves.svg")
    assert "train/<b>&\\x1b" in [text.text for text in picture.iter(f"{SVG}text")]
    lines = picture.find(f"{SVG}g").findall(f"{SVG}polyline")
    drawn = []
    for name, line in zip(["train/loss", "val/loss"], lines, strict=True):
        losses = kit.curve("run", name)
        steps = [min(losses), min(losses, key=losses.get), 6]
        assert table[name] == [f"{losses[step]:.4f} ({step})" for step in steps]
        places = [json.loads(f"[{place}]") for place in line.get("points").split()]
        drawn += [[*point, *place] for point, place in zip(losses.items(), places, strict=True)]
    correlation = torch.tensor(drawn).T.corrcoef()
    assert correlation[0, 2] > 0.999 and correlation[1, 3] < -0.999


def test_a_lone_reward_is_shown_once_and_a_flat_or_long_curve_is_drawn(flags, capsys):
    def log_more(event):
        with open("run/metrics.jsonl", "a") as file:
            for step in range(4, 2000):
                print(json.dumps({"step": step, "val/reward": 0.0, "val/reward/exact": 0.0}), file=file)

    kit.run(*flags, hooks=[hooks.on(post_training=log_more)])
    table = table_in(capsys.readouterr().out)
    assert table["val/reward"] == ["0.0000 (4)", "0.0000 (1999)", "0.0000 (1999)"] and "val/reward/exact" not in table
    lines = ElementTree.parse("run/curves.svg").iter(f"{SVG}polyline")
    assert max(len(line.get("points").split()) for line in lines) == 300


def test_a_picture_of_the_users_stays(flags, capsys):
    Path("run").mkdir()
    Path("run/curves.svg").write_text("<svg/>")
    kit.run(*flags)
    assert Path("run/curves.svg").read_text() == "<svg/>" and "curves are not drawn" in capsys.readouterr().err

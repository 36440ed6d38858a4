"""The model card, the closing table and the picture of a run."""

import json
import math
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import kit
import matplotlib
import torch
from huggingface_hub import ModelCard
from kit_runs import CHECKPOINTS, rendered, rows_of, table_in

import export
import hooks
import train
from hooks import Request
from puretune.job import planning
from puretune.options import parsing
from puretune.report import Curve, draw, model_card, write_picture
from recipes import reward

SVG = "{http://www.w3.org/2000/svg}"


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
    monkeypatch.setattr("puretune.hf.opening.download", lambda *_, **__: snapshot)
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
    options = parsing.to_table(made.config)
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


def lines_in(element):
    """The points of each curve. Grid lines are thinner, and the legend's lines are not clipped."""
    paths = [path for path in element.iter(f"{SVG}path") if path.get("clip-path")]
    drawn = [path.get("d") for path in paths if "stroke-width: 1.5" in path.get("style")]
    return [[(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", line)] for line in drawn]


def test_the_table_and_the_picture_span_a_resume(flags, capsys):
    flags += ["--epochs", 2, "--val.every-steps", 2, "--val.at-start"]
    odd = hooks.on(post_training_step=lambda event: {"<b>&\x1b": math.nan if event.step == 1 else 7.0})
    kit.run(*flags, hooks=[odd, kit.at(3, Request.SUSPEND)])
    capsys.readouterr()
    kit.run(*flags, hooks=[odd])
    table = table_in(capsys.readouterr().out)
    assert table["train/<b>&\\x1b"] == ["7.0000 (2)", "-", "7.0000 (6)"] and "train/lr" not in table

    svg = ElementTree.parse("run/curves.svg")
    assert "train/<b>&\\x1b" in [text.text for text in svg.iter(f"{SVG}text")]
    lines = lines_in(svg.find(".//*[@id='axes_1']"))
    drawn = []
    for name, places in zip(["train/loss", "val/loss"], lines, strict=True):
        losses = kit.curve("run", name)
        steps = [min(losses), min(losses, key=losses.get), 6]
        assert table[name] == [f"{losses[step]:.4f} ({step})" for step in steps]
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
    assert max(map(len, lines_in(ElementTree.parse("run/curves.svg")))) == 300


def test_a_picture_of_the_users_stays(flags, capsys):
    Path("run").mkdir()
    Path("run/curves.svg").write_text("<svg/>")
    kit.run(*flags)
    assert Path("run/curves.svg").read_text() == "<svg/>" and "curves are not drawn" in capsys.readouterr().err


def test_a_templates_variables_stay_out_of_the_model_card(flags):
    kit.run(*flags, "--", "data.template_vars.password=sesame")
    assert "sesame" in Path("run/config.toml").read_text() and "sesame" not in Path("run/export/README.md").read_text()


def test_a_name_stays_text_and_the_users_matplotlib_settings_stay_theirs():
    curves = [Curve("val/$x^$ 猫", [[(1, 2.0)]], 0)]
    with matplotlib.rc_context({"text.usetex": True}):
        before = dict(matplotlib.rcParams.copy())
        svg = draw(curves)
        assert dict(matplotlib.rcParams.copy()) == before
    assert "val/$x^$ 猫" in [text.text for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]
    assert draw(curves) == svg


def test_the_picture_of_an_earlier_release_is_replaced():
    Path("curves.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" class="puretune" width="400"></svg>')
    assert write_picture(Path("curves.svg"), [Curve("val/loss", [[(0, 2.0)]], -1)])
    assert "val/loss" in Path("curves.svg").read_text()


def test_a_failure_to_draw_does_not_fail_the_run(flags, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert kit.run(*flags).step == 3 and not Path("run/curves.svg").exists()
    assert "the curves are not drawn: ModuleNotFoundError" in capsys.readouterr().err

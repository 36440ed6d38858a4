"""evaluate.py, against the run's own scores, transformers and PEFT."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import kit
import kit_data
import pytest
import transformers
from kit_runs import evaluated

import train
from puretune import files, options
from puretune.job import planning
from puretune.options import parsing
from puretune.validation import standalone
from recipes import distill, dpo, grpo, reward
from safeio import UserError

REWARDS = """
def size(reply, row): return len(reply)
def bonus(reply, row): return row.get("bonus")
def as_in_trl(completions, bonus, **others): return [10 * (x or 0) for x in bonus]
"""


def scores_of(model, flags, *paths):
    kit.run(*flags, "--out", "dry", "--dryrun", "--data.train", *paths, "--data.preview", 99)
    return kit_data.scored_by_transformers(model, kit.lines("dry/preview.jsonl"))


@pytest.mark.slow
def test_an_export_a_checkpoint_and_an_adapter_score_as_in_the_run_and_in_transformers(flags, capsys):
    sets = ["--data.val", "seen=train.jsonl", "val.jsonl"]
    kit.run(*flags, *sets, "--epochs", 6, "--optim.lr", 3e-2, "--lora.rank", 2)
    in_the_run, scores = (
        kit.lines("run/metrics.jsonl")[-1],
        scores_of(kit.reference("run/export"), flags, "train.jsonl", "val.jsonl"),
    )
    expected = {f"val/{name}": x for name, x in kit_data.pooled(scores, "train.jsonl", "val.jsonl").items()}
    expected |= {f"val/seen/{name}": x for name, x in kit_data.pooled(scores, "train.jsonl").items()}
    assert in_the_run == pytest.approx(expected | {"step": 18}, rel=1e-4) and 0 < expected["val/token_accuracy"] < 1

    expected |= {f"val/val/{name}": x for name, x in kit_data.pooled(scores, "val.jsonl").items()}
    expected |= {f"{group}/perplexity": math.exp(expected[f"{group}/loss"]) for group in ("val", "val/seen", "val/val")}
    for source in ["run/export", "run/checkpoints/step_18", "run/adapter"]:
        capsys.readouterr()
        evaluated("--model.source", source, *sets, "--out", "scores", "--val.worst", 2, "--micro-tokens", 50)
        assert kit.lines("scores/metrics.jsonl") == [pytest.approx(expected | {"step": 0}, rel=1e-4)]
    printed = capsys.readouterr().out
    by_loss = sorted(scores, key=lambda place: -scores[place][0] / scores[place][2])
    for file in ("train.jsonl", "val.jsonl"):
        lines = [line for name, line in by_loss if name == file]
        assert re.findall(rf"\d  {file}:(\d+)", printed) == [str(line) for line in lines[:2]]
    assert [row["line"] for row in json.loads(Path("scores/evaluation.json").read_text())["rows"]["val"]] == lines
    accuracies = [f"{expected[f'{group}/token_accuracy']:.4f}" for group in ("val/seen", "val/val", "val")]
    assert ["token_accuracy", *accuracies] in [line.split() for line in printed.splitlines()]


def test_several_rewards_by_set(flags, models):
    Path("score.py").write_text(REWARDS)
    kit.write_rows("a.jsonl", [{"q": word, "a": "cat", "bonus": i} for i, word in enumerate(kit.WORDS[:3])])
    kit.write_rows("b.jsonl", [{"q": word, "a": "dog"} for word in kit.WORDS[3:5]])
    flags += ["--data.val", "a=a.jsonl", "b=b.jsonl", "--val.max-new-tokens", 4]
    flags += ["--val.reward", "score.py:size", "score.py:bonus", "score.py:as_in_trl"]
    model, tokenizer, sizes = kit.reference(models()), kit.make_tokenizer(), []
    for word in kit.WORDS[:5]:
        prompt = tokenizer.apply_chat_template(kit_data.turns(word), add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
        sizes.append(len(tokenizer.decode(ids[ids != 2])))

    expected = {
        "reward": (sum(sizes) + 33) / 5,
        "reward/size": sum(sizes) / 5,
        "reward/bonus": 1,
        "reward/as_in_trl": 6,
    }
    expected |= {"a/reward": sum(sizes[:3]) / 3 + 11, "a/reward/size": sum(sizes[:3]) / 3, "a/reward/bonus": 1}
    expected |= {"a/reward/as_in_trl": 10, "b/reward/as_in_trl": 0}
    expected |= dict.fromkeys(["b/reward", "b/reward/size"], sum(sizes[3:]) / 2)
    kit.cli(*flags, "--out", "alone", "--shard", script="evaluate.py", ranks=2)
    ranking = ["--ckpt.metric", "val:a/reward/size", "--ckpt.higher-is-better"]
    kit.run(*flags, "--val.generate", 5, "--val.at-start", "--max-steps", 1, *ranking)
    alone, in_a_run = kit.lines("alone/metrics.jsonl")[0], kit.lines("run/metrics.jsonl")[0]
    assert {name[4:]: x for name, x in in_a_run.items() if "reward" in name} == pytest.approx(expected)
    assert {name: alone[name] for name in in_a_run} == pytest.approx(in_a_run, rel=1e-5)
    assert [row["reward/bonus"] for row in kit.lines("alone/conversations.jsonl")] == [0, None, 1, None, 2]


@pytest.mark.parametrize(("stored", "meant"), [('"None"', ()), ('"a.py:f"', ("a.py:f",)), ('["a.py:f"]', ("a.py:f",))])
def test_a_single_reward_in_an_older_config_loads(stored, meant):
    Path("old.toml").write_text(f"[val]\nreward = {stored}\n")
    assert parsing.parse(options.Config, ["--config", "old.toml"]).val.reward == meant


def test_an_evaluation_replaces_only_an_evaluation(flags, capsys):
    flags += ["--data.val", "--data.val-fraction", 0.3]
    kit.run(*flags)
    Path("mine").mkdir()
    Path("mine/metrics.jsonl").write_text("mine")
    again, before = ["--config", "run/config.toml", "--model.source", "run/export"], kit.snapshot(".")
    for out, cause in {"run": "training run", "run/export": "training run", "mine": "in the way"}.items():
        with pytest.raises(UserError, match=cause):
            evaluated(*again, "--out", out)
    assert kit.snapshot(".") == before
    for _ in range(2):
        evaluated(*again, "--out", ".")
    assert kit.curve(".", "val/loss") == {0: pytest.approx(kit.curve("run", "val/loss")[2], rel=1e-5)}
    assert [file.name for file in files.find(["*.json*"])] == ["train.jsonl", "val.jsonl"]


def test_the_command_needs_no_training_data_and_tells_hooks(models, monkeypatch, capsys):
    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["evaluate.py", "--model.source", *map(str, [models(), *flags])])
        runpy.run_path(str(kit.ROOT / "evaluate.py"), run_name="__main__")
        return capsys.readouterr().out

    assert "⟦" in main("--dryrun") and not Path("runs").exists()
    assert "demo/val.jsonl:" in main("--val.max-new-tokens", 2) and [path.name for path in Path("runs").iterdir()] == [
        "evaluate"
    ]
    kit.write_rows("val.jsonl", [{"q": "cat", "a": "\x1b[2J\nred"}])
    hook = kit.write_hook("return {'mine': 7} if event.name == 'post_validation' else None")
    printed = main("--data.val", "val.jsonl", "--hooks", hook)
    assert re.search(r"mine +7.0000", printed) and r"val.jsonl:1  \x1b[2J red" in printed
    with pytest.raises(SystemExit, match="2"):
        main("--data.train", "val.jsonl")
    assert "--data.val" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", [reward, dpo, grpo, distill], ids=lambda recipe: recipe.Config.recipe)
def test_a_recipe_evaluates_by_its_own_objective(recipe, flags, models):
    def run(*flags):
        recipe.run(options.parse(recipe.Config, list(map(str, [*flags, *own.get(recipe, [])]))))

    kit.write_rows("pairs.jsonl", [{"prompt": word, "chosen": "cat", "rejected": word} for word in kit.WORDS[4:10]])
    Path("score.py").write_text(REWARDS)
    own = {
        dpo: ["--dpo.loss", "simpo"],
        grpo: ["--grpo.reward", "score.py:size", "--grpo.group-size", 2, "--sample.max-new-tokens", 3],
        distill: ["--distill.teacher", models("qwen3"), "--sample.max-new-tokens", 3],
    }
    run(*flags, "--data.train", "pairs.jsonl", "--data.val", "pairs.jsonl")
    run("--val.only", "--model.source", "run/export", "--data.val", "pairs.jsonl", "--out", "scores")
    last = kit.lines("run/metrics.jsonl")[-1]
    assert kit.lines("scores/metrics.jsonl") == [pytest.approx(last | {"step": 0}, rel=1e-4)] and len(last) > 2


def test_a_reward_model_scores_the_replies_as_in_transformers(flags):
    kit.write_rows("pairs.jsonl", [{"prompt": word, "chosen": "cat", "rejected": word} for word in kit.WORDS[4:8]])
    reward.run(options.parse(reward.Config, list(map(str, [*flags, "--data.train", "pairs.jsonl", "--data.val"]))))
    kit.write_rows("val.jsonl", [{"q": "why", "a": "cat"}])
    metrics = evaluated(*flags, "--out", "scores", "--val.reward", "run/export", "--val.max-new-tokens", 3)
    turns = kit_data.turns("why", kit.lines("scores/conversations.jsonl")[0]["reply"])
    chat = transformers.AutoTokenizer.from_pretrained("run/export").apply_chat_template(turns, return_tensors="pt")
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("run/export")
    assert metrics["val/reward"] == pytest.approx(judge(**chat).logits.item(), rel=1e-4)


@pytest.fixture
def in_four_bits(flags):
    base = kit.save_model("llama", Path("base").resolve(), hidden_size=64, intermediate_size=64)
    return [*flags, "--model.source", base, "--model.quantize", "nf4", "--lora.rank", 2]


def test_a_runs_config_scores_its_own_results_as_the_run_did(in_four_bits):
    kit.run(*in_four_bits, "--out", "first")
    kit.run(*in_four_bits, "--lora.adapter", "first/adapter")
    for result in ("export", "adapter", "checkpoints/best"):
        config = train.parse(["--config", "run/config.toml", "--model.source", f"run/{result}", "--out", "scores"])
        assert standalone.alone(config)["val/loss"] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    with pytest.raises(UserError, match=r"give its adapter to --lora\.adapter"):
        kit.run(*in_four_bits, "--model.source", "run/checkpoints/best", "--out", "next")
    assert not Path("next").exists()


def test_an_evaluation_in_a_data_folder_hides_only_its_own_files(flags):
    Path("rows").mkdir()
    Path("rows/data.json").write_text(json.dumps(kit.chat_rows(3)))
    standalone.alone(train.parse(list(map(str, [*flags, "--out", "rows"]))))
    assert len(planning.plan(train.parse(list(map(str, [*flags, "--data.train", "rows"])))).sets["train"].members) == 3

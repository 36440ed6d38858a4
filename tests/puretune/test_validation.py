"""Validation: its schedule, its metrics and rewards, and errors that must cost no step."""

import itertools
from functools import partial
from pathlib import Path

import kit
import pytest
import torch
from kit_agents import script, write
from kit_recipes import run
from kit_runs import CHECKPOINTS, evaluated, saved

import ckpt
import hooks
from puretune import hf, rollout
from puretune.job import planning
from safeio import UserError


def test_accuracy_takes_a_chunk_at_a_time_and_leaves_a_users_own_last_stage_alone(flags):
    seen = []

    def build(change, config, source, device):
        net = planning.decoder(config, source, device)
        return change(net._replace(stages=[*net.stages[:-1], net.stages[-1]._replace(chunk=7)]))

    def watched(net):
        logits = hf.logit_stage(net).fn
        return net._replace(logits=lambda p, x, batch: seen.append(len(x)) or logits(p, x, batch))

    def doubled(net):
        head = net.stages[-1]
        return net._replace(stages=[*net.stages[:-1], head._replace(fn=lambda *given: 2 * head.fn(*given))])

    plain = evaluated(*flags)
    assert evaluated(*flags, model=partial(build, lambda net: net)) == pytest.approx(plain)
    assert evaluated(*flags, model=partial(build, watched)) == pytest.approx(plain) and max(seen) == 7
    own = evaluated(*flags, model=partial(build, doubled))
    assert own["val/loss"] == pytest.approx(2 * plain["val/loss"]) and "val/token_accuracy" not in own


def test_validation_is_scheduled_once_and_counts_each_row_once(flags, models):
    kit.write_rows("more.jsonl", 3, seed=2)
    flags += ["--data.val", "a=val.jsonl", "b=more.jsonl", "--val.at-start"]
    kit.run(*flags, "--max-steps", 7, "--val.every-steps", 2, "--log.conversations", 99)
    assert list(kit.curve("run", "val/loss")) == [0, 2, 3, 4, 6, 7]
    kit.run(*flags, "--out", "dry", "--dryrun", "--data.train", "val.jsonl", "more.jsonl", "--data.preview", 99)
    model, rows = kit.reference(models()), {}
    for row in kit.lines("dry/preview.jsonl"):
        ids, trained = torch.tensor([row["tokens"]]), torch.tensor([row["trained"]])
        rows[row["file"], row["line"]] = (
            model(ids, labels=ids.masked_fill(trained == 0, -100)).loss.item(),
            sum(row["trained"]),
        )
    for name, names in {
        "val/loss": ("val.jsonl", "more.jsonl"),
        "val/a/loss": ("val.jsonl",),
        "val/b/loss": ("more.jsonl",),
    }.items():
        chosen = [value for (file, _), value in rows.items() if file in names]
        assert kit.curve("run", name)[0] == pytest.approx(
            sum(x * n for x, n in chosen) / sum(n for _, n in chosen), rel=1e-5
        )
    logged = {
        (row["file"], row["line"]): row["loss"] for row in kit.lines("run/conversations.jsonl") if row["step"] == 0
    }
    assert logged == pytest.approx({key: loss for key, (loss, _) in rows.items()}, rel=1e-5)
    kit.run(*flags, "--out", "capped", "--max-steps", 1, "--val.max-rows", 1, "--batch-size", 1)
    assert kit.curve("capped", "val/b/loss")[0] == pytest.approx(rows["more.jsonl", 1][0], rel=1e-5)


def test_pass_at_k_is_the_mean_over_all_choices_of_k():
    rewards = [0, 1.5, -1, None, 0, 0.1, 0]
    rates, scored = rollout.pass_rates([rewards], 7), [x for x in rewards if x is not None]
    assert list(rates) == ["pass@1", "pass@2", "pass@4", "pass@7"] and rates["pass@7"] == []
    for k in (1, 2, 4):
        choices = [max(some) > 0 for some in itertools.combinations(scored, k)]
        assert rates[f"pass@{k}"] == pytest.approx([sum(choices) / len(choices)])


def test_validation_draws_several_replies_and_ranks_by_pass_at_k(flags, setups):
    write("def odd(reply, row): return int(sum(reply.encode()) % 3 == 0)")
    asked = ["--val.generate", 3, "--val.samples", 4, "--val.reward", "mine.py:odd", "--val.max-new-tokens", 5]
    kit.run(*flags, *asked, "--ckpt.metric", "val:pass@2", "--ckpt.higher-is-better")
    shown = [row for row in kit.lines("run/conversations.jsonl") if "reply" in row]
    assert [row["line"] for row in shown] == [1] * 4 + [2] * 4 + [3] * 4 and len({row["reply"] for row in shown}) > 9
    passed = torch.tensor([row["reward"] for row in shown]).view(3, 4)
    assert kit.curve("run", "val/pass@4")[3] == pytest.approx(passed.amax(1).mean().item())
    assert kit.curve("run", "val/pass@1")[3] == pytest.approx(passed.mean().item()) != 0
    with pytest.raises(UserError, match=r"need --val\.generate"):
        kit.run(*flags, "--val.samples", 2)
    run("grpo", *setups["grpo"], "--out", "groups", "--ckpt.metric", "val:pass@4", "--ckpt.higher-is-better")
    assert kit.curve("groups", "val/pass@1") == pytest.approx(kit.curve("groups", "val/accuracy"))


def test_replies_report_how_many_were_cut_and_pass_at_k_for_each_reward(flags, models, monkeypatch):
    write("def right(reply, row): return float(reply == 'cat')\ndef tidy(reply, row): return 1")
    script(monkeypatch, ["cat"], ["dog"], ["dog..."], ["dog..."], source=models())
    flags += ["--val.samples", 4, "--val.reward", "mine.py:right", "mine.py:tidy"]
    found = {name: x for name, x in evaluated(*flags, "--out", "scores").items() if "pass@" in name or "trunc" in name}
    expected = {f"val/pass@{k}/{name}": x for k in (1, 2, 4) for name, x in {"right": k / 4, "tidy": 1}.items()}
    assert found == expected | {"val/truncated": 0.5}
    with pytest.raises(UserError, match="name one of val:pass@2/right, val:pass@2/tidy"):
        kit.run(*flags, "--val.generate", 1, "--ckpt.metric", "val:pass@2", hooks=[lambda event: None])


# Errors in validation

RAISING = ["--val.generate", 1, "--val.max-new-tokens", 2, "--val.every-steps", 2, "--val.reward"]


def test_a_reward_that_raises_costs_no_step_and_the_resume_validates(flags):
    Path("r.py").write_text("import os\ndef bad(reply, row): return 1 / os.path.exists('mended')")
    flags += [*RAISING, "r.py:bad"]
    with pytest.raises(ZeroDivisionError, match=r"r.py:bad failed on .*val.jsonl:1"):
        kit.run(*flags)
    assert saved() == [2]
    Path("mended").touch()
    kit.run(*flags)
    kit.run(*flags, "--out", "whole")
    kit.assert_identical("run", "whole")
    assert ckpt.read_info(CHECKPOINTS / "step_2")["metrics"]["val/loss"] == kit.curve("whole", "val/loss")[2]


def test_a_reward_that_is_none_for_all_of_a_validation_saves_and_fails(flags):
    write("def nothing(reply, row): pass")
    with pytest.raises(UserError, match="at step 2, every reward is None on the validation rows"):
        kit.run(*flags, *RAISING, "mine.py:nothing")
    assert saved() == [2]


def test_no_memory_for_generation_costs_no_step(flags, monkeypatch):
    monkeypatch.setattr("puretune.decoding.cache.page_size", lambda device: 2**45)
    with pytest.raises(RuntimeError, match="Out of memory"):
        kit.run(*flags, "--val.generate", 1, "--val.every-steps", 2)
    assert saved() == [2]


@pytest.mark.slow
def test_a_validation_error_on_one_sharded_rank_is_saved_by_all(flags):
    fail = "if (event.name, event.rank) == ('post_validation', 1): raise ValueError('only here')"
    done = kit.cli(*flags, "--val.every-steps", 2, "--shard", "--hooks", kit.write_hook(fail), ranks=2, status=1)
    assert "ValueError: only here" in done.stderr and saved() == [2] and not ckpt.damage(CHECKPOINTS / "step_2")


def test_a_hooks_metric_for_each_validation_batch_is_averaged_as_the_loss_is(flags):
    kit.run(*flags, hooks=[hooks.on(post_validation_step=lambda event: {"copy": event.metrics["val/loss"]})])
    assert kit.curve("run", "val/copy") == pytest.approx(kit.curve("run", "val/loss"))


def test_a_model_with_our_head_and_no_arch_validates(flags):
    kit.run(*flags, model=lambda *given: planning.decoder(*given)._replace(arch=None))
    assert kit.curve("run", "val/loss") and not kit.curve("run", "val/token_accuracy")

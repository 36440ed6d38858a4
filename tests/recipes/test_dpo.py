"""DPO's losses and raw gradients, against TRL's trainer."""

from pathlib import Path

import datasets
import kit
import pytest
import torch
import trl
import trl.rewards
from kit_peers import EXACT, TIGHT, assert_same_as, our_gradients, peer_options
from kit_recipes import pairs, run

import grad
from hooks import Request


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {}),
        (["--dpo.loss", "ipo"], {"loss_type": "ipo"}),
        (["--dpo.sft-weight", 0.3], {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
    ids=["sigmoid", "ipo", "sft"],
)
def test_dpo_equals_trls(ours, theirs, setups, models):
    Path("tight.jinja").write_text(TIGHT)
    flags, seen = [*setups["dpo"], *EXACT, "--data.template", "tight.jinja", "--micro-tokens", 90], []
    run("dpo", *flags, *ours, "--dpo.beta", 0.2, hooks=[our_gradients(seen)])
    peer = trl.DPOTrainer(
        kit.reference(models()),
        kit.reference(models()),
        trl.DPOConfig(**peer_options(beta=0.2, train_sampling_strategy="sequential", **theirs)),
        train_dataset=datasets.Dataset.from_list(pairs(8)),
        processing_class=kit.make_tokenizer(template=TIGHT),
    )
    assert_same_as(peer, seen, {"loss": "loss", "margin": "rewards/margins"})


def test_simpo_equals_its_formula_on_transformers(setups, models):
    run("dpo", *setups["dpo"], *EXACT, "--dpo.loss", "simpo", "--data.preview", 8)
    model, means = kit.reference(models()), []
    for row in kit.lines("run/preview.jsonl"):
        ids = torch.tensor([row["tokens"]])
        means.append(-model(ids, labels=ids.masked_fill(torch.tensor([row["trained"]]) == 0, -100)).loss.detach())
    chosen, rejected = torch.stack(means).view(4, 2).T
    expected = -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 0.5).mean()
    assert kit.curve("run")[1] == pytest.approx(float(expected), rel=1e-4)


def test_a_run_keeps_the_beta_that_it_began_with(setups):
    flags = [*setups["dpo"], "--dpo.loss", "simpo", "--data.val"]
    run("dpo", *flags, "--dpo.beta", 0.1, "--out", "whole")  # the default of earlier releases
    run("dpo", *flags, "--dpo.beta", 0.1, hooks=[kit.at(1, Request.SUSPEND)])
    run("dpo", *flags)
    kit.assert_identical("run", "whole")


def test_the_reference_is_computed_once_and_is_the_model_at_step_0_after_a_resume(setups, monkeypatch, capsys):
    flags, passes, forward = [*setups["dpo"], "--epochs", 2, "--lora.rank", 2], [], grad.forward
    monkeypatch.setattr(grad, "forward", lambda *given: passes.append(1) or forward(*given))
    run("dpo", *flags, "--out", "whole", hooks=[kit.at(0, lambda: passes.append("training"), "pre_training")])
    assert passes[-1] == "training" and len(passes) > 3
    passes.clear()
    run("dpo", *flags, hooks=[kit.at(1, Request.SUSPEND)])
    assert not passes and "Reference, train: cached" in capsys.readouterr().out
    for path in Path("home/puretune/references").glob("*.json"):
        path.write_text(path.read_text().replace("-", "-1"))
    run("dpo", *flags)
    assert passes
    kit.assert_identical("run", "whole")

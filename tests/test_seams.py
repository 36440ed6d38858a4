"""A new objective, weight or architecture needs no patch: each seam, used as a researcher would."""

import re
import weakref
from dataclasses import replace
from pathlib import Path

import kit
import numpy as np
import pytest
import torch
from test_grad import load, random_rows

import families
import grad
import model
import pack
from puretune import hf
from grad import Objective, Stage
from hooks import Request
from puretune.job import planning
from safeio import UserError


def snippets():
    manual = "".join((kit.ROOT / f"docs/{page}.md").read_text() for page in ("hacking", "toolkit"))
    return dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.DOTALL))


def run_snippet(name, flags):
    code = snippets()[name]
    assert len(code.splitlines()) < 30
    Path(name).write_text(code)
    return kit.cli(*flags, script=Path(name).resolve()).stdout


def test_the_manuals_feed(flags):
    printed = run_snippet("hardest.py", flags)
    kit.run(*flags, "--out", "all")
    assert kit.curve("run", "train/all_loss")[1] < kit.curve("run")[1] and "all_loss" in printed
    assert kit.curve("run", "train/tokens")[1] < kit.curve("all", "train/tokens")[1]


def test_the_manuals_new_weight_is_trained_under_lora_exported_and_read_again(flags):
    flags += ["--lora.rank", 2, "--val.generate", 2, "--val.max-new-tokens", 3, "--val.at-start"]
    run_snippet("steer.py", flags)
    assert kit.weights("run")["model.steering"].abs().min() > 0 and not Path("run/adapter").exists()
    run_snippet("steer.py", [*flags, "--model.source", "run/export", "--out", "next"])
    assert kit.curve("next", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)


def test_the_manual_lists_every_key_of_a_batch():
    listed = set(re.findall(r"`(\w+)`", (kit.ROOT / "docs/hacking.md").read_text()))
    assert listed >= {*pack.pack(random_rows(0)), "chunk", "staged", "temperature", "first_values", "longest"}


@pytest.mark.parametrize("needs", ["logprobs", "logits"])
def test_a_sum_sees_a_chunk_at_a_time_with_its_rows_numbers_and_the_head_runs_once(needs, models):
    (net, params), rng, calls = load(models(), max_logits=301 * 7), np.random.RandomState(0), []
    rows = [
        row._replace(numbers={"a": rng.rand(), "b": rng.rand(sum(s.trained.sum() for s in row.sequences))})
        for row in random_rows(2)
    ]
    last = hf.logit_stage(net) if needs == "logits" else net.stages[-1]
    stages = [*net.stages[:-1], last._replace(fn=lambda *given: calls.append(1) or last.fn(*given))]

    def loss(values, batch):
        logprobs = values.log_softmax(-1).gather(1, batch["labels"][:, None])[:, 0] if values.ndim == 2 else values
        return -logprobs * batch["a"][batch["target_row"]] * batch["b"], len(values), {}

    batch = pack.pack(rows)
    sums, _, grads = grad.value_and_grad(stages, params, params, [batch], Objective("mine", loss, needs, is_sum=True))
    assert len(calls) == -(-len(batch["labels"]) // 7) > 2
    expected, total = torch.func.grad_and_value(lambda p: loss(grad.compose(net.stages, p, batch), batch)[0].sum())(
        params
    )
    torch.testing.assert_close(grads, expected, rtol=1e-3, atol=1e-3)
    assert float(sums["loss"]) == pytest.approx(float(total), rel=1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_a_carry_is_a_pytree_and_can_bring_a_loss_of_its_own(remat, models):
    (net, params), batch = load(models(), max_logits=301 * 7), pack.pack(random_rows(1))
    embed, first, second, head = net.stages

    def with_extras(p, x, batch):
        return {"x": first.fn(p, x, batch), "skip": (x, 2 * x)}

    def using_extras(p, carry, batch):
        x = second.fn(p, carry["x"] + carry["skip"][1], batch)
        return {"x": x, "means": {"loss": carry["skip"][0].square().mean(), "size": x.abs().mean()}}

    stages = [embed, Stage(with_extras, first.names), Stage(using_extras, second.names), head]

    def whole(params):
        own = grad.compose(stages[:-1], params, batch)["means"]["loss"]
        return len(batch["labels"]) * own - grad.compose(stages, params, batch).sum()

    expected, total = torch.func.grad_and_value(whole)(params)
    sums, _, grads = grad.value_and_grad(stages, params, params, [batch], remat=remat)
    torch.testing.assert_close(grads, expected, rtol=1e-3, atol=2e-3)
    assert float(sums["loss"]) == pytest.approx(float(total), rel=1e-5) and sums["size"] > 0
    torch.testing.assert_close(grad.value(stages, params, [batch])[0], sums)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_stages_compose_under_vmap_and_grad(family, models):
    (net, params), ids = load(models(family)), torch.randint(3, 300, (3, 9), generator=torch.Generator().manual_seed(0))
    batch = pack.pack([pack.Row([pack.Tokens(np.arange(9), np.arange(9) > 0)])])

    def loss(params, ids):
        return -grad.compose(net.stages, params, batch | {"tokens": ids[:-1], "labels": ids[1:]}).mean()

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(params, ids)
    reference = kit.reference(models(family))
    reference(ids[1:2], labels=ids[1:2]).loss.backward()
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(each[name][1], weight.grad, rtol=1e-3, atol=1e-4)


def test_frozen_stages_below_the_lowest_trained_keep_nothing(models):
    (net, params), outputs, alive = load(models()), [], []

    def watched(stage):
        def fn(p, x, batch):
            alive.append([output() is not None for output in outputs])
            x = stage.fn(p, x, batch)
            outputs.append(weakref.ref(x))
            return x

        return stage._replace(fn=fn)

    stages = list(map(watched, net.stages))
    grad.value_and_grad(stages, params, ["model.norm.weight"], [pack.pack(random_rows(0))])
    assert alive[3] == [False, False, True]


def test_hooks_see_the_gradient_that_is_applied_and_their_metrics_reach_the_console(flags, capsys):
    events = []

    def norm(event):
        events.append(event)
        if event.name == "post_training_step":
            return {"my_norm": torch.stack([gradient.norm() for gradient in event.grads.values()]).norm()}

    kit.run(*flags, "--optim.clip", 0, hooks=[norm])
    assert kit.curve("run", "train/my_norm") == pytest.approx(kit.curve("run", "train/grad_norm"), rel=1e-4)
    assert not any(event.grads for event in events) and capsys.readouterr().out.count("  my_norm") == 3


def test_a_folder_does_not_resume_under_another_loss(flags):
    def squared(logprobs, batch):
        return logprobs.square().sum(), len(logprobs), {}

    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(UserError, match="objective: was sft, now squared"):
        kit.run(*flags, loss=squared)


def test_a_buffer_is_never_trained_and_is_exported(flags):
    def build(config, source, device):
        return planning.decoder(config, source, device)._replace(buffers=("model.norm.weight",), config={"note": 1})

    assert "model.norm.weight" not in kit.run(*flags, model=build).params
    assert "model.norm.weight" in kit.weights("run") and kit.reference("run/export").config.note == 1


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_an_arch_of_sizes_alone_gets_its_familys_blocks(family, models):
    (net, params), batch = load(models(family)), pack.pack(random_rows(0))
    plain = replace(
        families.from_config(hf.open_source(hf.ModelConfig(str(models(family)))).json("config.json")), block=None
    )
    stages = model.stages(replace(plain, names={}), model.LoraConfig())
    assert torch.equal(grad.forward(stages, params, batch), grad.forward(net.stages, params, batch))

"""What a reader of the core relies on: a pure step, formulas that train as they read, and no meaning in identity."""

import sys
import weakref
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import kit
import kit_recipes
import pytest
import torch
import torch.nn.functional as F
from test_grad import load, random_rows
from test_kernels import distance
from test_seams import snippets

import capacity
import evaluate
import grad
import hf
import job
import model
import optim
import pack
import prepare
import sample
import states
import train
from _internal import formulas
from grad import Objective, Stage
from layers import head, projections, varlen
from layers.attention import Attention
from layers.rope import Rope
from layers.weights import Weights
from recipes import reward
from safeio import UserError

opened_files = []
sys.addaudithook(
    lambda event, arguments: opened_files.append(arguments[0]) if event == "open" and opened_files else None
)


def plan(*flags, **parts):
    return job.plan(train.parse(list(map(str, flags))), **parts)


def test_the_step_opens_no_file_and_keeps_nothing_between_calls(flags):
    made = plan(*flags, "--remat", "--dtype", "bfloat16", "--micro-tokens", 40)
    optimizer, batches = optim.adamw(made.config.optim), made.load_step(1)[1]
    (first, frozen, _), (second, _, _) = (states.load(made, optimizer, None) for _ in range(2))
    shown = []
    step = train.make_step(
        made, optimizer, frozen, before_update=lambda grads: shown.append(weakref.ref(grads["model.norm.weight"]))
    )
    first, metrics, _ = step(first, batches)
    assert shown[0]() is None
    opened_files.append("from here on")
    try:
        second, again, _ = step(second, batches)
        assert opened_files == ["from here on"]
    finally:
        opened_files.clear()
    assert again == metrics and all(torch.equal(first.params[name], second.params[name]) for name in first.params)


def test_a_hook_cannot_steer_the_loop_through_the_dispatcher(flags, monkeypatch):
    """What events carry is only written by the loop, and never read back."""
    update = train.Dispatcher.update
    kit.run(*flags, "--out", "usual")
    monkeypatch.setattr(
        train.Dispatcher, "update", lambda self, **fields: update(self, **fields | {"state": None, "metrics": {}})
    )
    kit.run(*flags)
    kit.assert_identical("run", "usual")


# Formulas


def doubled(function):
    return lambda *arguments, **options: 2 * function(*arguments, **options)


def nearer(mask):
    return lambda self, positions, length: mask(replace(self, window=4), positions, length)


def unstaged_change(function):
    """As an edit to the lines that follow `if staged`."""

    def edited(*arguments, staged=False):
        return function(*arguments, staged=True) if staged else [x.flip(-1) * 2 for x in function(*arguments)]

    return edited


def with_a_larger_adapter(linear):
    return lambda self, name, x: linear(self if self.by_hand("projections") else self._replace(lora_scale=3.0), name, x)


def only_for_keys(linear):
    return lambda self, name, x: linear(self, name, x) * (1.5 if name == "k" else 1)


EDITS = {
    "attend": (Attention, "_attend", doubled, "attention"),
    "mask": (Attention, "_mask", nearer, "attention"),
    "rope": (Rope, "rotate", unstaged_change, "rope"),
    "epsilon": (F, "rms_norm", lambda norm: lambda x, shape, gain, eps: norm(x, shape, gain, 10 * eps), "norm"),
    "adapter": (Weights, "linear", with_a_larger_adapter, "projections"),
    "one projection": (Weights, "linear", only_for_keys, "projections"),
    "logits": (model, "logits", doubled, "head"),
    "the pullback itself": (projections, "PULLBACKS", lambda table: {F.silu: doubled(table[F.silu])}, "gated"),
    "the half-precision one": (head, "_row_sums", doubled, "head"),
}


@pytest.mark.edits_a_formula
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_formula_is_said_and_trained(edit, models, monkeypatch, capsys):
    owner, name, change, pullback = EDITS[edit]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    net = hf.decoder(hf.open_source(hf.ModelConfig(str(models()))), model.LoraConfig(2))
    said = capsys.readouterr().err
    assert pullback in net.arch.formulas and len(net.arch.formulas) <= 1 + (edit == "adapter")
    assert said.count("so the formula is trained") == len(net.arch.formulas)
    params = {name: net.read(name, slice(None)) + 0.1 * ("lora_B" in name) for name in net.shapes}
    batch = pack.pack(random_rows(0))
    expected, loss = torch.func.grad_and_value(lambda p: -grad.compose(net.stages, p, batch).sum())(params)
    sums, _, ours = grad.value_and_grad(net.stages, params, params, [batch])
    assert float(sums["loss"]) == pytest.approx(float(loss), rel=1e-5) and distance(ours, expected) < 1e-4


@pytest.mark.edits_a_formula
@pytest.mark.parametrize("name", ["_attend", "_mask"])
def test_a_formula_that_raises_ends_the_run(name, flags, monkeypatch):
    monkeypatch.setattr(Attention, name, lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kit.run(*flags)


@pytest.mark.edits_a_formula
def test_the_one_mask_serves_the_formula_and_the_kernel(models, monkeypatch, capsys):
    batch = pack.pack(random_rows(0))
    net, params = load(models())
    before = grad.forward(net.stages, params, batch)
    monkeypatch.setattr(
        varlen.Scoring, "sees", lambda self, queries, keys: (keys <= queries) & ((queries - keys) % 2 == 0)
    )
    net, params = load(models())
    after = grad.forward(net.stages, params, batch)
    assert not net.arch.formulas and not torch.allclose(before, after, atol=0.1)
    torch.testing.assert_close(after, grad.compose(net.stages, params, batch))


@pytest.mark.parametrize("family", kit.FAMILIES)
def test_every_familys_tiny_blocks_run_and_agree(family, models):
    """An error on both sides would pass for agreement."""
    net, _ = load(models(family))
    for block in set(map(formulas._tiny_block, net.arch.blocks)):
        tiny, lora = formulas._tiny_arch(net.arch, block), model.LoraConfig(2)
        built = lambda arch, lora=lora: (model.stages(arch, lora), model.layout(arch, lora)[1])  # noqa: E731
        assert formulas._results(built, tiny, formulas._batch(tiny), torch.float32, set())[0].isfinite().all()
    assert net.arch.formulas == frozenset()


# Declared, and not known by identity


def wrapped(*given):
    return job.decoder(*given)


def test_a_function_around_our_decoder_trains_as_that_does(flags, capsys):
    flags += ["--dtype", "bfloat16", "--memory-gb", 1]
    kit.run(*flags, "--out", "ours")
    kit.run(*flags, model=wrapped, loss=replace(grad.token_loss))
    kit.assert_identical("run", "ours")
    assert capsys.readouterr().out.count("a micro-batch has up to") == 2
    assert kit.curve("run", "val/token_accuracy") == kit.curve("ours", "val/token_accuracy") != {}
    assert "val/perplexity" in evaluate.alone(
        train.parse([*map(str, flags), "--out", "e"]), loss=replace(grad.token_loss)
    )


def test_it_gets_a_reward_models_head_too(setups):
    objective = Objective("reward", partial(reward.loss, reward.RewardConfig()), "scores")
    flags = [*setups["reward"], "--optim.lr", 1e-3]
    kit_recipes.run("reward", *flags, "--out", "ours")
    kit.run(*flags, model=wrapped, encode=prepare.SCORED_PAIRS, loss=objective)
    kit.assert_identical("run", "ours")
    again = plan(*flags, "--model.source", "run/export", build=wrapped, encode=prepare.SCORED_PAIRS, loss=objective)
    assert again.net.stages[-1].names["head.weight"] == "score.weight"


@pytest.mark.parametrize("own", ["a stage", "a wrapped block", "logits"])
def test_a_chain_with_a_function_of_the_users_own_keeps_one_dtype(own, flags, capsys):
    seen = set()

    def watching(function):
        def watched(p, x, batch):
            seen.update(tensor.dtype for tensor in [x, *p.values()])
            return function(p, x, batch)

        return wraps(function)(watched)

    def build(*given):
        net = job.decoder(*given)
        embed, first, *rest = net.stages
        if own == "logits":
            return net._replace(logits=watching(hf.logit_stage(net).fn))
        middle = (
            [first._replace(fn=watching(first.fn))]
            if own == "a wrapped block"
            else [first, Stage(watching(lambda p, x, batch: x), {})]
        )
        return net._replace(stages=[embed, *middle, *rest])

    kit.run(*flags, "--dtype", "bfloat16", "--memory-gb", 1, "--max-steps", 1, model=build)
    assert seen == {torch.bfloat16} and ("a micro-batch has up to" in capsys.readouterr().out) == (own == "logits")


def test_distillation_is_cast_and_fitted_as_any_run(setups, tmp_path, monkeypatch, capsys):
    jobs, fitted = [], capacity.fitted
    monkeypatch.setattr(capacity, "fitted", lambda made, *others: jobs.append(made) or fitted(made, *others))
    padded = kit.save_model("llama", tmp_path / "padded", vocab_size=320)
    flags = [*setups["distill"], "--model.source", padded, "--dtype", "bfloat16", "--memory-gb", 1, "--max-steps", 1]
    kit_recipes.run("distill", *flags)
    assert (
        grad.exact_names(jobs[0].net.stages)
        == grad.exact_names(plan(*flags[: len(setups["distill"]) - 4]).net.stages)
        != set()
    )
    assert "a micro-batch has up to" in capsys.readouterr().out


# Traps for a researcher's own method


def test_with_logits_the_first_values_are_log_probabilities(flags):
    gaps = []

    def loss(logits, batch):
        logprobs = -F.cross_entropy(logits, batch["labels"], reduction="none")
        if "first_values" in batch:
            gaps.append(float((logprobs.detach() - batch["first_values"]).abs().max()))
        return logprobs.square(), len(logits), {}

    objective = Objective("own", loss, "logits", is_sum=True, updates=2)
    kit.run(*flags, "--optim.lr", 0, "--batch-size", 1, "--max-steps", 2, "--log.conversations", 1, loss=objective)
    assert len(gaps) == 2 and max(gaps) < 1e-6
    shown = kit.lines("run/conversations.jsonl")[0]  # the tables keep the loss itself
    assert shown["loss"] == pytest.approx(kit.curve("run")[1])


def test_an_export_with_a_weight_of_ones_own_says_how_to_open_it(flags, capsys):
    code = snippets()["steer.py"]
    Path("steer.py").write_text(code)
    flags += ["--val.generate", 1, "--val.max-new-tokens", 4]
    assert "--build FILE.py:NAME" in kit.cli(*flags, script=Path("steer.py").resolve()).stdout
    evaluating = ["--model.source", "run/export", "--data.val", "val.jsonl", "--out", "scores"]
    assert "--build FILE.py:NAME" in kit.cli(*evaluating, script="evaluate.py", status=2).stderr
    kit.cli(*evaluating, "--build", "steer.py:steered", script="evaluate.py")
    assert kit.curve("scores", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    with pytest.raises(UserError, match=r"model\.steering.*--build FILE.py:NAME"):
        sample.main("run/export", "a")
    for folder in ("run/export", "run/checkpoints/best"):
        sample.main(folder, prompts="val.jsonl", out="answers.jsonl", max_new_tokens=4, build="steer.py:steered")
        assert kit.lines("answers.jsonl")[0]["reply"] == kit.lines("run/conversations.jsonl")[0]["reply"]

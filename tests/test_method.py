"""What GRPO has that TRL lacks, against its formula: refilling, averaging by prompt, float32 logits and pass@k."""

import itertools
import json
from pathlib import Path

import kit
import pytest
import torch
from kit_agents import write
from kit_recipes import run
from test_recipes import EXACT, our_gradients, sampled  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

import model
import sample
from puretune import options, rollout
from recipes import grpo
from safeio import UserError


def test_averaging_by_prompt_equals_its_formula_on_transformers(setups, sampled):  # noqa: F811
    ours, theirs = [], kit.reference("source")
    run("grpo", *setups["grpo"], *EXACT, "--grpo.average", "prompt", "--micro-tokens", 70, hooks=[our_gradients(ours)])
    advantages, sums = [row["advantage"] for row in kit.lines("run/conversations.jsonl")[:16]], []
    for prompt, reply, advantage in zip(*sampled[0], advantages, strict=True):
        logprobs = theirs(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        sums.append(-advantage * logprobs[range(len(reply)), reply].sum())
    lengths = torch.tensor(list(map(len, sampled[0][1]))).view(4, 4).sum(1)
    (torch.stack(sums).view(4, 4).sum(1) / lengths).mean().backward()
    assert len(lengths.unique()) > 1
    torch.testing.assert_close(ours[0], {name: x.grad for name, x in theirs.named_parameters()}, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("rounds", "untied"), [(0, "0 1 2 3 4 5 6 7"), (9, "0 3"), (1, "0"), (2, "")])
def test_refilling_draws_until_a_batch_of_groups_does_not_tie(rounds, untied, setups, sampled):  # noqa: F811
    write(f"def reward(completions, n): return [i % 2 * (str(x) in {untied!r}) for i, x in enumerate(n)]")
    flags = ["--grpo.reward", "mine.py:reward", "--grpo.refill", rounds, "--data.val", "--max-steps", 1]
    run("grpo", *setups["grpo"], *flags, "--data.no-shuffle", "--log.conversations", 99)
    shown, metrics = kit.lines("run/conversations.jsonl"), kit.lines("run/metrics.jsonl")[0]
    useful = round(4 * len(sampled) * (1 - metrics["train/tied"]))
    assert metrics["train/groups"] == min(useful, 4) and (useful >= 4 or len(sampled) == 1 + rounds)
    assert len(sampled) < 10 and metrics["train/sampled_tokens"] == sum(len(x) for _, drawn in sampled for x in drawn)
    if rounds and untied:
        assert len(shown) == 4 * min(useful, 4) and all(str(row["line"] - 1) in untied for row in shown)
        assert len({str([row["text"] for row in shown[i : i + 4]]) for i in range(0, len(shown), 4)}) == len(shown) // 4


def test_a_step_in_which_all_is_masked_changes_nothing(setups, models):
    flags = ["--model.source", models(), "--grpo.mask-truncated", "--grpo.entropy", 1, "--sample.max-new-tokens", 1]
    run("grpo", *setups["grpo"], *flags, "--max-steps", 1)
    assert kit.curve("run", "train/truncated") == {1: 1} and kit.curve("run", "train/grad_norm") == {1: 0}


class Watch(TorchDispatchMode):
    """The tensors that have a column, or a row, for each token of the vocabulary."""

    def __init__(self):
        super().__init__()
        self.products, self.most_rows = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim == 2 and 301 in result.shape and not result.is_meta:
            self.most_rows = max(self.most_rows, result.numel() // 301 * (32 not in result.shape))
            self.products |= {result.dtype} if "mm" in str(function) else set()
        return result


@pytest.mark.parametrize("more", [[], ["--lora.rank", 2, "--grpo.beta", 0.1], ["--grpo.entropy", 0.1]])
def test_float32_logits_are_so_in_the_sampler_and_in_the_loss(more, setups):
    for flag, dtype in [("--grpo.float32-logits", torch.float32), ("--grpo.no-float32-logits", torch.bfloat16)]:
        with Watch() as watch:
            run("grpo", *setups["grpo"], *more, flag, "--dtype", "bfloat16", "--data.val", "--out", str(dtype))
        assert watch.products == {dtype}


def test_the_entropy_bonus_holds_one_chunk_of_logits(setups, monkeypatch):
    stages = model.stages
    monkeypatch.setattr(model, "stages", lambda *args, **others: stages(*args, **others | {"max_logits": 301 * 5}))
    with Watch() as watch:
        run("grpo", *setups["grpo"], "--grpo.entropy", 0.1, "--data.val", "--max-steps", 1)
    assert watch.most_rows == 5 < kit.curve("run", "train/trained_tokens")[1] / 4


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


def test_sample_writes_several_replies_to_each_prompt(models):
    Path("asked.txt").write_text("why\ncat\n")
    sample.run(str(models()), prompts="asked.txt", out="said.jsonl", samples=3, temperature=1, max_new_tokens=5)
    said = kit.lines("said.jsonl")
    assert [row["line"] for row in said] == [1, 1, 1, 2, 2, 2] and len(set(map(json.dumps, said))) == 6


@pytest.mark.parametrize("name", ["dapo", "dr_grpo", "scalerl"])
def test_a_papers_settings_run(name, setups, capsys):
    path = str(kit.ROOT / f"examples/{name}.toml")
    assert options.parse(grpo.Config, ["--config", path, "--data.train", "a"]).sample.max_new_tokens >= 3000
    run("grpo", "--config", path, *setups["grpo"], "--grpo.overlong", 2 * (name == "dapo"), "--sample.top-k", 50)
    assert kit.curve("run", "train/grad_norm")[2] > 0 and "another distribution" in capsys.readouterr().err

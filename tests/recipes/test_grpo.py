"""GRPO against TRL's trainer, and against its formula where TRL lacks a feature."""

import io
import json
import re
import sys
from pathlib import Path

import datasets
import kit
import pytest
import torch
import transformers
import trl
import trl.rewards
import wandb
from kit_agents import THEIRS, TOOLS, call, script, write
from kit_peers import EXACT, assert_same_as, our_gradients, peer_options
from kit_recipes import REWARDS, prompts, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import ckpt
import evaluate
import model
import pack
import train
from puretune import launch, options, rollout
from puretune.job import planning
from recipes import grpo
from safeio import UserError


def test_averaging_by_prompt_equals_its_formula_on_transformers(setups, sampled):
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
def test_refilling_draws_until_a_batch_of_groups_does_not_tie(rounds, untied, setups, sampled):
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


@pytest.mark.slow
def test_the_entropy_bonus_holds_one_chunk_of_logits(setups, monkeypatch):
    stages = model.stages
    monkeypatch.setattr(model, "stages", lambda *args, **others: stages(*args, **others | {"max_logits": 301 * 5}))
    with Watch() as watch:
        run("grpo", *setups["grpo"], "--grpo.entropy", 0.1, "--data.val", "--max-steps", 1)
    assert watch.most_rows == 5 < kit.curve("run", "train/trained_tokens")[1] / 4


@pytest.mark.parametrize("name", ["dapo", "dr_grpo", "scalerl"])
def test_a_papers_settings_run(name, setups, capsys):
    path = str(kit.ROOT / f"examples/{name}.toml")
    assert options.parse(grpo.Config, ["--config", path, "--data.train", "a"]).sample.max_new_tokens >= 3000
    run("grpo", "--config", path, *setups["grpo"], "--grpo.overlong", 2 * (name == "dapo"), "--sample.top-k", 50)
    assert kit.curve("run", "train/grad_norm")[2] > 0 and "another distribution" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], {}),
        (["--grpo.loss", "dr_grpo", "--sample.temperature", 0.7], {"loss_type": "dr_grpo", "temperature": 0.7}),
        (["--grpo.beta", 0.5, "--grpo.updates", 2, "--grpo.clip", 0.1, 0.15], {"beta": 0.5, "num_iterations": 2}),
        (
            ["--grpo.loss", "gspo", "--grpo.updates", 2, "--grpo.clip", 0.1, 0.15],
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2},
        ),
        (["--grpo.loss", "dr_grpo", "--grpo.scale", "none"], {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (
            ["--grpo.loss", "cispo", "--grpo.cap", 1.02, "--grpo.updates", 2, "--grpo.scale", "batch"],
            {"loss_type": "cispo", "epsilon_high": 1.02, "num_iterations": 2, "scale_rewards": "batch"},
        ),
        (
            ["--grpo.mask-truncated", "--grpo.entropy", 0.3, "--grpo.beta", 0.5, "--sample.temperature", 0.7],
            {"mask_truncated_completions": True, "entropy_coef": 0.3, "beta": 0.5, "temperature": 0.7},
        ),
        (
            ["--grpo.loss", "gspo", "--grpo.mask-truncated", "--grpo.entropy", 0.3, "--grpo.updates", 2],
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2}
            | {"mask_truncated_completions": True, "entropy_coef": 0.3, "epsilon": 0.2, "epsilon_high": 0.2},
        ),
        (["--grpo.overlong", 4, "--grpo.float32-logits"], {"reward_weights": [1, 0.5, 1]}),
    ],
    ids=["dapo", "dr_grpo", "kl", "gspo", "unscaled", "cispo", "entropy", "gspo entropy", "overlong"],
)
def test_grpo_equals_trls_on_the_same_samples(ours, theirs, setups, sampled):
    rewards = ["--grpo.reward", "rewards.py:length", "rewards.py:as_trl", "--grpo.reward-weights", 1, 0.5]
    seen, functions, tokenizer = [], {}, kit.make_tokenizer()
    run("grpo", *setups["grpo"], *EXACT, *rewards, *ours, "--micro-tokens", 70, hooks=[our_gradients(seen)])
    assert kit.curve("run", "train/tied")[1] >= 0.25 and len({len(ids) for ids in sampled[0][1]}) > 2
    exec(REWARDS, functions)
    stops = json.loads(Path("source/generation_config.json").read_text())["eos_token_id"]

    def length(completion_ids, n, **others):
        replies = [tokenizer.decode(ids[:-1] if ids[-1] in stops else ids) for ids in completion_ids]
        return [functions["length"](reply, {"n": i}) for reply, i in zip(replies, n, strict=True)]

    def rollout(prompts, trainer):
        prompt_ids, completion_ids = sampled.pop(0)
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    updates = theirs.get("num_iterations", 1)
    settings = peer_options(per_device_train_batch_size=16, num_generations=4, max_completion_length=6)
    settings |= {"max_steps": 2 * updates, "reward_weights": [1, 0.5], "epsilon": 0.1, "epsilon_high": 0.15} | theirs
    penalty = [trl.rewards.get_soft_overlong_punishment(6, 4)] * ("--grpo.overlong" in ours)
    peer = trl.GRPOTrainer(
        "source",
        [length, functions["as_trl"], *penalty],
        trl.GRPOConfig(**settings, shuffle_dataset=False),
        train_dataset=datasets.Dataset.from_list(prompts(8)),
        processing_class=tokenizer,
        rollout_func=rollout,
    )
    assert_same_as(peer, seen, {"loss": "loss"} | ({"kl": "kl"} if "beta" in theirs else {}), updates)


def test_a_group_that_ties_is_not_computed_and_tables_show_every_sample(setups, sampled):
    logs = ["--log.tensorboard", "--log.wandb", "project", "--log.conversations", 16]
    run("grpo", *setups["grpo"], "--data.no-shuffle", *logs)
    shown = [row for row in kit.lines("run/conversations.jsonl") if (row["step"], row["split"]) == (1, "train")]
    assert [row["line"] for row in shown] == [line for line in (1, 2, 3, 4) for _ in range(4)]
    assert all(row["advantage"] == row["reward/length"] == 0 for row in shown[4:8])
    trained = sum(len(ids) for ids, row in zip(sampled[0][1], shown, strict=True) if row["advantage"])
    assert kit.curve("run", "train/trained_tokens")[1] == trained < 16 * kit.curve("run", "train/reply_tokens")[1]
    assert kit.curve("run", "train/reward")[1] == pytest.approx(sum(row["reward"] for row in shown) / 16)
    assert all(kit.curve("run", f"val/{name}") for name in ("reward/length", "accuracy", "truncated", "entropy"))
    board = EventAccumulator("run/tensorboard").Reload()
    assert b"advantage" in board.Tensors("val/conversations/1/text_summary")[0].tensor_proto.string_val[0]
    wandb.teardown()
    for split in ("train", "val"):
        table = json.loads(next(Path("run/wandb").glob(f"offline*/files/media/table/{split}/*.json")).read_text())
        assert {"text", "reward/length", "advantage"} <= set(table["columns"]) and len(table["data"]) >= 12


def test_trls_own_rewards_and_a_reward_model_run_unchanged(setups):
    run("reward", *setups["reward"], "--out", "judge")
    Path("theirs.py").write_text(
        "from trl.rewards import think_format_reward, get_soft_overlong_punishment\n"
        "overlong = get_soft_overlong_punishment(6, 3)\n"
        "async def logs(prompts, completions, n, trainer_state, log_metric, log_extra):\n"
        "    log_metric('steps_done', trainer_state.global_step), log_extra('column', n)\n"
        "    return [len(prompt + completion) for prompt, completion in zip(prompts, completions)]\n"
    )
    names = [f"theirs.py:{name}" for name in ("think_format_reward", "overlong", "logs")]
    run("grpo", *setups["grpo"], "--grpo.reward", *names, "judge/export", "--data.no-shuffle")
    assert kit.curve("run", "train/steps_done") == {1: 0, 2: 1} and kit.curve("run", "train/reward/overlong")[1] < 0
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("judge/export")
    for row in kit.lines("run/conversations.jsonl")[:16]:
        chat = [*prompts(8)[row["line"] - 1]["prompt"], {"role": "assistant", "content": row["reply"]}]
        score = judge(**kit.make_tokenizer().apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert (row["reward/logs"], row["column"]) == (len(chat), str(row["line"] - 1))
        assert row["reward/judge"] == pytest.approx(score, abs=1e-4)


def test_each_reply_of_an_episode_is_trained_after_the_context_that_it_was_sampled_in(setups, sampled, monkeypatch):
    forgetful = kit.CHATML.replace("m.content", "(m.content[:2] if m.role == 'assistant' else m.content)")
    Path("forgetful.jinja").write_text(forgetful.replace("[:2]", "[:7]"))  # as one that strips earlier reasoning
    kit.write_rows("asked.jsonl", [{"question": word, "n": 0} for word in kit.WORDS[:4]])
    trained, deal = [], pack.deal
    monkeypatch.setattr(pack, "deal", lambda rows, *a, **k: trained.append(rows) or deal(rows, *a, **k))
    episodes = ["--grpo.env", "rewards.py:again", "--data.template", "forgetful.jinja", "--grpo.beta", 0.1]
    run("grpo", *setups["grpo"], *episodes, "--data.train", "asked.jsonl", "--data.val")
    drawn = [(prompt, ids) for call in sampled for prompt, ids in zip(*call, strict=True)]
    sequences = [(s.ids[~s.trained].tolist(), s.ids[s.trained].tolist()) for row in trained[-1] for s in row.sequences]
    assert len(sampled) == 2 and sorted(sequences) == sorted(drawn)
    episodes = [row.sequences for row in trained[-1] if len(row.sequences) == 2]
    assert any(second.ids[: len(first.ids) - 1].tolist() != first.ids[:-1].tolist() for first, second in episodes)


def test_a_column_that_some_rows_lack_is_none_and_async_rewards_share_a_loop(setups):
    kit.write_rows("some.jsonl", [row | {"answer": "a"} if row["n"] > 3 else row for row in prompts(8)])
    Path("some.py").write_text(
        "import asyncio\nloops = set()\n"
        "async def given(completions, answer):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    return [None if a is None else len(loops) for a in answer]\n"
    )
    run("grpo", *setups["grpo"], *EXACT, "--data.train", "some.jsonl", "--grpo.reward", "some.py:given")
    assert kit.curve("run", "train/reward") == {2: 1}


def test_the_calculator_example():
    environment = launch.load_function(f"{kit.ROOT}/examples/calculator.py:environment", "test")
    said = ["<calc>23 * 14</calc>", "<calc>__import__('os')</calc>", "It is 322."]
    answers = [environment([{"role": "assistant", "content": text}], {}) for text in said]
    assert answers[0] == [{"role": "tool", "content": "322"}] and "Write" in answers[1][0]["content"] and not answers[2]


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("[1 / (i != 6) for i in n]", ZeroDivisionError, r"bad failed on prompts.jsonl:5, .*:7, "),
        ("[float('nan') if i == 6 else i for i in n]", UserError, r"bad gave nan for prompts.jsonl:7"),
        ("[1.0] * (len(n) - (6 in n))", UserError, r"bad gave 15 values for 16 replies to prompts.jsonl:5"),
    ],
)
def test_a_failing_reward_is_named_with_its_row_after_saving(body, error, cause, setups):
    Path("bad.py").write_text(f"def bad(completions, n):\n    return {body}")
    with pytest.raises(error, match=cause):
        run("grpo", *setups["grpo"], "--grpo.reward", "bad.py:bad", "--data.no-shuffle")
    assert list(ckpt.find(Path("run/checkpoints"))) == [1]


def test_ties_and_cut_replies_are_warned_of_once(setups, models, capsys):
    Path("flat.py").write_text("def flat(reply, row):\n    return 1")
    cut = ["--model.source", models(), "--sample.max-new-tokens", 1]
    run("grpo", *setups["grpo"], "--grpo.reward", "flat.py:flat", *cut)
    printed = capsys.readouterr().err
    assert printed.count("at step 1, every group's rewards tie") == printed.count("every reply is cut off") == 1
    assert kit.curve("run", "train/grad_norm") == {1: 0, 2: 0}


@pytest.fixture
def unlimited(setups):
    """Flags for a model with tools, which leave every limit alone."""
    kit.save_model("llama", "source", max_position_embeddings=4096)
    write(THEIRS)
    write(TOOLS, "source/chat_template.jinja")
    flags = [*setups["reward"], "--data.train", "prompts.jsonl", "--data.val", "--model.source", "source"]
    return [*flags, "--batch-size", 1, "--grpo.group-size", 4, "--grpo.reward", "rewards.py:length", "--max-steps", 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cut", "limit", "more"),
    [
        (["red..."], ["--sample.max-new-tokens", 256], []),
        ([call("add", a=1)] * 4, ["--grpo.max-turns", 4], ["--grpo.tools", "mine.py:add"]),
    ],
)
def test_a_default_limit_that_cuts_most_of_the_first_step_stops_the_run(cut, limit, more, unlimited, monkeypatch):
    flags = [*unlimited, *more]
    script(monkeypatch, cut)
    run("grpo", *flags, "--dryrun")
    for given in (["--config", "run/config.toml"], flags):
        with pytest.raises(UserError, match=f"4 of the first step's 4 episodes .* the default of {limit[0]},"):
            run("grpo", *given)
    assert not ckpt.find(Path("run/checkpoints"))
    run("grpo", *flags, *limit)  # the same number, but the user's own
    run("grpo", *flags, "--max-steps", 2, limit[0], 3)
    run("grpo", *flags, "--max-steps", 3)  # a run that has begun goes on, with the limit that it had
    stored = options.parse(grpo.Config, ["--config", "run/config.toml"])
    assert list(kit.curve("run")) == [1, 2, 3] and 3 in (stored.sample.max_new_tokens, stored.grpo.max_turns)
    script(monkeypatch, cut, ["cat"])
    run("grpo", *flags, "--out", "half")
    assert "max_new_tokens = 256\ntemperature" in Path("half/config.toml").read_text()


@pytest.mark.parametrize(("steps", "saved"), [(30, 4), (2, 1)])
def test_a_run_whose_rewards_are_all_none_saves_and_fails(steps, saved, setups):
    write("def nothing(reply, row): pass")
    flags = [*setups["grpo"], "--grpo.reward", "mine.py:nothing", "--grpo.overlong", 2, "--sample.max-new-tokens", 2]
    with pytest.raises(UserError, match=f"at step {saved + 1}, the reward nothing gave only None"):
        run("grpo", *flags, "--data.val", "--batch-size", 1, "--max-steps", steps, "--ckpt.every-epochs", 0)
    assert list(ckpt.find(Path("run/checkpoints"))) == [saved] and not Path("run/export").exists()


RIGHT_AND_TIDY = """
def right(reply, row): return float(reply == "cat")
def tidy(completions): return [0.5] * len(completions)
"""


def test_each_of_several_rewards_has_its_own_accuracy_and_pass_at_k(setups, monkeypatch):
    write(RIGHT_AND_TIDY)
    script(monkeypatch, ["cat"], ["dog"], ["dog"], ["dog"])
    flags = [*setups["grpo"], "--max-steps", 1, "--grpo.reward", "mine.py:right"]
    run("grpo", *flags, "mine.py:tidy", "--ckpt.metric", "val:pass@2/right")
    trained, validated = kit.lines("run/metrics.jsonl")
    assert {name: x for name, x in (trained | validated).items() if re.search("accuracy|pass@", name)} == {
        **{f"{split}/accuracy/right": 0.25 for split in ("train", "val")},
        **{f"{split}/accuracy/tidy": 1 for split in ("train", "val")},
        **{f"val/pass@{k}/right": k / 4 for k in (1, 2, 4)},
        **{f"val/pass@{k}/tidy": 1 for k in (1, 2, 4)},
    }
    with pytest.raises(UserError, match="name one of val:pass@2/right, val:pass@2/tidy"):
        run("grpo", *flags, "mine.py:tidy", "--ckpt.metric", "val:pass@2")
    run("grpo", *flags, "--grpo.overlong", 6, "--out", "one")  # the penalty is no second reward to pass
    assert kit.curve("one", "val/accuracy") == kit.curve("one", "val/pass@1") == {1: 0.25}


def test_one_of_several_rewards_may_be_called_accuracy_and_rank_the_run(setups):
    write(RIGHT_AND_TIDY + "accuracy = right")
    flags = [*setups["grpo"], "--dryrun", "--grpo.reward", "mine.py:accuracy", "mine.py:tidy"]
    for metric in ("val:reward/accuracy", "val:accuracy/accuracy", "val:logged_by_tidy"):
        run("grpo", *flags, "--ckpt.metric", metric)
        assert options.parse(grpo.Config, ["--config", "run/config.toml"]).ckpt.metric == metric
    with pytest.raises(UserError, match="name one of val:accuracy/accuracy, val:accuracy/tidy"):
        run("grpo", *flags, "--ckpt.metric", "val:accuracy")


def test_rows_with_tools_are_cached_by_those_tools(unlimited, monkeypatch, capsys):
    def is_cached(*more):
        run("grpo", *unlimited, *more, "--dryrun")
        return json.loads(Path("run/data.json").read_text())["train"]["cached"]

    write(THEIRS.replace("Add.", "Sum."), "edited.py")
    given = [["--grpo.tools", "mine.py:add"], ["--grpo.tools", "edited.py:add"], ["--grpo.tools", "mine.py:echo"], []]
    assert [is_cached(*more) for more in given * 2] == [False] * 4 + [True] * 4


def test_evaluate_obeys_its_own_limit_on_an_episodes_replies(setups, monkeypatch, sampled):
    write("[sample]\nmax_new_tokens = 1\ntemperature = 0.5\n[grpo]\nreward = 'rewards.py:length'", "job.toml")
    flags = ["--config", "job.toml", "--model.source", "source", "--data.val", "prompts_val.jsonl", "--out", "run"]
    for more, longest in [([], 1), (["--val.max-new-tokens", "256"], 256)]:
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *flags, *more])
        evaluate.main()
        lengths = list(map(len, sampled[-1][1]))
        assert max(lengths) == longest and kit.curve("run", "val/truncated") == {0: lengths.count(longest) / 3}
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *flags, "--sample.temperature", "0.5"])
    with pytest.raises(SystemExit, match="2"):
        evaluate.main()


def test_grpo_without_training_writes_every_samples_figures(setups, capsys):
    run("grpo", *setups["grpo"], "--val.only", "--log.conversations", 2)
    found = json.loads(Path("run/evaluation.json").read_text())
    rows = found["rows"]["val"]
    assert [row["line"] for row in rows] == [line for line in (1, 2, 3) for _ in range(4)]
    assert sum(row["reward"] for row in rows) / 12 == pytest.approx(found["metrics"]["val/reward"])
    assert "and each row's" in capsys.readouterr().out


def test_an_evaluation_keeps_a_rewards_own_column_called_loss(setups):
    write("def reward(reply, row): return {'score': 1, 'loss': 0.5}")
    run("grpo", *setups["grpo"], "--val.only", "--grpo.reward", "mine.py:reward")
    assert {row["logged_loss"] for row in json.loads(Path("run/evaluation.json").read_text())["rows"]["val"]} == {"0.5"}


@pytest.mark.slow
def test_grpo_stops_at_a_text_counts_what_it_samples_and_logs_the_gap(setups, capsys):
    flags = [*setups["grpo"], "--model.source", setups["dpo"][1], "--sample.max-new-tokens", 30, "--grpo.updates", 2]
    run("grpo", *flags, "--sample.stop", "a", "e", "--sample.temperature", 0.8, "--log.conversations", 99)
    replies = [row["reply"] for row in kit.lines("run/conversations.jsonl")]
    stopped = [reply for reply in replies if {"a", "e"} & set(reply)]
    assert len(stopped) > 5 and all(not {"a", "e"} & set(reply[:-10]) for reply in stopped)
    line = [line for line in kit.lines("run/metrics.jsonl") if "train/loss" in line][1]
    assert line["train/sampled_tokens"] == 16 * line["train/reply_tokens"] and line["train/truncated"] < 0.5
    assert line["train/tokens_per_second"] == pytest.approx(line["train/sampled_tokens"] / line["train/step_seconds"])
    assert line["train/logprob_gap"] < 1e-5 < kit.curve("run", "train/grad_norm")[2]
    run("grpo", *flags, "--dtype", "bfloat16", "--out", "rounded", "--max-steps", 1)
    assert 0 < kit.curve("rounded", "train/logprob_gap")[1] < 0.1


def test_grpo_shows_a_bar_at_a_terminal_while_it_samples(setups, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    eager = {"file": terminal, "delay": 0, "mininterval": 0, "miniters": 1}
    monkeypatch.setattr("puretune.rollout.playing.tqdm", lambda **options: tqdm(**options | eager))
    run("grpo", *setups["grpo"], "--max-steps", 1, "--data.val")
    shares = list(map(int, re.findall(r"sampling: +(\d+)%", terminal.getvalue())))
    assert len(set(shares)) > 3 and shares == sorted(shares) and shares[-1] == 100


def test_copies_of_a_row_in_one_step_sample_differently(flags):
    row = planning.plan(train.parse(list(map(str, flags)))).rows_at(1)[0]
    seeds = rollout.seeds(0, 1, "train", [row] * 3)
    assert len(set(map(tuple, seeds))) == 3 and seeds[0] == rollout.seeds(0, 1, "train", [row])[0]


BY_TURN = """
def again(messages, row):
    return [{"role": "user", "content": "why"}] if len(messages[-1]["content"]) % 3 else None
def lengths(completions):
    return [[len(turn["content"]) % 4 for turn in turns if turn["role"] == "assistant"] for turns in completions]
def plain(completions): return [sum(x) % 3 for x in lengths(completions)]
def zeros(completions): return [{"score": sum(x) % 3, "by_turn": [0] * len(x)} for x in lengths(completions)]
def each(completions): return [{"by_turn": x, "note": 1} for x in lengths(completions)]
def short(completions): return [{"by_turn": x[1:]} for x in lengths(completions)]
def cancelling(completions): return [{"score": -sum(x), "by_turn": x} for x in lengths(completions)]
"""


@pytest.fixture
def turns(setups):
    write(BY_TURN)
    return [*setups["grpo"], *EXACT, "--grpo.env", "mine.py:again", "--max-steps", 1, "--sample.max-new-tokens", 30]


@pytest.mark.parametrize(("loss", "scale"), [("dapo", "group"), ("gspo", "batch")])
def test_a_replys_advantage_is_that_of_the_groups_returns_from_it_on(loss, scale, turns, monkeypatch):
    episodes, play, ours, theirs = [], rollout.play, [], kit.reference("source")
    monkeypatch.setattr(rollout, "play", lambda *given: episodes.extend(play(*given)) or episodes)
    rewards = ["--grpo.reward", "mine.py:plain", "mine.py:each", "--grpo.reward-weights", 1, 0.5]
    run("grpo", *turns, *rewards, "--grpo.loss", loss, "--grpo.scale", scale, hooks=[our_gradients(ours)])
    earned = torch.zeros(16, 4)
    for i, episode in enumerate(episodes):
        for turn, message in enumerate(episode.messages[::2]):
            earned[i, turn] = len(message["content"]) % 4
    returns = (earned.sum(1, keepdim=True) % 3 + 0.5 * earned.flip(1).cumsum(1).flip(1)).view(4, 4, 4)
    deviations = returns.std(1 if scale == "group" else (0, 1), keepdim=True) + 1e-4
    advantages, total = ((returns - returns.mean(1, keepdim=True)) / deviations).view(16, 4), 0
    for i, (episode, row) in enumerate(zip(episodes, kit.lines("run/conversations.jsonl"), strict=True)):
        divisor = 16 * len(episode.sampled_ids) if loss == "gspo" else sum(len(one.sampled_ids) for one in episodes)
        for turn, (context, reply) in enumerate(episode.turns):
            logprobs = theirs(torch.tensor([context + reply.ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
            total -= advantages[i, turn] * logprobs[range(len(reply.ids)), reply.ids].sum() / divisor
        assert row["reward_by_turn"] == (earned[i, : turn + 1] / 2).tolist() and row["reward/each"] == earned[i].sum()
        assert row["advantage_by_turn"] == pytest.approx(advantages[i, : turn + 1].tolist(), abs=1e-5)
    total.backward()
    assert len({len(episode.turns) for episode in episodes}) > 2
    torch.testing.assert_close(ours[0], {name: x.grad for name, x in theirs.named_parameters()}, rtol=1e-3, atol=1e-5)


def test_turns_that_earn_nothing_change_no_bit_and_equal_totals_need_not_tie(turns):
    for name in ("plain", "zeros", "cancelling"):
        run("grpo", *turns, "--grpo.reward", f"mine.py:{name}", "--out", name)
    kit.assert_identical("plain", "zeros")
    assert kit.curve("cancelling", "train/reward") == {1: 0} and kit.curve("cancelling", "train/groups")[1] > 0
    with pytest.raises(UserError, match=r"short gave \d numbers in by_turn for prompts.jsonl:1, whose episode has \d"):
        run("grpo", *turns, "--grpo.reward", "mine.py:short")


def test_logged_episodes_are_rows_for_sft_as_they_are(unlimited, monkeypatch):
    script(monkeypatch, [call("add", a=41), "seven"])
    run("grpo", *unlimited, "--grpo.tools", "mine.py:add")
    ids = kit.make_tokenizer().encode(kit.lines("run/conversations.jsonl")[0]["text"] + "\n")
    flags = ["--model.source", "source", "--data.train", "run/conversations.jsonl", "--out", "sft"]
    [(found, trained)] = planning.plan(train.parse(flags)).rows_at(1)[0].sequences
    assert found.tolist() in (ids, ids[:-1])
    assert kit.make_tokenizer().decode(found[trained]).endswith("41}}</tool_call><|im_end|>seven<|im_end|>")

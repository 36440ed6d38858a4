"""The four recipes: losses and raw gradients against TRL's trainers, and all that they inherit from the loop."""

import importlib
import io
import json
import re
from pathlib import Path

import datasets
import kit
import peft
import pytest
import torch
import transformers
import trl
import trl.rewards
import wandb
from kit_recipes import EXTRAS, REWARDS, pairs, prompts, run
from puretune.job.padding import NO_CLASSIFIER
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import ckpt
import families
import grad
import model as model_file
import pack
from puretune import decoding, launch, options
from hooks import Request
from safeio import UserError

TIGHT = kit.CHATML.replace("<|im_end|>\\n", "<|im_end|>")  # TRL would also train the newline after a reply
EXACT = ["--data.no-shuffle", "--optim.lr", 1e-3, "--optim.schedule", "constant", "--optim.clip", 0, "--data.val"]


def our_gradients(seen):
    def hook(event):
        if event.name == "post_training_step":
            seen.append({name: gradient.clone() for name, gradient in event.grads.items()})

    return hook


def peer_options(**changes):
    usual = {"output_dir": "trl", "per_device_train_batch_size": 4, "learning_rate": 1e-3, "max_steps": 2}
    usual |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1, "report_to": "none"}
    return usual | {"save_strategy": "no", "bf16": False, "use_cpu": True, "gradient_checkpointing": False} | changes


def assert_same_as(peer, ours, metrics, updates=1):
    """Our step's gradient is that of its last update, and its loss the mean over them."""
    theirs = []

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **others):
            theirs.append({name: weight.grad.clone() for name, weight in model.named_parameters()})

    peer.add_callback(Watch())
    peer.train()
    assert len(ours) == 2 and len(theirs) == 2 * updates
    for mine, expected in zip(ours, theirs[updates - 1 :: updates], strict=True):
        scale = max(gradient.abs().max() for gradient in expected.values())
        assert scale > 1e-3
        torch.testing.assert_close(mine, expected, rtol=1e-3, atol=5e-4 * scale)
    for our_name, their_name in metrics.items():
        logged = torch.tensor([line[their_name] for line in peer.state.log_history if "loss" in line])
        expected = logged.view(2, updates).mean(1).tolist()
        assert list(kit.curve("run", f"train/{our_name}").values()) == pytest.approx(expected, rel=2e-3, abs=2e-4)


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
    run("dpo", *setups["dpo"], *EXACT, "--dpo.loss", "simpo", "--dpo.beta", 2, "--data.preview", 8)
    model, means = kit.reference(models()), []
    for row in kit.lines("run/preview.jsonl"):
        ids = torch.tensor([row["tokens"]])
        means.append(-model(ids, labels=ids.masked_fill(torch.tensor([row["trained"]]) == 0, -100)).loss.detach())
    chosen, rejected = torch.stack(means).view(4, 2).T
    expected = -torch.nn.functional.logsigmoid(2 * (chosen - rejected) - 0.5).mean()
    assert kit.curve("run")[1] == pytest.approx(float(expected), rel=1e-4)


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


def test_the_example_trains_the_last_turn_of_a_multi_turn_pair(flags):
    rows = [{"messages": row["prompt"], "chosen": "cat", "rejected": "dog"} for row in pairs(8)]
    kit.cli(*flags, "--data.train", kit.write_rows("p.jsonl", rows), "--data.val", script="examples/dpo.py")
    assert kit.curve("run")[1] == pytest.approx(0.6931, abs=1e-3) and kit.curve("run")[2] < 0.6


def test_a_reward_model_equals_trls(setups):
    flags, seen = [*setups["reward"], *EXACT, "--reward.center", 0.1, "--micro-tokens", 90], []
    run("reward", *flags, "--out", "start", "--optim.lr", 0)
    run("reward", *flags, hooks=[our_gradients(seen)])
    peer = trl.RewardTrainer(
        transformers.AutoModelForSequenceClassification.from_pretrained("start/export"),
        trl.RewardConfig(**peer_options(center_rewards_coefficient=0.1, train_sampling_strategy="sequential")),
        train_dataset=datasets.Dataset.from_list(pairs(8)),
        processing_class=transformers.AutoTokenizer.from_pretrained("start/export"),
    )
    assert_same_as(peer, seen, {"loss": "loss", "margin": "margin", "accuracy": "accuracy"})


@pytest.mark.parametrize(("family", "lora"), [("llama", 0), ("qwen2", 2), ("gpt2", 0)])
def test_a_reward_models_export_gives_our_scores_in_a_padded_batch(family, lora, setups, models):
    Path("tight.jinja").write_text(TIGHT)  # each chat then ends on the tokenizer's pad token
    flags = [*setups["reward"], "--model.source", models(family), "--data.template", "tight.jinja"]
    run("reward", *flags, "--lora.rank", lora, "--log.conversations", 3)
    shown = [row for row in kit.lines("run/conversations.jsonl") if row["split"] == "val"]
    ours = torch.tensor([row[side] for row in shown for side in ("chosen", "rejected")])
    chats = [pair["prompt"] + pair[side] for pair in pairs(3, seed=1) for side in ("chosen", "rejected")]
    batch = transformers.AutoTokenizer.from_pretrained("run/export").apply_chat_template(
        chats, padding=True, return_tensors="pt"
    )
    classifier = transformers.AutoModelForSequenceClassification
    model, report = classifier.from_pretrained("run/export", output_loading_info=True)
    assert not any(report.values()) and model.score.weight.shape == (1, 32)
    torch.testing.assert_close(model(**batch).logits[:, 0], ours, rtol=1e-4, atol=1e-4)
    if lora:
        base = classifier.from_pretrained(models(family), num_labels=1, pad_token_id=model.config.pad_token_id)
        scores = peft.PeftModel.from_pretrained(base, "run/adapter")(**batch).logits[:, 0]
        torch.testing.assert_close(scores, ours, rtol=1e-4, atol=1e-4)
    run("reward", *flags, "--model.source", "run/export", "--out", "again", "--val.at-start")
    assert kit.curve("again", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[2], rel=1e-4)


@pytest.fixture
def sampled(monkeypatch):
    """For each call of the sampler, its prompts and the ids that it drew."""
    calls, sample = [], decoding.sample

    def spy(net, params, prompts, *others):
        replies = sample(net, params, prompts, *others)
        calls.append((prompts, [reply.ids for reply in replies]))
        return replies

    monkeypatch.setattr(decoding, "sample", spy)
    return calls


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
    run("grpo", *setups["grpo"], "--data.no-shuffle", "--log.tensorboard", "--log.wandb", "project")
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


def test_another_teacher_is_another_run_and_a_named_default_metric_keeps_its_direction(setups, models):
    run("distill", *setups["distill"], hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(UserError, match="objective: was distill"):
        run("distill", *setups["distill"], "--distill.teacher", models("qwen2"))
    run("reward", *setups["reward"], "--out", "named", "--ckpt.metric", "val:accuracy", "--dryrun")
    assert "higher_is_better = true" in Path("named/config.toml").read_text()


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


@pytest.mark.parametrize(("kind", "beta"), [("forward", 0.0), ("jsd", 0.5), ("reverse", 1.0)])
def test_distillation_equals_trls_on_the_same_samples(kind, beta, setups, models, sampled):
    flags, seen = [*setups["distill"], *EXACT, "--data.train", "prompts.jsonl", "--micro-tokens", 70], []
    run("distill", *flags, "--distill.divergence", kind, hooks=[our_gradients(seen)])

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *others, **options):
            prompts, replies = sampled.pop(0)
            assert prompts == prompt_ids
            return replies

    peer = Replaying(
        kit.reference(models()),
        kit.reference(models("qwen3")),
        trl.DistillationConfig(**peer_options(beta=beta, max_completion_length=6, shuffle_dataset=False)),
        train_dataset=datasets.Dataset.from_list(prompts(8)),
        processing_class=kit.make_tokenizer(),
    )
    assert_same_as(peer, seen, {"loss": "loss"})


def test_distillation_on_the_files_replies_cuts_padding_and_holds_one_chunk(setups, tmp_path, monkeypatch, sampled):
    class Largest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[1:] == (400,) and result.shape[0] != 32:
                self.rows = max(self.rows, len(result))
            return result

    student = kit.save_model("llama", tmp_path / "student", vocab_size=400)
    teacher = kit.save_model("gpt2", tmp_path / "teacher", vocab_size=320)
    stages = model_file.stages
    monkeypatch.setattr("model.stages", lambda arch, lora, **others: stages(arch, lora, max_logits=400 * 20))
    flags = [*setups["distill"], *EXACT, "--model.source", student, "--distill.teacher", teacher, "--data.preview", 4]
    with Largest() as largest:
        run("distill", *flags, "--distill.on-policy", 0, "--max-steps", 1)
    terms = []
    for row in kit.lines("run/preview.jsonl"):
        ids, at = torch.tensor([row["tokens"]]), torch.tensor(row["trained"]).nonzero()[:, 0] - 1
        p, q = (kit.reference(model)(ids).logits[0, at, :301].log_softmax(-1) for model in (student, teacher))
        terms += torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).tolist()
    assert kit.curve("run")[1] == pytest.approx(sum(terms) / len(terms), rel=1e-4)
    assert largest.rows == 5 < len(terms) and not sampled
    run("distill", *flags, "--distill.on-policy", 0.5, "--out", "mixed", "--epochs", 4)
    drawn = [ids for _, replies in sampled for ids in replies]
    assert 10 < len(drawn) < 30 and max(map(max, drawn)) < 301


@pytest.mark.parametrize("recipe", EXTRAS)
def test_a_recipe_resumes_bit_for_bit_and_ranks_by_its_own_metric(recipe, setups):
    flags = [*setups[recipe], *EXTRAS[recipe], "--max-steps", 4, "--ckpt.every-steps", 1, "--remat"]
    run(recipe, *flags, "--dryrun")
    run(recipe, *flags, "--out", "whole")
    for step in (1, 3, 99):
        run(recipe, "--config", "run/config.toml", hooks=[kit.at(step, Request.SUSPEND)])
    kit.assert_identical("run", "whole")
    name, best = {"reward": ("accuracy", max), "grpo": ("reward", max)}.get(recipe, ("loss", min))
    scores = kit.curve("run", f"val/{name}")
    assert ckpt.read_info(Path("run/checkpoints/best"))["metrics"][f"val/{name}"] == best(scores.values())
    assert scores == kit.curve("whole", f"val/{name}")


@pytest.mark.parametrize("recipe", EXTRAS)
def test_a_recipe_is_the_same_run_on_three_sharded_ranks(recipe, setups):
    """Three ranks share four prompts, or three in validation, and a named set's one row leaves two with none."""
    source = setups[recipe][setups[recipe].index("--data.val", 6) + 1] if recipe != "distill" else "val.jsonl"
    kit.write_rows("one.jsonl", kit.lines(source)[:1])
    flags = [*setups[recipe], *EXTRAS[recipe], "--optim.lr", 1e-3, "--data.val", source, "one=one.jsonl"]
    flags += ["--log.conversations", 4, "--micro-tokens", 60, "--data.no-cache"]
    kit.cli(*flags, "--shard", script=f"recipes/{recipe}.py", ranks=3)
    run(recipe, *flags, "--out", "alone")
    for ours, alone in zip(kit.lines("run/metrics.jsonl"), kit.lines("alone/metrics.jsonl"), strict=True):
        names = [name for name in alone if name.split("/")[-1] in ("loss", "grad_norm", "reward", "margin", "kl")]
        assert [ours[name] for name in names] == pytest.approx([alone[name] for name in names], rel=2e-3, abs=1e-5)
    texts = [[row["text"] for row in kit.lines(f"{out}/conversations.jsonl")] for out in ("run", "alone")]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("recipe", "change", "cause"),
    [
        ("dpo", ["--data.train", "train.jsonl"], r"train\.py"),
        ("reward", ["--data.train", "prompts.jsonl"], r"recipes\.grpo"),
        ("reward", ["--val.generate", 1], "writes no replies"),
        ("dpo", ["--ckpt.metric", "val:reward"], "cannot appear.*val:accuracy"),
        ("grpo", ["--grpo.reward"], "--grpo.reward FILE.py:NAME"),
        ("grpo", ["--grpo.reward", "rewards.py:gone"], "no function gone"),
        ("grpo", ["--grpo.reward", "source"], r"not a reward model.*recipes\.reward"),
        ("grpo", ["--grpo.reward-weights", 1, 2], "one for each"),
        ("grpo", ["--grpo.reward", "rewards.py:lonely"], r"must take \(reply, row\)"),
        ("grpo", ["--ckpt.metric", "val:rewrd"], "cannot appear.*val:reward/length"),
        ("distill", ["--distill.teacher", "./gone"], "--distill.teacher gone: no such folder"),
        ("distill", ["--distill.teacher", "None"], "--distill.teacher"),
        ("distill", ["--distill.teacher", "scratch"], "another tokenizer"),
    ],
)
def test_bad_input_is_refused_before_training(recipe, change, cause, setups):
    with pytest.raises(UserError, match=cause):
        run(recipe, *setups[recipe], *change)
    assert not Path("run").exists()


@pytest.mark.parametrize("recipe", EXTRAS)
def test_the_demo_runs_with_its_own_defaults(recipe, models):
    teacher = ["--distill.teacher", models()] * (recipe == "distill")
    run(recipe, "--model.source", models(), *teacher, "--max-steps", 1, "--val.max-rows", 1, "--log.no-tensorboard")
    assert kit.weights(f"runs/{recipe}")
    Path("a.toml").write_text("[optim]\nclip = 2\n[data]\ntrain = 'my.jsonl'")
    config = options.parse(importlib.import_module(f"recipes.{recipe}").Config, ["--config", "a.toml"])
    assert config.optim.lr < options.Config().optim.lr and options.run_folder(config) == Path(f"runs/my-{recipe}")


FORWARD_OPTIONS = [
    [],
    ["--lora.rank", 2],
    ["--lora.rank", 2, "--model.quantize", "nf4"],
    ["--lora.rank", 2, "--model.quantize", "nf4", "--lora.also-train", "*mlp*"],
    ["--model.freeze", "*norm*"],
    ["--model.add-tokens", "zebra"],
    ["--micro-tokens", 40],
    ["--remat"],
    ["--dtype", "float32"],
    ["--batch-size", 3],
]


def test_a_reference_from_the_cache_has_the_bits_of_a_new_one_whatever_ran_before(setups):
    base = kit.save_model("llama", Path("base").resolve(), hidden_size=64, intermediate_size=64)
    flags = [*setups["dpo"], "--model.source", base, "--dtype", "bfloat16", "--max-steps", 1]
    for i, more in enumerate(FORWARD_OPTIONS):
        run("dpo", *flags, *more, "--out", f"warm{i}")
        run("dpo", *flags, *more, "--out", f"cold{i}", "--data.no-cache")
        for name in ("train/loss", "train/margin", "val/margin"):
            assert kit.curve(f"warm{i}", name) == kit.curve(f"cold{i}", name), more
        assert kit.curve(f"warm{i}", "train/margin")[1] == 0, more


def test_grpo_without_training_writes_every_samples_figures(setups, capsys):
    run("grpo", *setups["grpo"], "--val.only", "--log.conversations", 2)
    found = json.loads(Path("run/evaluation.json").read_text())
    rows = found["rows"]["val"]
    assert [row["line"] for row in rows] == [line for line in (1, 2, 3) for _ in range(4)]
    assert sum(row["reward"] for row in rows) / 12 == pytest.approx(found["metrics"]["val/reward"])
    assert "and each row's" in capsys.readouterr().out


def test_a_reward_model_that_transformers_cannot_load_is_warned_of(setups, models, capsys):
    theirs = transformers.models.auto.modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    assert set(families.model_types()) - theirs.keys() == NO_CLASSIFIER
    for family, is_warned_of in {"llama": False, "granite": True}.items():
        run("reward", *setups["reward"], "--model.source", models(family), "--dryrun", "--out", family)
        assert ("will not load in AutoModelForSequenceClassification" in capsys.readouterr().err) == is_warned_of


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

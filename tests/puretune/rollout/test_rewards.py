"""A reward gets what its own trainer would give it; and whatever it does, no step is lost and nothing is silent."""

import json
import math
import shutil
import sys
from pathlib import Path

import datasets
import kit
import pytest
import torch
import transformers
import trl
from kit_data import turns
from kit_recipes import prompts, run

import ckpt
from puretune import decoding, launch
from safeio import RunError, UserError

IN_ORDER = ["--data.no-shuffle", "--data.val"]


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path_factory):
    """As in a process of its own, where no earlier test's file has taken a name."""
    temporary = str(tmp_path_factory.getbasetemp())
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if temporary not in folder])
    monkeypatch.setattr("puretune.launch.functions._folders", [kit.ROOT])
    for name, module in list(sys.modules.items()):
        if temporary in (vars(module).get("__file__") or "") if hasattr(module, "__dict__") else False:
            monkeypatch.delitem(sys.modules, name)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return f"{name}:reward"


def saying(monkeypatch, *texts):
    """The sampler gives these replies in turn. Returns, for each of its calls, the prompts and the replies' ids."""
    tokenizer, calls = kit.make_tokenizer(), []

    def sample(net, params, contexts, *others):
        replies = [[*tokenizer.encode(texts[i % len(texts)]), 2] for i in range(len(contexts))]
        calls.append((contexts, replies))
        return [decoding.Reply(ids, [0.0] * len(ids), True) for ids in replies]

    monkeypatch.setattr(decoding, "sample", sample)
    return calls


# What a reward is given

SPY = """
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward
repeats, overlong, calls = get_repetition_penalty_reward(2), get_soft_overlong_punishment(20, 15), []

def spy(**given):
    state = given.pop("trainer_state")
    names = ["prompts", "completions", "completion_ids", "n", "input"]
    calls.append([state.global_step, state.max_steps, *(given[name] for name in names)])
    return [0.0] * len(given["prompts"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("form", ["messages", "text"])
def test_trls_rewards_get_what_its_trainer_gives_them(form, setups, monkeypatch):
    rows = [row | {"input": "a test"} for row in prompts(4)]
    if form == "text":
        rendered = kit.make_tokenizer().apply_chat_template
        rows = [row | {"prompt": rendered(row["prompt"], add_generation_prompt=True, tokenize=False)} for row in rows]
    write("spy.py", SPY)
    sampled = saying(monkeypatch, "<think>a</think>b", "<|im_start|>cat cat cat cat", "<s><think></think>", "dog")
    names = ["spy", "repeats", "overlong", *["think_format_reward"] * (form == "messages")]
    addresses = [f"spy.py:{name}" for name in names[:3]] + [f"trl.rewards:{name}" for name in names[3:]]
    data = ["--data.train", kit.write_rows("rows.jsonl", rows), *IN_ORDER]
    run("grpo", *setups["grpo"], *data, "--grpo.reward", *addresses)

    def rollout(prompts, trainer):
        return {"prompt_ids": sampled[0][0], "completion_ids": sampled[0][1], "logprobs": None}

    settings = {"per_device_train_batch_size": 16, "num_generations": 4, "max_steps": 1, "shuffle_dataset": False}
    settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    peer = trl.GRPOTrainer(
        "source",
        [launch.load_function(address, "test") for address in addresses],
        trl.GRPOConfig("trl", **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=kit.make_tokenizer(),
        rollout_func=rollout,
    )
    peer.train()
    ours, theirs = sys.modules["spy"].calls
    assert ours == theirs
    for name, their_name in zip(names[1:], peer.reward_func_names[1:], strict=True):
        expected = peer.state.log_history[0][f"rewards/{their_name}/mean"]
        assert kit.curve("run", f"train/reward/{name}")[1] == pytest.approx(expected) != 0


PASSING = "def passing(f):\n    def inner(*args, **kwargs):\n        return f(*args, **kwargs)\n    return inner\n"
HOLDING = (
    "class Holding:\n    def __init__(self, f): self.f = f\n    def __call__(self, *a, **k): return self.f(*a, **k)\n"
)
FORMS = {
    "verl": "def reward(solution_str, ground_truth): return solution_str == ground_truth",
    "verl in another order": "def reward(ground_truth, solution_str, strict=True): return solution_str == ground_truth",
    "verl with its own first name": "def reward(predict_str, ground_truth): return predict_str == ground_truth",
    "verl in full": "def reward(data_source, solution_str, ground_truth, extra_info=None):\n"
    "    return {'score': (data_source, solution_str, extra_info['index']) == ('pets', ground_truth, 7)}",
    "verl for a batch": "def reward(data_sources, solution_strs, ground_truths, extra_infos):\n"
    "    return [a == b for a, b in zip(solution_strs, ground_truths)]",
    "verl wrapped": PASSING + "@passing\ndef reward(solution_str, ground_truth): return solution_str == ground_truth",
    "ours": "def reward(reply, row): return reply == '<s>cat' and row['data_source'] == 'pets'",
    "ours by other names": "def reward(a, b): return a == '<s>cat' and b['data_source'] == 'pets'",
    "ours by one of verl's": "def reward(solution_str, row): return 'cat' in solution_str and 'prompt' in row",
    "ours async": "async def reward(reply, row): return reply == '<s>cat'",
    "ours wrapped": PASSING + "@passing\ndef reward(reply, row): return reply == '<s>cat'",
    "ours by position": "def reward(*args): return args[0] == '<s>cat'",
    "ours with the rest open": "def reward(reply, *args, **kwargs): return reply == '<s>cat'",
    "ours held": HOLDING + "@Holding\ndef reward(reply, row): return reply == '<s>cat'",
    "trl wrapped": PASSING + "@passing\n@passing\ndef reward(completions): return [len(one) for one in completions]",
    "trl held": HOLDING + "@Holding\ndef reward(completions, **kwargs): return [len(one) for one in completions]",
    "trl by kwargs": "def reward(**kwargs): return [one[0]['content'] == 'cat' for one in kwargs['completions']]",
    "trl by both": "def reward(*args, **kwargs): return [one[0]['content'] == 'cat' for one in kwargs['completions']]",
    "trl by both, with a helper": "def same(answer, ground_truth): return answer == ground_truth\n"
    "def reward(*args, **kwargs): return [same(one[0]['content'], 'cat') for one in kwargs['completions']]",
    "trl by its prompts": "def reward(prompts, *args, **kwargs): return [1 for _ in kwargs['completions']]",
    "trl in a spawned process": "import multiprocessing\ndef one(x): return 1\ndef reward(completions):\n"
    "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
    "        return pool.map_async(one, completions).get(60)",
}
VERL_ROW = {"data_source": "pets", "prompt": turns("why"), "reward_model": {"ground_truth": "cat"}}
VERL_ROW |= {"extra_info": {"index": 7}}


@pytest.fixture
def one_step(setups, monkeypatch):
    saying(monkeypatch, "<s>cat")

    def step(*rewards, row=VERL_ROW, more=()):
        rows = ["--data.train", kit.write_rows("rows.jsonl", [row]), "--data.val"]
        run("grpo", *setups["grpo"], *rows, "--grpo.reward", *rewards, *more)
        return kit.curve("run", "train/reward").get(1)

    return step


@pytest.mark.parametrize("form", FORMS)
def test_a_reward_is_called_as_its_parameters_say(form, one_step):
    assert one_step(write("given.py", FORMS[form])) == 1


@pytest.mark.parametrize(("body", "error"), [("args[0] == '<s>cat'", IndexError), ("same(*args, **kwargs)", TypeError)])
def test_a_reward_that_names_no_parameter_and_fails_is_told_how_to_name_them(body, error, one_step):
    helper = "def same(solution_str, ground_truth): return solution_str == ground_truth\n"
    with pytest.raises(error, match=r"given.py:reward \(which should name its parameters: \(reply, row\)"):
        one_step(write("given.py", f"{helper}def reward(*args, **kwargs): return {body}"))


def test_what_verls_reward_gives_beside_its_score_is_logged_and_a_missing_truth_is_an_error(one_step):
    address = write("given.py", "def reward(solution_str, ground_truth): return {'score': 2, 'acc': True, 'pred': 'x'}")
    with pytest.raises(UserError, match="takes 'ground_truth', and the rows have no such column"):
        one_step(address, row={"prompt": "why", "answer": "cat"}, more=["--out", "other"])
    assert one_step(address) == 2 and kit.curve("run", "train/acc") == {1: 1}
    assert kit.lines("run/conversations.jsonl")[0]["pred"] == "x"


def test_only_the_models_words_are_a_text_completion(one_step):
    address = write(
        "given.py",
        "def reward(completions): return [text == 'catcat' for text in completions]\n"
        "def env(messages, row): return [{'role': 'user', 'content': 'dog'}]",
    )
    assert one_step(address, row={"prompt": "why"}, more=["--grpo.env", "given.py:env", "--grpo.max-turns", 2]) == 1


# How its file is imported


@pytest.mark.parametrize("address", ["deep/pkg/sub/given.py:reward", "pkg.sub.given:reward"])
def test_a_reward_in_a_package_imports_relatively(address, monkeypatch):
    for name, text in {"__init__": "", "sub/__init__": "", "text": "ONE = 1"}.items():
        write(f"deep/pkg/{name}.py", text)
    write("deep/pkg/sub/given.py", "from ..text import ONE\nimport pkg.text\ndef reward(): return ONE")
    monkeypatch.chdir("." if ".py:" in address else "deep")
    assert launch.load_function(address, "--flag")() == 1


def test_a_file_that_needs_nothing_of_its_package_does_not_run_it():
    write("heavy/__init__.py", "import not_installed")
    assert launch.load_function(write("heavy/given.py", "def reward(): return 1"), "--flag")() == 1


def test_files_of_one_name_stay_apart_and_ours_stay_ours():
    names = ["a/given.py", "b/given.py", "c/data.py", "d/json.py"]
    addresses = [write(name, f"import ckpt\ndef reward(): return {name!r}, ckpt") for name in names]
    assert [launch.load_function(address, "--flag")() for address in addresses] == [(name, ckpt) for name in names]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("from data import ANSWERS", r"given.py imports data, which would be .*data.py, and not its neighbour"),
        ("def reward(): import helper", r"helper.py imports model, which would be .* rename the neighbour"),
        ("import evaluate\nevaluate.load('rouge')", "To get Hugging Face's, write: sys.modules.pop"),
        ("import sys\nsys.exit(0)", "exits when it is imported"),
        ("\ndef reward(:", r"given.py:2: "),
    ],
)
def test_an_import_that_would_go_wrong_is_named(text, cause):
    for name, neighbour in {"data": "ANSWERS = 1", "model": "", "helper": "import model"}.items():
        write(f"mine/{name}.py", neighbour)
    with pytest.raises(UserError, match=cause):
        launch.load_function(write("mine/given.py", text), "--flag")


# Whatever it does

AT_STEP_2 = "import asyncio, os, sys\ncalls = []\n{}def reward(reply, row):\n    calls.append(1)\n"
AT_STEP_2 += "    if row['n'] == 6:\n        {}\n    return len(reply)\n"


@pytest.mark.parametrize("kind", ["", "async "])
@pytest.mark.parametrize(
    ("deed", "error", "cause"),
    [
        ("sys.exit()", RunError, "given.py:reward failed on prompts.jsonl:7: it raised SystemExit"),
        ("raise asyncio.CancelledError", RunError, "failed on prompts.jsonl:7: it raised CancelledError"),
        ("os.chdir('source'); 1 / 0", ZeroDivisionError, "failed on prompts.jsonl:7"),
        ("return 10**5000", UserError, "gave a huge number for prompts.jsonl:7"),
        ("return 1e300", UserError, "gave 1e\\+300 for prompts.jsonl:7"),
    ],
)
def test_whatever_a_reward_does_the_step_before_is_saved_and_no_call_is_repeated(kind, deed, error, cause, setups):
    address = write("given.py", AT_STEP_2.format(kind, deed))
    with pytest.raises(error, match=cause):
        run("grpo", *setups["grpo"], *IN_ORDER, "--grpo.reward", address)
    assert list(ckpt.find(Path("run/checkpoints"))) == [1] and len(sys.modules["given"].calls) <= 32
    if not kind and error is not UserError:
        assert len(sys.modules["given"].calls) == 25


@pytest.mark.slow
@pytest.mark.parametrize(("deed", "ranks"), [("sys.exit(0)", 1), ("sys.exit(0)", 2), ("raise OSError('\\x1b[2J')", 1)])
def test_the_command_then_ends_with_status_1_and_text_stays_text(deed, ranks, setups):
    flags = [*setups["grpo"], *IN_ORDER, "--grpo.reward", write("given.py", AT_STEP_2.format("", deed))]
    done = kit.cli(*flags, script="recipes/grpo.py", status=1, ranks=ranks, env={"PYTHONPATH": str(kit.ROOT)})
    assert "given.py:reward failed on prompts.jsonl:7" in done.stderr and "\x1b" not in done.stderr
    assert list(ckpt.find(Path("run/checkpoints"))) == [1]


@pytest.mark.parametrize(
    ("deed", "error", "cause"),
    [
        ("raise SystemExit", RunError, "--grpo.env failed on rows.jsonl:1: it raised SystemExit"),
        ("return [{'role': 'user', 'content': 10**5000}]", UserError, "cannot be written as text"),
    ],
)
def test_so_with_an_environment(deed, error, cause, one_step):
    address = write("given.py", f"def reward(reply, row): return 1\ndef env(messages, row): {deed}")
    with pytest.raises(error, match=cause):
        one_step(address, more=["--grpo.env", "given.py:env"])


LOGGING = """
def reward(completions, log_metric, log_extra):
    log_metric("accuracy", 0.25), log_metric("loss", 77), log_metric("lr", 5)
    log_extra("reply", ["\\ud83d"] * len(completions)), log_extra("big", [10**5000] * len(completions))
    return [1] * len(completions)
"""


def test_what_a_reward_logs_is_kept_beside_ours(one_step, flags):
    one_step(write("given.py", LOGGING), more=["--log.tensorboard"])
    line, row = kit.lines("run/metrics.jsonl")[0], kit.lines("run/conversations.jsonl")[0]
    assert [line[f"train/{name}"] for name in ("accuracy", "logged_accuracy", "logged_loss")] == [1, 0.25, 77]
    assert line["train/loss"] == 0 and line["train/lr"] < 1
    assert (row["reply"], row["logged_reply"], row["big"]) == ("<s>cat", "\\ud83d", "a huge number")

    kit.run(*flags, "--out", "sft", "--val.generate", 1, "--val.reward", "given.py:reward")
    scores = [kit.curve("sft", f"val/{name}")[3] for name in ("loss", "logged_loss", "accuracy")]
    assert scores[0] < 10 and scores[1:] == [77, 0.25]


def test_a_judge_that_dies_is_warned_of_at_any_step(setups, capsys):
    dying = "def reward(completions, trainer_state):\n"
    dying += "    return [None if trainer_state.global_step > 3 else i for i in range(len(completions))]"
    flags = [*setups["grpo"], *IN_ORDER, "--max-steps", 6, "--grpo.reward", write("given.py", dying)]
    run("grpo", *flags)
    assert capsys.readouterr().err.count("at step 5, reward/reward is None") == 1
    run("grpo", *flags, "rewards.py:length", "--out", "two")
    assert capsys.readouterr().err.count("at step 5, reward/reward is None for every sample") == 1


def with_context(source, folder, tokens):
    config = Path(shutil.copytree(source, folder), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": tokens}))


def test_a_reward_model_with_a_short_context_scores_the_end_and_says_so(setups, capsys):
    run("reward", *setups["reward"], "--out", "long")
    with_context("long/export", "judge", 12)
    run("grpo", *setups["grpo"], *IN_ORDER, "--grpo.reward", "judge")
    assert capsys.readouterr().err.count("longer than the context of the reward model judge, 12 tokens") == 1
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("judge")
    for row in kit.lines("run/conversations.jsonl")[:4]:
        chat = [*prompts(1)[0]["prompt"], {"role": "assistant", "content": row["reply"]}]
        ids = kit.make_tokenizer().apply_chat_template(chat, return_dict=False)[-12:]
        assert row["reward"] == pytest.approx(judge(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_a_teacher_with_a_short_context_is_named(setups, models, capsys):
    rows = kit.write_rows("rows.jsonl", [turns("why " * 9, "cat")])
    flags = [*setups["distill"], "--data.train", rows, "--data.val", "--distill.on-policy", 0]
    length = len(kit.make_tokenizer().apply_chat_template(turns("why " * 9, "cat"), return_dict=False)) - 1
    for name, positions in {"enough": length, "short": length - 3}.items():
        kit.save_model("gpt2", Path(name), max_position_embeddings=positions)
    run("distill", *flags, "--distill.teacher", "enough", "--out", "fits")
    with pytest.raises(UserError, match=r"rows.jsonl:1 is longer than the teacher's context .* --data.max-len"):
        run("distill", *flags, "--distill.teacher", "short")
    with_context(models(), "rotary", 8)
    with pytest.raises(UserError, match="teacher's context of 8 tokens"):
        run("distill", *flags, "--distill.teacher", "rotary", "--dryrun")
    run("distill", *flags, "--distill.teacher", "rotary", "--out", "warned", "--data.max-len", 99)
    assert "teacher's context of 8 tokens" in capsys.readouterr().err and math.isfinite(kit.curve("warned")[1])

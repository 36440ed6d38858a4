"""puretune from Python: rows and functions in the place of paths and addresses, and a process that lives on."""

import asyncio
import datetime
import json
import signal
import threading
import urllib.request
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path

import datasets
import kit
import numpy as np
import pytest
import torch
from kit_recipes import prompts
from PIL import Image

import ckpt
import sample
import train
from puretune import files, launch, options, rollout
from data import DataConfig
from hooks import Request
from puretune.decoding import SampleConfig
from recipes import distill, dpo, grpo, reward
from safeio import Address, UserError, typed


def parsed(cls, *flags):
    return options.parse(cls, list(map(str, flags)))


def with_rows(config, **sets):
    return replace(config, data=replace(config.data, **sets))


def records(rows):
    return [record for _, record in files.read(files.find(DataConfig(rows).train)[0], bool)]


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_rows_give_the_bits_of_their_file_and_are_cached_and_resumed(form, flags):
    kit.run(*flags, "--out", "file")
    config = parsed(train.Config, *flags)
    for step, is_cached in [(1, False), (3, True)]:
        rows = {name: form(kit.lines(f"{name}.jsonl")) for name in ("train", "val")}
        assert train.train(with_rows(config, **rows), kit.at(1, Request.SUSPEND)).step == step
        assert json.loads(Path("run/data.json").read_text())["train"]["cached"] == is_cached
    kit.assert_identical("run", "file")
    assert kit.curve("run", "val/loss") == kit.curve("file", "val/loss")

    assert '"<python>:rows (10 rows)"' in Path("run/config.toml").read_text()
    with pytest.raises(UserError, match=r"cannot rebuild <python>:val_rows \(5 rows\).* give --data.val"):
        kit.run("--config", "run/config.toml")
    assert kit.run("--config", "run/config.toml", "--data.train", "train.jsonl", "--data.val", "val.jsonl").step == 3
    with pytest.raises(UserError, match="holds a different run"):
        train.train(with_rows(config, train=form(kit.chat_rows(10, seed=7))))


def test_a_tuple_is_a_mixture_and_a_bad_row_is_named(flags):
    config, rows = parsed(train.Config, *flags), kit.chat_rows(4)
    train.train(with_rows(config, train=(rows[:2], Path("train.jsonl"), rows[2:]), repeats=[2, 1, 1]))
    assert list(json.loads(Path("run/data.json").read_text())["train"]["sources"]) == ["rows_1", "train", "rows_3"]
    with pytest.raises(UserError, match=r"<python>:rows \(5 rows\):5: .* of the type set"):
        train.train(with_rows(config, train=[*rows, {"prompt": "a", "completion": {"b"}}]))


def test_pythons_values_are_read_as_a_file_would_have_them():
    day, picture = datetime.date(2001, 2, 3), Image.new("RGB", (3, 2), "red")
    [row] = records([{"a": (np.int64(1), np.arange(2)), "b": torch.ones(1), 3: day, "c": None, "image": picture}])
    Path("a.png").write_bytes(row.pop("image"))
    assert repr(row) == repr({"a": [1, [0, 1]], "b": [1.0], "3": day, "c": None})
    assert Image.open("a.png").tobytes() == picture.tobytes()
    assert records([{"image": picture.convert("CMYK")}]) == records([{"image": picture}])

    rows = [{"tool": {"a": 1}, "n": 0}, {"tool": {"b": "x"}, "n": 1}, {"tool": {"a": 2}, "n": 2}]
    dataset = datasets.Dataset.from_list(rows)
    assert records(dataset.select([2, 1]).with_format("torch")) == [rows[2], rows[1]]
    with pytest.raises(UserError, match="has a transform"):
        records(dataset.with_transform(dict))


def test_sample_takes_rows_and_one_picture(models):
    sample.run(str(models()), prompts=[{"prompt": "a"}, {"prompt": "b"}], out="answers.jsonl", max_new_tokens=1)
    assert [answer["prompt"] for answer in kit.lines("answers.jsonl")] == ["a", "b"]
    with pytest.raises(UserError, match="--image does not go with --prompts"):
        sample.run(str(models()), prompts=[{"prompt": "a"}], image=Path("own.png"))
    with pytest.raises(UserError, match="image should be"):
        sample.run(str(models()), "a", image=3)


def test_a_stream_of_rows_and_another_commands_config_are_refused():
    with pytest.raises(UserError, match=r"data\.train should be a path, a list"):
        DataConfig(train=datasets.Dataset.from_list([{"text": "a"}]).to_iterable_dataset())
    with pytest.raises(UserError, match=r"pass it to recipes\.grpo\.run"):
        train.train(grpo.Config())
    for recipe in (distill, dpo, grpo, reward):
        with pytest.raises(UserError, match=f"use {recipe.__name__}.Config"):
            recipe.run(train.Config())


def test_one_path_or_function_is_one():
    assert DataConfig(train="/data/x.jsonl", val=Path("y")) == DataConfig(train=("/data/x.jsonl",), val=["y"])
    assert grpo.GrpoConfig(reward="a.py:f", tools=len, clip=[0, 1]).tools[0].value is len
    assert len(options.ValConfig(reward=[lambda reply, row: 0, lambda reply, row: 1]).reward) == 2
    assert SampleConfig(stop="\n\n").stop == ("\n\n",) and train.Config(out=Path("a")).out == "a"
    assert list(rollout.load_rewards(lambda reply, row: 1, "mine")) == ["<lambda>"]
    assert grpo.Config(sample=SampleConfig(7)).reply_tokens == 7


def test_a_sweep_over_numpys_numbers_gives_plain_options():
    config = train.Config(seed=np.arange(3)[2], remat=np.bool_(True), memory_gb=np.float32(8))
    assert (config.seed, config.remat, config.memory_gb) == (2, True, 8) and type(config.seed) is int


def test_determinism_ends_with_its_run(flags):
    kit.run(*flags, "--deterministic", "--max-steps", 1)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("cls", [dpo.Config, reward.Config, grpo.Config, distill.Config])
def test_any_value_of_the_wrong_type_names_its_option(cls):
    groups = {f"{one.name}.": one.default for one in fields(cls) if is_dataclass(one.default)}
    for prefix, group in {"": cls(), **groups}.items():
        for option in fields(group):
            for wrong in (object(), [object()], np.ones(2), datasets.DatasetDict(a=1)):
                if option.name in ("custom", "template_vars") and isinstance(wrong, dict):
                    continue
                with pytest.raises(UserError, match=f"^{prefix}{option.name} should be"):
                    replace(group, **{option.name: wrong})


def test_a_custom_value_that_no_config_can_hold_is_named(flags):
    with pytest.raises(UserError, match=r"^custom\.mine should be"):
        train.train(replace(parsed(train.Config, *flags), custom={"mine": [None, len]}))


def test_a_class_of_torch_optim_is_told_our_form(flags):
    with pytest.raises(UserError, match=r"optim.Optimizer.*update\(grads, state, params, lr\)"):
        kit.run(*flags, optimizer=torch.optim.SGD)


def test_functions_give_the_bits_of_their_addresses_and_rank_as_those_do(setups, capsys):
    flags = [*setups["grpo"], "--grpo.env", "rewards.py:again", "--grpo.max-turns", 2, "--ckpt.every-steps", 1]
    grpo.run(parsed(grpo.Config, *flags, "--out", "file"))
    own, config = {}, parsed(grpo.Config, *flags)

    def with_functions(code, **options):
        exec(code, own)  # as a notebook's cell does
        scoring = replace(config.grpo, reward=own["length"], env=own["again"])
        return with_rows(replace(config, grpo=scoring, **options), train=prompts(8))

    code = Path("rewards.py").read_text()
    grpo.run(with_functions(code, hooks=kit.at(1, Request.SUSPEND)))
    grpo.run(with_functions(f"# A comment\n{code}"))
    kit.assert_identical("run", "file")
    assert kit.curve("run", "val/reward/length") == kit.curve("file", "val/reward/length") != {}
    assert "scoring has changed" not in capsys.readouterr().out
    with pytest.raises(UserError, match=r"cannot rebuild <python>:again.* give --grpo.env"):
        grpo.run(parsed(grpo.Config, "--config", "run/config.toml"))
    grpo.run(with_functions(code.replace("% 5", "% 4"), epochs=2))
    assert "The scoring has changed: --grpo.reward" in capsys.readouterr().out


def test_tools_a_class_and_an_agent_are_passed_as_they_are(setups):
    def add(a: int):
        """Add.

        Args:
            a: A number.
        """

    class Game:
        def reset(self, **row): ...

    environment = rollout.load_environment({"game": Game}, add)
    assert environment.kinds["game"].cls is Game and environment.functions == {"add": add}

    def agent(row, base_url, api_key):
        body = json.dumps({"model": "any", "messages": row["prompt"]}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as answer:
            return len(json.load(answer)["choices"][0]["message"]["content"] or "")

    config, threads = parsed(grpo.Config, *setups["grpo"], "--data.val", "--max-steps", 1), set(threading.enumerate())
    assert grpo.run(replace(config, grpo=grpo.GrpoConfig(agent=agent, group_size=2))).step == 1
    assert 'agent = "<python>:agent"' in Path("run/config.toml").read_text() and set(threading.enumerate()) == threads


CELL = """
LIMIT, notes, calls = 3, [], 0
def helper(x): return x in {"a", "b"} or helper(x[1:])
def scaled(by): return lambda reply, row, shift=0: notes.append(reply) or by * max(helper(x) for x in reply) < LIMIT
class Game:
    size = 5
    def reset(self, **row): return super().reset() * 7
    @staticmethod
    def get_reward():
        global calls
        calls += 1
        return 8
passed = {"a": partial(scaled(2), shift=1), "b": Game}
"""


def test_a_passed_functions_content_is_its_code_its_helpers_and_its_constants():
    def content(code):
        exec(code, own := {"partial": partial, "__name__": "cell"})
        return launch.code_at(typed(own["passed"], Address, "test"), "test")

    assert content(CELL) == content(f"unused = 1\n\n{CELL}\nnotes.append(Game.get_reward())")
    edits = [("= 3", "= 4"), ('"b"}', '"c"}'), ("max", "min"), ("(2)", "(3)"), ("t=1", "t=2"), ("=0", "=9")]
    for old, new in [*edits, ("= 5", "= 6"), ("* 7", "+ 7"), ("8", "9")]:
        assert content(CELL.replace(old, new)) != content(CELL), old


def test_in_an_event_loop_twice_and_after_an_interrupt_the_process_is_as_it_was(setups):
    acts = [partial(signal.raise_signal, signal.SIGINT), lambda: 1 / 0]

    async def length(reply, row):
        await asyncio.sleep(0)
        return len(reply)

    def process():
        wakeup = signal.set_wakeup_fd(-1)
        signal.set_wakeup_fd(wakeup)
        return set(threading.enumerate()), wakeup, [signal.getsignal(number) for number in signal.Signals]

    async def notebook():
        before, config = process(), parsed(grpo.Config, *setups["grpo"], "--max-steps", 3)
        config = replace(config, grpo=replace(config.grpo, reward=length, timeout=60))
        assert grpo.run(config, kit.at(1, acts[0])).step == 1 and process() == before
        with pytest.raises(ZeroDivisionError) as kept:
            grpo.run(config, kit.at(2, acts[1]))
        assert kept.tb and process() == before
        first, again = grpo.run(config), grpo.run(config)
        torch.testing.assert_close(tuple(again[:3]), tuple(first[:3]), rtol=0, atol=0)
        grpo.run(replace(config, out="straight"))
        assert process() == before and again.step == max(ckpt.find(Path("run/checkpoints"))) == 3

    asyncio.run(notebook())
    kit.assert_identical("run", "straight")

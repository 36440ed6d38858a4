"""The examples that are written with documented names alone."""

import ast
import json
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import datasets
import kit
import kit_fork
import pytest
import torch
import trl
from kit_peers import EXACT, TIGHT, assert_same_as, our_gradients, peer_options
from kit_recipes import prompts

import ckpt
import hooks
import train
from puretune import launch, options, rollout
from pack import Row
from safeio import UserError


def example(name):
    function = launch.load_function(f"{kit.ROOT}/examples/{name}:{'main' if name == 'minimal.py' else 'run'}", "test")
    return function.__globals__


@pytest.mark.parametrize("name", ["minimal.py", "kto.py", "ppo.py", "self_distill.py", "greso.py"])
def test_an_example_uses_documented_names_alone(name):
    manual = "".join((kit.ROOT / f"docs/{page}.md").read_text() for page in ("hacking", "toolkit"))
    code = (kit.ROOT / "examples" / name).read_text()  # the manual leaves `puretune.` out of most names
    nodes = list(ast.walk(ast.parse(code.replace("from puretune import", "import").replace("from puretune.", "from "))))
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    used = {f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    used |= {
        ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in modules
    }
    homes = {path.stem for folder in (kit.ROOT, kit.ROOT / "puretune") for path in folder.iterdir()}
    ours = {name for name in used if name.partition(".")[0] in homes}
    assert (
        len(ours) >= 9
        and {name for name in ours if not re.search(rf"[` ](puretune\.)?{re.escape(name)}\b", manual)} == set()
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_text", "dynamic"])
def test_the_minimal_loop_has_the_losses_and_the_model_of_train_py(family, flags, models, capsys):
    text = (kit.ROOT / "examples/minimal.py").read_text()
    assert len(text.splitlines()) <= 80 and not re.search(r"\b[Jj]ob\b|import train", text)
    example("minimal.py")["main"]("train.jsonl", Path("minimal/export"), str(models(family)), 2, 4, 1e-2)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    kit.run(*flags, "--model.source", models(family), "--epochs", 2, "--data.val")
    assert losses == pytest.approx(list(kit.curve("run").values()), abs=2e-6) and len(losses) == 6
    ours, theirs = (kit.reference(f"{out}/export").state_dict() for out in ("minimal", "run"))
    torch.testing.assert_close(ours, theirs)


def labelled(count):
    rows = kit.chat_rows(count)
    return [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": i % 3 > 0}
        for i, row in enumerate(rows)
    ]


def test_kto_equals_trls(flags, models, monkeypatch):
    Path("tight.jinja").write_text(TIGHT)
    rows, seen = [labelled(1)[0] | {"label": True}, *labelled(4)[1:]] * 2, []
    flags += [*EXACT, "--data.template", "tight.jinja", "--data.train", kit.write_rows("labels.jsonl", rows)]
    monkeypatch.setattr(train, "train", partial(train.train, hooks=[our_gradients(seen)]))
    example("kto.py")["run"](train.parse([*map(str, flags), "--micro-tokens", "70", "--", "custom.beta=0.2"]))
    assert kit.curve("run", "train/kl")[2] > 0  # so the baseline is tested
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda self, **options: self)
    peer = trl.KTOTrainer(
        kit.reference(models()),
        kit.reference(models()),
        trl.KTOConfig(**peer_options(beta=0.2)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=kit.make_tokenizer(template=TIGHT),
    )
    assert_same_as(peer, seen, {"loss": "loss", "kl": "kl"})


def test_kto_names_a_row_without_a_label(flags):
    with pytest.raises(UserError, match=r"train.jsonl:1: the row's `label` should be true or false"):
        example("kto.py")["run"](train.parse(list(map(str, flags))))


def ppo_flags(setups):
    grpo = setups["grpo"]
    return [*grpo[: grpo.index("--grpo.group-size")], "--reward", "rewards.py:length", "--sample.temperature", 0.8]


def test_ppo_equals_its_formula_on_transformers(setups, monkeypatch):
    """Two steps of two updates, so the value, the reference and the ratios all come to matter."""
    ppo, seen, steps, play = example("ppo.py"), [], [], rollout.play
    monkeypatch.setattr(train, "train", partial(train.train, hooks=[our_gradients(seen)]))
    monkeypatch.setattr(rollout, "play", lambda *given: steps.append(play(*given)) or steps[-1])
    config = options.parse(
        ppo["Config"], list(map(str, [*ppo_flags(setups), *EXACT, "--micro-tokens", 70, "--clip", 0.05]))
    )
    ppo["run"](config)

    model, start, head = kit.reference("source"), kit.reference("source"), torch.zeros(32, requires_grad=True)
    optimizer = torch.optim.AdamW([*model.parameters(), head], lr=1e-3, weight_decay=0)
    reward = launch.load_function("rewards.py:length", "test")

    def outputs(model, episode):
        (context, reply), ids = episode.turns[0], torch.tensor(episode.sampled_ids)
        made = model(torch.tensor([context + reply.ids]), output_hidden_states=True)
        at = slice(len(context) - 1, -1)
        return (made.logits[0, at] / 0.8).log_softmax(-1)[range(len(ids)), ids], made.hidden_states[-1][0, at] @ head

    for number, episodes in enumerate(steps):
        olds, advantages, returns = [], [], []
        for episode in episodes:
            with torch.no_grad():
                (logprobs, values), reference = outputs(model, episode), outputs(start, episode)[0]
            rewards = -0.05 * (logprobs - reference)
            rewards[-1] += reward(episode.last_reply, json.loads(episode.row.record))
            deltas = rewards + torch.nn.functional.pad(values[1:], (0, 1)) - values
            own = torch.stack([(deltas[t:] * 0.95 ** torch.arange(len(deltas) - t)).sum() for t in range(len(deltas))])
            olds.append(logprobs), advantages.append(own), returns.append(own + values)
        old, advantage, target = map(torch.cat, (olds, advantages, returns))
        advantage, losses = (advantage - advantage.mean()) / advantage.std(correction=0), []
        for _ in range(2):
            logprobs, values = map(torch.cat, zip(*(outputs(model, episode) for episode in episodes), strict=True))
            ratio = (logprobs - old).exp()
            surrogate = torch.min(ratio * advantage, ratio.clamp(0.95, 1.05) * advantage)
            losses.append((0.1 * (values - target) ** 2 / 2 - surrogate).mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        assert ((ratio - 1).abs() > 0.05).any()
        assert kit.curve("run")[number + 1] == pytest.approx(torch.stack(losses).mean().item(), abs=1e-4)
        expected = {name: weight.grad for name, weight in model.named_parameters()} | {"value_head.weight": head.grad}
        torch.testing.assert_close(seen[number], expected, rtol=1e-2, atol=5e-4)
    assert len(steps) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "ppo"])
def test_they_are_the_same_run_on_sharded_ranks_and_after_a_resume(name, setups, flags):
    files = [
        "--data.train",
        kit.write_rows("labels.jsonl", labelled(8)),
        "--data.val",
        kit.write_rows("l.jsonl", labelled(1)),
    ]
    given = [*(ppo_flags(setups) if name == "ppo" else [*flags, *files]), "--optim.lr", 1e-3, "--lora.rank", 2]
    kit.cli(*given, "--shard", script=f"examples/{name}.py", ranks=2)
    pause = kit.write_hook("return hooks.Request.SUSPEND if event.step == 1 > event.resumed_from else None")
    for _ in range(2):
        kit.cli(*given, "--out", "alone", "--hooks", pause, script=f"examples/{name}.py")
    for metric in ("train/loss", "train/grad_norm", "val/loss"):
        assert kit.curve("run", metric) == pytest.approx(kit.curve("alone", metric), rel=2e-3, abs=1e-5) != {}


def self_distill_flags(setups):
    rows = kit.write_rows("answers.jsonl", [row | {"answer": kit.WORDS[row["n"]]} for row in prompts(8)])
    common = setups["grpo"][: setups["grpo"].index("--grpo.group-size")]
    return [*common, "--data.train", rows, "--data.val", "--follow", 0.3, "--hint", " the {answer}"]


def test_self_distillation_equals_its_formula_on_transformers(setups, monkeypatch):
    ours, seen, steps, play = example("self_distill.py"), [], [], rollout.play
    monkeypatch.setattr(train, "train", partial(train.train, hooks=[our_gradients(seen)]))
    monkeypatch.setattr(rollout, "play", lambda *given: steps.append(play(*given)) or steps[-1])
    ours["run"](options.parse(ours["Config"], list(map(str, [*self_distill_flags(setups), *EXACT, "--max-steps", 3]))))

    model, teacher, tokenizer = kit.reference("source"), kit.reference("source"), kit.make_tokenizer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)

    def logprobs(model, episode, hint):
        *earlier, last = episode.columns["prompt"]
        messages = [*earlier, last | {"content": last["content"] + hint.format(**episode.columns)}]
        context = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        logits = model(torch.tensor([context + episode.sampled_ids])).logits[0, len(context) - 1 : -1]
        return logits.log_softmax(-1)[range(len(logits)), episode.sampled_ids]

    for number, episodes in enumerate(steps):
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.copy_(0.7 * slow + 0.3 * fast)
            taught = torch.cat([logprobs(teacher, episode, " the {answer}") for episode in episodes])
        own = torch.cat([logprobs(model, episode, "") for episode in episodes])
        optimizer.zero_grad()
        ((own - taught).detach() * own).mean().backward()  # the policy gradient of each token's reverse KL
        optimizer.step()
        assert kit.curve("run", "train/kl")[number + 1] == pytest.approx((own - taught).mean().item(), abs=1e-4)
        expected = {name: weight.grad for name, weight in model.named_parameters()}
        torch.testing.assert_close(seen[number], expected, rtol=1e-2, atol=5e-4)
    assert len(steps) == 3


def greso_flags(setups):
    """Row 0 is always solved, row 1 never, and the others now and then."""
    Path("some.py").write_text("def reward(reply, row):\n    return [1, 0, *[len(reply) % 2] * 6][row['n']]")
    return [*setups["grpo"], "--grpo.reward", "some.py:reward", "--data.val", "--chance-step", 0.1]


def test_greso_remembers_ties_and_moves_its_chances_by_its_formula(setups):
    ours, states = example("greso.py"), []
    watch = hooks.on(post_training_step=lambda event: states.append(event.state.feed_state))
    config = options.parse(ours["Config"], list(map(str, [*greso_flags(setups), "--max-steps", 8])))
    ours["run"](replace(config, hooks=watch, log=replace(config.log, conversations_every_steps=1)))

    logged, streaks, chances = kit.lines("run/conversations.jsonl"), {}, {"easy": 0.5, "hard": 0.5}
    for step, state in enumerate(states, 1):
        groups = {}
        for row in (row for row in logged if row["step"] == step):
            groups.setdefault(row["line"], set()).add(row["reward"])
        assert len(groups) == 4
        for line, rewards in groups.items():
            streaks[line] = [] if len(rewards) > 1 else [*streaks.get(line, []), "easy" if 1 in rewards else "hard"]
        for kind, reward, share in [("easy", 1, 1 / 12), ("hard", 0, 1 / 6)]:
            change = -0.1 if list(groups.values()).count({reward}) / 4 > share else 0.1
            chances[kind] = min(max(chances[kind] + change, 0.05), 1)
        assert state["chances"] == pytest.approx(chances)
        assert sorted(state["ties"].values()) == sorted([kinds[-1], len(kinds)] for kinds in streaks.values() if kinds)
    assert len(states) == 8 and sum(kit.curve("run", "train/skipped_prompts").values()) > 0


def test_greso_keeps_a_prompt_with_a_chance_of_p_to_the_z():
    ours, rows = example("greso.py"), [Row([], record=bytes([i])) for i in range(6)]
    ties = {ours["key"](row): its for row, its in zip(rows, [["easy", 1], ["easy", 3], ["hard", 2]], strict=False)}
    job = SimpleNamespace(config=SimpleNamespace(seed=0, batch_size=4), rows_at=lambda step, round: rows)
    state = {"ties": ties, "chances": {"easy": 0.6, "hard": 0.3}}
    firsts = [ours["choose"](job, step, state)[0][0].record[0] for step in range(2000)]  # the first that is kept
    expected = [0.6, 0.4 * 0.6**3, 0.4 * (1 - 0.6**3) * 0.3**2]
    assert [firsts.count(i) / 2000 for i in range(3)] == pytest.approx(expected, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["self_distill", "greso"])
def test_those_with_a_state_end_with_the_same_bits_after_a_kill(name, setups):
    given = [*(greso_flags if name == "greso" else self_distill_flags)(setups), "--max-steps", 6]
    given += ["--ckpt.every-steps", 3, "--ckpt.no-background"]
    ours = example(f"{name}.py")
    kill = kit.write_hook("if (event.step, event.resumed_from) == (5, 0): os.kill(os.getpid(), signal.SIGKILL)")
    done = kit_fork.run(
        [str(kit.ROOT / f"examples/{name}.py"), *map(str, given), "--hooks", kill], [dict(os.environ)], 300
    )
    assert done.returncode and list(ckpt.find(Path("run/checkpoints"))) == [3]
    for out in ("run", "straight"):
        ours["run"](options.parse(ours["Config"], list(map(str, [*given, "--out", out]))))
    kit.assert_identical("run", "straight")

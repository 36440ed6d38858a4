"""The memory count, and the choices that follow the machine."""

import gc
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import kit
import kit_recipes
import numpy as np
import pytest
import torch
from kit_models import edited

import ckpt
import grad
import hooks
import optim
import pack
import train
from puretune import capacity, prepare
from puretune.capacity import hardest
from puretune.capacity.counting import of_step
from puretune.capacity.estimator import Estimator
from puretune.job import planning
from puretune.runs import checkpoints
from safeio import UserError


def need(job, optimizer, batches=None):
    """For a step of these micro-batches; or else at most, for the whole job."""
    return of_step(job, optimizer, batches) if batches else Estimator(job, optimizer, capacity.Held())(job)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return kit.save_model("llama", tmp_path_factory.mktemp("wide"), hidden_size=128, intermediate_size=512)


@pytest.fixture
def long_rows(wide):
    rows = [{"text": f"{i} " + "red cat runs " * 15} for i in range(64)]
    return [
        "--model.source",
        wide,
        "--data.train",
        kit.write_rows("long.jsonl", rows),
        "--batch-size",
        64,
        "--out",
        "run",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["--remat"], ["--lora.rank", 4]], ids=str)
def test_the_count_agrees_with_the_allocator(long_rows, more):
    job = planning.plan(train.parse(list(map(str, [*long_rows, *more]))))
    optimizer, batches = optim.adamw(job.config.optim), job.deal(job.rows_at(1))
    counted = need(job, optimizer, batches)
    state, frozen, _ = checkpoints.load(job, optimizer, None)
    step = train.make_step(job, optimizer, frozen)
    assert counted.step == pytest.approx(peak_of(lambda: step(state, batches)), rel=0.15)
    held = [*state.params.values(), *state.opt_state.values(), *frozen.values()]
    assert counted.weights + counted.optimizer == sum(tensor.nbytes for tensor in held)
    assert need(job, optimizer).step >= counted.step


def peak_of(work, files=()):
    """The most that torch's CPU allocator holds at once during it. It would count these files, if they are mapped."""
    gc.collect()  # an earlier test's tensors would lower the count, if they were freed during it
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    # The raw events, since the profiler takes far longer to parse them than the work takes.
    events = [one for one in profiler.profiler.kineto_results.events() if one.name() == "[memory]"]
    changes = [one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())]
    mapped = {path.stat().st_size for path in files}
    return int(torch.tensor([change for change in changes if abs(change) not in mapped]).cumsum(0).max())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cache", "turns", "reference", "teacher", "reward model"])
def test_the_count_covers_what_a_recipe_holds(case, setups, wide, monkeypatch, capsys):
    large = kit.save_model("llama", Path("large").resolve(), hidden_size=512, intermediate_size=1024)
    if case == "reward model":
        kit_recipes.run("reward", *setups["reward"], "--model.source", large, "--out", "judge", "--max-steps", 1)
    rows = kit.write_rows("rows.jsonl", [{"prompt": f"{i} " + "red cat " * 150, "n": 0} for i in range(24)])
    recipe, more, named = {
        "cache": (
            "grpo",
            [
                "--model.source",
                wide,
                "--data.train",
                rows,
                "--batch-size",
                24,
                "--micro-tokens",
                64,
                "--remat",
                "--lora.rank",
                1,
                "--grpo.reward",
                "same.py:reward",
            ],
            "the sampler",
        ),
        "turns": (
            "grpo",
            [
                "--model.source",
                "stops",
                "--grpo.env",
                "same.py:env",
                "--grpo.max-turns",
                2,
                "--grpo.reward",
                "same.py:varied",
            ],
            "the sampler",
        ),
        "reference": ("grpo", ["--model.source", large, "--grpo.beta", 0.1], "reference"),
        "teacher": ("distill", ["--distill.teacher", large, "--distill.divergence", "jsd"], "teacher"),
        "reward model": ("grpo", ["--grpo.reward", "judge/export"], "reward models"),
    }[case]
    own = "import random\ndef reward(reply, row): return 0\ndef varied(reply, row): return random.random()\n"
    Path("same.py").write_text(own + "def env(messages, row): return [{'role': 'user', 'content': 'x' * 330}]")
    shutil.copy("source/generation_config.json", shutil.copytree(wide, "stops"))
    flags, needs, summary = [*setups[recipe], *more, "--data.val", "--max-steps", 1], [], capacity._summary
    monkeypatch.setattr(capacity, "_summary", lambda needed, job: needs.append(needed) or summary(needed, job))
    kit_recipes.run(recipe, *flags, "--dryrun")
    said = capsys.readouterr().out
    assert re.search(f"That allows for: .*{named} ", said) and "Not counted" not in said

    def until_the_step_has_ended():
        with pytest.raises(ZeroDivisionError):
            kit_recipes.run(recipe, *flags, hooks=[kit.at(1, lambda: 1 / 0)])

    monkeypatch.setattr("ckpt.read", lambda *given, read=ckpt.read: read(*given).clone())  # or it is only mapped
    monkeypatch.setattr("torch.backends.mkl.is_available", lambda: False)  # it asks for megabytes that it never touches
    peak = peak_of(until_the_step_has_ended, list(Path().rglob("model.safetensors")))
    assert peak <= needs[0].total < 2 * peak


def dry_run(flags, capsys):
    kit.run(*flags, "--dryrun")
    return capsys.readouterr().out.partition("Memory: ")[2]


@pytest.mark.slow
def test_a_dry_run_names_flags_that_then_fit(long_rows, capsys):
    assert "It fits in" in dry_run(long_rows, capsys)
    tight = [*long_rows, "--memory-gb", 0.03, "--micro-tokens", 2048]
    said = dry_run(tight, capsys)
    assert "It does not fit in 0.03 GB" in said
    assert "It fits in" in dry_run([*tight, *shlex.split(re.search("same result: (.*) needs", said)[1])], capsys)
    large = kit.save_model("llama", "large", hidden_size=512, intermediate_size=512)
    tighter = [*long_rows, "--model.source", large, "--memory-gb", 0.055]
    said = dry_run(tighter, capsys)
    assert re.search(r"--shard --remat on \d+ devices", said)
    assert "It fits in" in dry_run([*tighter, *shlex.split(re.search("another result: (.*) needs", said)[1])], capsys)


@pytest.fixture
def deep(long_rows, tmp_path):
    """A job whose activations outweigh its weights; and what it needs, in GB of a device, by its recomputed blocks."""
    source = kit.save_model("llama", tmp_path / "deep", num_hidden_layers=4, max_position_embeddings=1024)
    rows = [{"text": f"{i} " + "red cat runs " * (75 if i == 3 else 3)} for i in range(4)]
    flags = [*long_rows, "--model.source", source, "--data.train", kit.write_rows("rows.jsonl", rows)]
    flags += ["--batch-size", 2, "--data.no-shuffle", "--dtype", "bfloat16"]
    job = planning.plan(train.parse(list(map(str, flags))))._replace(micro_tokens=512)
    estimate = Estimator(job, optim.adamw(job.config.optim), capacity.Held())
    return flags, lambda blocks: estimate(job._replace(remat_blocks=blocks)).total / 0.9e9


@pytest.mark.slow
def test_only_as_many_blocks_are_recomputed_as_need_it_and_a_resume_is_exact(deep, monkeypatch, capsys):
    flags, needed = deep
    kit.run(*flags, "--out", "all", "--remat", "--micro-tokens", 512)
    flags += ["--memory-gb", (needed(1) + needed(2)) / 2]
    recomputed, tape = [], grad._tape
    monkeypatch.setattr(grad, "_tape", lambda *given: recomputed.append(given[5]) or tape(*given))
    kit.run(*flags, "--out", "whole")
    assert "the first 2 blocks are recomputed" in capsys.readouterr().out
    assert recomputed[-5:] == [True] * 3 + [False] * 2  # the embedding goes with the first block
    assert kit.curve("whole") == pytest.approx(kit.curve("all"), rel=1e-3)
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    kit.run("--config", "run/config.toml")
    kit.assert_identical("run", "whole")
    assert "Changed since" not in capsys.readouterr().out
    kit.run(*flags, "--memory-gb", 1e-4)  # a finished run needs no memory


@pytest.mark.slow
@pytest.mark.parametrize("case", ["nothing fits", "--no-remat", "a long row to validate"])
def test_a_job_that_cannot_fit_stops_before_any_weight_is_loaded(case, deep, monkeypatch):
    flags, needed = deep
    longer = kit.write_rows("longer.jsonl", [{"text": "red cat runs " * 1500}])
    flags += {
        "nothing fits": ["--memory-gb", 0.97 * needed(4)],
        "--no-remat": ["--memory-gb", 0.97 * needed(0), "--no-remat"],
        "a long row to validate": ["--memory-gb", 1.1 * needed(4), "--data.val", longer, "--data.max-len", 20000],
    }[case]
    monkeypatch.setattr(checkpoints, "load", lambda *given: pytest.fail("the weights were loaded"))
    with pytest.raises(UserError, match=r"(?s)It does not fit in .*--model.quantize nf4") as caught:
        kit.run(*flags)
    assert ("With the same result: --remat needs" in str(caught.value)) == (case == "--no-remat")


@pytest.mark.parametrize("recipe", ["dpo", "reward", "grpo", "distill"])
def test_every_recipe_stops_if_it_cannot_fit(recipe, setups, monkeypatch):
    monkeypatch.setattr(capacity, "_with_the_same_result", lambda job: iter(()))  # to spare its ten estimates
    with pytest.raises(UserError, match="It does not fit in"):
        kit_recipes.run(recipe, *setups[recipe], "--memory-gb", 1e-4)
    assert not Path("run/config.toml").exists()


def test_four_bits_are_advised_even_without_their_library(flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr(capacity, "_with_the_same_result", lambda job: iter(()))
    with pytest.raises(UserError, match=r"--model.quantize nf4 .* pip install"):
        kit.run(*flags, "--lora.rank", 2, "--memory-gb", 1e-4)


def test_the_micro_batch_follows_the_memory(long_rows):
    chosen = []
    for gb in (1, 0.022):
        kit.run(
            *long_rows, "--memory-gb", gb, "--out", gb, hooks=[lambda event: chosen.append(event.config.micro_tokens)]
        )
    assert (chosen[0], chosen[-1]) == (1024, 512)
    assert kit.curve("1") == pytest.approx(kit.curve("0.022"), rel=1e-5)


@pytest.mark.parametrize("began_with_amx", [False, True])
def test_auto_follows_the_hardware_but_a_resumed_run_keeps_its_precision(began_with_amx, flags, monkeypatch, capsys):
    monkeypatch.setattr("parallel._has_fast_bfloat16", lambda device: began_with_amx)
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    monkeypatch.setattr("parallel._has_fast_bfloat16", lambda device: not began_with_amx)
    kit.run(*flags)
    dtype = "bfloat16" if began_with_amx else "float32"
    assert f"The run began in {dtype}" in capsys.readouterr().out
    assert ckpt.read_info(Path("run/checkpoints/step_3"))["compute_dtype"] == dtype
    kit.assert_identical("run", "whole")
    assert kit.run(*flags, "--out", "whole").step == 3  # it finished on the other machine, and is as we ask
    with pytest.raises(UserError, match="--dtype was auto"):
        kit.run(*flags, "--out", "whole", "--dtype", "float32" if began_with_amx else "bfloat16")


@pytest.mark.slow
def test_processes_to_which_auto_gives_different_precisions_follow_the_first(flags):
    mixed = "import os, parallel\nparallel._has_fast_bfloat16 = lambda device: os.environ['RANK'] == '1'\nhook = print"
    Path("mixed.py").write_text(mixed)
    kit.cli(*flags, "--hooks", "mixed.py:hook", ranks=2)
    kit.cli(*flags, "--dtype", "float32", "--out", "alike", ranks=2)
    kit.assert_identical("run", "alike")


def test_weights_are_cast_once_a_step(flags):
    job = planning.plan(train.parse(list(map(str, [*flags, "--dtype", "bfloat16", "--micro-tokens", 20, "--remat"]))))
    optimizer, batches, casts = optim.adamw(job.config.optim), job.deal(job.rows_at(1)), []
    state, frozen, _ = checkpoints.load(job, optimizer, None)

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default:
                casts.extend(name for name, weight in state.params.items() if weight is args[0])
            return operator(*args, **kwargs or {})

    with Watching():
        train.make_step(job, optimizer, frozen)(state, batches)
    assert len(batches) > 1 and sorted(set(casts)) == sorted(name for name in state.params if "norm" not in name)
    assert all(casts.count(name) == 1 for name in casts if "proj" in name)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "gemma4_text", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_kind_of_block_can_be_counted(family, dtype, flags, models, capsys):
    assert "It fits in" in dry_run([*flags, "--model.source", models(family), "--dtype", dtype], capsys)


def test_short_rows_that_fill_a_micro_batch_are_counted(long_rows):
    rows = [{"text": f"{i} " + "red cat runs " * (45 if i < 4 else 8)} for i in range(16)]
    flags = [*long_rows, "--data.train", kit.write_rows("mixed.jsonl", rows), "--micro-tokens", 500]
    job = planning.plan(train.parse(list(map(str, flags))))
    optimizer = optim.adamw(job.config.optim)
    real = need(job, optimizer, job.deal(job.rows_at(1)))
    assert need(job, optimizer).step >= real.step


def test_with_remat_the_budget_counts_what_a_shared_prefix_costs(long_rows):
    rows = [{"question": "red cat runs " * 50, "answer": str(i)} for i in range(64)]
    flags = [*long_rows, "--data.train", kit.write_rows("shared.jsonl", rows), "--micro-tokens", 1024, "--remat"]
    job = planning.plan(train.parse(list(map(str, flags))))
    optimizer, batches = optim.adamw(job.config.optim), job.deal(job.rows_at(1))
    unshared = pack.pack([pack.Row([pack.Tokens(np.full(257, i), np.ones(257, bool))]) for i in range(4)])
    assert need(job, optimizer, batches[:1]).step < need(job, optimizer, [unshared]).step
    assert len(batches[0]["rows"]) > 8


def rows_that_share(rng):
    """Prompts that begin alike or are the same, replies that do too, and lengths that differ widely."""
    openings = [" ".join(rng.choices(kit.WORDS, k=rng.choice([0, 3, 40]))) for _ in range(rng.randint(1, 3))]

    def text(longest):
        return " ".join([rng.choice(openings), *rng.choices(kit.WORDS, k=rng.choice([0, 1, longest]))]) + " cat"

    return [
        {"prompt": text(20), "completion": text(10), "chosen": text(10), "rejected": text(10) + "s"} for _ in range(24)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_step_needs_more_than_the_hardest(seed, flags, models):
    rng = random.Random(seed)
    flags += ["--model.source", models(["llama", "qwen3_5_text", "gpt_oss"][seed % 3]), "--data.val"]
    flags += ["--data.train", kit.write_rows("rows.jsonl", rows_that_share(rng)), "--data.repeats", rng.choice([1, 2])]
    flags += ["--batch-size", rng.choice([3, 12, 24]), "--micro-tokens", rng.choice([60, 300, 4096])]
    flags += ["--data.train-on", rng.choice(["assistant", "all"]), "--dtype", rng.choice(["float32", "bfloat16"])]
    flags += ["--remat"] * rng.randrange(2) + ["--lora.rank", 2] * rng.randrange(2)
    job = planning.plan(train.parse(list(map(str, flags))), encode=prepare.PAIRS if seed % 4 == 3 else None)
    optimizer = optim.adamw(job.config.optim)
    steps = [job.deal(job.rows_at(number)) for number in range(1, job.schedule.total_steps + 1)]
    sizes = [lambda batch, key=key: len(batch[key]) for key in ("tokens", "labels", "run_keys", "run_sizes")]
    batches_at_most = hardest.batches(hardest.extremes(job.sets["train"], job.config.batch_size, job.objective), job)
    assert len(batches_at_most) >= min(max(map(len, steps)), 2)
    for size in sizes:
        assert size(batches_at_most[0]) >= max(size(batch) for batches in steps for batch in batches)
    fullest = max(steps, key=lambda batches: max(sum(size(batch) for size in sizes) for batch in batches))
    assert need(job, optimizer).step >= need(job, optimizer, fullest).step


def test_the_hardest_step_is_near_a_real_one_where_rows_share_little(long_rows):
    job = planning.plan(train.parse(list(map(str, long_rows))))
    optimizer = optim.adamw(job.config.optim)
    real = need(job, optimizer, job.deal(job.rows_at(1)))
    assert real.step < need(job, optimizer).step < 1.25 * real.step


@pytest.mark.parametrize("case", ["generated replies", "episodes"])
def test_a_long_context_alone_needs_no_more_memory(case, flags, setups, models, monkeypatch):
    totals = []
    monkeypatch.setattr(
        capacity,
        "describe",
        lambda job, optimizer, more, plan, held: totals.append(Estimator(job, optimizer, held or capacity.Held())(job)),
    )
    for context in (2048, 32768):
        shutil.rmtree("edited", ignore_errors=True)
        more = ["--model.source", edited(models(), max_position_embeddings=context), "--dryrun"]
        if case == "episodes":
            kit_recipes.run("grpo", *setups["grpo"], *more, "--grpo.env", "rewards.py:again")
        else:
            kit.run(*flags, *more, "--val.generate", 4)
    assert totals[0] == totals[1]

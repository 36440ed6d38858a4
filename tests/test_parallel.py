"""The same run under real torchrun, on loopback."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import kit
import pytest
import torch
from kit_models import load, random_rows

import ckpt
import families
import grad
import model
import pack
import parallel
from safeio import UserError

# Ranks get unlike numbers of micro-batches, and an epoch's last step leaves one of three with no row.
UNEVEN = ["--epochs", 2, "--micro-tokens", 40, "--val.generate", 3, "--val.max-new-tokens", 4, "--log.conversations", 4]
ENDINGS = (
    "if event.name == 'post_training': pathlib.Path(f'rank{event.rank}').write_text(f'{event.outcome} {event.step}')\n"
)


def assert_same_run(flags, out="run", **parts):
    kit.run(*flags, "--out", "alone", **parts)
    for name in ("train/loss", "train/grad_norm", "train/tokens", "val/loss"):
        assert kit.curve(out, name) == pytest.approx(kit.curve("alone", name), rel=1e-4)
    torch.testing.assert_close(kit.weights(out), kit.weights("alone"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, []),
        (3, ["--remat"]),
        (2, ["--shard", "--remat"]),
        (3, ["--shard"]),
        (3, ["--shard", "--lora.rank", 2]),
        (4, ["--shard", "--shard-over", 2]),
        (2, ["--shard", "--shard-over", 1]),
    ],
    ids=str,
)
def test_any_number_of_ranks_gives_the_same_run(ranks, options, flags):
    flags += [*UNEVEN, *options, "--optim.lr", 1e-3]
    done = kit.cli(*flags, ranks=ranks)
    assert_same_run(flags)
    for ours, alone in zip(kit.lines("run/conversations.jsonl"), kit.lines("alone/conversations.jsonl"), strict=True):
        assert ours == alone | {"loss": pytest.approx(alone["loss"], rel=1e-4)}
    assert done.stdout.count("step 1/6") == 1 and done.stdout.count("Finished") == 1


@pytest.mark.slow
def test_compile_works_sharded(flags):
    kit.cli(*flags, "--optim.lr", 1e-3, "--shard", "--compile", ranks=2)
    assert_same_run([*flags, "--optim.lr", 1e-3])


@pytest.mark.slow
def test_two_launchers_act_as_two_nodes_and_agree_on_the_folder(flags):
    flags += ["--optim.lr", 1e-3, "--shard"]
    meeting, nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={kit.free_port()}"], []
    for node in "01":
        Path(node).mkdir()
        nodes.append(subprocess.Popen(kit.command(*flags, launcher=[*meeting, f"--node-rank={node}"]), cwd=node))
    assert [node.wait(300) for node in nodes] == [0, 0] and not os.listdir("1")
    assert_same_run(flags, "0/run")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "options"), [(1, []), (3, ["--shard"])], ids=str)
def test_a_signal_to_one_sharded_rank_stops_all_and_any_number_resume(ranks, options, flags):
    flags += ["--epochs", 2, "--optim.lr", 1e-3]
    send = (
        "if (event.name, event.step, event.rank) == ('pre_training_step', 2, 1): os.kill(os.getpid(), signal.SIGUSR1)"
    )
    kit.cli(*flags, "--shard", "--hooks", kit.write_hook(ENDINGS + send), ranks=2)
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["stopped 2"] * 2
    assert len(list(Path("run/checkpoints/step_2").glob("state-0000[01]-*"))) == 2
    kit.cli(*flags, *options, ranks=ranks)
    assert_same_run(flags)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_any_layout_and_holds_one_copy(flags):
    flags += ["--epochs", 2, "--optim.lr", 1e-3, "--optim.schedule", "constant"]
    layouts = [(4, ["--shard", "--shard-over", 2]), (3, ["--shard"]), (1, []), (4, ["--shard", "--shard-over", 2])]
    for step, (ranks, options) in enumerate(layouts, 1):
        kit.cli(*flags, *options, "--max-steps", step, "--val.every-steps", 1, ranks=ranks)
    assert len(list(Path("run/checkpoints/step_4").glob("state-*"))) == 2
    assert_same_run([*flags, "--max-steps", 4, "--val.every-steps", 1])


@pytest.mark.slow
def test_shard_over_needs_shard_and_whole_groups(flags):
    assert "--shard-over needs --shard" in kit.cli(*flags, "--shard-over", 2, status=2).stderr
    said = kit.cli(*flags, "--shard", "--shard-over", 2, status=2, env={"WORLD_SIZE": "3"}).stderr
    assert "--shard-over 2 does not divide the number of processes, 3" in said


def test_a_block_of_qwen3_8b_is_gathered_in_four_collectives(monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    decoder = families.from_config({"model_type": "qwen3", "vocab_size": 8, "num_hidden_layers": 1} | sizes)
    names, shapes = model.layout(decoder, model.LoraConfig(16))
    dtypes = {name: torch.float32 if "lora" in name else torch.bfloat16 for name in names[1].values()}
    block, started = {name: torch.empty(shapes[name], dtype=dtypes[name], device="meta") for name in dtypes}, []
    monkeypatch.setattr(parallel, "_start", lambda *given: started.append(given) or dict)
    world = parallel.World(0, 8, torch.device("meta"), SimpleNamespace(shape=(8,)))
    whole = parallel.transport(world, torch.bfloat16).gather(block)()
    assert len(block) == 25 and len(started) == 3 + 1  # the MLP's matrices, and the rest
    assert {name: weight.shape for name, weight in whole.items()} == {name: shapes[name] for name in block}


@pytest.mark.slow
def test_an_exception_on_one_rank_ends_the_job_and_all_hooks_hear_it(flags):
    crash = "if (event.name, event.step, event.rank) == ('pre_training_step', 2, 1): raise ValueError('only here')"
    done = kit.cli(*flags, "--hooks", kit.write_hook(ENDINGS + crash), ranks=2, status=1)
    assert "ValueError: only here" in done.stderr
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["failed 2"] * 2


@pytest.mark.slow
def test_a_killed_worker_leads_to_a_resume(flags):
    flags += ["--optim.lr", 1e-3, "--ckpt.every-steps", 1]
    kill = "if (event.step, event.rank, event.resumed_from) == (2, 1, 0): os.kill(os.getpid(), signal.SIGKILL)"
    launcher = ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={kit.free_port()}"]
    done = kit.cli(*flags, "--hooks", kit.write_hook(kill), ranks=2, launcher=launcher)
    assert "Resuming from run/checkpoints/step_1" in done.stdout and 3 in ckpt.find(Path("run/checkpoints"))
    assert_same_run(flags)


def test_gathered_weights_are_released_and_gradients_leave_a_stage_at_a_time(models):
    (net, params), gathered, live, buckets = load(models("mistral")), [], [], []

    def gather(weights):
        gathered.append({name: weight.clone() for name, weight in weights.items()})
        return lambda copies=gathered[-1]: copies

    def reduce(grads):
        live.append([all(w.untyped_storage().size() for w in copies.values()) for copies in gathered[:3]])
        buckets.append(set(grads))
        return lambda: grads

    batches = pack.deal(random_rows(0), 50)
    got = grad.value_and_grad(net.stages, params, params, batches, transport=grad.Transport(gather, reduce, True))[2]
    assert live[0] == [False] * 3 and len(buckets) == 4 * len(batches) > 4
    buckets.clear()
    expected = grad.value_and_grad(net.stages, params, params, batches, transport=grad.Transport(reduce=reduce))[2]
    assert buckets == [set(stage.names.values()) for stage in reversed(net.stages)]
    torch.testing.assert_close(got, expected)


def test_a_gpu_that_cuda_cannot_start_says_how_to_use_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"driver is too old.*CUDA_VISIBLE_DEVICES"):
        parallel.find_world()

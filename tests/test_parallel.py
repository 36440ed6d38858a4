"""The same run under real torchrun, on loopback."""

import os
import subprocess
from pathlib import Path

import kit
import pytest
import torch
from test_grad import load, random_rows

import ckpt
import grad
import pack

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
    [(2, []), (3, ["--remat"]), (2, ["--shard", "--remat"]), (3, ["--shard"]), (3, ["--shard", "--lora.rank", 2])],
    ids=str,
)
def test_any_number_of_ranks_gives_the_same_run(ranks, options, flags):
    flags += [*UNEVEN, *options, "--optim.lr", 1e-3]
    done = kit.cli(*flags, ranks=ranks)
    assert_same_run(flags)
    for ours, alone in zip(kit.lines("run/conversations.jsonl"), kit.lines("alone/conversations.jsonl"), strict=True):
        assert ours == alone | {"loss": pytest.approx(alone["loss"], rel=1e-4)}
    assert done.stdout.count("step 1/6") == 1 and done.stdout.count("Finished") == 1


def test_compile_works_sharded(flags):
    kit.cli(*flags, "--optim.lr", 1e-3, "--shard", "--compile", ranks=2)
    assert_same_run([*flags, "--optim.lr", 1e-3])


def test_two_launchers_act_as_two_nodes_and_agree_on_the_folder(flags):
    flags += ["--optim.lr", 1e-3, "--shard"]
    meeting, nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={kit.free_port()}"], []
    for node in "01":
        Path(node).mkdir()
        nodes.append(subprocess.Popen(kit.command(*flags, launcher=[*meeting, f"--node-rank={node}"]), cwd=node))
    assert [node.wait(300) for node in nodes] == [0, 0] and not os.listdir("1")
    assert_same_run(flags, "0/run")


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


def test_an_exception_on_one_rank_ends_the_job_and_all_hooks_hear_it(flags):
    crash = "if (event.name, event.step, event.rank) == ('pre_training_step', 2, 1): raise ValueError('only here')"
    done = kit.cli(*flags, "--hooks", kit.write_hook(ENDINGS + crash), ranks=2, status=1)
    assert "ValueError: only here" in done.stderr
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["failed 2"] * 2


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

"""Stop a run at seeded moments, resume it, and check that it ends bit-identical to one that was left alone.

    python bench/kills.py [--kills 60] [--signals 30] [--small-disk FOLDER]

Half of the SIGKILLs come at a random time. The others come just before a random change to the run folder, which is how
they reach the inside of saving, pruning and the export. --small-disk also fills a disk of a few MB in mid-run.

The signals go to the whole process group of a GRPO run, as a terminal's or a scheduler's do. So they also kill the
program that reads the run's output, and those that its tool and its reward run. No finished step may be lost.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch._dynamo  # noqa: F401  (imported once here, rather than in every child)

import ckpt
import train
from puretune import options
from hooks import Event, Hook, on
from recipes import grpo

CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"}
PHASES = {
    "tidy": "pruning",
    "write_checkpoint": "saving",
    "export": "export",
    "_write_records": "start",
    "_purge": "start",
}
AGENT = """
import subprocess

def _by_a_program(formula):
    return subprocess.run(["sh", "-c", f"sleep 0.01; echo $(({formula}))"], stdout=subprocess.PIPE, text=True).stdout

class Sum:
    def reset(self, **row):
        self.total = 0

    def add(self, n: int) -> int:
        '''Add.

        Args:
            n: It.
        '''
        self.total = int(_by_a_program(f"{self.total} + {int(n)}"))
        return self.total

    def get_reward(self):
        return float(_by_a_program(f"{self.total} % 4") or -1)
"""
TEMPLATE = "{% for m in messages %}{{ m.role[0] + ':' + m.content }}{% for call in m.tool_calls or [] %}"
TEMPLATE += "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
TEMPLATE += "{{ 'a:' if add_generation_prompt }}"
SCRATCH = "--model.source scratch --model.scratch-width 32 --model.scratch-layers 1"


def start(work: Path, out: Path, kill_at: int = 0, hooks: tuple[Hook, ...] = ()) -> int:
    """Train in a child, which notes the phase of each change that it makes to `out`, and dies before one of them."""
    if child := os.fork():
        return child
    notes, seen = os.open(work / "phases", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 0

    def watch(event: str, arguments: tuple[object, ...]) -> None:
        nonlocal seen
        reads = event == "open" and arguments[1] == "r"
        if event in CHANGES and not reads and (event == "os.remove" or str(out) in str(arguments)):
            names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
            os.write(notes, next((PHASES[name] for name in names if name in PHASES), "logging").encode() + b"\n")
            if (seen := seen + 1) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    flags = f"{SCRATCH} --data.train {work}/a.txt "
    flags += f"--data.max-len 32 --data.val-fraction 0.2 --data.cache-dir {work}/cache --out {out} --max-steps 8 "
    flags += "--batch-size 4 --optim.lr 0.01 --ckpt.every-steps 2 --ckpt.keep-top-k 1 --log.no-tensorboard"
    sys.addaudithook(watch)
    try:
        with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
            train.train(train.parse(flags.split()), hooks)
    except BaseException as error:
        print(f"the run failed: {error!r}", flush=True)
        os._exit(1)
    os._exit(0)


def status(child: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def outcome(out: Path) -> object:
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    losses = [[line.get(name) for name in ("step", "train/loss", "val/loss", "val/reward")] for line in lines]
    return (out / "export/model.safetensors").read_bytes(), losses, sorted(os.listdir(out / "checkpoints"))


def fill_disk(work: Path, disk: Path, expected: object) -> None:
    def fill(event: Event) -> None:
        if (event.name, event.step) == ("post_training_step", 4):
            free = os.statvfs(disk)
            (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize - 2**16))

    assert status(start(work, disk / "run", hooks=(fill,))) == 1
    (disk / "filler").unlink()
    assert status(start(work, disk / "run")) == 0 and outcome(disk / "run") == expected
    print("after a full disk, the run resumed and ended bit-identical")


def kill(work: Path, count: int, small_disk: Path | None) -> bool:
    rng = random.Random(0)
    (work / "a.txt").write_text("".join(rng.choices("abc \n", k=800)))
    began = time.monotonic()
    assert status(start(work, work / "whole")) == 0
    seconds, phases, expected = time.monotonic() - began, (work / "phases").read_text().split(), outcome(work / "whole")
    killed, identical, attempt = Counter[str](), 0, 0
    while killed.total() < count:
        out = work / f"run{(attempt := attempt + 1)}"
        phase = ["saving", "pruning", "export"][killed.total() // 2 % 3] if killed.total() % 2 == 0 else "a random time"
        moments = [i for i, name in enumerate(phases, 1) if name == phase]
        child = start(work, out, rng.choice(moments or [0]))
        if not moments:
            time.sleep(rng.random() * seconds)
            os.kill(child, signal.SIGKILL)
        if status(child) == -signal.SIGKILL:
            killed[(work / "phases").read_text().split()[-1] if moments else phase] += 1
            identical += status(start(work, out)) == 0 and outcome(out) == expected
    print(f"{identical} of {count} killed runs ended bit-identical; killed in {dict(killed)}")
    if small_disk:
        fill_disk(work, small_disk, expected)
    return identical == count


def start_in_a_pipeline(run: Callable[[list[Hook]], object]) -> int:
    """As `setsid sh -c 'run 2>&1 | cat'`. Returns the child, which leads the group, once it has begun to train."""
    has_begun, to_parent = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        os.read(has_begun, 1)  # until the child closes its end too
        os.close(has_begun)
        return child
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    reader, terminal = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL), os.dup(2)
    assert reader.stdin
    for descriptor in (1, 2):
        os.dup2(reader.stdin.fileno(), descriptor)
    try:
        run([on(pre_training=lambda event: os.close(to_parent))])
    except Exception as error:
        os.write(terminal, f"the run failed: {error!r}\n".encode())
        os._exit(1)
    finally:
        os._exit(0)


def teach(work: Path) -> None:
    """Train a tiny model to call the tool, with any of three numbers."""
    asked, lessons = {"role": "user", "content": "go"}, []
    for n in (1, 2, 3):
        calling = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"n": n}}}]}
        rest = [{"role": "tool", "content": str(n)}, {"role": "assistant", "content": "ok"}]
        lessons.append({"messages": [asked, calling, *rest]})
    (work / "lessons.jsonl").write_text("\n".join(map(json.dumps, lessons)))
    (work / "prompts.jsonl").write_text(json.dumps({"prompt": [asked]}))
    (work / "calls.jinja").write_text(TEMPLATE)
    (work / "agent.py").write_text(AGENT)
    flags = f"{SCRATCH} --data.train {work}/lessons.jsonl --data.template {work}/calls.jinja --out {work}/taught "
    flags += "--epochs 200 --optim.lr 0.02 --ckpt.every-epochs 0 --data.no-cache --log.no-tensorboard"
    assert status(start_in_a_pipeline(partial(train.train, train.parse(flags.split())))) == 0


def play(work: Path, out: Path) -> int:
    flags = f"--model.source {work}/taught/export --data.train {work}/prompts.jsonl --data.val {work}/prompts.jsonl "
    flags += f"--grpo.env {work}/agent.py:Sum --grpo.group-size 4 --sample.max-new-tokens 70 --out {out} --max-steps 4 "
    flags += "--optim.lr 1e-4 --val.every-steps 2 --ckpt.every-epochs 0 --ckpt.keep-top-k 1 --data.no-cache "
    flags += "--log.no-tensorboard --data.allow-hidden"  # the template leaves the tools out, to keep the rows short
    return start_in_a_pipeline(partial(grpo.run, options.parse(grpo.Config, flags.split())))


def logged(out: Path, name: str) -> list[float]:
    lines = (out / "metrics.jsonl").read_text().splitlines() if (out / "metrics.jsonl").exists() else []
    return [line[name] for line in map(json.loads, lines) if name in line]


def signal_groups(work: Path, count: int) -> bool:
    teach(work)
    child, began = play(work, work / "played"), time.monotonic()
    assert status(child) == 0 and min(logged(work / "played", "train/tool_calls")) > 0
    seconds, expected, rng = time.monotonic() - began, outcome(work / "played"), random.Random(0)
    stopped, whole, identical, attempt = Counter[str](), 0, 0, 0
    while stopped.total() < count:
        out = work / f"played{(attempt := attempt + 1)}"
        number = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP][stopped.total() % 3]
        child = play(work, out)
        time.sleep(rng.random() * seconds)
        os.killpg(child, number)  # the group lasts until we have waited for its leader
        has_failed = status(child) != 0
        if not (out / "export").exists():
            stopped[number.name] += 1
            saved = max(ckpt.find(out / "checkpoints"), default=0)
            whole += not has_failed and saved == len(logged(out, "train/loss"))
            identical += status(play(work, out)) == 0 and outcome(out) == expected
    print(f"{whole} of {count} signalled groups kept every finished step, and {identical} ended bit-identical", end="")
    print(f"; the signals were {dict(stopped)}")
    return whole == identical == count


def main(work: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--signals", type=int, default=30)
    parser.add_argument("--small-disk", type=Path)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # or a child would print our lines again
    passed = [kill(work, args.kills, args.small_disk), not args.signals or signal_groups(work, args.signals)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

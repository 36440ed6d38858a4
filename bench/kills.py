"""SIGKILL a run at seeded moments, resume it, and check that it ends bit-identical to one that was left alone.

    python bench/kills.py [--kills 60] [--small-disk FOLDER]

Half of the kills come at a random time. The others come just before a random change to the run folder, which is how
they reach the inside of saving, pruning and the export. --small-disk also fills a disk of a few MB in mid-run.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch._dynamo  # noqa: F401  (imported once here, rather than in every child)

import train
from hooks import Event, Hook

CHANGES = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink"}
PHASES = {
    "tidy": "pruning",
    "write_checkpoint": "saving",
    "export": "export",
    "_write_records": "start",
    "_purge": "start",
}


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

    flags = f"--model.source scratch --model.scratch-width 32 --model.scratch-layers 1 --data.train {work}/a.txt "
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
    losses = [(line["step"], line.get("train/loss"), line.get("val/loss")) for line in lines]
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


def main(work: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=60)
    parser.add_argument("--small-disk", type=Path)
    args, rng = parser.parse_args(), random.Random(0)
    (work / "a.txt").write_text("".join(rng.choices("abc \n", k=800)))
    began = time.monotonic()
    assert status(start(work, work / "whole")) == 0
    seconds, phases, expected = time.monotonic() - began, (work / "phases").read_text().split(), outcome(work / "whole")
    killed, identical, attempt = Counter[str](), 0, 0
    while killed.total() < args.kills:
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
    print(f"{identical} of {args.kills} killed runs ended bit-identical; killed in {dict(killed)}")
    if args.small_disk:
        fill_disk(work, args.small_disk, expected)
    sys.exit(identical < args.kills)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))

"""This checkout against another commit of it. Both runs are alive at once and take turns, a step each.

python bench/against.py COMMIT FILE [--steps 6] [train.py flags]

A shared machine's speed drifts within minutes, so only the ratios of neighbouring steps can be trusted.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def take_turns(event: Any) -> None:
    """The hook in both runs: wait for a line before each step, and answer with one after it."""
    if event.name == "pre_training_step":
        print(json.dumps({"ready": True}), flush=True)
        sys.stdin.readline()
    elif event.name == "post_training_step":
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(json.dumps(event.metrics | {"peak_gb": peak_gb}), flush=True)


def _answer(run: Any) -> dict[str, float]:
    return json.loads(next(line for line in run.stdout if line.startswith('{"')))


def _step(run: Any) -> dict[str, float]:
    print(file=run.stdin, flush=True)
    metrics = _answer(run)
    _answer(run)  # it is at rest again
    return metrics


def _start(checkout: Path, out: str, flags: list[str]) -> Any:
    command = [sys.executable, str(checkout / "train.py"), "--out", out, "--hooks", f"{__file__}:take_turns", *flags]
    run = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    _answer(run)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("commit")
    parser.add_argument("file")
    parser.add_argument("--steps", type=int, default=6, help="pairs to time, after one that is not")
    args, flags = parser.parse_known_args()
    flags = ["--data.train", args.file, "--max-steps", str(args.steps + 2), "--optim.schedule", "constant", *flags]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", args.commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        theirs, ours = _start(Path(folder), f"{folder}/theirs", flags), _start(ROOT, f"{folder}/ours", flags)
        ratios = []
        try:
            for number in range(args.steps + 1):
                results = {run: _step(run) for run in ([theirs, ours] if number % 2 else [ours, theirs])}
                then, now = results[theirs], results[ours]
                ratios.append(then["train/step_seconds"] / now["train/step_seconds"])
                seconds = f"{then['train/step_seconds']:.2f} s then, {now['train/step_seconds']:.2f} s now"
                print(f"step {number + 1}: {seconds}; losses {then['train/loss']:.6f} and {now['train/loss']:.6f}")
        finally:
            for run in (theirs, ours):
                run.kill()
                run.wait()
    low, middle, high = statistics.quantiles(ratios[1:], n=4)
    print(f"{middle:.2f}x as fast as {args.commit} (quartiles {low:.2f} to {high:.2f})")
    print(f"peak memory {then['peak_gb']:.2f} GB then, {now['peak_gb']:.2f} GB now")


if __name__ == "__main__":
    main()

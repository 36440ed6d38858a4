"""The sampled tokens and the seconds that GRPO needs to reach its own held-out reward, without and with GRESO.

    python bench/skipping.py [--steps 96] [--seeds 0 1 2] [--out runs/greso_bench] [further flags of recipes.grpo]

The task is sums and differences of two numbers, from trivial to hopeless for a small model. The target is the mean of
plain GRPO's last three validations, for each seed. Validation's own tokens and seconds are not counted.
Each run's metrics are kept in --out, so the same command goes on with the runs that are missing.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = {"GRPO": ["-m", "recipes.grpo"], "GRESO": ["examples/greso.py", "--chance-step", "0.02"]}


def reward(reply: str, row: dict[str, int]) -> bool:
    return re.findall(r"^ *(\d+)\b", reply) == [str(row["answer"])]


def write_task(folder: Path, counts: dict[str, int]) -> None:
    draws, answers = random.Random(0), dict[str, int]()
    while len(answers) < sum(counts.values()):
        top = draws.choice([10, 20, 100, 1000])
        b, a = sorted(draws.randrange(top) for _ in range(2))
        answers.update([draws.choice([(f"{a} + {b}", a + b), (f"{a} - {b}", a - b)])])
    rows = [{"text": f"{task} =", "answer": x} for task, x in answers.items()]
    draws.shuffle(rows)
    for name, count in counts.items():
        (folder / f"{name}.json").write_text(json.dumps([rows.pop() for _ in range(count)]))


def metrics_of(method: str, seed: int, out: Path, flags: list[str]) -> list[dict[str, float]]:
    kept, run = out / f"{method}_{seed}.jsonl", out / "run"
    if not kept.exists():
        shutil.rmtree(run, ignore_errors=True)
        command = [sys.executable, *PROGRAMS[method], "--out", str(run), "--seed", str(seed), *flags]
        subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        if not (run / "export").exists():
            sys.exit("the run was stopped")
        shutil.copy(run / "metrics.jsonl", kept)
        shutil.rmtree(run)
    return [json.loads(line) for line in kept.read_text().splitlines()]


def cost(lines: list[dict[str, float]], target: float) -> tuple[float, float, float] | None:
    """The steps, sampled tokens and seconds up to the first validation that reaches the target."""
    tokens = seconds = 0.0
    for line in lines:
        tokens, seconds = tokens + line.get("train/sampled_tokens", 0), seconds + line.get("train/step_seconds", 0)
        if line["step"] and line.get("val/reward", -1) >= target - 1e-9:
            return line["step"], tokens, seconds
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=96)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/greso_bench"))
    args, more = parser.parse_known_args()
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    write_task(out, {"train": 128, "val": 96})
    flags = ["--data.train", str(out / "train.json"), "--data.val", str(out / "val.json")]
    flags += ["--max-steps", str(args.steps), "--grpo.reward", f"{Path(__file__).resolve()}:reward"]
    flags += ["--sample.max-new-tokens", "5", "--dtype", "float32"]
    flags += ["--optim.lr", "1e-5", "--optim.schedule", "constant", "--log.conversations", "0"]
    flags += ["--val.at-start", "--val.every-steps", "12", "--val.samples", "4"]
    flags += ["--ckpt.every-epochs", "0", "--ckpt.keep-top-k", "0", *more]

    print("| seed | method | held-out reward: first, last three | tied groups | steps | sampled tokens | seconds |")
    print("|---" * 7 + "|")
    ratios = []
    for seed in args.seeds:
        runs = {method: metrics_of(method, seed, out, flags) for method in PROGRAMS}
        rewards = {method: [x["val/reward"] for x in lines if "val/reward" in x] for method, lines in runs.items()}
        costs = {method: cost(lines, statistics.fmean(rewards["GRPO"][1:][-3:])) for method, lines in runs.items()}
        for method, lines in runs.items():
            curve = f"{rewards[method][0]:.3f}, {statistics.fmean(rewards[method][1:][-3:]):.3f}"
            tied = statistics.fmean(line["train/tied"] for line in lines if "train/tied" in line)
            spent = " | ".join(f"{x:,.0f}" for x in costs[method] or ()) or "not reached | |"
            print(f"| {seed} | {method} | {curve} | {tied:.0%} | {spent} |", flush=True)
        if costs["GRPO"] and costs["GRESO"]:
            ratios.append([plain / ours for plain, ours in zip(costs["GRPO"], costs["GRESO"], strict=True)])
    if len(ratios) == len(args.seeds):  # a mean that left out the seeds which never got there would flatter GRESO
        _, tokens, seconds = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"\nGRPO / GRESO: tokens {tokens:.2f}, seconds {seconds:.2f}")


if __name__ == "__main__":
    main()

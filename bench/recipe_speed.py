"""The recipes against TRL's trainers, in turn, on the same model and rows, in float32.

    python bench/recipe_speed.py dpo|reward PAIRS.json [--steps 4] [--micro-rows 1 2 4 8] [--rounds 1]
    python bench/recipe_speed.py grpo|distill GSM8K.jsonl [--steps 2]
    python bench/recipe_speed.py agents FOLDER     the rows and the taught model of docs/agents.md

A step's time leaves out the first step, which warms up. Ours includes its share of DPO's reference pass. Where replies
are sampled, the two sides draw different ones, so time is counted for each sampled token.
"""

import argparse
import importlib
import json
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import harness

from puretune import files, options
from hooks import Event
from puretune.rows import prompt_of
from puretune.rows.shapes import pair_of

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH_SIZES = {"dpo": 8, "reward": 8, "grpo": 4, "distill": 8, "agents": 4}
NEW_TOKENS = 128
GAME = f"{harness.ROOT}/examples/guess.py:Game"


def scattered(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """A reward under which no group ties, so that we skip no computation."""
    return [float(sum(ids) % 101) for ids in completion_ids]


def run_ours(job: harness.Result) -> harness.Result:
    recipe = importlib.import_module(f"recipes.{job['recipe'].replace('agents', 'grpo')}")
    result: harness.Result = {"ends": [], "sampled": [], "before": 0.0}

    def clock(event: Event) -> None:
        if event.name == "post_training_step":
            result["ends"].append(time.time())
            result["sampled"].append(event.metrics["train/trained_tokens"])

    if job["recipe"] == "dpo":
        make_feed = recipe.make_feed

        def timed(*arguments: Any) -> Any:
            began, feed = time.time(), make_feed(*arguments)
            result["before"] = time.time() - began
            return feed

        vars(recipe)["make_feed"] = timed
    own_flags = {"grpo": ["--grpo.reward", f"{__file__}:scattered"], "distill": ["--distill.teacher", TEACHER]}
    own_flags["agents"] = [*own_flags["grpo"], "--grpo.env", GAME, "--model.source", job["source"]]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.json").write_text(json.dumps(job["rows"]))
        flags = [
            "--data.train",
            f"{folder}/rows.json",
            "--out",
            f"{folder}/run",
            "--data.no-shuffle",
            "--data.no-cache",
        ]
        flags += ["--batch-size", str(job["batch_size"]), "--optim.lr", "1e-6", "--dtype", "float32"]
        if job["recipe"] in own_flags:
            flags += [*own_flags[job["recipe"]], "--sample.max-new-tokens", str(NEW_TOKENS)]
        recipe.run(options.parse(recipe.Config, flags), [clock])
    return result


def read_rows(path: str, recipe: str, count: int) -> list[dict[str, Any]]:
    """As lists of messages, which both sides take. Identical pairs are left out, since we would drop them."""
    if recipe == "agents":
        return list(map(json.loads, Path(path, "train.jsonl").read_text().splitlines()))[:count]
    rows = []
    for _, record in islice(files.read(files.find([path])[0], bool), 4 * count):
        row = {"prompt": getattr(prompt_of(record), "messages", None)}
        if recipe in ("dpo", "reward"):
            row["chosen"], row["rejected"] = (side.messages[-1:] for side in pair_of(record))
        if "chosen" not in row or row["chosen"] != row["rejected"]:
            rows.append(row)
    return rows[:count]


def seconds(result: harness.Result, per_token: bool) -> float:
    steps = len(result["ends"])
    total = result["ends"][-1] - result["ends"][0] + result.get("before", 0) * (steps - 1) / steps
    return total / (sum(result["sampled"][1:]) if per_token else steps - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe", choices=BATCH_SIZES)
    parser.add_argument("file")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1, help="run everything this often, and report medians")
    parser.add_argument("--micro-rows", type=int, nargs="*", default=[1, 2, 4, 8], help="TRL's micro-batches to try")
    args = parser.parse_args()
    size, per_token = BATCH_SIZES[args.recipe], args.recipe not in ("dpo", "reward")
    job = {"recipe": args.recipe, "batch_size": size, "rows": read_rows(args.file, args.recipe, size * args.steps)}
    source = f"{args.file}/taught/export" if args.recipe == "agents" else STUDENT
    job.update(source=source, teacher=TEACHER, new_tokens=NEW_TOKENS, game=GAME)

    runs: dict[str, list[harness.Result]] = {}
    for _ in range(args.rounds):
        runs.setdefault("puretune", []).append(harness.run_peer(job, script="recipe_speed.py"))
        for rows in args.micro_rows:
            result = harness.run_peer(job | {"micro_rows": rows}, script="recipe_peers.py")
            runs.setdefault(f"TRL, micro-batch {rows}", []).append(result)
    times = {name: [seconds(result, per_token) for result in results] for name, results in runs.items()}
    ours, unit = statistics.median(times["puretune"]), "ms a sampled token" if per_token else "s a step"
    harness.table(
        [
            {
                "trainer": name,
                unit: " ".join(f"{x * (1000 if per_token else 1):.2f}" for x in times[name]),
                "over ours": f"{statistics.median(times[name]) / ours:.2f}x",
                "peak GB": f"{max(result['peak_gb'] for result in results):.2f}",
            }
            for name, results in runs.items()
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].endswith(".json"):  # our side, in a process of its own
        measured = run_ours(json.loads(Path(sys.argv[1]).read_text()))
        print(json.dumps(measured | {"peak_gb": harness.peak_gb()}))
    else:
        main()

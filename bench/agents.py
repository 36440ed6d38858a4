"""Time the game of docs/agents.md as an agent against the same game as a class, and draw what a run has learned.

python bench/agents.py runs/guess/played [--picture docs/agents.png]

The run's export plays one group whose episodes share a prompt of 512 tokens. Both forms must draw the same tokens.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import ROOT
from matplotlib.figure import Figure

import train
from puretune import hf, launch, rollout
from puretune.decoding import SampleConfig
from puretune.job import plan
from puretune.template import decode, encode

GAME, AGENT = f"{ROOT}/examples/guess.py:Game", f"{ROOT}/examples/guess.py:play"
RULES = "Each guess is a whole number. After a guess you hear whether my number is higher or lower. "


def draw(run: Path, picture: str) -> None:
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    won = "found" if any("train/found" in line for line in lines) else "reward/found"  # the agent's, or the class's
    for axes, name, title in zip(figure.subplots(1, 2), ["reward", won], ["Reward", "Share of games won"], strict=True):
        for split, label, style in [("train", "training", {"alpha": 0.4}), ("val", "held out", {"marker": "o"})]:
            points = [(line["step"], line[f"{split}/{name}"]) for line in lines if f"{split}/{name}" in line]
            axes.plot(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
        axes.set(title=title, xlabel="step")
        axes.legend(loc="lower right")
    figure.savefig(picture, dpi=100)


def compare(export: Path, folder: Path, agent: rollout.Agent, rounds: int, size: int) -> None:
    (folder / "row.jsonl").write_text('{"least": 11, "secret": 12}\n')
    flags = ["--model.source", export, "--data.train", folder / "row.jsonl", "--out", folder, "--data.no-cache"]
    job = plan(train.parse(list(map(str, flags))), encode=agent.reading)
    params, game = hf.load_weights(job.net, job.net.shapes, job.world, job.dtype), launch.load_named(GAME, "bench")
    forms: dict[str, Any] = {"class": rollout.load_environment(GAME), "agent": agent}

    def play(form: Any, seed: int, size: int, most: int = 40) -> list[rollout.Episode]:
        with form.leaving():
            return rollout.play(job, params, job.rows_at(1), [[seed]], SampleConfig(most), size, form, max_turns=4)

    [[(context, _)]] = [episode.turns for episode in play(agent, 0, 1, most=1)]  # which also warms up
    rules, reset = decode(job.tokenizer, encode(job.tokenizer, RULES * 99)[: 512 - len(context)]), game.reset
    game.reset = lambda self, **row: f"{rules} {reset(self, **row)}"
    ratios = []
    for round in range(rounds):
        seconds, turns = {}, {}
        for name in sorted(forms, reverse=round % 2 == 1):
            began = time.perf_counter()
            episodes = play(forms[name], round, size)
            seconds[name] = time.perf_counter() - began
            turns[name] = [(context, reply.ids) for episode in episodes for context, reply in episode.turns]
        assert turns["agent"] == turns["class"]
        ratios.append(seconds["agent"] / seconds["class"])
        played = f"{len(turns['agent'])} replies, after {len(turns['agent'][0][0])} common tokens"
        print(f"{played}: the class {seconds['class']:.2f} s, the agent {seconds['agent']:.2f} s")
    print(f"The agent takes {statistics.median(ratios):.2f} times as long.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("run", type=Path)
    parser.add_argument("--picture")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--group-size", type=int, default=8)
    args = parser.parse_args()
    if args.picture:
        draw(args.run, args.picture)
    with tempfile.TemporaryDirectory() as folder, rollout.open_agent(AGENT, rollout.Limits(), 60) as agent:
        compare(args.run / "export", Path(folder), agent, args.rounds, args.group_size)

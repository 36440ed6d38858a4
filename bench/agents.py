"""Draw what the GRPO run of docs/agents.md has learned.

python bench/agents.py runs/guess/played [--picture docs/agents.png]
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("run", type=Path)
parser.add_argument("--picture", default="docs/agents.png")
args = parser.parse_args()
lines = list(map(json.loads, (args.run / "metrics.jsonl").read_text().splitlines()))

figure = Figure(figsize=(8, 2.9), layout="constrained")
titles = {"reward": "Reward", "reward/found": "Share of games won"}
for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
    for split, label, style in [("train", "training", {"alpha": 0.4}), ("val", "held out", {"marker": "o"})]:
        points = [(line["step"], line[f"{split}/{name}"]) for line in lines if f"{split}/{name}" in line]
        axes.plot(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
    axes.set(title=title, xlabel="step")
    axes.legend(loc="lower right")
figure.savefig(args.picture, dpi=100)

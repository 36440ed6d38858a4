"""Train with puretune and with TRL under the same settings, and draw the two loss curves.

    OMP_NUM_THREADS=1 python bench/learning.py FILE.json [--train-rows 935] [--picture docs/learning.png]

FILE is a JSON array. Its first rows are trained for one epoch, and the rest are held out.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("file", type=Path)
parser.add_argument("--train-rows", type=int, default=935)
parser.add_argument("--picture", default="docs/learning.png")
args, flags = parser.parse_known_args()
records = json.loads(args.file.read_text())
with tempfile.TemporaryDirectory() as folder:
    for name, part in {"train": records[: args.train_rows], "val": records[args.train_rows :]}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(part))
        flags += [f"--data.{name}", f"{folder}/{name}.json"]
    flags += ["--optim.schedule", "constant"]
    job = harness.peer_job(flags) | {"peer": "trl", "micro_rows": 4}
    with ThreadPoolExecutor() as side_by_side:  # nothing here is timed
        ours, theirs = side_by_side.submit(harness.run_ours, flags), side_by_side.submit(harness.run_peer, job)
    results = {"puretune": ours.result(), "TRL": theirs.result()}

figure = Figure(figsize=(7, 3.5), layout="constrained")
axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "training loss", "title": args.file.name})
for (name, result), width in zip(results.items(), (3, 1), strict=True):
    label = f"{name}: held-out loss {result['held_out']:.4f}"
    axes.plot(range(1, len(result["losses"]) + 1), result["losses"], linewidth=width, label=label)
    print(label)
axes.legend()
figure.savefig(args.picture, dpi=110)
print(f"largest gap between the curves: {harness.loss_gap(*results.values()):.0e} of the loss")

"""SFT, then DPO and a reward model from its export, then GRPO from DPO's; and a picture of what each learns.

    python bench/chain.py INSTRUCTIONS.json PAIRS.json [--out runs/chain] [--picture docs/chain.png]

A stage that has finished is not run again.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import harness
from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("instructions", type=Path)
parser.add_argument("pairs", type=Path)
parser.add_argument("--out", type=Path, default=Path("runs/chain"))
parser.add_argument("--picture", default="docs/chain.png")
args = parser.parse_args()
out = args.out.resolve()

# The pairs are made from the first instructions, so SFT gets the last ones, and sees no held-out prompt.
out.mkdir(parents=True, exist_ok=True)
(out / "instructions.json").write_text(json.dumps(json.loads(args.instructions.read_text())[-200:]))
held_out = "--data.val-fraction 0.2 --val.at-start --val.every-steps 4 --ckpt.every-epochs 0"
on_pairs = f"--model.source {out}/sft/export --data.train {args.pairs.resolve()} {held_out}"
on_sums = "--val.every-steps 2 --sample.max-new-tokens 16"
# Name -> its module, its flags, and the metric to draw.
STAGES = {
    "sft": ("train", f"--data.train {out}/instructions.json {held_out}", "val/loss"),
    "dpo": ("recipes.dpo", f"{on_pairs} --optim.lr 5e-6", "val/accuracy"),
    "reward": ("recipes.reward", f"{on_pairs} --optim.lr 5e-5", "val/accuracy"),
    "grpo": ("recipes.grpo", f"--model.source {out}/dpo/export {on_sums}", "val/reward"),
}
TITLES = {"sft": "SFT", "dpo": "DPO, from SFT", "reward": "Reward model, from SFT", "grpo": "GRPO, from DPO"}

figure = Figure(figsize=(11, 2.8), layout="constrained")
for axes, (name, (module, flags, metric)) in zip(figure.subplots(1, len(STAGES)), STAGES.items(), strict=True):
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", module, *flags.split(), "--out", out / name], cwd=harness.ROOT, check=True)
    lines = map(json.loads, (out / name / "metrics.jsonl").read_text().splitlines())
    steps, values = zip(*((line["step"], line[metric]) for line in lines if metric in line), strict=True)
    print(
        f"{name}: {metric} {values[0]:.3f} -> {values[-1]:.3f} in {steps[-1]} steps, {time.monotonic() - began:.0f} s"
    )
    axes.plot(steps, values, marker="o")
    axes.set(title=TITLES[name], xlabel="step", ylabel=metric.replace("val/", "held-out "))
    axes.set_ylim(0, 1.1 * max(values) if name == "sft" else 1.02)
    axes.xaxis.get_major_locator().set_params(integer=True)
figure.savefig(args.picture, dpi=100)

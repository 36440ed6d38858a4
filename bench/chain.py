"""The README's chain: SFT, then DPO and a reward model from its export, then GRPO from DPO's.

    python bench/chain.py [INSTRUCTIONS.json PAIRS.json] [--lora.rank N] [--out runs/chain] [--picture FILE.png]

With no files, each stage is its demo. The table gives each stage's held-out figure before training, after it, and
measured again on the export. A stage that has finished is not run again.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import harness
import torch
from matplotlib.figure import Figure

import data
from puretune import hf, options, prepare, rollout
from puretune.job import plan
from recipes import dpo
from safeio import aligned

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("files", type=Path, nargs="*")
parser.add_argument("--lora.rank", dest="rank", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/chain"))
parser.add_argument("--picture")
args = parser.parse_args()
out = args.out.resolve()

# Name -> its module, the stage that it starts from, and its metrics. The first is drawn.
STAGES = {
    "sft": ("train", None, ["val/loss"]),
    "dpo": ("recipes.dpo", "sft", ["val/accuracy", "val/margin"]),
    "reward": ("recipes.reward", "sft", ["val/accuracy", "val/margin"]),
    "grpo": ("recipes.grpo", "dpo", ["val/reward"]),
}
TITLES = {"sft": "SFT", "dpo": "DPO, from SFT", "reward": "Reward model, from SFT", "grpo": "GRPO, from DPO"}


def flags_for(instructions: Path, pairs: Path) -> dict[str, str]:
    """The pairs are made from the first instructions, so SFT gets the last ones, and sees no held-out prompt."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "instructions.json").write_text(json.dumps(json.loads(instructions.read_text())[-200:]))
    held_out = "--data.val-fraction 0.2 --val.at-start --val.every-steps 4 --ckpt.every-epochs 0"
    return {
        "sft": f"--data.train {out}/instructions.json {held_out}",
        "dpo": f"--data.train {pairs.resolve()} {held_out}" + ("" if args.rank else " --optim.lr 5e-6"),
        "reward": f"--data.train {pairs.resolve()} {held_out}" + ("" if args.rank else " --optim.lr 5e-5"),
        "grpo": "--val.every-steps 2 --sample.max-new-tokens 16",
    }


def run(module: str, *flags: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, flags)], cwd=harness.ROOT, check=True)


def leads(model: Path) -> torch.Tensor:
    """For each of DPO's held-out pairs, by how much the model finds the chosen reply likelier than the rejected."""
    flags = ["--config", out / "dpo/config.toml", "--model.source", model, "--out", out / "dpo-scores"]
    job = plan(options.parse(dpo.Config, list(map(str, flags))), encode=prepare.PAIRS, trains=False)
    rows = [data.row(job.held_out["val"], i) for i in range(len(job.held_out["val"].members))]
    params, found = hf.load_weights(job.net, job.net.shapes, job.world, job.dtype), []
    for row, logprobs in zip(rows, rollout.forward(job, params, rows), strict=True):
        chosen = sum(int(one.trained.sum()) for one in row.sequences[: int(row.numbers["chosen_sequences"])])
        found.append(logprobs[:chosen].sum() - logprobs[chosen:].sum())
    return torch.stack(found)


def from_the_export(name: str, module: str) -> dict[str, float]:
    if name == "dpo":  # --val.only has no reference to compare with
        margins = dpo.DpoConfig().scale * (leads(out / "dpo/export") - leads(out / "sft/export"))
        return {"val/accuracy": float((margins > 0).float().mean()), "val/margin": float(margins.mean())}
    again = "--config", out / name / "config.toml", "--model.source", out / name / "export", "--val.generate", 0
    run(module, *again, "--val.only", "--out", out / f"{name}-scores")
    return json.loads((out / f"{name}-scores/evaluation.json").read_text())["metrics"]


figure = Figure(figsize=(11, 2.8), layout="constrained")
own_flags = flags_for(*args.files) if args.files else dict.fromkeys(STAGES, "")
table = [["stage", "held out", "before", "after", "export", "steps", "seconds"]]
for axes, (name, (module, start, metrics)) in zip(figure.subplots(1, len(STAGES)), STAGES.items(), strict=True):
    source = ["--model.source", out / start / "export"] if start else []
    began = time.monotonic()
    run(module, *source, *own_flags[name].split(), "--lora.rank", args.rank, "--out", out / name)
    seconds, exported = time.monotonic() - began, from_the_export(name, module)

    lines = map(json.loads, (out / name / "metrics.jsonl").read_text().splitlines())
    scored = [line for line in lines if metrics[0] in line]
    for metric in metrics:
        figures = (f"{scores[metric]:.4f}" for scores in (scored[0], scored[-1], exported))
        table.append([name, metric.removeprefix("val/"), *figures, str(scored[-1]["step"]), f"{seconds:.0f}"])
    values = [line[metrics[0]] for line in scored]
    axes.plot([line["step"] for line in scored], values, marker="o")
    axes.set(title=TITLES[name], xlabel="step", ylabel=metrics[0].replace("val/", "held-out "))
    axes.set_ylim(0, 1.1 * max(values) if name == "sft" else 1.02)
    axes.xaxis.get_major_locator().set_params(integer=True)
figure.savefig(args.picture or out / "chain.png", dpi=100)
print(aligned(table, gap=3))

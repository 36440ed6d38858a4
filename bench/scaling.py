"""Under torchrun: a rank's peak memory, replicated and sharded; and step time beside PyTorch's DDP and FSDP2.

python bench/scaling.py FILE [--steps 5] [train.py flags]
"""

import argparse

import harness

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("file")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--memory-ranks", type=int, default=4)
parser.add_argument("--speed-ranks", type=int, default=2)
args, flags = parser.parse_known_args()
flags = ["--data.train", args.file, "--max-steps", str(args.steps), "--optim.schedule", "constant", *flags]
job = harness.peer_job(flags)

rows = []
for options, peer in [([], "ddp"), (["--shard"], "fsdp2")]:
    ours = harness.run_ours([*flags, *options], args.speed_ranks, hooks=("clock", "traffic"))
    theirs = harness.run_peer(job | {"peer": peer}, args.speed_ranks)
    seconds = [(result["ends"][-1] - result["ends"][0]) / (args.steps - 1) for result in (ours, theirs)]
    peak = harness.run_ours([*flags, *options, "--max-steps", "2"], args.memory_ranks)["peak_gb"]
    row = {"mode": "sharded" if options else "replicated", f"peak GB on {args.memory_ranks} ranks": f"{peak:.2f}"}
    row |= {f"peak GB on {args.speed_ranks}": f"{ours['peak_gb']:.2f}", "s a step": f"{seconds[0]:.2f}"}
    row |= {"peer": f"{peer} {seconds[1]:.2f}", "time over the peer's": f"{seconds[0] / seconds[1]:.2f}"}
    sent = (ours["loopback"][-1] - ours["loopback"][0]) / (args.steps - 1) / args.speed_ranks
    row["GB a rank sends over loopback in a step"] = f"{sent / 1e9:.2f}"
    rows.append(row | {"loss gap": f"{harness.loss_gap(ours, theirs):.0e}"})
harness.table(rows)

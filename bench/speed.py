"""puretune against TRL's SFTTrainer, in turn, on the same model, rows, order and precision.

python bench/speed.py FILE [--peer trl|loop] [--steps 8] [--rounds 1] [train.py flags, such as --lora.rank 16]
"""

import argparse
import statistics
import time

import harness
import torch

import parallel


def matmul_rate(dtype: str = "auto") -> float:
    """The best FLOP/s that this device gives for a large matrix product in the compute dtype."""
    device = parallel.find_world().device
    size = 8192 if device.type == "cuda" else 1024
    a, b, out = torch.randn(3, size, size, device=device, dtype=parallel.compute_dtype(dtype, device))
    seconds = []
    for _ in range(100):
        began = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("--peer", choices=["trl", "loop"], default="trl", help="loop: transformers with fused AdamW")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1, help="run everything this often, and report medians")
    parser.add_argument("--micro-rows", type=int, nargs="+", default=[1, 2, 4, 8], help="TRL's micro-batches to try")
    args, flags = parser.parse_known_args()
    flags = ["--data.train", args.file, "--max-steps", str(args.steps), "--optim.schedule", "constant", *flags]
    job = harness.peer_job(flags) | {"peer": args.peer}
    dtype = "bfloat16" if job["bfloat16"] else "float32"
    rate = matmul_rate(dtype)
    peers = {f"TRL, micro-batch {n}": n for n in args.micro_rows} if args.peer == "trl" else {"transformers loop": 1}
    runs: dict[str, list[harness.Result]] = {name: [] for name in ["puretune", *peers]}
    for _ in range(args.rounds):
        runs["puretune"].append(harness.run_ours(flags))
        for name, rows in peers.items():
            try:
                runs[name].append(harness.run_peer(job | {"micro_rows": rows}))
            except RuntimeError as error:
                print(f"{name} failed: {str(error).splitlines()[-1]}")
    runs = {name: results for name, results in runs.items() if results}
    speeds = {name: [harness.tokens_per_second(r, job) for r in results] for name, results in runs.items()}
    ours, best = runs["puretune"][0], max(statistics.median(speeds[name]) for name in peers if name in runs)
    harness.table(
        [
            {
                "trainer": name,
                "tokens/s": " ".join(f"{speed:.0f}" for speed in speeds[name]),
                "against the best peer": f"{statistics.median(speeds[name]) / best:.2f}x",
                "peak GB": f"{max(r['peak_gb'] for r in results):.2f}",
                "first step ends, s": f"{statistics.median(r['ends'][0] - r['began'] for r in results):.0f}",
                "largest loss gap": f"{harness.loss_gap(ours, results[0]):.0e}",
            }
            for name, results in runs.items()
        ]
    )
    steps, wall = ours["steps"][1:], ours["ends"][-1] - ours["ends"][0]
    share = sum(step["train/flops"] for step in steps) / wall / max(rate, matmul_rate(dtype))
    computing = sum(step["train/step_seconds"] - step["train/data_seconds"] for step in steps)
    print(f"puretune reaches {share:.0%} of the matrix-product rate ({rate / 1e9:.0f} GFLOP/s)")
    print(f"hooks, logging and data take {1 - computing / wall:.2%} of its time")
    # LoRA starts from other random adapters than PEFT's, so its losses agree exactly only at the first step.
    tolerance = 5e-2 if job["lora"] or job["bfloat16"] else 1e-3
    if any(harness.loss_gap(ours, results[0]) > tolerance for results in runs.values()):
        raise SystemExit("the losses do not agree")


if __name__ == "__main__":
    main()

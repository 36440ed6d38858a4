"""What the benchmarks share: run puretune or a peer in a fresh process, and read back its timings."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import data  # noqa: E402
import train  # noqa: E402
from hooks import Event  # noqa: E402
from puretune.job import plan  # noqa: E402

Result = dict[str, Any]
_seen: Result = {"ends": [], "losses": [], "steps": [], "loopback": []}


def peak_gb() -> float:
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host) / 1e9


def clock(event: Event) -> None:
    """The hook that times our runs. It prints last, so its peak memory includes the final save and the export."""
    if event.name == "post_training_step":
        _seen["ends"].append(time.time())
        _seen["losses"].append(event.metrics["train/loss"])
        _seen["steps"].append(event.metrics)
    elif event.name == "post_training":
        os.write(1, (json.dumps({"peak_gb": peak_gb()}) + "\n").encode())
        if event.rank == 0:
            Path(event.config.out, "clock.json").write_text(
                json.dumps(_seen | {"held_out": event.metrics.get("val/loss")})
            )


def traffic(event: Event) -> None:
    """The hook that notes the bytes sent over loopback, for `clock` to report."""
    if event.name == "post_training_step":
        _seen["loopback"].append(int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text()))


def _run(arguments: list[str], ranks: int) -> tuple[float, list[Result]]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    began = time.time()
    done = subprocess.run(
        [sys.executable, *(launcher if ranks > 1 else []), *arguments], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return began, [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]


def run_ours(flags: list[str], ranks: int = 1, hooks: tuple[str, ...] = ("clock",)) -> Result:
    addresses = [f"{__file__}:{name}" for name in hooks]
    with tempfile.TemporaryDirectory() as out:
        began, printed = _run([str(ROOT / "train.py"), "--out", out, "--hooks", *addresses, *flags], ranks)
        result = json.loads(Path(out, "clock.json").read_text())
    return result | {"began": began, "peak_gb": max(line["peak_gb"] for line in printed)}


def run_peer(job: Result, ranks: int = 1, script: str = "peers.py") -> Result:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job, file)
        file.flush()
        began, printed = _run([str(ROOT / "bench" / script), file.name], ranks)
    return printed[-1] | {"began": began}


def peer_job(flags: list[str]) -> Result:
    """The very tokens, labels and order that puretune trains on under these flags."""
    job = plan(train.parse(flags))
    config = job.config

    def plain(rows: list[Any]) -> list[Result]:
        sequences = [sequence for row in rows for sequence in row.sequences]
        return [
            {"input_ids": s.ids.tolist(), "labels": (s.ids * s.trained - 100 * ~s.trained).tolist()} for s in sequences
        ]

    seed = config.seed if config.data.shuffle else None
    steps = [
        plain(data.batch_at(job.sets["train"], config.batch_size, seed, i + 1)) for i in range(job.schedule.total_steps)
    ]
    held_out = plain(data.batch_at(job.sets["val"], 10**9, None, 1)) if "val" in job.sets else []
    return {
        "source": str(job.source.folder),
        "lr": config.optim.lr,
        "lora": config.lora.rank,
        "bfloat16": job.dtype == torch.bfloat16,
        "steps": steps,
        "held_out": held_out,
    }


def tokens_per_second(result: Result, job: Result) -> float:
    """From the end of the first step to the end of the last, so all that happens between steps is counted."""
    tokens = sum(len(row["input_ids"]) for step in job["steps"][1:] for row in step)
    return tokens / (result["ends"][-1] - result["ends"][0])


def loss_gap(ours: Result, theirs: Result) -> float:
    return max(abs(a - b) / b for a, b in zip(ours["losses"], theirs["losses"], strict=True))


def table(rows: list[Result]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)

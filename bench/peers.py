"""The trainers we are measured against. `python bench/peers.py JOB.json` trains and prints its timings as JSON.

A job holds the token ids of every row of every step, so all contenders see the same rows in the same order.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

Job = dict[str, Any]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.time()


def peak_gb() -> float:
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host) / 1e9


def load(job: Job) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(job["source"], dtype=torch.float32)


def run_trl(job: Job) -> Job:
    import datasets
    import peft
    import trl

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(now())

    micro, rank = job["micro_rows"], job["lora"]
    args = trl.SFTConfig(
        output_dir=tempfile.mkdtemp(),
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=len(job["steps"][0]) // micro,
        per_device_eval_batch_size=1,
        num_train_epochs=1,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        bf16=job["bfloat16"],
        use_cpu=DEVICE == "cpu",
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer: Any = trl.SFTTrainer(
        load(job),
        args,
        train_dataset=datasets.Dataset.from_list([row for step in job["steps"] for row in step]),
        eval_dataset=datasets.Dataset.from_list(job["held_out"]) if job.get("held_out") else None,
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        callbacks=[Clock()],
    )
    trainer.train()
    result: Job = {"ends": ends, "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]}
    if job.get("held_out"):
        with torch.no_grad():
            total = sum(float(summed_loss(trainer.model.eval(), row, job["bfloat16"])) for row in job["held_out"])
        result["held_out"] = total / count_targets(job["held_out"])
    return result


def count_targets(rows: list[Job]) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def summed_loss(model: Any, row: Job, bfloat16: bool) -> torch.Tensor:
    batch = {key: torch.tensor([ids], device=DEVICE) for key, ids in row.items()}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
        return model(**batch, use_cache=False, num_items_in_batch=1).loss


def run_loop(job: Job) -> Job:
    """transformers and fused AdamW, a row at a time: alone, or under torchrun with DDP or FSDP2."""
    from contextlib import nullcontext

    import torch.distributed as dist

    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    model = load(job).to(DEVICE).train()
    if size > 1:
        dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if job["peer"] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if job["peer"] == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(DEVICE, (size,))
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), job["lr"], weight_decay=0.0, fused=True)
    ends, losses = [], []
    for step in job["steps"]:
        mine, total = step[rank::size], torch.zeros((), device=DEVICE)
        for row in mine:
            with model.no_sync() if job["peer"] == "ddp" and row is not mine[-1] else nullcontext():
                loss = summed_loss(model, row, job["bfloat16"]) / count_targets(step)
                (loss * size).backward()  # the wrappers average over ranks
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if size > 1:
            dist.all_reduce(total)
        losses.append(float(total))
        ends.append(now())
    return {"ends": ends, "losses": losses}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    result = run_trl(job) if job["peer"] == "trl" else run_loop(job)
    result["peak_gb"] = peak_gb()
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result))

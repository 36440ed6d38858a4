"""TRL's side of recipe_speed.py. `python bench/recipe_peers.py JOB.json` trains and prints its timings as JSON."""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peers
import torch
import transformers
import trl
import trl.chat_template_utils


def scattered(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [float(sum(ids) % 101) for ids in completion_ids]


def make_trainer(job: peers.Job, folder: str) -> Any:
    recipe, rows = job["recipe"], datasets.Dataset.from_list(job["rows"])
    sequences = job["batch_size"] * (8 if recipe in ("grpo", "agents") else 1)
    usual: dict[str, Any] = {
        "output_dir": folder,
        "per_device_train_batch_size": job["micro_rows"],
        "gradient_accumulation_steps": sequences // job["micro_rows"],
        "num_train_epochs": 1,
        "learning_rate": 1e-6,
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if recipe in ("dpo", "reward"):
        usual["train_sampling_strategy"] = "sequential"
    else:
        usual.update(max_completion_length=job["new_tokens"], shuffle_dataset=False)
    if recipe == "dpo":
        return trl.DPOTrainer(job["source"], args=trl.DPOConfig(**usual), train_dataset=rows)
    if recipe == "reward":
        return trl.RewardTrainer(job["source"], args=trl.RewardConfig(**usual), train_dataset=rows)
    reward: Any = scattered
    if recipe == "agents":  # its limit on tokens is for a whole episode, and it does not know the template
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job["source"])
        tokenizer.response_template = trl.chat_template_utils.qwen3_template
        usual.update(max_completion_length=256, max_tool_calling_iterations=3)
        game = runpy.run_path(job["game"].rpartition(":")[0])["Game"]
        parts = {"train_dataset": rows, "processing_class": tokenizer, "environment_factory": game}
        return trl.GRPOTrainer(job["source"], reward, args=trl.GRPOConfig(**usual), **parts)
    if recipe == "grpo":
        return trl.GRPOTrainer(job["source"], reward, args=trl.GRPOConfig(**usual), train_dataset=rows)
    config = trl.DistillationConfig(**usual, teacher_model_init_kwargs={"dtype": "float32"})
    return trl.DistillationTrainer(job["source"], job["teacher"], args=config, train_dataset=rows)


def run(job: peers.Job) -> peers.Job:
    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(peers.now())

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(job, folder)
        trainer.add_callback(Clock())
        trainer.train()
    replies = job["batch_size"] * (8 if job["recipe"] in ("grpo", "agents") else 1)
    steps = [line for line in trainer.state.log_history if "loss" in line]
    return {"ends": ends, "sampled": [replies * line.get("completions/mean_length", 0) for line in steps]}


if __name__ == "__main__":
    result = run(json.loads(Path(sys.argv[1]).read_text()))
    print(json.dumps(result | {"peak_gb": peers.peak_gb()}))

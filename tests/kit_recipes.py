"""Rows, rewards and flags with which each recipe runs on a tiny model."""

import importlib

import kit

from puretune import options

EXTRAS = {
    "dpo": [],
    "reward": ["--lora.rank", 2],
    "grpo": ["--grpo.beta", 0.1, "--grpo.updates", 2, "--grpo.env", "rewards.py:again"],
    "distill": ["--distill.on-policy", 0.5],
}
REWARDS = """
def length(reply, row):
    return len(reply) % 5 * (row["n"] != 1)

def as_trl(completion_ids, n, **others):
    return [None if i == 2 and ids[0] % 2 else float(sum(ids) % 3 * (i != 1)) for ids, i in zip(completion_ids, n)]

def lonely(reply):
    return 1

def again(messages, row):
    return [{"role": "user", "content": "why"}] if len(messages) < 4 else None
"""


def run(recipe, *flags, hooks=()):
    module = importlib.import_module(f"recipes.{recipe}")
    return module.run(options.parse(module.Config, [str(flag) for flag in flags]), hooks)


def pairs(count, seed=0):
    chosen, others = kit.chat_rows(count, seed), kit.chat_rows(count, seed + 50)
    return [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": other["messages"][-1:]}
        for row, other in zip(chosen, others, strict=True)
    ]


def prompts(count, seed=0):
    return [{"prompt": row["messages"][:-1], "n": i} for i, row in enumerate(kit.chat_rows(count, seed))]

"""1 if a reply's final answer is the row's, as GSM8K writes it after ####.

    python train.py --data.train train.jsonl --data.val test.jsonl \
        --val.generate 16 --val.reward examples/gsm8k_reward.py:reward
"""

import re
from typing import Any


def final_answer(text: str) -> float | None:
    """The first number after ####, or else the last number."""
    _, marked, rest = text.replace(",", "").rpartition("####")
    numbers = re.findall(r"(?:(?<![\d)])-)?\d+(?:\.\d+)?", rest)
    return float(numbers[0 if marked else -1]) if numbers else None


def reward(reply: str, row: dict[str, Any]) -> float:
    expected = final_answer(str(row["answer"] if "answer" in row else row["messages"][-1]["content"]))
    return float(expected is not None and final_answer(reply) == expected)

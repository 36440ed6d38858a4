"""1 if a reply's final answer is the row's, as GSM8K writes it after ####. A row with no number for an answer scores 0.

    python train.py --data.train train.jsonl --data.val test.jsonl \
        --val.generate 16 --val.reward examples/gsm8k_reward.py:reward
"""

import re
from typing import Any

from puretune.safeio import UserError

from puretune import rows


def final_answer(text: str) -> float | None:
    """The first number after ####, or else the last number."""
    _, marked, rest = text.replace(",", "").rpartition("####")
    numbers = re.findall(r"(?:(?<![\d)])-)?\d+(?:\.\d+)?", rest)
    return float(numbers[0 if marked else -1]) if numbers else None


def expected_text(row: Any) -> str:
    """The row's `answer`, or else its last reply, in any shape that puretune reads."""
    if isinstance(row, dict) and row.get("answer") is not None:
        return str(row["answer"])
    try:
        said = rows.parse(row)
    except UserError:  # a lone prompt, a pair, or columns of the user's own
        return ""
    if isinstance(said, str):
        return said
    replies = [message["content"] for message in said.messages if message["role"] == "assistant"]
    return replies[-1] if replies else ""


def reward(reply: str, row: dict[str, Any]) -> float:
    expected = final_answer(expected_text(row))
    return float(expected is not None and final_answer(reply) == expected)

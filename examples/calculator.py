"""An environment for GRPO: a calculator that the model calls by writing <calc>23*14</calc>.

    python -m recipes.grpo --data.train examples/demo/products.jsonl --grpo.env examples/calculator.py:environment \\
        --grpo.reward examples/gsm8k_reward.py:reward --sample.max-new-tokens 16 --optim.lr 1e-5

Each row shows one worked example, and then asks for a product that the model cannot work out by itself.
"""

import operator
import re
from typing import Any

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def environment(messages: list[dict[str, Any]], row: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Answer a call with a tool turn. A reply with no call is the final answer, and ends the episode."""
    call = re.search(r"<calc>(.*?)</calc>", messages[-1]["content"], re.DOTALL)
    if not call:
        return None
    parts = re.fullmatch(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*", call[1])  # what a model writes is never run
    result = str(OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))) if parts else "Write two numbers and +, - or *."
    return [{"role": "tool", "content": result}]

"""Train on a task from reasoning-gym, which makes its own questions and checks the answers: pip install reasoning-gym

python examples/gym.py leg_counting > legs.jsonl
python -m recipes.grpo --data.train legs.jsonl --grpo.reward examples/gym.py:reward
"""

import json
import sys
from typing import Any

import reasoning_gym


def reward(reply: str, row: dict[str, Any]) -> float:
    score = reasoning_gym.get_score_answer_fn(row["entry"]["metadata"]["source_dataset"])
    return score(reply.rpartition("Answer:")[2].strip(), row["entry"])


if __name__ == "__main__":
    for entry in reasoning_gym.create_dataset(sys.argv[1], size=1000, seed=0):
        print(json.dumps({"prompt": f"{entry['question']}\nEnd with 'Answer:' and the answer.", "entry": entry}))

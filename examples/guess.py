"""An environment with a state: find a number among seven in three guesses, from "higher" and "lower".

`python examples/guess.py FOLDER` writes its rows, and lessons that show the form of a call. docs/agents.md trains on
them. The lessons guess at random, so all that the model knows of playing well, it learns from the reward.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

SIZE, GUESSES = 7, 3


class Game:
    def reset(self, least: int, secret: int, **other_columns: Any) -> str:
        self.secret, self.left, self.is_found = secret, GUESSES, False
        self.possible = range(least, least + SIZE)
        return f"Find my number. It is from {least} to {least + SIZE - 1}."

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        if self.is_found or not self.left:
            raise ValueError("the game is over")
        self.left, self.is_found = self.left - 1, number == self.secret
        if self.is_found:
            return "right"
        is_higher = self.secret > number
        start, stop = self.possible.start, self.possible.stop
        self.possible = range(max(start, number + 1), stop) if is_higher else range(start, min(stop, number))
        return ("higher" if is_higher else "lower") + ("" if self.left else ", and the game is over")

    def get_reward(self) -> float:
        """1 for the number. Otherwise from 0 down to -1, by how many others it could still be."""
        return 1.0 if self.is_found else (1 - len(self.possible)) / (SIZE - 1)


def lesson(row: dict[str, int], chance: random.Random) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    game = Game()
    messages: list[dict[str, Any]] = [{"role": "user", "content": game.reset(**row)}]
    while game.left and not game.is_found:
        number = row["least"] + chance.randrange(SIZE)
        call = {"type": "function", "function": {"name": "guess", "arguments": {"number": number}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": game.guess(number)}]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": [get_json_schema(game.guess)]}


if __name__ == "__main__":
    folder, chance = Path(sys.argv[1]), random.Random(0)
    held_out, trained = (
        [{"least": 10 * tens + 1, "secret": 10 * tens + 1 + i} for tens in some for i in range(SIZE)]
        for some in ([3, 8], [1, 2, 4, 5, 6, 7, 9])
    )
    lessons = [lesson(chance.choice(trained), chance) for _ in range(96)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"lessons": lessons, "train": trained, "val": held_out}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

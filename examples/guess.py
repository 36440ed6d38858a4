"""Find a number among seven in three guesses, from "higher" and "lower".

`Game` is an environment for --grpo.env, and `play` is an agent for --grpo.agent.
`python examples/guess.py FOLDER` writes its rows, and lessons that show the form of a call. docs/agents.md trains on
them. The lessons guess at random, so all that the model knows of playing well, it learns from the reward.
"""

import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

SIZE, GUESSES = 7, 3


class Game:
    def reset(self, least: int, secret: int, **other_columns: Any) -> str:
        self.secret, self.low, self.high, self.is_found = secret, least, least + SIZE - 1, False
        self.misses: list[float] = []  # of each guess, from the middle of what was still possible
        return f"Find my number. It is from {self.low} to {self.high}."

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        if self.is_over:
            raise ValueError("the game is over")
        self.misses.append(abs(number - (self.low + self.high) / 2))
        self.is_found = number == self.secret
        if self.is_found:
            return "right"
        if self.secret > number:
            self.low = max(self.low, number + 1)
        else:
            self.high = min(self.high, number - 1)
        return ("higher" if self.secret > number else "lower") + ", and the game is over" * self.is_over

    @property
    def is_over(self) -> bool:
        return self.is_found or len(self.misses) == GUESSES

    def get_reward(self) -> float:
        """1 if each guess halved what was still possible. Unlike winning, that takes no luck, so it teaches faster."""
        return 1 - min(statistics.fmean(self.misses) / 2, 2) if self.is_over else -1.0


def found(environments: list[Game], **others: Any) -> list[float]:
    """A reward as TRL has them, which looks at each episode's game."""
    return [float(game.is_found) for game in environments]


# The same game, played by an agent that knows only OpenAI's API

NUMBER = {"type": "integer", "description": "Your guess."}
PARAMETERS = {"type": "object", "properties": {"number": NUMBER}, "required": ["number"]}
GUESS = {"name": "guess", "description": "Guess the number.", "parameters": PARAMETERS, "return": {"type": "string"}}
TOOLS: Any = [{"type": "function", "function": GUESS}]


def answer(game: Game, call: Any) -> str:
    try:
        if call.name != "guess":
            raise ValueError(f"Tool {call.name} not found.")
        return game.guess(**json.loads(call.arguments))
    except (TypeError, ValueError) as error:
        return str({"error": str(error)})


def play(row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    from openai import OpenAI

    game = Game()
    messages: list[Any] = [{"role": "user", "content": game.reset(**row)}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(GUESSES + 1):
            reply: Any = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                break
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": answer(game, call.function)})
    return {"score": 0.1 * game.is_found + game.get_reward(), "found": game.is_found}


# The rows


def lesson(row: dict[str, int], chance: random.Random) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    game = Game()
    messages: list[dict[str, Any]] = [{"role": "user", "content": game.reset(**row)}]
    while not game.is_over:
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

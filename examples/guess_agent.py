"""The game of guess.py, played by an agent that knows only OpenAI's API: --grpo.agent examples/guess_agent.py:play"""

import json
from typing import Any

from guess import GUESSES, Game
from openai import OpenAI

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

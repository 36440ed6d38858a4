"""Running the calls in some replies. Whatever a tool does, the model gets a result; TRL's wording is kept."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from puretune.rollout.calls import Failed, try_all
from puretune.rollout.environments import Environment
from puretune.rollout.episodes import Episode
from puretune.template import Message


def _unknown(name: str, /, **arguments: Any) -> None:
    raise ValueError(f"Tool {name} not found.")


def _content(result: Any) -> Any:
    """A list may hold pictures and texts, as parts."""
    if isinstance(result, Failed):
        error = result.error
        result = {"error": str(error) if isinstance(error, Exception) else repr(error)}
    if hasattr(result, "getpixel"):
        return [{"type": "image", "image": result}]
    try:
        return result if isinstance(result, list) else str(result).encode(errors="backslashreplace").decode()
    except ValueError as error:  # a number of thousands of digits
        return _content(Failed(error))


def run_calls(environment: Environment, episodes: Sequence[Episode]) -> list[tuple[list[Message], int]]:
    """For each episode, the results of its last reply's calls in their order, and how many of those failed.

    All calls overlap, but those on one instance: they take turns, so that its state does not depend on their speed.
    """
    names: list[list[str]] = []
    waves: dict[int, dict[tuple[int, int], Any]] = {}
    for i, episode in enumerate(episodes):
        methods, earlier = environment.kind_of(episode.columns).methods, 0
        functions = [call["function"] for call in episode.messages[-1]["tool_calls"]]
        names.append([function["name"] for function in functions])
        for j, (name, function) in enumerate(zip(names[i], functions, strict=True)):
            is_method = name in methods
            tool = getattr(episode.environment, name) if is_method else environment.functions.get(name)
            call = partial(_with_a_copy, tool or partial(_unknown, name), function["arguments"])
            waves.setdefault(earlier * is_method, {})[i, j] = call
            earlier += is_method

    results: dict[tuple[int, int], Any] = {}
    for _, wave in sorted(waves.items()):
        results.update(zip(wave, try_all(list(wave.values()), environment.limits), strict=True))
    answers = []
    for i, episode in enumerate(episodes):
        own = [results[i, j] for j in range(len(names[i]))]
        errors = [result.error for result in own if isinstance(result, Failed)]
        if any(isinstance(error, TimeoutError) for error in errors):
            environment.spoiled.add(id(episode.environment))
        turns = [
            {"role": "tool", "name": name, "content": _content(one)} for name, one in zip(names[i], own, strict=True)
        ]
        answers.append((turns, len(errors)))
    return answers


def _with_a_copy(tool: Any, arguments: dict[str, Any]) -> Any:
    """A tool that changes its arguments must not change the conversation."""
    return tool(**copy.deepcopy(arguments))

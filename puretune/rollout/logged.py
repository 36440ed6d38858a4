"""What is logged of episodes."""

import json
import math
from collections.abc import Sequence
from typing import Any

from puretune.rollout.episodes import Episode
from puretune.rollout.formats import REASONING_FIELDS
from puretune.rows.prompts import question_of
from puretune.template import Chat, Message, decode


def pass_rates(groups: Sequence[Sequence[float | None]], size: int) -> dict[str, list[float]]:
    """For each group of `size` rewards, the chance that one of k replies is above 0, estimated without bias.

    k is 1, `size`, and the powers of two between. A reward of None is left out, and so is a group with too few others.
    """
    counts = [(sum(r is not None for r in group), sum(r is not None and r <= 0 for r in group)) for group in groups]
    return {
        f"pass@{k}": [1 - math.comb(failed, k) / math.comb(scored, k) for scored, failed in counts if scored >= k]
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }


def figures(episodes: Sequence[Episode], has_environment: bool) -> dict[str, list[Any]]:
    """Lists, for a feed's metrics."""
    found: dict[str, list[Any]] = {
        "reply_tokens": [len(episode.sampled_ids) for episode in episodes],
        "truncated": [episode.was_cut for episode in episodes],
        "entropy": [x for episode in episodes for _, reply in episode.turns for x in reply.entropies],
    }
    if has_environment:
        found["turns"] = [len(episode.turns) for episode in episodes]
        found["tool_calls"] = [episode.tool_calls for episode in episodes]
        found["tool_errors"] = [episode.tool_errors for episode in episodes]
    return found


def _words(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "".join(str(part.get("text", f"[{part['type']}]")) for part in content)
    return "" if content is None else str(content).encode(errors="backslashreplace").decode()


def _lines(message: Message) -> list[str]:
    role, calls = message["role"], message.get("tool_calls")
    lines = [f"{role} thinks: {message[name]}" for name in REASONING_FIELDS if message.get(name)][:1]
    if message.get("content") or not calls:
        lines.append(f"{message.get('name') or role}: {_words(message.get('content'))}")
    for call in calls or []:
        function = call.get("function", call)
        lines.append(f"{role} calls {function.get('name')} {json.dumps(function.get('arguments'), ensure_ascii=False)}")
    return lines


def shown(chat: Chat, episode: Episode) -> dict[str, Any]:
    """For the conversation tables. `text` is what the model saw last, and `reply` the episode turn by turn."""
    context, reply = episode.turns[-1]
    is_one_reply = len(episode.messages) == 1 and episode.messages[0].keys() == {"role", "content"}
    return {
        "file": episode.row.file,
        "line": episode.row.line,
        "text": decode(chat, [*context, *reply.ids]),
        "prompt": question_of(episode.prompt),
        "reply": episode.last_reply if is_one_reply else "\n".join(x for one in episode.messages for x in _lines(one)),
    }

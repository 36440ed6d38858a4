"""Reads back what a template has made of a row. Each reply must parse into its turn, and the rest must be shown."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Any

from torch.utils._pytree import tree_leaves

from puretune.rows import Conversation, hidden
from puretune.template import MARK, Chat, Message, Render
from puretune.template.chat import CALL, RESULT, TOOLS, reasoning_and_answer
from puretune.template.formats import literal, split_calls, split_thought
from safeio import UserError, require

_ANOTHER = "give a --data.template that writes"


def shows(text: str, part: str, times: int = 1) -> bool:
    """Is `part` in the rendered `text`? Templates may change its white space, or escape it as JSON."""
    if text.count(part.strip()) >= times:
        return True
    spellings = [part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1]]
    return any("".join(text.split()).count("".join(spelling.split())) >= times for spelling in spellings)


def _is_same_call(found: dict[str, Any], given: dict[str, Any]) -> bool:
    """Some formats write every value as bare text, and leave its type to the tool's schema."""
    read, said = found["arguments"], given["arguments"]
    bare = [key for key in said if isinstance(read.get(key), str) and not isinstance(said[key], str)]
    with suppress(ValueError):
        return found["name"] == given["name"] and read | {key: literal(read[key]) for key in bare} == said
    return False


def _words_beside(chat: Chat, text: str, calls: list[dict[str, Any]], answer: str) -> str:
    """The words in a reply, if its calls read back. In a format that is not known, all their pieces must be there."""
    if chat.calls is None:
        as_json = json.dumps([[call["name"], call["arguments"]] for call in calls])
        leaves = tree_leaves(json.loads(as_json, object_pairs_hook=list))  # the keys too
        pieces = Counter(str(x)[1:] if isinstance(x, bool) else str(x) for x in leaves if x is not None)  # True or true
        rest = text.replace(answer.strip(), "", 1)  # the words often repeat a call's values
        words, are_whole = text, all(shows(rest, piece, times) for piece, times in pieces.items())
    else:
        words, found = split_calls(chat.calls, text) or ("", [])
        are_whole = len(found) == len(calls) and all(map(_is_same_call, found, calls))
    names = ", ".join(call["name"] for call in calls)
    lost = f"the chat template drops a tool call, or writes it so that it cannot be read back (the reply calls {names})"
    require(are_whole, f"{lost}; {_ANOTHER} such calls")
    return words


def check_reply(chat: Chat, prompt: str, reply: str, said: Message) -> None:
    """Refuse a reply, given without its stop token, unless it parses into the turn that it came from."""
    reasoning, answer = reasoning_and_answer(said)
    own, answer = split_thought(chat.thought, "", answer)  # a file may have used the template's own markers
    reasoning = reasoning or own or ""
    thought, words = split_thought(chat.thought, prompt, reply)
    if calls := [call["function"] for call in said.get("tool_calls", [])]:
        words = _words_beside(chat, words, calls, answer)
    elif chat.calls:
        words = chat.calls.words(words)
    if thought is None and (chat.thought.closer not in chat.template or "reasoning_content" not in said):
        thought = words  # the reasoning is in a form that the template or the file has chosen
    advice = f"{_ANOTHER} it, or go on without it with --data.no-reasoning"
    require(shows(thought or "", reasoning), f"the chat template drops reasoning, or ends it early; {advice}")
    is_a_preamble = calls and not reasoning and shows(thought or "", answer)  # gpt-oss has those in its thought
    require(shows(words, answer) or is_a_preamble, f"the chat template drops or changes a reply; {_ANOTHER} it whole")
    if chat.calls and words != answer:  # in a known format, no marker is left among the words
        added = [tag for tag in re.findall(r"<[^<>\s]+>", words) if tag not in said["content"]]
        stray = [tag for tag in added if chat.tokenizer.token_to_id(tag) is not None]
        require(not stray, f"the chat template writes {''.join(stray)} among a reply's words; see --data.template")


@lru_cache(1024)
def _unseen(render: Render, shape: tuple[tuple[str, int, bool], ...], ends: tuple[int, ...], tools: bool) -> set[str]:
    """What is in none of the prompts that stop at `ends`. Templates may hide the words beside an earlier call."""
    turns, marks = [], {MARK + "Tool": "a list of tool definitions"} if tools else {}
    for place, (role, calls, has_words) in enumerate(shape):
        own = [f"{MARK}{place}x{i}x" for i in range(calls or 1)]
        what = "an assistant turn" if role == "assistant" else f"a {role} turn"
        marks |= dict.fromkeys(own if calls or has_words else [], what)
        made = [{"type": "function", "function": {"name": "probe", "arguments": {"code": mark}}} for mark in own]
        plain = dict(RESULT if role == "tool" else {}, role=role, content=own[0])
        turns.append(dict(CALL, content="a" * has_words, tool_calls=made) if calls else plain)
    for end in reversed(ends):
        prompt = render(turns[:end], TOOLS if tools else None, True) if marks else ""
        marks = {mark: what for mark, what in marks.items() if mark not in prompt}
    return set(marks.values())


def context_notes(chat: Chat, said: Conversation) -> set[str]:
    """Notes on what the model reads, such as turns and tools that the template keeps from it.

    A turn's own words may well stand elsewhere in the text, so we render marks in their place, once for all the rows
    with the same order of turns.
    """
    ends = tuple(i for i, trained in enumerate(said.trained) if trained) or (len(said.messages),)
    turns = said.messages[: ends[-1]]
    shape = tuple((turn["role"], len(turn.get("tool_calls", [])), bool(turn["content"])) for turn in turns)
    system = "".join(turn["content"] + turn.get("functions", "") for turn in turns if turn["role"] == "system")
    lacks_tools = not all(str(tool["function"].get("name")) in system for tool in said.tools or [])
    notes = set[str]()
    with suppress(UserError):  # the template takes the row, and insists on something that the marks lack
        unseen = _unseen(chat.render, shape, ends, lacks_tools)
        notes.update(hidden(what, f"{_ANOTHER} it, as this one does not") for what in unseen)
    if any(stop in message["content"] for stop in chat.stop_texts for message in said.messages):
        notes.add("have a stop token inside a turn; if the text is rendered already, put it in a column `text`")
    return notes

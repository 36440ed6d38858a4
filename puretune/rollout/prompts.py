"""A row's prompt, with the tools that it is shown. For a class with `reset`, a row needs no prompt at all."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from data import DataConfig
from puretune.chat import Marked
from puretune.chat.marking import left_out, stops_inside
from puretune.chat.prompts import already_rendered, prompt_text
from puretune.chat.replies import without_reasoning_fields
from puretune.prepare import Draft
from puretune.rollout.replies import Tools
from puretune.rows import Conversation, Fields
from puretune.rows.columns import CHATS
from puretune.rows.prompts import read_prompt
from puretune.rows.values import Notes, has_value, plain
from puretune.template import Chat
from safeio import UserError, require

NEEDS_TURNS = "tools and environments need a prompt with turns, and this row's is one text"
EMPTY = Conversation([{"role": "user", "content": ""}], None, [False])


def names_its_prompt(record: Any, fields: Fields) -> bool:
    """Other columns, such as `question`, are prompts only by our guess. TRL leaves them to `reset`."""
    if fields or not isinstance(record, dict):
        return True
    return any(plain(name) in ("prompt", *CHATS) and has_value(value) for name, value in record.items())


def asked(record: Any, config: DataConfig, has_reset: bool, notes: Notes) -> Conversation | str:
    if has_reset and not names_its_prompt(record, config.fields):
        said: Conversation | str = ""
        with suppress(UserError):
            said = read_prompt(record, config.fields, set())
        return said if isinstance(said, Conversation) else EMPTY
    said = read_prompt(record, config.fields, notes)
    if isinstance(said, str) or config.reasoning:
        return said
    return said._replace(messages=list(map(without_reasoning_fields, said.messages)))


def with_tools(said: Conversation, schemas: Tools) -> Conversation:
    """A row's own definitions stay, but for those that a real tool replaces."""
    names = [schema["function"]["name"] for schema in schemas]
    others = [tool for tool in said.tools or [] if tool["function"].get("name") not in names]
    return said._replace(tools=schemas + others or None)


def mark_with_tools(kind_of: Callable[[Any], Any], config: DataConfig, chat: Chat, record: Any) -> Draft:
    kind, notes = kind_of(record), set[str]()
    said = asked(record, config, bool(kind.make), notes)
    if isinstance(said, str):
        raise UserError(NEEDS_TURNS)
    if not kind.make and not any(message["content"].strip() for message in said.messages):
        return Draft(dropped="have an empty prompt")
    is_named = not kind.make or names_its_prompt(record, config.fields)
    require(not (is_named and already_rendered(chat, record, config.fields, said)), NEEDS_TURNS)
    said = with_tools(said, kind.schemas)
    text, without_tools = prompt_text(chat, said.messages, said.tools), prompt_text(chat, said.messages, None)
    notes |= left_out(said, [text], without_tools if said.tools else None) | stops_inside(chat, said.messages)
    # What `reset` makes of the columns is part of the prompt, so rows that differ in them must not count as the same.
    return Draft([Marked(text, [])], notes, {"columns": zlib.crc32(ascii(record).encode()) if kind.make else 0})

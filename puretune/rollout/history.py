"""The conversation as a template takes it. For each turn it is rendered anew, as it would be at inference."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from layers.pictures import Pictures
from pack import Tokens
from puretune.chat.plain import with_bos
from puretune.images import sources
from puretune.images.marking import expanded, with_image_parts
from puretune.images.processing import MODEL_TYPES, Processor, model_type
from puretune.images.records import take_pictures, unwrapped
from puretune.rollout.episodes import Episode
from puretune.rollout.replies import Reader, read
from puretune.rows.turns import ROLES, read_turns
from puretune.rows.values import MEDIA_ADVICE
from puretune.template import MARK, Chat, Message, encode
from safeio import UserError, require

PICTURE = "\0a picture\0"  # stands for one in a text, until it becomes a part


def _held_in_memory(given: Any, folder: str | None) -> str:
    """As a data URL, since a tool may well write its next picture over the same file."""
    given = unwrapped(given)
    if hasattr(given, "save"):
        return sources.source_of(sources.as_png(given), None)
    return sources.source_of(sources.read(sources.source_of(given, None if str(given)[:1] == "/" else folder)), None)


def _as_text(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=str, ensure_ascii=False, skipkeys=True).encode())
    except ValueError as error:  # half of a surrogate pair, or a number of thousands of digits
        raise UserError(f"an environment's turn cannot be written as text: {error}") from None


def read_given(turns: Sequence[Message], processor: Processor, folder: str | None) -> tuple[list[Message], Pictures]:
    """An environment's turns, read as a file's are. Each keeps its role, and any keys of its own."""
    messages, pictures = [], []
    for given in turns:
        turn, shown = take_pictures(given, PICTURE)
        sees = model_type(processor.source) in MODEL_TYPES
        require(sees or not shown, f"an environment has given a picture, and the model takes none; {MEDIA_ADVICE}")
        pictures += [processor.picture(_held_in_memory(one, folder)) for one in shown]
        turn = _as_text(turn)
        usual = {"content": "", **turn, "role": ROLES.get(str(turn["role"]).lower(), "user")}
        found = [one.message for one in read_turns([usual], set())]
        if len(found) == 1 and found[0]["role"] == usual["role"]:
            found = [turn | found[0] | {"role": turn["role"]}]
        unmarked = len(shown) - sum(message["content"].count(PICTURE) for message in found)
        found[0]["content"] = PICTURE * unmarked + found[0]["content"]
        messages += with_image_parts(found, PICTURE, 0)
    return messages, tuple(pictures)


def joined(first: Message, second: Message) -> Message:
    """One turn with the contents of both."""
    contents = [first["content"], second["content"]]
    if all(isinstance(content, str) for content in contents):
        return dict(first, content="".join(contents))
    lists = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return dict(first, content=[part for parts in lists for part in parts if part.get("text") != ""])


def _without(text: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(text, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(text, item) for item in value]
    return value.replace(text, "") if isinstance(value, str) else value


def rendered(
    render: Callable[[list[Message]], str], history: Sequence[Message], pictures: Pictures, processor: Processor
) -> list[int]:
    # A model may sample the pictures' token, and only real pictures may have a place.
    turns = _without(processor.token_text, list(history)) if pictures else list(history)
    ids = encode(processor.chat, render(turns))
    if not pictures:
        return ids
    require(ids.count(pictures[0].token) == len(pictures), "the chat template drops a picture; see --data.template")
    return expanded(processor, Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)), pictures)[0].ids.tolist()


def whole_chat(episode: Episode, processor: Processor) -> tuple[list[int], Pictures]:
    """The finished episode, for another model, whose template and processor these are."""
    if isinstance(episode.prompt, str):
        return encode(processor.chat, with_bos(processor.chat, episode.prompt + episode.last_reply)), ()
    pictures = tuple(processor.picture(picture.source) for picture in episode.row.pictures)
    return rendered(
        lambda turns: processor.chat.render(turns, episode.tools), episode.history, pictures, processor
    ), pictures


# For a function of (messages, row), whose replies are raw text and whose turns may have any role


def _with_usual_roles(history: list[Message]) -> list[Message]:
    return [dict(message, role=ROLES.get(str(message["role"]).lower(), message["role"])) for message in history]


def _with_replies_read(reader: Reader, history: list[Message], tools: Any) -> list[Message]:
    def as_fields(message: Message) -> Message:
        is_raw = message["role"] == "assistant" and message.keys() == {"role", "content"}
        found = read(reader, message["content"], "", tools) if is_raw else None
        return found[1] if found else message

    return reader.spell(list(map(as_fields, history)))


def _check_shown(chat: Chat, history: list[Message], tools: Any, new: int) -> None:
    marked = [dict(message, content=MARK) for message in history[-new:]]
    count = chat.render(history[:-new] + marked, tools, True).count(MARK)
    roles = " or ".join(dict.fromkeys(str(message["role"]) for message in marked))
    advice = "give the turn another role, or use --grpo.tools, whose calls the template knows as such"
    require(count >= new, f"the chat template drops the environment's {roles} turn after this reply; {advice}")


def as_the_template_shows(
    chat: Chat, history: list[Message], tools: Any, new: int, find_reader: Callable[[], Reader]
) -> list[Message]:
    """The first spelling in which the model sees the last `new` turns.

    Some templates refuse a reply's raw markers, or show a result only after a call that they know as one.
    """
    try:
        _check_shown(chat, history, tools, new)
    except UserError:
        usual = _with_usual_roles(history)
        for spelling in (lambda: usual, lambda: _with_replies_read(find_reader(), usual, tools)):
            with suppress(UserError):
                _check_shown(chat, spelling(), tools, new)
                return spelling()
        raise
    return history

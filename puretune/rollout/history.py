"""An episode's conversation, in the form that the chat template takes: adding turns to it, and rendering it.

The whole conversation is rendered again for each reply, as a server would do at inference.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map_only

from layers.pictures import Pictures
from pack import Tokens
from puretune.chat.prompts import prompt_text
from puretune.chat.tokens import with_bos
from puretune.decoding import Reply
from puretune.images import sources
from puretune.images.marking import expanded, with_image_parts
from puretune.images.processing import MODEL_TYPES, Processor, model_type
from puretune.images.sources import take_pictures, unwrapped
from puretune.job import Job
from puretune.rollout.episodes import Episode
from puretune.rollout.replies import Reader, find_reader, read
from puretune.rows.turns import ROLES, read_turns
from puretune.rows.values import MEDIA_ADVICE
from puretune.template import MARK, Chat, Message, decode, encode
from safeio import UserError, require

_PICTURE = "\0a picture\0"  # holds a picture's place in a text, until the text is split into parts
_TAIL = 64  # so many tokens at a context's end are enough to hold the opening of the reply


# Rendering


def _ids(
    render: Callable[[list[Message]], str], history: Sequence[Message], pictures: Pictures, processor: Processor
) -> list[int]:
    if not pictures:
        return encode(processor.chat, render(list(history)))
    # The model may have sampled the token that stands for a picture. Only real pictures may have that token.
    without_the_token = tree_map_only(str, lambda text: text.replace(processor.token_text, ""), list(history))
    ids = encode(processor.chat, render(without_the_token))
    require(ids.count(pictures[0].token) == len(pictures), "the chat template drops a picture; see --data.template")
    return expanded(processor, Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool)), pictures)[0].ids.tolist()


class Renderer:
    """Renders episodes with the template of the job's model."""

    def __init__(self, job: Job) -> None:
        self.chat, self.data, self.has_tower = job.tokenizer, job.config.data, bool(job.net.tower)
        self.processor = Processor(job.source, job.tokenizer)

    @cached_property
    def reader(self) -> Reader:
        return find_reader(self.chat, self.processor.source)

    def context(self, episode: Episode, history: Sequence[Message]) -> list[int]:
        """The ids to sample the episode's next reply after."""

        def render(turns: list[Message]) -> str:
            if episode.turns:
                return self.chat.render(turns, episode.tools, True)
            return prompt_text(self.chat, turns, episode.tools)  # the file's prompt may have begun the first reply

        spelled = self.reader.spell(list(history)) if episode.has_tools else history
        return _ids(render, spelled, episode.row.pictures, self.processor)


def whole_chat(episode: Episode, processor: Processor) -> tuple[list[int], Pictures]:
    """A finished episode's ids and pictures, for the model that `processor` belongs to, such as a reward model."""
    chat = processor.chat
    if isinstance(episode.prompt, str):
        return encode(chat, with_bos(chat, episode.prompt + episode.last_reply)), ()
    pictures = tuple(processor.picture(picture.source) for picture in episode.row.pictures)
    return _ids(lambda turns: chat.render(turns, episode.tools), episode.history, pictures, processor), pictures


# Adding the model's reply


def joined(first: Message, second: Message) -> Message:
    """One turn with the contents of both."""
    contents = [first["content"], second["content"]]
    if all(isinstance(content, str) for content in contents):
        return dict(first, content="".join(contents))
    lists = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return dict(first, content=[part for parts in lists for part in parts if part.get("text") != ""])


def with_reply(renderer: Renderer, episode: Episode, reply: Reply) -> Episode:
    """The episode with the model's reply. It ends there, unless `with_answer` gives it a new context."""
    chat, context, history = renderer.chat, episode.context or [], list(episode.history)
    is_begun = not episode.turns and history and history[-1]["role"] == "assistant"  # by the file's prompt
    begun = history.pop() if is_begun else {"role": "assistant", "content": ""}
    message: Message = {"role": "assistant", "content": decode(chat, reply.words)}
    for_template = joined(begun, message)
    if episode.has_tools:
        before = renderer.context(episode, history) if is_begun else context
        parsed = read(renderer.reader, for_template["content"], decode(chat, before[-_TAIL:]), episode.tools)
        plain = dict(message, content=chat.tokenizer.decode(reply.words, skip_special_tokens=True))
        message, for_template = parsed or (plain, joined(begun, plain))
    return episode._replace(
        turns=(*episode.turns, (context, reply)),
        messages=(*episode.messages, message),
        history=(*history, for_template),
        context=None,
        limit=None if reply.stopped else "reply",
    )


# Adding the turns of tools and environments


def _as_data_url(picture: Any, folder: str | None) -> str:
    """The picture is kept in memory, since a tool may write its next picture over the same file."""
    picture = unwrapped(picture)
    if hasattr(picture, "save"):
        return sources.source_of(sources.as_png(picture), None)
    source = sources.source_of(picture, None if str(picture)[:1] == "/" else folder)
    return sources.source_of(sources.read(source), None)


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=str, ensure_ascii=False, skipkeys=True).encode())
    except ValueError as error:  # half of a surrogate pair, or a number of thousands of digits
        raise UserError(f"an environment's turn cannot be written as text: {error}") from None


def read_answer(renderer: Renderer, episode: Episode, turns: Sequence[Message]) -> tuple[Episode, list[Message]]:
    """The episode with these turns' pictures, and the turns for the template.

    They are read as a file's turns are, except that each keeps its role and any keys of its own.
    """
    processor, messages, pictures = renderer.processor, [], []
    for given in turns:
        turn, shown = take_pictures(given, _PICTURE)
        sees = model_type(processor.source) in MODEL_TYPES
        require(sees or not shown, f"an environment has given a picture, and the model takes none; {MEDIA_ADVICE}")
        pictures += [processor.picture(_as_data_url(picture, renderer.data.image_folder)) for picture in shown]
        turn = _as_json(turn)
        usual = {"content": "", **turn, "role": ROLES.get(str(turn["role"]).lower(), "user")}
        found = [one.message for one in read_turns([usual], set())]
        if len(found) == 1 and found[0]["role"] == usual["role"]:
            found = [turn | found[0] | {"role": turn["role"]}]
        unplaced = len(shown) - sum(message["content"].count(_PICTURE) for message in found)
        found[0]["content"] = _PICTURE * unplaced + found[0]["content"]
        messages += with_image_parts(found, _PICTURE, 0)
    require(renderer.has_tower or not pictures, sources.EXTRA)
    return episode._replace(row=episode.row._replace(pictures=(*episode.row.pictures, *pictures))), messages


def _with_replies_parsed(reader: Reader, history: list[Message], tools: Any) -> list[Message]:
    def parsed(message: Message) -> Message:
        is_raw = message["role"] == "assistant" and message.keys() == {"role", "content"}
        found = read(reader, message["content"], "", tools) if is_raw else None
        return found[1] if found else message

    return reader.spell(list(map(parsed, history)))


def _checked(chat: Chat, history: list[Message], tools: Any, new: int) -> list[Message]:
    """The history, if the template shows its last `new` turns."""
    marked = [dict(message, content=MARK) for message in history[-new:]]
    count = chat.render(history[:-new] + marked, tools, True).count(MARK)
    roles = " or ".join(dict.fromkeys(str(message["role"]) for message in marked))
    advice = "give the turn another role, or use --grpo.tools, whose calls the template knows as such"
    require(count >= new, f"the chat template drops the environment's {roles} turn after this reply; {advice}")
    return history


def _as_the_template_shows(renderer: Renderer, history: list[Message], tools: Any, new: int) -> list[Message]:
    """The history in the first form in which the template shows its last `new` turns.

    With a function of (messages, row), replies are raw text, and turns may have any role. But some templates refuse a
    reply's raw markers, or show a result only after a call that they recognise.
    """
    try:
        return _checked(renderer.chat, history, tools, new)
    except UserError:
        usual = [dict(message, role=ROLES.get(str(message["role"]).lower(), message["role"])) for message in history]
        with suppress(UserError):
            return _checked(renderer.chat, usual, tools, new)
        with suppress(UserError):
            return _checked(renderer.chat, _with_replies_parsed(renderer.reader, usual, tools), tools, new)
        raise


def with_answer(renderer: Renderer, episode: Episode, turns: list[Message], is_from_tools: bool) -> Episode:
    """The episode with the turns that answer its last reply, and a new context. If they do not fit, it ends instead."""
    answered, new = read_answer(renderer, episode, turns)
    history = [*episode.history, *new]
    if not is_from_tools:
        history = _as_the_template_shows(renderer, history, episode.tools, len(new))
    context = renderer.context(answered, history)
    if len(context) >= (renderer.data.max_len or 0):
        return episode._replace(limit="length")
    return answered._replace(messages=(*episode.messages, *turns), history=tuple(history), context=context)

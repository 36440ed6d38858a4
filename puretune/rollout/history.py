"""An episode's conversation, in the form that the chat template takes: adding turns to it, and rendering it.

The whole conversation is rendered again for each reply, as a server would do at inference.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from tokenizers import Tokenizer
from torch.utils._pytree import tree_map_only

from puretune import hf
from data import DataConfig
from layers.pictures import Pictures
from pack import Row
from puretune.chat.prompts import prompt_text
from puretune.chat.reading_back import context_notes
from puretune.chat.tokens import Marked, tokenize, with_bos
from puretune.decoding import Reply
from puretune.files.formats import as_png
from puretune.files.json_rows import json_text
from puretune.images import sources
from puretune.images.marking import with_image_parts
from puretune.images.processing import MODEL_TYPES, Processor, model_type, with_picture_tokens
from puretune.images.sources import take_pictures, unwrapped
from puretune.rollout.episodes import Episode
from puretune.rollout.replies import Reader, find_reader, read
from puretune.rows import Conversation, Hidden
from puretune.rows.parts import are_result_parts
from puretune.rows.shapes import read_prompt
from puretune.rows.turns import ROLES, read_turns
from puretune.rows.values import MEDIA_ADVICE
from puretune.template import MARK, Chat, Message, decode, encode, with_reasoning, with_variables
from puretune.template.chat import REASONING_FIELDS
from puretune.template.formats import split_thought
from puretune.template.sandbox import OverLimit
from safeio import UserError, as_user_error, require

_PICTURE = "\0a picture\0"  # holds a picture's place in a text, until the text is split into parts
_BREAK = "\ufdd0\ufdd1"  # no token reaches across this. Unicode keeps these two for a program's own use.
_NO_PICTURES = "a turn has a picture, and the model takes none"
_LONG = 2**16  # characters
_TAIL = 64  # so many tokens at a context's end are enough to hold the opening of the reply
WarnOnce = Callable[[str, str], None]  # (a topic, a message)


# Rendering


@lru_cache(4)
def _marker_starts(tokenizer: Tokenizer, template: str) -> re.Pattern[str]:
    """Finds the first character of a special token, and of any other added token that the template writes."""
    added = tokenizer.get_added_tokens_decoder().values()
    markers = [one.content for one in added if one.special or (one.content.strip() and one.content in template)]
    return re.compile("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in markers) or "(?!)")


def _with_plain_results(chat: Chat, history: Sequence[Message]) -> list[Message]:
    """A tool may return a web page or a file that quotes the template's markers. Break those, so they forge no turn."""
    broken = partial(_marker_starts(chat.tokenizer, chat.template).sub, rf"\g<0>{_BREAK}")
    return [
        dict(turn, content=tree_map_only(str, broken, turn["content"]))
        if ROLES.get(str(turn["role"]).lower()) == "tool"
        else turn
        for turn in history
    ]


def _encode_with_breaks(chat: Chat, text: str) -> list[int]:
    """A later piece is put behind a special token, since some tokenizers add a space to the start of a text."""
    first, *later = text.split(_BREAK)
    return encode(chat, first) + [i for piece in later for i in encode(chat, chat.variables["eos_token"] + piece)[1:]]


def _ids(
    render: Callable[[list[Message]], str], history: Sequence[Message], pictures: Pictures, processor: Processor
) -> list[int]:
    history = _with_plain_results(processor.chat, history)
    if not pictures:
        return _encode_with_breaks(processor.chat, render(history))
    # The model may have sampled the token that stands for a picture. Only real pictures may have that token.
    without_the_token = tree_map_only(str, lambda text: text.replace(processor.token_text, ""), history)
    ids = _encode_with_breaks(processor.chat, render(without_the_token))
    require(ids.count(pictures[0].token) == len(pictures), "the chat template drops a picture; see --data.template")
    return with_picture_tokens(processor, ids, pictures)


class Renderer:
    """Renders episodes with a model's template. `data` has the limit on their length."""

    def __init__(self, source: hf.Source, chat: Chat, data: DataConfig, has_tower: bool) -> None:
        self.chat, self.data, self.has_tower, self.processor = chat, data, has_tower, Processor(source, chat)
        self._picture = lru_cache(256)(self.processor.picture)  # an agent sends its pictures again in each turn

    @cached_property
    def reader(self) -> Reader:
        return find_reader(self.chat, self.processor.source)

    def pictures(self, urls: list[str]) -> Pictures:
        if urls:
            require(model_type(self.processor.source) in MODEL_TYPES, f"{_NO_PICTURES}; {MEDIA_ADVICE}")
            require(self.has_tower, sources.EXTRA)
        return tuple(map(self._picture, urls))

    def check_room(self, length: int) -> None:
        if length >= (self.data.max_len or 0):
            limit = f"the maximum context length, or --data.max-len, is {self.data.max_len:,}"
            raise OverLimit(f"the prompt has at least {length:,} tokens, and {limit}")

    def bounded(self, text: str) -> str:
        """Tokenizing takes 200 bytes for each character. So a text that looks far too long is tried piece by piece."""
        most = self.data.max_len or 0
        if len(text) > max(_LONG, 8 * most):
            self.check_room(len(tokenize(self.chat, [Marked(text, [])], enough=most)[0].ids))
        return text

    def context(self, episode: Episode) -> list[int]:
        """The ids to sample the episode's next reply after."""
        chat = with_variables(self.chat, episode.variables)

        def render(turns: list[Message]) -> str:
            if episode.turns:
                return self.bounded(chat.render(turns, episode.tools, True))
            return self.bounded(prompt_text(chat, turns, episode.tools))  # a prompt may have begun the first reply

        return _ids(render, episode.history, episode.row.pictures, self.processor)

    def ready(self, episode: Episode) -> Episode:
        """The episode with a context for its next reply. Raises `OverLimit` if that leaves no room for one."""
        context = self.context(episode)
        self.check_room(len(context))
        return episode._replace(context=context)


def whole_chat(episode: Episode, processor: Processor) -> tuple[list[int], Pictures]:
    """A finished episode's ids and pictures, for the model that `processor` belongs to, such as a reward model."""
    chat = with_variables(processor.chat, episode.variables)
    if isinstance(episode.prompt, str):
        return encode(chat, with_bos(chat, episode.prompt + episode.last_reply)), ()
    pictures = tuple(processor.picture(picture.source) for picture in episode.row.pictures)
    return _ids(lambda turns: chat.render(turns, episode.tools), episode.history, pictures, processor), pictures


# Beginning a conversation, and adding the model's reply


def episode_from(row: Row, said: Conversation, mark: str) -> Episode:
    """An episode with this prompt, in which `mark` stands for the row's pictures. Rewards get <image> there."""
    unplaced = len(row.pictures) - sum(turn["content"].count(mark) for turn in said.messages)
    history = with_image_parts(said.messages, mark, unplaced) if row.pictures else said.messages
    as_text = [dict(turn, content=turn["content"].replace(mark, sources.MARK)) for turn in said.messages]
    prompt = said._replace(messages=as_text)
    return Episode(row, 0, prompt, history=tuple(history), tools=said.tools, variables=said.variables)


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
        before = renderer.context(episode._replace(history=tuple(history))) if is_begun else context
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
        return sources.source_of(as_png(picture), None)
    source = sources.source_of(picture, None if str(picture)[:1] == "/" else folder)
    return sources.source_of(sources.read(source), None)


def _as_json(value: Any) -> Any:
    """Half of a surrogate pair, as Python reads a file name that is not UTF-8, is spelled out."""
    with as_user_error("an environment's turn cannot be written as text", TypeError, ValueError):  # as a huge number
        return json.loads(re.sub("[\ud800-\udfff]", lambda half: rf"\\u{ord(half[0]):x}", json_text(value)))


def read_answer(renderer: Renderer, episode: Episode, turns: Sequence[Message]) -> tuple[Episode, list[Message]]:
    """The episode with these turns' pictures, and the turns for the template.

    They are read as a file's turns are, except that each keeps its role and any keys of its own.
    """
    messages, pictures = [], episode.row.pictures
    for given in turns:
        turn, shown = take_pictures(given, _PICTURE)
        pictures += renderer.pictures([_as_data_url(picture, renderer.data.image_folder) for picture in shown])
        turn = _as_json(turn)
        usual = {"content": "", **turn, "role": ROLES.get(str(turn["role"]).lower(), "user")}
        found = [one.message for one in read_turns([usual], set())]
        if len(found) == 1 and found[0]["role"] == usual["role"]:
            found = [turn | found[0] | {"role": turn["role"]}]
        unplaced = len(shown) - sum(message["content"].count(_PICTURE) for message in found)
        found[0]["content"] = _PICTURE * unplaced + found[0]["content"]
        messages += with_image_parts(found, _PICTURE, 0)
    return episode._replace(row=episode.row._replace(pictures=pictures)), messages


def _parsed(reader: Reader, message: Message, tools: Any) -> Message:
    is_raw = message["role"] == "assistant" and message.keys() == {"role", "content"}
    found = read(reader, message["content"], "", tools) if is_raw else None
    return found[1] if found else message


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
            return _checked(renderer.chat, [_parsed(renderer.reader, one, tools) for one in usual], tools, new)
        raise


def with_answer(renderer: Renderer, episode: Episode, turns: Any, for_template: list[Message] | None = None) -> Episode:
    """The episode with the turns that answer its last reply, and a new context. If they do not fit, it ends instead."""
    are_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
    require(are_turns, f"an environment returns None or a list of messages with roles, not this {type(turns).__name__}")
    answered, new = read_answer(renderer, episode, for_template or turns)
    history = [*episode.history, *new]
    if not for_template:
        history = _as_the_template_shows(renderer, history, episode.tools, len(new))
    try:
        return renderer.ready(answered._replace(messages=(*episode.messages, *turns), history=tuple(history)))
    except OverLimit:
        return episode._replace(limit="length")


def _data_as_text(turn: Message, error: Exception | None = None) -> Message:
    """A tool's list is its own data, unless it is made of parts, and no `error` has come from showing those."""
    content = turn["content"]
    if isinstance(content, str) or (are_result_parts(content) and not error):
        return turn
    has_pictures = are_result_parts(content) and any(hasattr(part.get("image"), "save") for part in content)
    return dict(turn, content=str({"error": str(error)}) if has_pictures else json_text(content))


def with_results(renderer: Renderer, warn_once: WarnOnce, episode: Episode, turns: list[Message]) -> Episode:
    """`with_answer` for the turns of tools. Rewards get a list as the tool gave it, as in TRL."""
    try:
        return with_answer(renderer, episode, turns, list(map(_data_as_text, turns)))
    except Exception as error:  # Pillow has errors of its own
        warn_once("parts", f"on {episode.place}, a tool's result is shown as text: {error}")
        as_text = [_data_as_text(turn, error) for turn in turns]
        return with_answer(renderer, episode, as_text, as_text)


# A conversation that a client keeps, and sends whole for each reply


def episode_of(renderer: Renderer, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Episode:
    """A request, which is read as a row's prompt is, and rendered."""
    require(all(str(turn.get("role")) in ROLES for turn in messages), "each message needs one of OpenAI's roles")
    record, given = take_pictures({"prompt": messages}, _PICTURE)
    urls, notes = list(map(unwrapped, given)), set[str]()
    require(all(str(url).startswith("data:") for url in urls), "a picture must be a data URL; none is read or fetched")
    said: Any = read_prompt(record | {"tools": tools, "chat_template_kwargs": variables}, None, notes)
    for note in sorted(notes | context_notes(with_variables(renderer.chat, said.variables), said)):
        require(renderer.data.allow_hidden or not isinstance(note, Hidden), f"the messages {note}")
    episode = episode_from(Row([], pictures=renderer.pictures(urls)), said, _PICTURE)
    return renderer.ready(episode._replace(has_tools=bool(said.tools and renderer.reader)))


def _certain_words(chat: Chat, begun: str, has_tools: bool) -> str:
    """The start of an unfinished reply's content that can no longer turn out to be a call, or a channel's name."""
    words = chat.calls.words if chat.calls else str
    has_channels = words not in (str, str.strip)
    if has_channels and (has_tools or ">" not in begun):
        return ""
    content = re.split(r"[<{[]", words(begun))[0] if has_tools or has_channels else words(begun)  # as markers begin
    return content.rstrip()


def message_in(renderer: Renderer, episode: Episode, text: str, reply: Reply | None) -> Message:
    """A reply's text as a turn with its reasoning apart. With no `reply` yet, as much of that turn as is certain."""
    chat, opening = renderer.chat, decode(renderer.chat, (episode.context or [])[-_TAIL:])
    reasoning, rest = split_thought(chat.thought, opening, text)
    message = {"role": "assistant", "content": chat.calls.words(rest) if chat.calls else rest}
    if not reply:
        message["content"] = _certain_words(chat, rest, episode.has_tools)
    elif episode.has_tools and reply.stopped:
        with suppress(TypeError, AttributeError):  # a client's schema may be no schema
            parsed = read(renderer.reader, text, opening, episode.tools)
            message = parsed[0] if parsed and "tool_calls" in parsed[0] else message
    return with_reasoning(message, "") | ({REASONING_FIELDS[0]: reasoning} if reasoning else {})


def with_exchange(episode: Episode, asked: Episode, reply: Reply, message: Message) -> Episode:
    """An agent's episode with one more request and its reply. Rewards get the turns that follow each earlier reply."""
    replies = [i for i, turn in enumerate(asked.history) if turn["role"] == "assistant"]
    new = asked.history[max(replies, default=-1) + 1 :]
    *history, last = asked.history
    said = with_reasoning(message, message.get(REASONING_FIELDS[0], ""))
    before, pictures = episode.history[:-1], episode.row.pictures
    goes_on = asked.history[: len(before)] == before and asked.row.pictures[: len(pictures)] == pictures
    return episode._replace(
        row=episode.row._replace(pictures=asked.row.pictures),
        prompt=episode.prompt if episode.turns else asked.prompt,
        turns=(*episode.turns, (asked.context or [], reply)),
        messages=(*episode.messages, *(new if episode.turns else ()), message),
        history=(*history, last, said) if new else (*history, said | joined(last, said)),
        tools=asked.tools,
        variables=asked.variables,
        has_tools=episode.has_tools or asked.has_tools,
        tool_calls=episode.tool_calls + len(message.get("tool_calls", [])),
        pictures_by_turn=(*episode.pictures_by_turn, asked.row.pictures),
        is_rewritten=episode.is_rewritten or bool(episode.turns and not goes_on),
    )

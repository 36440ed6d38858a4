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

from layers.pictures import Pictures
from puretune.chat.prompts import prompt_text
from puretune.chat.tokens import Marked, tokenize, with_bos
from puretune.decoding import Reply
from puretune.files.json_rows import json_text
from puretune.images import sources
from puretune.images.marking import with_image_parts
from puretune.images.processing import MODEL_TYPES, Processor, model_type, with_picture_tokens
from puretune.images.sources import take_pictures, unwrapped
from puretune.job import Job
from puretune.rollout.episodes import Episode
from puretune.rollout.replies import Reader, find_reader, read
from puretune.rows.parts import are_result_parts
from puretune.rows.turns import ROLES, read_turns
from puretune.rows.values import MEDIA_ADVICE
from puretune.template import MARK, Chat, Message, decode, encode, with_variables
from safeio import UserError, require

_PICTURE = "\0a picture\0"  # holds a picture's place in a text, until the text is split into parts
_BREAK = "\ufdd0\ufdd1"  # no token reaches across this. Unicode keeps these two for a program's own use.
_LONG = 2**16  # characters
_TAIL = 64  # so many tokens at a context's end are enough to hold the opening of the reply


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
            chat = with_variables(self.chat, episode.variables)
            if episode.turns:
                return chat.render(turns, episode.tools, True)
            return prompt_text(chat, turns, episode.tools)  # the file's prompt may have begun the first reply

        return _ids(render, history, episode.row.pictures, self.processor)


def whole_chat(episode: Episode, processor: Processor) -> tuple[list[int], Pictures]:
    """A finished episode's ids and pictures, for the model that `processor` belongs to, such as a reward model."""
    chat = with_variables(processor.chat, episode.variables)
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
    """Half of a surrogate pair, as Python reads a file name that is not UTF-8, is spelled out."""
    try:
        return json.loads(re.sub("[\ud800-\udfff]", lambda half: rf"\\u{ord(half[0]):x}", json_text(value)))
    except (TypeError, ValueError) as error:  # such as a number of thousands of digits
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

    return list(map(parsed, history))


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


def _fits_alone(renderer: Renderer, messages: list[Message]) -> bool:
    """Tokenizing a whole text takes 200 bytes for each character. This stops once there are too many tokens."""
    text, most = "".join(str(message["content"]) for message in messages), renderer.data.max_len or 0
    return len(text) < _LONG or len(tokenize(renderer.chat, [Marked(text, [])], enough=most)[0].ids) < most


def with_answer(renderer: Renderer, episode: Episode, turns: Any, for_template: list[Message] | None = None) -> Episode:
    """The episode with the turns that answer its last reply, and a new context. If they do not fit, it ends instead."""
    are_turns = isinstance(turns, list) and all(isinstance(turn, dict) and "role" in turn for turn in turns)
    require(are_turns, f"an environment returns None or a list of messages with roles, not this {type(turns).__name__}")
    answered, new = read_answer(renderer, episode, for_template or turns)
    if not _fits_alone(renderer, new):
        return episode._replace(limit="length")
    history = [*episode.history, *new]
    if not for_template:
        history = _as_the_template_shows(renderer, history, episode.tools, len(new))
    context = renderer.context(answered, history)
    if len(context) >= (renderer.data.max_len or 0):
        return episode._replace(limit="length")
    return answered._replace(messages=(*episode.messages, *turns), history=tuple(history), context=context)


def _data_as_text(turn: Message, error: Exception | None = None) -> Message:
    """A tool's list is its own data, unless it is made of parts, and no `error` has come from showing those."""
    content = turn["content"]
    if isinstance(content, str) or (are_result_parts(content) and not error):
        return turn
    has_pictures = are_result_parts(content) and any(hasattr(part.get("image"), "save") for part in content)
    return dict(turn, content=str({"error": str(error)}) if has_pictures else json_text(content))


def with_results(
    renderer: Renderer, warn_once: Callable[[str, str], None], episode: Episode, turns: list[Message]
) -> Episode:
    """`with_answer` for the turns of tools. Rewards get a list as the tool gave it, as in TRL."""
    try:
        return with_answer(renderer, episode, turns, list(map(_data_as_text, turns)))
    except Exception as error:  # Pillow has errors of its own
        warn_once("parts", f"on {episode.place}, a tool's result is shown as text: {error}")
        as_text = [_data_as_text(turn, error) for turn in turns]
        return with_answer(renderer, episode, as_text, as_text)

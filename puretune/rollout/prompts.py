"""How an episode begins: the row's prompt, the tools that the model is shown, and the text that `reset` adds.

If the environment is a class, its `reset` can write the whole prompt, so the row needs none.
"""

import zlib
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from torch.utils._pytree import tree_map_only

from puretune import feeds, files, prepare
from data import DataConfig
from pack import Row
from puretune.chat import Marked
from puretune.chat.prompts import already_rendered, mark_prompt
from puretune.images.sources import MARK, source_of, take_pictures
from puretune.prepare import Draft
from puretune.prepare.held_out import prompts_in
from puretune.rollout.episodes import Episode
from puretune.rollout.history import Renderer, WarnOnce, episode_from, joined, read_answer
from puretune.rollout.replies import Tools
from puretune.rows import Conversation, Fields, Hidden
from puretune.rows.columns import CHATS
from puretune.rows.shapes import prompt_as_text, question_of, read_prompt
from puretune.rows.values import Notes, has_value, plain
from puretune.template import Chat, decode, with_reasoning
from safeio import UserError, require

_T = TypeVar("_T")
NEEDS_TURNS = "tools and environments need a prompt with turns, and this row's is one text"
_EMPTY = Conversation([{"role": "user", "content": ""}], None, [False])


def _names_its_prompt(record: Any, fields: Fields) -> bool:
    """We only guess that a column such as `question` is the prompt. TRL leaves such a column to `reset`."""
    if fields or not isinstance(record, dict):
        return True
    return any(plain(name) in ("prompt", *CHATS) and has_value(value) for name, value in record.items())


def _read_prompt(record: Any, config: DataConfig, has_reset: bool, notes: Notes) -> Conversation | str:
    if has_reset and not _names_its_prompt(record, config.fields):
        with suppress(UserError):
            if isinstance(guessed := read_prompt(record, config.fields, set()), Conversation):
                return guessed
        return _EMPTY
    prompt = read_prompt(record, config.fields, notes)
    if has_reset:  # it can show the model any column
        notes -= {note for note in notes if isinstance(note, Hidden)}
    if isinstance(prompt, str) or config.reasoning:
        return prompt
    return prompt._replace(messages=[with_reasoning(message, "") for message in prompt.messages])


def _with_tools(prompt: Conversation, schemas: Tools) -> Conversation:
    """A row's own tool definitions stay, unless a real tool has the same name."""
    names = [schema["function"]["name"] for schema in schemas]
    others = [tool for tool in prompt.tools or [] if tool["function"].get("name") not in names]
    return prompt._replace(tools=schemas + others or None)


def kind_for(kinds: dict[str | None, _T], record: Any) -> _T:
    """The only kind of environment, which is under None; or the one that the row's `environment` column names."""
    if None in kinds:
        return kinds[None]
    name = record.get("environment") if isinstance(record, dict) else None
    is_known = isinstance(name, str) and name in kinds
    require(is_known, f"the row's `environment` is {name!r}, and --grpo.env has {', '.join(map(str, kinds))}")
    return kinds[name]


def _mark(kinds: dict[str | None, tuple[Tools, bool]], config: DataConfig, chat: Chat, record: Any) -> Draft:
    schemas, has_reset = kind_for(kinds, record)
    notes: Notes = set()
    prompt = _read_prompt(record, config, has_reset, notes)
    if isinstance(prompt, str):
        raise UserError(NEEDS_TURNS)
    if not has_reset and not any(message["content"].strip() for message in prompt.messages):
        return Draft(dropped="have an empty prompt")
    is_named = not has_reset or _names_its_prompt(record, config.fields)
    require(not (is_named and already_rendered(chat, record, config.fields, prompt)), NEEDS_TURNS)
    text, template_notes = mark_prompt(chat, _with_tools(prompt, schemas))
    notes |= template_notes
    # `reset` can put any column into the prompt, so rows that differ in any column must not count as duplicates.
    columns, prompts = (zlib.crc32(ascii(record).encode()), ()) if has_reset else (0, prompts_in(prompt.messages))
    return Draft([Marked(text, [])], notes, {"columns": columns}, prompts=prompts)


def reading_for(kinds: dict[str | None, tuple[Tools, bool]]) -> prepare.Reading:
    """Renders each row's prompt when the data is prepared. A kind is its tools, and whether it has a `reset`."""
    return prepare.PROMPTS._replace(mark=partial(_mark, kinds), key=lambda *_: ascii(kinds))


def _mark_for_an_agent(config: DataConfig, chat: Chat, record: Any) -> Draft:
    """Like `reset`, an agent may make its prompt of any column. It sends the pictures itself."""
    with_pictures = {"columns": zlib.crc32(ascii(record).encode())}
    with suppress(UserError):
        record, _ = take_pictures(record)
    return _mark({None: ([], True)}, config, chat, record)._replace(numbers=with_pictures)


def _with_data_urls(record: Any) -> bytes:
    return files.to_json(tree_map_only(bytes, partial(source_of, folder=None), record))


FOR_AGENTS = prepare.PROMPTS._replace(name="agent", mark=_mark_for_an_agent, stored=_with_data_urls, is_whole=True)


def _prompt_of(renderer: Renderer, row: Row, mark: str, has_reset: bool) -> Conversation | str:
    try:
        record, _ = take_pictures(files.parse_json(row.record.decode()), mark)
        prompt = _read_prompt(record, renderer.data, has_reset, set())
    except UserError:  # the row has a shape that only the user's own `encode` knows
        return decode(renderer.chat, feeds.prompt_ids(row))
    if isinstance(prompt, str) or row.pictures or prompt is _EMPTY:
        return prompt
    text = already_rendered(renderer.chat, record, renderer.data.fields, prompt)
    return (prompt_as_text(record, renderer.data.fields) or text) if text else prompt


def new_episode(renderer: Renderer, row: Row, schemas: Tools, has_reset: bool) -> Episode:
    """What all of a row's episodes have in common, before `reset`."""
    mark = renderer.processor.mark if row.pictures else MARK
    prompt, ids = _prompt_of(renderer, row, mark, has_reset), feeds.prompt_ids(row)
    if isinstance(prompt, str):
        return Episode(row, 0, prompt, context=ids)
    episode = episode_from(row, _with_tools(prompt, schemas), mark)
    context = renderer.context(episode) if schemas else ids
    return episode._replace(context=context, has_tools=bool(schemas), has_own_prompt=bool(renderer.data.fields))


def with_observation(renderer: Renderer, warn_once: WarnOnce, episode: Episode, observation: Any) -> Episode:
    """Add what `reset` has returned to the end of the prompt's last turn."""
    if observation is None:
        if episode.history == tuple(_EMPTY.messages):
            warn_once("empty", f"{episode.place} has no `prompt` and reset gives none, so it is empty")
        return episode
    require(isinstance(observation, str | list), f"reset gives text, a list of parts or None, not {observation!r:.80}")
    prompt: Any = episode.prompt
    history, had_pictures = episode.history, bool(episode.row.pictures)
    episode, [turn] = read_answer(renderer, episode, [{"role": "user", "content": observation}])
    content = turn["content"]
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    if not _names_its_prompt(episode.columns, renderer.data.fields) and not had_pictures:
        if question_of(prompt).strip() not in text:
            advice = "To show a column too, call it `prompt`, or name it with --data.prompt-field"
            warn_once("prompt", f"{episode.place} has no `prompt`, so only reset's text is shown. {advice}")
        prompt, history = _EMPTY._replace(tools=prompt.tools, variables=prompt.variables), tuple(_EMPTY.messages)
    prompt = prompt._replace(messages=[*prompt.messages[:-1], joined(prompt.messages[-1], {"content": text})])
    history = (*history[:-1], joined(history[-1], turn))
    return renderer.ready(episode._replace(prompt=prompt, history=history, has_own_prompt=True))

"""From rows to episodes that are ready for their first reply."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from puretune import feeds, files
from pack import Row
from puretune.chat.prompts import already_rendered
from puretune.images.marking import with_image_parts
from puretune.images.records import take_pictures
from puretune.rollout.calls import by_name
from puretune.rollout.environments import Environment, Kind
from puretune.rollout.episodes import Episode
from puretune.rollout.history import joined
from puretune.rollout.prompts import EMPTY, NEEDS_TURNS, asked, names_its_prompt, with_tools
from puretune.rollout.setting import Episodes, Setting
from puretune.rows import Conversation
from puretune.rows.prompts import prompt_as_text, question_of
from puretune.template import Message, decode
from safeio import UserError, require


def _prompt(setting: Setting, row: Row, record: Any, kind: Kind) -> Conversation | str:
    try:
        record, _ = take_pictures(record)
        said = asked(record, setting.rows, bool(kind.make), set())
    except UserError:  # a shape that only the user's own reading knows
        return decode(setting.chat, feeds.prompt_ids(row))
    if isinstance(said, str) or row.pictures or said is EMPTY:
        return said
    text = already_rendered(setting.chat, record, setting.rows.fields, said)
    return (prompt_as_text(record, setting.rows.fields) or text) if text else said


def _turns_with_pictures(setting: Setting, row: Row, record: Any, kind: Kind) -> list[Message]:
    mark = setting.processor.mark
    said: Any = asked(take_pictures(record, mark)[0], setting.rows, bool(kind.make), set())
    unmarked = len(row.pictures) - sum(message["content"].count(mark) for message in said.messages)
    return with_image_parts(said.messages, mark, unmarked)


def _first(setting: Setting, row: Row) -> Episode:
    """What all of a row's episodes have in common."""
    record = files.parse_json(row.record.decode())
    kind = setting.environment.kind_of(record)
    said, ids = _prompt(setting, row, record, kind), feeds.prompt_ids(row)
    if isinstance(said, str):
        require(kind == Kind(), f"{row.file}:{row.line}: {NEEDS_TURNS}")
        return Episode(row, 0, said, context=ids)
    history = tuple(_turns_with_pictures(setting, row, record, kind) if row.pictures else said.messages)
    first = Episode(row, 0, with_tools(said, kind.schemas), history=history, has_tools=bool(kind.schemas))
    context = setting.context(first, history) if kind.schemas else ids
    return first._replace(context=context, has_own_prompt=bool(setting.rows.fields))


def _reset(environment: Environment, episode: Episode) -> Any:
    row = dict.fromkeys(environment.column_names) | episode.columns
    if None not in environment.kinds:
        del row["environment"]
    return by_name(episode.environment.reset, inspect.signature(episode.environment.reset), row)


def _with_observation(setting: Setting, episode: Episode, observation: Any) -> Episode:
    """What `reset` returns goes on the end of the prompt's last turn."""
    if observation is None:
        if episode.history == tuple(EMPTY.messages):
            setting.warn_once("empty", f"{episode.place} has no `prompt` and reset gives none, so it is empty")
        return episode
    require(isinstance(observation, str | list), f"reset gives text, a list of parts or None, not {observation!r:.80}")
    prompt: Any = episode.prompt
    history, had_pictures = episode.history, bool(episode.row.pictures)
    episode, [given] = setting.read_given(episode, [{"role": "user", "content": observation}])
    content = given["content"]
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    if not names_its_prompt(episode.columns, setting.rows.fields) and not had_pictures:
        if question_of(prompt).strip() not in text:
            advice = "To show a column too, call it `prompt`, or name it with --data.prompt-field"
            setting.warn_once("prompt", f"{episode.place} has no `prompt`, so only reset's text is shown. {advice}")
        prompt, history = EMPTY._replace(tools=prompt.tools), tuple(EMPTY.messages)
    prompt = prompt._replace(messages=[*prompt.messages[:-1], joined(prompt.messages[-1], {"content": text})])
    history = (*history[:-1], joined(history[-1], given))
    context, most = setting.context(episode, history), setting.rows.max_len or 0
    require(len(context) < most, f"with reset's text the prompt has {len(context):,} tokens; raise --data.max-len")
    return episode._replace(prompt=prompt, history=history, context=context, has_own_prompt=True)


def opened(setting: Setting, rows: Sequence[Row], group_size: int) -> Episodes:
    firsts = [_first(setting, row) for row in rows]
    in_order = [first._replace(index_in_group=i) for first in firsts for i in range(group_size)]
    instances = setting.environment.instances(list(map(setting.kind_of, in_order)))
    episodes = {i: episode._replace(environment=instances[i]) for i, episode in enumerate(in_order)}
    to_reset = {i: episode for i, episode in episodes.items() if instances[i] is not None}
    reset, observe = partial(_reset, setting.environment), partial(_with_observation, setting)
    return episodes | setting.for_each(to_reset, "--grpo.env failed to reset", reset, observe)

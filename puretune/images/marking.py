"""Extends a reading that knows only text to rows with pictures.

The reading gets the row with a mark for each picture, and the template writes one token for that mark. After
tokenizing, we replace that token by all of the picture's tokens. A row without pictures passes through unchanged.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from puretune import chat, files, hf, prepare
from data import DataConfig
from layers.pictures import Pictures
from pack import Row
from puretune.images import sources
from puretune.images.processing import MODEL_TYPES, Processor, expanded, model_type, settings_of
from puretune.images.sources import MARK, take_pictures, without_content
from puretune.prepare import Draft, Reading
from puretune.rows import Conversation, Fields, hidden, parse, prompt_of
from puretune.rows.hiding import PICTURE_NAME
from puretune.template import Chat, Message, Render
from safeio import UserError, require

_NO_PICTURE = hidden(f"the mark {MARK} but no picture", "give the picture in a column `image` or `images`")


def _as_parts(text: str, mark: str) -> list[dict[str, str]]:
    parts = []
    for i, piece in enumerate(text.split(mark)):
        if i:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts


def with_image_parts(messages: list[Message], mark: str, unmarked: int) -> list[Message]:
    """The messages with an image part for each mark, and one for each `unmarked` picture before the first question."""
    respelled = []
    for message in messages:
        text = message["content"] or ""
        if message["role"] == "user":
            text, unmarked = mark * unmarked + text, 0
        respelled.append(dict(message, content=_as_parts(text, mark)) if mark in text else message)
    return respelled


def _render_with_parts(render: Render, mark: str, unmarked: int, messages: list[Message], *rest: Any) -> str:
    return render(with_image_parts(messages, mark, unmarked), *rest)


def _count_marks(record: Any, mark: str, config: DataConfig) -> int:
    said = prompt_of(record, config.fields)
    if isinstance(said, str):
        raise UserError("a picture needs a conversation, and this row is plain text")
    replies = [message["content"] for message in said.messages if message["role"] == "assistant"]
    require(not any(mark in reply for reply in replies), "a reply cannot hold a picture")
    return sum(message["content"].count(mark) for message in said.messages)


def _mark(reading: Reading, processor: Processor, config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    if not take_pictures(record)[1]:
        draft = reading.mark(config, tokenizer, record)
        has_mark = any(isinstance(one, chat.Marked) and MARK in one.text for one in draft.sequences)
        return draft._replace(notes={*draft.notes, _NO_PICTURE}) if has_mark else draft

    text, given = take_pictures(record, processor.mark)
    marks = _count_marks(text, processor.mark, config)
    require(marks in (0, len(given)), f"the row has {len(given)} picture(s), but {marks} mark(s) or image part(s)")
    pictures = tuple(processor.picture(sources.source_of(one, config.image_folder)) for one in given)
    render = partial(_render_with_parts, tokenizer.render, processor.mark, len(given) - marks)
    draft = reading.mark(config, tokenizer._replace(render=render), text)
    written = max((one.text.count(processor.token_text) for one in draft.sequences), default=len(given))
    require(
        written == len(given),
        f"the row has {len(given)} picture(s), but its text has {processor.token_text} {written} time(s); "
        "a picture has to stand in the prompt, and the template has to write image parts. "
        "Give a --data.template that does, or take the pictures out of the rows",
    )
    asked = [processor.mark * (len(given) - marks) + prompt for prompt in draft.prompts]
    for picture in pictures:  # the same question about another picture is another prompt
        asked = [prompt.replace(processor.mark, picture.digest, 1) for prompt in asked]
    notes = [note for note in draft.notes if PICTURE_NAME not in note]  # beside a picture, a name is only its label
    return draft._replace(pictures=pictures, notes=notes, prompts=tuple(asked))


def _fit(reading: Reading, processor: Processor, config: DataConfig, tokenizer: Chat, draft: Draft) -> Draft:
    if not draft.pictures:
        return reading.fit(config, tokenizer, draft)
    whole = [expanded(processor, sequence, draft.pictures) for sequence in draft.sequences]
    split = [span for _, spans in whole for span in spans if config.max_len and config.max_len in span]
    if split:  # never cut through a picture: cut before it
        config = replace(config, max_len=max(min(span.start for span in split), 2))
    fitted = reading.fit(config, tokenizer, draft._replace(sequences=[sequence for sequence, _ in whole]))
    return fitted._replace(pictures=draft.pictures)


def _stored(record: Any) -> bytes:
    has_pictures = take_pictures(record)[1]
    return files.to_json(without_content(record) if has_pictures else record)


def _named_files(config: DataConfig, reading: Reading, data_files: list[files.File]) -> Iterator[str]:
    for file in data_files:
        for _, record in files.records(file, partial(reading.is_known, config.fields)):
            with suppress(UserError):  # it is reported, with its line, when the row is read
                found = [sources.source_of(one, config.image_folder) for one in take_pictures(record)[1]]
                yield from (source for source in found if not source.startswith("data:"))


def _key(reading: Reading, model: hf.Source, config: DataConfig, data_files: list[files.File]) -> list[Any]:
    """A missing picture's path is in the key too, so that a skipped row is read again once the picture exists."""
    contents = hashlib.sha256()
    for path in dict.fromkeys(_named_files(config, reading, data_files)):
        contents.update(ascii(path).encode())
        with suppress(UserError):
            contents.update(sources.digest(sources.read(path)).encode())
    of_the_text = reading.key and reading.key(config, data_files)
    return [of_the_text, contents.hexdigest(), model.json("config.json"), settings_of(model)]


def _with_pictures(processor: Processor, reading: Reading) -> Reading:
    mark, fit = partial(_mark, reading, processor), partial(_fit, reading, processor)
    return reading._replace(mark=mark, fit=fit, stored=_stored, key=partial(_key, reading, processor.source))


def picture_wrapper(source: hf.Source, tokenizer: Chat) -> Callable[[Reading], Reading] | None:
    """Lets any reading take pictures, as `prepare.load_sets`' `wrapper`. None if this model cannot take any."""
    return partial(_with_pictures, Processor(source, tokenizer)) if model_type(source) in MODEL_TYPES else None


def prompt_with_pictures(
    source: hf.Source, tokenizer: Chat, turns: list[Message], given: list[str]
) -> tuple[list[int], Pictures]:
    """The ids and pictures of one prompt, prepared in the same way as a row."""
    require(model_type(source) in MODEL_TYPES, f"--image needs a model of the type {', '.join(MODEL_TYPES)}")
    reading, config = _with_pictures(Processor(source, tokenizer), prepare.PROMPTS), DataConfig()
    draft = reading.mark(config, tokenizer, {"messages": turns, "images": given})
    require(not draft.dropped, f"--prompt is empty; to show the picture alone, give {MARK}")
    tokens = chat.tokenize(tokenizer, list(draft.sequences))
    draft = reading.fit(config, tokenizer, draft._replace(sequences=tokens))
    return draft.sequences[0].ids.tolist(), draft.pictures


def conversation(processor: Processor, row: Row, fields: Fields, render: Render) -> tuple[Conversation, Render]:
    """For verify.py: a stored row's turns, and a `render` that passes them to the template with image parts."""
    said = parse(take_pictures(json.loads(row.record), processor.mark)[0], fields)
    assert not isinstance(said, str)
    marks = sum(message["content"].count(processor.mark) for message in said.messages)
    return said, partial(_render_with_parts, render, processor.mark, len(row.pictures) - marks)

"""Extends a reading that knows only text to rows with pictures.

The reading gets the row with a mark for each picture, and the template writes one token for that mark. After
tokenizing, we replace that token by all of the picture's tokens. A row without pictures passes through unchanged.
"""

import hashlib
import json
import re
from collections.abc import Callable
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
from puretune.images.sources import MARK, take_pictures
from puretune.prepare import Draft, Reading
from puretune.rows import Conversation, Fields, hidden, parse, prompt_of
from puretune.rows.hiding import PICTURE_NAME
from puretune.template import Chat, Message, Render
from safeio import UserError, require

_NO_PICTURE = hidden(f"the mark {MARK} but no picture", "give the picture in a column `image` or `images`")


def with_image_parts(messages: list[Message], mark: str, unmarked: int) -> list[Message]:
    """The messages with an image part for each mark, and one for each `unmarked` picture before the first question."""
    respelled = []
    for message in messages:
        text = message["content"] or ""
        if message["role"] == "user":
            text, unmarked = mark * unmarked + text, 0
        pieces = filter(None, re.split(f"({re.escape(mark)})", text))
        parts = [{"type": "image"} if piece == mark else {"type": "text", "text": piece} for piece in pieces]
        respelled.append(dict(message, content=parts) if mark in text else message)
    return respelled


def _with_parts(render: Render, said: Conversation, mark: str, pictures: int) -> Render:
    """A `render` that passes this row's turns to the template with image parts."""
    marks = sum(message["content"].count(mark) for message in said.messages)
    require(marks in (0, pictures), f"the row has {pictures} picture(s), but {marks} mark(s) or image part(s)")
    return lambda messages, *rest: render(with_image_parts(messages, mark, pictures - marks), *rest)


def _mark(reading: Reading, processor: Processor, config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    if not take_pictures(record)[1]:
        draft = reading.mark(config, tokenizer, record)
        has_mark = any(isinstance(one, chat.Marked) and MARK in one.text for one in draft.sequences)
        return draft._replace(notes={*draft.notes, _NO_PICTURE}) if has_mark else draft

    text, given = take_pictures(record, processor.mark)
    said = prompt_of(text, config.fields)
    if isinstance(said, str) or any(processor.mark in x["content"] for x in said.messages if x["role"] == "assistant"):
        raise UserError("a picture has to stand in a conversation, and not in plain text or in a reply")
    render = _with_parts(tokenizer.render, said, processor.mark, len(given))
    pictures = tuple(processor.picture(sources.source_of(one, config.image_folder)) for one in given)
    draft = reading.mark(config, tokenizer._replace(render=render), text)
    written = max((one.text.count(processor.token_text) for one in draft.sequences), default=len(given))
    found = f"the row has {len(given)} picture(s), but its text has {processor.token_text} {written} time(s)"
    advice = "a picture has to stand in the prompt, and the template has to write image parts (see --data.template)"
    require(written == len(given), f"{found}; {advice}")
    is_marked = any(processor.mark in message["content"] for message in said.messages)
    asked = [prompt if is_marked else processor.mark * len(given) + prompt for prompt in draft.prompts]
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
    return files.to_json(sources.without_content(record) if take_pictures(record)[1] else record)


def _key(reading: Reading, model: hf.Source, config: DataConfig, data_files: list[files.File]) -> list[Any]:
    """A missing picture's path is in the key too, so that a skipped row is read again once the picture exists."""
    paths, contents = [], hashlib.sha256()
    for file in data_files:
        for _, record in files.records(file, partial(reading.is_known, config.fields)):
            with suppress(UserError):  # it is reported, with its line, when the row is read
                found = [sources.source_of(one, config.image_folder) for one in take_pictures(record)[1]]
                paths += [source for source in found if not source.startswith("data:")]
    for path in dict.fromkeys(paths):
        contents.update(ascii(path).encode())
        with suppress(UserError):
            contents.update(hashlib.sha256(sources.read(path)).digest())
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
    return said, _with_parts(render, said, processor.mark, len(row.pictures))

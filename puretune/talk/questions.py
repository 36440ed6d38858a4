"""The rows of --prompts, read as training reads them, to the prompts that they hold."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from puretune import chat, files, prepare
from data import DataConfig
from layers.pictures import Pictures
from puretune.chat.prompts import already_rendered
from puretune.images.marking import picture_wrapper
from puretune.images.records import take_pictures
from puretune.prepare import Draft, Reading
from puretune.rows import prompts
from puretune.rows.prompts import question_of
from puretune.talk.speaker import Opened
from puretune.template import Chat
from safeio import UserError, require, warn


class Question(NamedTuple):
    file: str
    line: int
    row: Any  # as its file has it
    text: str  # of its last turn
    ids: list[int]
    pictures: Pictures
    notes: frozenset[str]  # each completes the sentence "3 row(s) ..."


def _records(file: files.File, config: DataConfig) -> Iterator[tuple[int, Any]]:
    for line, record in files.read(file, partial(prepare.PROMPTS.is_known, config.fields)):
        if isinstance(record, files.Document):
            column = config.prompt_field or "prompt"
            lines = enumerate(record.text.split("\n"), 1)
            yield from ((number, {column: text}) for number, text in lines if text.strip())
        else:
            yield line, record


def _mark(model: Opened, config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    """As in training, but for --raw and --system."""
    said = prompts.prompt_of(record, config.fields)
    if isinstance(said, str):
        return prepare.PROMPTS.mark(config, tokenizer, record)
    if model.is_raw:
        is_one_turn = len(said.messages) == 1 and not said.tools
        require(is_one_turn, "the row has several turns or tools, and they need a chat template")
        return prepare.PROMPTS.mark(DataConfig(), tokenizer, {"text": said.messages[0]["content"]})
    draft = prepare.PROMPTS.mark(config, tokenizer, record)
    if draft.dropped or not model.opening or said.messages[0]["role"] == "system":
        return draft
    if already_rendered(tokenizer, record, config.fields, said):
        return draft._replace(notes={*draft.notes, "are rendered already, so --system is not added"})
    with_system = {"prompt": model.opening + said.messages, "tools": said.tools}
    return prepare.PROMPTS.mark(DataConfig(), tokenizer, with_system)._replace(notes=draft.notes)


def _question(model: Opened, reading: Reading, config: DataConfig, file: str, line: int, record: Any) -> Question:
    row = files.parse_json(reading.stored(record).decode())
    draft = reading.mark(config, model.chat, record)
    require(not draft.dropped, "the prompt is empty")
    tokens = chat.tokenize(model.chat, list(draft.sequences))
    draft = reading.fit(config, model.chat, draft._replace(sequences=tokens))
    ids = draft.sequences[0].ids.tolist()
    too_long = f"the prompt has {len(ids):,} tokens, which leaves no room in the model's context of {model.context:,}"
    require(len(ids) < model.context, too_long)
    text = question_of(prompts.prompt_of(take_pictures(record)[0], config.fields))
    return Question(file, line, row, text, ids, draft.pictures, frozenset(draft.notes))


def read(model: Opened, sources: list[files.File], config: DataConfig) -> list[Question]:
    """Every row, or an error: a row that was skipped would shift the answers against their questions."""
    reading, wrapper = prepare.PROMPTS._replace(mark=partial(_mark, model)), picture_wrapper(model.source, model.chat)
    if wrapper:
        reading = wrapper.around(reading)
    questions = []
    for file in sources:
        for line, record in _records(file, config):
            try:
                questions.append(_question(model, reading, config, file.name, line, record))
            except UserError as error:
                advice = str(error).replace("--data.", "--")  # the same flags, as sample.py spells them
                raise UserError(f"{file.name}:{line}: {advice}") from error
    require(questions, f"--prompts: there is no row in {', '.join(file.name for file in sources)}")
    for note in sorted({note for question in questions for note in question.notes}):
        noted = [question for question in questions if note in question.notes]
        warn(f"{len(noted)} row(s) {note} (first: {noted[0].file}:{noted[0].line})")
    return questions

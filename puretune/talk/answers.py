"""Answer a file of prompts: read its rows as training does, sample in batches, and write JSON Lines in order."""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import parallel
from puretune import decoding, files, prepare
from data import DataConfig, Prepared
from puretune.chat.prompts import already_rendered
from puretune.images.marking import picture_wrapper
from puretune.images.sources import take_pictures
from puretune.prepare import Draft
from puretune.prepare.producing import SKIP_ADVICE, Report, produce, report_lines
from puretune.privacy import as_private_as
from puretune.rows import prompt_of, question_of
from puretune.talk import Speaker
from puretune.template import Chat, decode
from safeio import UserError, as_user_error, aside, explaining_failed_writes, require, say, sync, warn

_COLUMNS = ["file", "line", "prompt", "reply", "stopped", "row"]
_NO_SYSTEM = "are plain text or rendered already, so --system is not added"
_BATCH = 128  # questions for each process at a time; the sampler runs as many side by side as its cache holds


# The questions


def _lines_as_prompts(config: DataConfig, tokenizer: Chat, path: Path) -> Iterator[tuple[int, Any]]:
    for line, record in prepare.PROMPTS.plain_text(config, tokenizer, path):
        yield line, {config.prompt_field or "prompt": record["text"]}


def _mark(speaker: Speaker, config: DataConfig, tokenizer: Chat, record: Any) -> Draft:
    """Render a row's prompt as training does, and apply --raw and --system."""
    said = prompt_of(record, config.fields)
    if speaker.is_raw and not isinstance(said, str):
        is_one_turn = len(said.messages) == 1 and not said.tools
        require(is_one_turn, "the row has several turns or tools, and they need a chat template")
        config, record = DataConfig(), {"text": said.messages[0]["content"]}
    draft = prepare.PROMPTS.mark(config, tokenizer, record)
    require(not draft.dropped, "the prompt is empty")
    if not speaker.opening:
        return draft
    if isinstance(said, str) or already_rendered(tokenizer, record, config.fields, said):
        return draft._replace(notes={*draft.notes, _NO_SYSTEM})
    if said.messages[0]["role"] == "system":
        return draft
    messages = speaker.opening + said.messages
    with_system = {"prompt": messages, "tools": said.tools, "chat_template_kwargs": said.variables}
    return prepare.PROMPTS.mark(DataConfig(), tokenizer, with_system)._replace(notes=draft.notes)


def _questions(speaker: Speaker, sources: list[files.File], config: DataConfig) -> list[Prepared]:
    """Read every row, or fail. Skipping a row would put the answers out of step with their questions."""
    reading = prepare.PROMPTS._replace(mark=partial(_mark, speaker), plain_text=_lines_as_prompts)
    if wrapper := picture_wrapper(speaker.source, speaker.chat):
        reading = wrapper(reading)
    names, report = [file.name for file in sources], Report()
    try:
        questions = list(produce(config, speaker.chat, reading, sources, report))
    except UserError as error:  # sample.py spells the flags without "data.", and skips no rows
        raise UserError(str(error).removesuffix(SKIP_ADVICE).replace("--data.", "--")) from error
    for question in questions:
        length = len(question.sequences[0].ids)
        too_long = f"the prompt has {length:,} tokens, which leaves no room in the context of {speaker.context:,}"
        require(length < speaker.context, f"{names[question.file]}:{question.line}: {too_long}")
    require(report.get(_NO_SYSTEM, {}).get("count") != len(questions), f"all rows {_NO_SYSTEM}")
    has_pictures = any(question.pictures for question in questions)
    require(has_pictures or not config.image_folder, "--image-folder: no row has a picture, as `image` or `images`")
    for line in report_lines(report, names):
        warn(line)
    return questions


# The answers


def _holds_answers(path: Path) -> bool:
    """Is the file empty, or as sample.py writes its answers? With a column of the user's, it is not."""
    try:
        with open(path, "rb") as file:
            return not path.stat().st_size or list(json.loads(file.readline(2**28)).keys()) == _COLUMNS
    except (ValueError, AttributeError, RecursionError):
        return False


def check_writable(out: Path, sources: list[files.File]) -> None:
    """Refuse to write over anything but earlier answers, and find out now if the file cannot be written."""
    is_other_format = out.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".gz")
    require(not is_other_format, f"--out {out}: the answers are JSON Lines, so end the name with .jsonl")
    with as_user_error(f"--out: cannot write to {out}", OSError):
        if out.exists():
            is_input = any(out.samefile(source.path) for source in sources)
            require(not is_input, f"--out {out} is also read by --prompts; choose another name")
            require(out.is_file() and _holds_answers(out), f"--out {out} is in the way: it holds no earlier answers")
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()


def _answers(
    speaker: Speaker, questions: list[Prepared], sources: list[files.File], config: DataConfig, has_bar: bool
) -> Iterator[dict[str, Any]]:
    """Each rank samples a share, and all get every answer. A reply's seed depends only on its question's index."""
    world, stops, size, cut = speaker.world, speaker.chat.stops, _BATCH * speaker.world.size, 0
    for start in tqdm(range(0, len(questions), size), "answering", unit="batch", leave=False, disable=not has_bar):
        batch = range(start, min(start + size, len(questions)))
        mine = parallel.share(world, batch)
        ids, pictures = [questions[i].sequences[0].ids.tolist() for i in mine], [questions[i].pictures for i in mine]
        seeds = [speaker.seed_of(i) for i in mine]
        replies = decoding.sample(
            speaker.net, speaker.params, ids, seeds, stops, speaker.sampling, speaker.transport, pictures=pictures
        )
        for question, reply in zip(questions[start : batch.stop], parallel.join(world, replies), strict=True):
            row, words = files.parse_json(question.record.decode()), decode(speaker.chat, reply.words)
            asked = question_of(prompt_of(take_pictures(row)[0], config.fields))
            values = [sources[question.file].name, question.line, asked, words, reply.stopped, row]
            cut += not reply.stopped
            yield dict(zip(_COLUMNS, values, strict=True))
    if cut:
        warn(f"{cut:,} of {len(questions):,} replies were cut off; see --max-new-tokens")


def _to_file(answers: Iterator[dict[str, Any]], out: Path) -> None:
    """Earlier answers are replaced only once the new ones are complete."""
    try:
        with open(aside(out), "w", encoding="utf-8", errors="backslashreplace", buffering=1) as file:
            file.writelines(json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)
    except KeyboardInterrupt:
        warn(f"stopped early; the answers so far are in {aside(out)}")
        raise
    sync(aside(out))
    aside(out).replace(out)


def write(speaker: Speaker, sources: list[files.File], config: DataConfig, samples: int, out: Path | None) -> None:
    """Write `samples` replies to each row into `out`, or print them."""
    questions = [question for question in _questions(speaker, sources, config) for _ in range(samples)]
    speaker = speaker.loaded(has_pictures=any(question.pictures for question in questions))
    if out and speaker.world.rank == 0:
        failed_writes = explaining_failed_writes(out, lambda: "Any earlier answers are untouched.")
        with failed_writes, as_private_as(file.path for file in sources if file.rows is None):
            _to_file(_answers(speaker, questions, sources, config, has_bar=sys.stderr.isatty()), out)
        say(f"Wrote {len(questions):,} answer(s) to {out}")
    else:
        for answer in _answers(speaker, questions, sources, config, has_bar=False):
            say(json.dumps(answer))  # all in ASCII, and on rank 0 alone

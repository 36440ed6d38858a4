"""Answer many questions in batches, and write the answers as JSON Lines, in the questions' order."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ckpt
import decoding
import files
import parallel
from safeio.atomic import aside, sync
from safeio.errors import UserError, require
from safeio.terminal import say, warn
from talk._questions import Question
from talk._speaker import Speaker, seeds
from template import decode

_BATCH = 128  # questions for each process at a time; the sampler runs as many side by side as its cache holds
_COLUMNS = ["file", "line", "prompt", "reply", "stopped", "row"]


def _holds_answers(path: Path) -> bool:
    with open(path, "rb") as file:
        first_line = file.readline(2**28)
    try:
        return not first_line or list(json.loads(first_line).keys()) == _COLUMNS
    except (ValueError, AttributeError, RecursionError):
        return False


def check(out: Path, sources: list[files.File]) -> None:
    """Refuse to write over anything but earlier answers, and find out now if the file cannot be written."""
    is_other_format = out.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".gz")
    require(not is_other_format, f"--out {out}: the answers are JSON Lines, so end the name with .jsonl")
    try:
        if out.exists():
            is_input = any(out.samefile(source.path) for source in sources)
            require(not is_input, f"--out {out} is also read by --prompts; choose another name")
            require(out.is_file() and _holds_answers(out), f"--out {out} is in the way: it holds no earlier answers")
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"--out: cannot write to {out}: {error.strerror}") from error


def _answers(speaker: Speaker, questions: list[Question], world: parallel.World) -> Iterator[dict[str, Any]]:
    """All ranks take a share, and get all the answers. A reply's seed follows from its question's place alone."""
    net, chat, size = speaker.model.net, speaker.model.chat, _BATCH * world.size
    for start in range(0, len(questions), size):
        batch = range(start, min(start + size, len(questions)))
        mine = batch[world.rank :: world.size]
        prompts, pictures = [questions[i].ids for i in mine], [questions[i].pictures for i in mine]
        my_seeds, config = seeds(speaker.seed, mine), speaker.config
        made = decoding.sample(
            net, speaker.params, prompts, my_seeds, chat.stops, config, speaker.transport, pictures=pictures
        )
        by_rank = parallel.collect(world, dict(zip(mine, made, strict=True)))
        replies = {i: reply for of_rank in by_rank for i, reply in of_rank.items()}
        for i in batch:
            question, reply = questions[i], replies[i]
            values = [
                question.file,
                question.line,
                question.text,
                decode(chat, reply.words),
                reply.stopped,
                question.row,
            ]
            yield dict(zip(_COLUMNS, values, strict=True))


def _to_file(answers: Iterator[dict[str, Any]], out: Path) -> None:
    """Earlier answers stay until the new ones are whole."""
    try:
        with open(aside(out), "w", encoding="utf-8", errors="backslashreplace", buffering=1) as file:
            file.writelines(json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)
    except KeyboardInterrupt:
        warn(f"stopped early; the answers so far are in {aside(out)}")
        raise
    sync(aside(out))
    aside(out).replace(out)


def write(speaker: Speaker, questions: list[Question], out: Path | None, world: parallel.World) -> None:
    cut = 0

    def counted() -> Iterator[dict[str, Any]]:
        nonlocal cut
        is_quiet = world.rank > 0 or out is None or not sys.stderr.isatty()
        answers = _answers(speaker, questions, world)
        for answer in tqdm(answers, desc="answering", total=len(questions), leave=False, disable=is_quiet):
            cut += not answer["stopped"]
            yield answer

    if out and world.rank == 0:
        with ckpt.explaining_failed_writes(out, lambda: "Any earlier answers are untouched."):
            _to_file(counted(), out)
        say(f"Wrote {len(questions):,} answer(s) to {out}")
    else:
        for answer in counted():
            say(json.dumps(answer))  # all in ASCII, and on rank 0 alone
    if cut:
        warn(f"{cut:,} of {len(questions):,} replies were cut off; see --max-new-tokens")

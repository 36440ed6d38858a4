"""Answer many questions in batches, and write the answers as JSON Lines, in the questions' order."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import ckpt
import parallel
from puretune import decoding, files
from puretune.folder import ANSWER_COLUMNS, holds_answers
from puretune.talk.questions import Question
from puretune.talk.speaker import Speaker, seeds
from puretune.template import decode
from safeio import UserError, aside, require, say, sync, warn

_BATCH = 128  # questions for each process at a time; the sampler runs as many side by side as its cache holds


def check(out: Path, sources: list[files.File]) -> None:
    """Refuse to write over anything but earlier answers, and find out now if the file cannot be written."""
    is_other_format = out.suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".gz")
    require(not is_other_format, f"--out {out}: the answers are JSON Lines, so end the name with .jsonl")
    try:
        if out.exists():
            is_input = any(out.samefile(source.path) for source in sources)
            require(not is_input, f"--out {out} is also read by --prompts; choose another name")
            require(out.is_file() and holds_answers(out), f"--out {out} is in the way: it holds no earlier answers")
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(f"--out: cannot write to {out}: {error.strerror}") from error


def _answers(speaker: Speaker, questions: list[Question], world: parallel.World) -> Iterator[dict[str, Any]]:
    """All ranks take a share, and get all the answers. A reply's seed follows from its question's place alone."""
    net, chat, size = speaker.model.net, speaker.model.chat, _BATCH * world.size
    for start in range(0, len(questions), size):
        batch = range(start, min(start + size, len(questions)))
        mine = parallel.share(world, batch)
        prompts, pictures = [questions[i].ids for i in mine], [questions[i].pictures for i in mine]
        my_seeds, config = seeds(speaker.seed, mine), speaker.config
        made = decoding.sample(
            net, speaker.params, prompts, my_seeds, chat.stops, config, speaker.transport, pictures=pictures
        )
        for i, reply in zip(batch, parallel.join(world, made), strict=True):
            file, line, row, text, *_ = questions[i]
            values = [file, line, text, decode(chat, reply.words), reply.stopped, row]
            yield dict(zip(ANSWER_COLUMNS, values, strict=True))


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

"""Input and output that cannot go wrong quietly: the user's error, text as people save it, atomic writes, locks."""

import codecs
import fcntl
import gzip
import io
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


class UserError(Exception):
    """A mistake in flags, config, data or model files. The command line prints it and exits with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal, and any that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda m: ascii(m[0])[1:-1], text)


def say(message: str) -> None:
    """Print once, however many processes run."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message), flush=True)


def warn(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def open_text(path: str | Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ending.

    Bytes that are not UTF-8 arrive as lone surrogates, so that the reader can name the line that holds them.
    """
    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    stream = opener(path, "rb")
    start = stream.peek(4)[:4]
    encoding = json.detect_encoding(start.ljust(4, b" "))
    if start.startswith(codecs.BOM_UTF8) or encoding == "utf-8":
        return io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(stream, encoding)


def read_text(path: str | Path) -> str:
    try:
        with open_text(path) as file:
            text = file.read()
    except (OSError, EOFError, UnicodeError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if bad := re.search("[\x00\ud800-\udfff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(value, dict), f"{path} should hold one JSON object")
    return value


def crc32(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path) -> Path:
    """Where a file or folder is built before it takes its name. Whatever is found there is ours, and unfinished."""
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    """After a crash the file is whole: old or new."""
    aside(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(aside(path))
    aside(path).replace(path)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value))


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder never stands under its own name."""
    trash = aside(path.with_name(path.name + ".old"))
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash))


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path`, synced to disk, if the block succeeds."""
    draft = aside(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            if file.suffix == ".safetensors":  # the library makes files that only their owner can read
                file.chmod(draft.stat().st_mode & 0o666)
            if file.exists():  # not a dangling link
                sync(file)
        sync(draft)
        remove_folder(path)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def lock(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with the process. Wait for it or, given a refusal, raise that."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise UserError(refusal) from None
        yield

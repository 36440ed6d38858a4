"""Writing that a crash cannot leave half done: files, folders, their checksums, and locks."""

import fcntl
import json
import math
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safeio.errors import UserError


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


def with_nulls(numbers: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in numbers.items()}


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


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def recover(path: Path) -> None:
    """Finish or undo a replacement of this folder that was interrupted between its two renames."""
    if _previous(path).exists() and not path.exists():
        _previous(path).rename(path)
    remove_folder(_previous(path))


def publish(draft: Path, path: Path) -> None:
    """Sync a finished folder, and give it its name. The old one is deleted only once the new one stands."""
    for file in draft.iterdir():
        if file.suffix == ".safetensors" and not file.is_symlink():  # the library lets only their owner read them
            file.chmod(draft.stat().st_mode & 0o666)
        if file.exists():  # not a dangling link
            sync(file)
    sync(draft)
    try:
        if path.exists():
            path.rename(_previous(path))
        draft.rename(path)
        sync(path.parent)
    finally:
        recover(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path`, synced to disk, if the block succeeds."""
    recover(path)
    draft = aside(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(draft, path)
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

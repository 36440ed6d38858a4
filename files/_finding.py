"""What the user typed to a list of files, without those that only describe data or record a run."""

import glob
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from safeio.errors import UserError, require

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow", ".txt")

_RUN_CONFIGS = ("config.toml", "config.resolved.toml", "config.original.toml")
_RUN_FILES = ("launch.json", "data.json", "preview.jsonl", "metrics.jsonl", "conversations.jsonl", "wandb.json")
_RUN_FOLDERS = ("checkpoints", "export", "adapter", "base", "tensorboard", "wandb", "profile")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(set)?(?![a-z])")


class File(NamedTuple):
    name: str  # as the user gave it
    path: Path


def suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def _as_text(name: str) -> str:
    """Spell out line breaks, escapes and bytes that are not text, so that a name cannot pass for a message."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0]).strip("'"), name)


def _download(url: str) -> File:
    import huggingface_hub

    match = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", url)
    if not match:
        raise UserError(f"{url}: expected hf://datasets/OWNER/NAME[@REVISION]/PATH")
    try:
        path = huggingface_hub.hf_hub_download(match[1], match[3], repo_type="dataset", revision=match[2])
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"cannot download {url}: {error}") from error
    return File(url, Path(path))


def _is_run(folder: Path) -> bool:
    """A run writes launch.json first. If that is damaged, the config beside it still tells."""
    launch = folder / "launch.json"
    if not launch.is_file():
        return False
    if any((folder / name).exists() for name in _RUN_CONFIGS):
        return True
    with open(launch, "rb") as file:
        start = file.read(100)
    return not start or b'"format_version"' in start


def _is_from_a_run(path: Path, top: Path) -> bool:
    """Did a run in `top`, or below it, write this? The user's own files may lie in the same folder."""
    folder = top
    for name in path.relative_to(top).parts:
        if name in (*_RUN_CONFIGS, *_RUN_FILES, *_RUN_FOLDERS) and _is_run(folder):
            return True
        folder = folder / name
    return False


def _is_bookkeeping(path: Path) -> bool:
    """What the datasets library keeps beside saved rows, and what our own cache keeps beside tokens."""
    if path.name in ("dataset_info.json", "state.json"):
        return any(path.parent.glob("*.arrow"))
    if path.match("cache-*.arrow"):
        return path.with_name("state.json").exists()
    if path.name == "info.json":
        return path.with_name("ids").exists() and path.with_name("ends").exists()
    return path.name == "dataset_dict.json"


def _top(pattern: str) -> Path:
    """The folder that a pattern searches: itself, or what stands before its first wildcard."""
    path = Path(pattern).expanduser()
    if path.exists():
        return path
    return Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))


def _data_files_in(folder: Path) -> list[Path]:
    found = [path for path in folder.rglob("*") if suffix(path.name) in _DATA_SUFFIXES]
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _find(pattern: str) -> list[File]:
    if pattern.startswith("hf://"):
        return [_download(pattern)]
    path, top, name = Path(pattern).expanduser(), _top(pattern), _as_text(pattern)
    if path.is_file():
        return [File(name, path)]
    if path.is_dir():
        found, lack = _data_files_in(path), f"no {', '.join(_DATA_SUFFIXES)} file in it"
    else:
        found, lack = [Path(match) for match in glob.glob(str(path), recursive=True)], "no such file"
    found = sorted(path for path in found if path.is_file())
    require(found, f"{name}: {lack}")
    found = [path for path in found if not _is_from_a_run(path, top) and not _is_bookkeeping(path)]
    require(found, f"{name}: only a run's or a data set's own records are there; name a file outright to read it")
    return [File(_as_text(str(path)), path) for path in found]


def find(patterns: Iterable[str]) -> list[File]:
    """Files, the data files in folders, globs and hub addresses, in a fixed order."""
    return [file for pattern in patterns for file in _find(pattern)]


def looks_held_out(file: File, pattern: str) -> bool:
    """Did a folder or glob sweep up a file that is named like a test or validation split?"""
    top = _top(pattern)
    return file.path.is_relative_to(top) and bool(_HELD_OUT.search(str(file.path.relative_to(top)).lower()))

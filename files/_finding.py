"""What the user typed to a list of files, without those that only describe data or record a run."""

import glob
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from files._hub import download
from files._names import DATA_SUFFIXES, File, as_text, suffix
from safeio.errors import require

_RUN_CONFIGS = ("config.toml", "config.resolved.toml", "config.original.toml")
_RUN_FILES = (
    "launch.json",
    "data.json",
    "preview.jsonl",
    "metrics.jsonl",
    "conversations.jsonl",
    "wandb.json",
    "curves.svg",
    "evaluation.json",
)
EVALUATION_FILES = ("evaluation.json", "metrics.jsonl", "conversations.jsonl")
_RUN_FOLDERS = ("checkpoints", "export", "adapter", "base", "tensorboard", "wandb", "profile")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(set)?(?![a-z])")


def is_evaluation(folder: Path) -> bool:
    """Has evaluate.py written here?"""
    with suppress(OSError), open(folder / "evaluation.json", "rb") as file:
        return b'"puretune_evaluation"' in file.read(100)
    return False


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
        if name in EVALUATION_FILES and is_evaluation(folder):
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
    found = [path for path in folder.rglob("*") if suffix(path.name) in DATA_SUFFIXES]
    return [path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)]


def _find(pattern: str, for_validation: bool) -> list[File]:
    if pattern.startswith("hf://"):
        return download(pattern, for_validation)
    path, top, name = Path(pattern).expanduser(), _top(pattern), as_text(pattern)
    if path.is_file():
        return [File(name, path)]
    if path.is_dir():
        found, lack = _data_files_in(path), f"no {', '.join(DATA_SUFFIXES)} file in it"
    else:
        found, lack = [Path(match) for match in glob.glob(str(path), recursive=True)], "no such file"
    found = sorted(path for path in found if path.is_file())
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w-]+(:[\w.-]+)*", pattern) and not path.parent.exists():
        lack += f"; a dataset on the hub is written hf://datasets/{pattern}"
    require(found, f"{name}: {lack}")
    found = [path for path in found if not _is_from_a_run(path, top) and not _is_bookkeeping(path)]
    require(found, f"{name}: only a run's or a data set's own records are there; name a file outright to read it")
    return [File(as_text(str(path)), path) for path in found]


def find(patterns: Iterable[str], for_validation: bool = False) -> list[File]:
    """Files, the data files in folders, globs and hub addresses, in a fixed order.

    `for_validation` chooses the split of a hub dataset whose address names none.
    """
    return [file for pattern in patterns for file in _find(pattern, for_validation)]


def looks_held_out(file: File, pattern: str) -> bool:
    """Did a folder or glob sweep up a file that is named like a test or validation split?"""
    if pattern.startswith("hf://"):
        return False
    top = _top(pattern)
    return file.path.is_relative_to(top) and bool(_HELD_OUT.search(str(file.path.relative_to(top)).lower()))

"""Turn the paths, globs and hub addresses that the user typed into a list of data files."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from puretune.files.formats import DATA_SUFFIXES, File, suffix
from puretune.files.hub_data import download
from puretune.folder import is_from_a_run
from safeio import FROM_PYTHON, Passed, one_line, refuse_if_lost, require, say

_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(set)?(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train")


def named(entry: str) -> tuple[str | None, str]:
    """Split NAME=FILE, unless the entry is a path with an = in it, such as split=train/*.parquet."""
    match = re.fullmatch(r"([\w.:+-]+)=(.+)", entry)
    if not match or os.path.exists(entry) or glob.glob(entry):
        return None, entry
    return match[1], match[2]


def short_name(entry: str) -> str:
    """The name that an entry was given, or else the name of its file, folder or hub dataset."""
    if entry.startswith(FROM_PYTHON):
        return entry.removeprefix(FROM_PYTHON).partition(" ")[0]
    name, pattern = named(entry)
    ending = "[.@:]" if pattern.startswith("hf://") else "[.]"
    return name or re.sub(r"[^\w-]", "", re.split(ending, Path(pattern).name)[0])


def _searched_folder(pattern: str) -> Path:
    """The folder that a pattern searches: the path up to its first wildcard."""
    path = Path(pattern).expanduser()
    if path.exists():
        return path
    return Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))


def _is_bookkeeping(path: Path) -> bool:
    """Is this a file that `datasets` writes beside saved rows, or that our own cache writes beside tokens?"""
    if path.name in ("dataset_info.json", "state.json"):
        return any(path.parent.glob("*.arrow"))
    if path.match("cache-*.arrow"):
        return path.with_name("state.json").exists()
    if path.name == "info.json":
        return path.with_name("ids").exists() and path.with_name("ends").exists()
    return path.name == "dataset_dict.json"


def _find(pattern: str, for_validation: bool) -> list[File]:
    if isinstance(pattern, Passed):
        return [File(str(pattern), Path(), pattern.value)]
    refuse_if_lost(pattern, "--data.val" if for_validation else "--data.train")
    if pattern.startswith("hf://"):
        return download(pattern, for_validation)
    path, top, name = Path(pattern).expanduser(), _searched_folder(pattern), one_line(pattern)
    if path.is_file():
        return [File(name, path)]
    if path.is_dir():
        found = [one for one in path.rglob("*") if suffix(one.name) in DATA_SUFFIXES]
        found = [one for one in found if not any(part.startswith(".") for part in one.relative_to(path).parts)]
        problem = f"no {', '.join(DATA_SUFFIXES)} file in it"
    else:
        found, problem = [Path(match) for match in glob.glob(str(path), recursive=True)], "no such file"
    found = sorted(path for path in found if path.is_file())
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w-]+(:[\w.-]+)*", pattern) and not path.parent.exists():
        problem += f"; a dataset on the hub is written hf://datasets/{pattern}"
    require(found, f"{name}: {problem}")
    found = [path for path in found if not is_from_a_run(path, top) and not _is_bookkeeping(path)]
    require(found, f"{name}: only a run's or a data set's own records are there; name a file outright to read it")
    return [File(one_line(str(path)), path) for path in found]


def find(patterns: Iterable[str], for_validation: bool = False) -> list[File]:
    """The data files that these paths, folders, globs and hub addresses stand for, in a fixed order.

    `for_validation` chooses the split of a hub dataset whose address names none.
    """
    return [file for pattern in patterns for file in _find(pattern, for_validation)]


def _looks_held_out(file: File, pattern: str) -> bool:
    """Is a file that a folder or glob gave named like a test or validation split, by a word that was not typed?"""
    below = str(file.path.relative_to(_searched_folder(pattern))).lower()
    typed = str(Path(pattern).expanduser().relative_to(_searched_folder(pattern))).lower()
    is_for_training = _TRAINING.search(file.path.name.lower())  # such as unit_test_train.jsonl
    return bool(_HELD_OUT.search(below) and not _HELD_OUT.search(typed) and not is_for_training)


def training_files(pattern: str, validation: Iterable[File], skip_test_files: bool | None) -> list[File]:
    """As `find`, but a folder or a glob leaves out the `validation` files, and those that are named as held out."""
    found, held_out = find([pattern]), {file.path.resolve() for file in validation}
    if skip_test_files is False or pattern.startswith(("hf://", FROM_PYTHON)) or Path(pattern).expanduser().is_file():
        return found
    left_out = {file.name: file for file in found if file.path.resolve() in held_out or _looks_held_out(file, pattern)}
    names, advice = ", ".join(list(left_out)[:5]), "--data.no-skip-test-files trains on them"
    require(len(left_out) < len(found), f"{one_line(pattern)} has only test or validation files ({names}); {advice}")
    if left_out:
        say(f"Left out of training: {len(left_out)} test or validation file(s), such as {names}; {advice}.")
    return [file for file in found if file.name not in left_out]

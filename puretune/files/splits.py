"""Which files of a hub dataset make a subset's split: by its card, or else by their names, as `datasets` has it."""

import posixpath
import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

from puretune.files.names import DATA_SUFFIXES, JSON_SUFFIXES, suffix
from safeio import UserError, require, warn

Subset = dict[str, Any]  # an entry of `configs` in the card

_NOT_DATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_FORMATS = (".tar", ".zip", ".tsv", ".txt", ".csv", ".json", ".arrow", ".parquet")  # a later one wins a tie
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_A_FOLDER_NAME = r"(^|[/\-._ 0-9])({})([-._ 0-9][^/]*)?/"
_IN_A_FILE_NAME = r"(^|[/\-._ 0-9])({})[-._ 0-9][^/]*$"
# The readers find a table's separator by themselves.
_UNDERSTOOD = ("config_name", "data_files", "data_dir", "default", "description", "version", "sep", "delimiter")


def subsets_in(card: dict[str, Any]) -> dict[str, Subset]:
    listed = card.get("configs") or [{"config_name": "default"}]
    is_sound = isinstance(listed, list) and all(isinstance(one, dict) and "config_name" in one for one in listed)
    require(is_sound, "`configs` in its README.md is not a list of subsets, each with a config_name")
    return {str(subset["config_name"]): subset for subset in listed}


def _default_subset(subsets: dict[str, Subset]) -> str | None:
    defaults = [name for name, subset in subsets.items() if name == "default" or subset.get("default")]
    candidates = defaults or list(subsets)
    return candidates[0] if len(candidates) == 1 else None


def _matches(path: list[str], pattern: list[str]) -> bool:
    """A * stays within one folder, and ** stands for any number of them."""
    if not path or not pattern:
        return not path and not pattern
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(path[skipped:], pattern[1:]) for skipped in range(len(path)))
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])


def _is_hidden(path: str) -> bool:
    return bool(re.search(r"(^|/)(\.|__[^/]*/)", path)) or posixpath.basename(path) in _NOT_DATA


def _matching(paths: list[str], folder: str, patterns: Any) -> list[str]:
    found = []
    for pattern in patterns if isinstance(patterns, list) else [patterns]:
        require(isinstance(pattern, str), f"`data_files` in its README.md has {pattern!r:.80} in place of a path")
        pattern = posixpath.normpath(posixpath.join(folder, pattern))
        require(pattern in paths or re.search(r"[*?\[]", pattern), f"its README.md lists {pattern}, which is not there")
        matches = [path for path in paths if _matches(path.split("/"), pattern.split("/"))]
        found += [path for path in matches if _is_hidden(pattern) or not _is_hidden(path)]
    return list(dict.fromkeys(found))


def _listed_splits(listed: Any) -> dict[str, Any]:
    """Each split's patterns."""
    if not isinstance(listed, list) or not any(isinstance(entry, dict) for entry in listed):
        return {"train": listed}
    is_sound = all(isinstance(entry, dict) and entry.keys() == {"split", "path"} for entry in listed)
    require(is_sound, "each entry of `data_files` in its README.md must have a split and a path")
    splits = {str(entry["split"]): entry["path"] for entry in listed}
    require(len(splits) == len(listed), "`data_files` in its README.md lists a split twice")
    return splits


def _splits_by_name(paths: list[str]) -> dict[str, list[str]]:
    """The first of these that any file fits: data/SPLIT-00000-of-00001, a folder's name, a file's name."""
    splits: dict[str, list[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, paths)):
        splits.setdefault(match[1], []).append(match[0])
    for place in (_IN_A_FOLDER_NAME, _IN_A_FILE_NAME):
        if splits:
            break
        for split, words in _KEYWORDS.items():
            found = [path for path in paths if re.search(place.format(words), path)]
            if found:
                splits[split] = found
    return splits or {"train": paths}


def _splits(subset: Subset, paths: list[str]) -> dict[str, list[str]]:
    folder = str(subset.get("data_dir") or "")
    if subset.get("data_files"):
        listed = _listed_splits(subset["data_files"])
        return {split: _matching(paths, folder, patterns) for split, patterns in listed.items()}
    inside = [posixpath.relpath(path, folder or ".") for path in _matching(paths, folder, "**")]
    splits = _splits_by_name([path for path in inside if _format(path)] or inside)
    return {split: [posixpath.normpath(posixpath.join(folder, path)) for path in splits[split]] for split in splits}


def _format(path: str) -> str | None:
    """Also of a file that we cannot unpack, such as a.jsonl.zst, so that it is refused rather than left out."""
    endings = [f".{ending}" for ending in posixpath.basename(path).lower().split(".")[1:]]
    known = [ending for ending in endings if ending in (*_FORMATS, *JSON_SUFFIXES)]
    if not known:
        return None
    return ".json" if known[-1] in JSON_SUFFIXES else known[-1]


def _in_the_main_format(paths: list[str], address: str) -> list[str]:
    """A repository may hold the same rows in two formats, or notes beside them."""
    counts = Counter(filter(None, map(_format, paths)))
    require(counts, f"that split has no {', '.join(DATA_SUFFIXES)} file")
    main = max(counts, key=lambda kind: (counts[kind], _FORMATS.index(kind)))
    for path in paths:
        is_readable = suffix(path) in DATA_SUFFIXES
        require(is_readable or _format(path) != main, f"{path} is packed; download and unpack it, and name the result")
    others = [path for path in paths if _format(path) not in (main, None)]
    if others:
        warn(f"{address}: only its {main} files are read, and not {len(others)} other(s), such as {others[0]}")
    return [path for path in paths if _format(path) == main]


def choose(
    subsets: dict[str, Subset], paths: list[str], asked: list[str], usual_splits: tuple[str, ...], address: str
) -> tuple[str, str, list[str]]:
    """The subset, the split and its files. `asked` is what follows the address's colons: of one word, either."""
    names_a_subset = len(asked) == 2 or (asked and asked[0] in subsets)
    name, asked_split = (asked[0], asked[1:]) if names_a_subset else (_default_subset(subsets), asked)
    if name is None or name not in subsets:
        lack = f"it has no subset {asked[0]}" if asked else "name a subset, as in NAME:SUBSET:SPLIT"
        raise UserError(f"{lack}; its subsets are {', '.join(subsets)}")
    splits, wanted = _splits(subsets[name], paths), asked_split or usual_splits
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        lack = f"the subset {name} has no split {' or '.join(wanted)}"
        raise UserError(f"{lack}; its splits are {', '.join(splits)}, and the subsets are {', '.join(subsets)}")
    unused = [str(key) for key in subsets[name] if key not in _UNDERSTOOD]
    if unused:
        warn(f"{address}: its README.md sets {', '.join(unused)}, which is not used; check the rows with --dryrun")
    return name, split, _in_the_main_format(splits[split], address)

"""Download data from the Hugging Face hub, or find it in the cache: one file, or the files of a dataset's split.

The `datasets` library decides which files make a split, but it is only shown their names. Its own loaders would need
the network at every launch, and would follow any address or local path that a README lists.
"""

import glob
import posixpath
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub

from puretune.files.formats import DATA_SUFFIXES, JSON_SUFFIXES, File, suffix
from puretune.hub import explain, status
from safeio import UserError, as_user_error, lock, one_line, read_json, read_text, require, say, warn, write_json

Subset = dict[str, Any]  # an entry of `configs` in a dataset's README

_ONE_FILE = re.compile(r"hf://datasets/([^/@:]+/[^/@:]+)(?:@([^/:]+))?/(.+)")
_BY_NAME = re.compile(r"hf://datasets/([^/@:]+/[^/@:]+)(?:@([^/:]+))?((?::[^/:]+){0,2})/?")
_FORMS = (
    "hf://datasets/OWNER/NAME[@REVISION][:SUBSET][:SPLIT], or hf://datasets/OWNER/NAME[@REVISION]/PATH for one file"
)
_FORMATS = (".tar", ".zip", ".tsv", ".txt", ".csv", ".json", ".arrow", ".parquet")  # a later one wins a tie
# `sep` and `delimiter` need no warning, since our reader finds a table's separator by itself.
_UNDERSTOOD = ("config_name", "data_files", "data_dir", "default", "description", "version", "sep", "delimiter")
_ROOT = "memory://puretune"  # where `datasets` is shown the repository's file names


def _listing(repo: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit that a revision stands for, and its files. The last answer is saved, for when there is no network."""
    saved = hub.cached_assets_path("puretune", repo) / f"{quote(revision or 'main', safe='')}.json"
    try:
        commit = str(hub.dataset_info(repo, revision=revision, timeout=10).sha)
        paths = sorted(hub.list_repo_files(repo, revision=commit, repo_type="dataset"))
    except Exception as error:
        is_refused = status(error) in (401, 403, 404)
        if is_refused or not saved.exists():
            raise
        warn(f"the hub cannot be reached, so {repo} is read from the cache")
        listing = read_json(saved)
        return listing["commit"], listing["paths"]
    with lock(saved.with_suffix(".lock")):  # every rank writes this file
        write_json(saved, {"commit": commit, "paths": paths})
    return commit, paths


def _subsets(readme: Path) -> dict[str, Subset]:
    """The subsets that the YAML at the top of a README lists, by name."""
    import yaml

    text = re.sub(r"(?m)^---[ \t]+", "---", read_text(readme))  # the library misses a "---" with a space after it
    with as_user_error("the top of its README.md is not valid YAML", ValueError, yaml.YAMLError):
        listed = hub.DatasetCard(text, ignore_metadata_errors=True).data.get("configs") or []
    is_valid = isinstance(listed, list) and all(isinstance(one, dict) and "config_name" in one for one in listed)
    require(is_valid, "`configs` in its README.md is not a list of subsets, each with a config_name")
    return {str(subset["config_name"]): subset for subset in listed}


def _choose_subset(subsets: dict[str, Subset], words: list[str]) -> tuple[str, list[str]]:
    """The subset's name, and the words left for the split. A single word is a subset if there is one of that name."""
    if words and words[0] in subsets:
        return words[0], words[1:]
    defaults = [name for name, subset in subsets.items() if name == "default" or subset.get("default")] or list(subsets)
    problem = f"it has no subset {words[0]}" if words else "name a subset, as in NAME:SUBSET:SPLIT"
    require(len(defaults) == 1 and len(words) < 2, f"{problem}; its subsets are {', '.join(subsets)}")
    return defaults[0], words


def _format(path: str) -> str | None:
    """A file's format. An archive such as a.jsonl.zst has one too, so that it is refused and not left out."""
    endings = [f".{ending}" for ending in posixpath.basename(path).lower().split(".")[1:]]
    formats = [".json" if ending in JSON_SUFFIXES else ending for ending in endings]
    return next((ending for ending in reversed(formats) if ending in _FORMATS), None)


def _under_root(folder: str, pattern: Any) -> str:
    """A README's path as an address under `_ROOT`. With "::" in it, fsspec would go on to another file system."""
    is_path = isinstance(pattern, str) and "::" not in folder + pattern
    require(is_path, f"`data_files` in its README.md has {pattern!r:.80} in place of a path")
    return f"{_ROOT}/{posixpath.normpath(posixpath.join(folder, pattern))}".removesuffix("/.")


def _splits(subset: Subset, paths: list[str]) -> dict[str, list[str]]:
    """Each split's files: those that the README lists, or else those that are named like the split."""
    try:
        import fsspec
        from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
    except ImportError:
        advice = "or name its files one by one, as hf://datasets/OWNER/NAME/PATH"
        raise UserError(f"finding its splits needs datasets: pip install 'datasets>=5.2,<6', {advice}") from None
    folder, listed = str(subset.get("data_dir") or ""), subset.get("data_files")

    def matches(pattern: Any) -> list[str]:
        address = _under_root(folder, pattern)
        path = address.removeprefix(f"{_ROOT}/")
        if not glob.has_magic(path):
            require(path in paths, f"its README.md lists {path}, which is not there")
            return [path]
        with suppress(FileNotFoundError):
            return sorted(match.partition("/puretune/")[2] for match in resolve_pattern(address, _ROOT))
        return []

    # `datasets` searches empty files of the same names, in memory.
    memory, shown = fsspec.filesystem("memory"), [f"{_ROOT}/{path}" for path in paths if _format(path)]
    memory.pipe(dict.fromkeys(shown, b""))
    try:
        patterns = sanitize_patterns(listed) if listed else get_data_patterns(_under_root(folder, "."))
        found = {str(split): [path for one in patterns[split] for path in matches(one)] for split in patterns}
    except FileNotFoundError:
        return {"train": []}
    except (ValueError, TypeError) as error:
        raise UserError(f"`datasets` cannot tell its splits, so name its files one by one: {error}") from error
    finally:
        for path in shown:
            memory.rm_file(path)
    # A file may match two patterns. The order of the files is the order of the rows, on which stored runs depend.
    return {split: list(dict.fromkeys(files)) if listed else sorted(set(files)) for split, files in found.items()}


def _in_the_main_format(paths: list[str], address: str) -> list[str]:
    """Keep the files of the commonest format. A repository may hold the same rows in two, or notes beside the rows."""
    counts = Counter(filter(None, map(_format, paths)))
    require(counts, f"that split has no {', '.join(DATA_SUFFIXES)} file")
    main = max(counts, key=lambda kind: (counts[kind], _FORMATS.index(kind)))
    kept = [path for path in paths if _format(path) == main]
    for path in kept:
        require(suffix(path) in DATA_SUFFIXES, f"{path} is packed; download and unpack it, and name the result")
    if others := [path for path in paths if _format(path) not in (main, None)]:
        warn(f"{address}: only its {main} files are read, and not {len(others)} other(s), such as {others[0]}")
    return kept


def _download_split(address: str, repo: str, revision: str | None, words: list[str], is_val: bool) -> list[File]:
    """`words` are what follows the address's colons: a subset, a split, both or neither."""
    commit, paths = _listing(repo, revision)
    fetch = partial(hub.hf_hub_download, repo, repo_type="dataset", revision=commit)
    subsets = _subsets(Path(fetch("README.md"))) if "README.md" in paths else {}
    script = f"{repo.partition('/')[2]}.py"
    advice = f"name its data files one by one, as hf://datasets/{repo}/PATH"
    require(subsets or script not in paths, f"its rows are made by {script}, which is never run; {advice}")

    subsets = subsets or {"default": {}}
    subset, words = _choose_subset(subsets, words)
    splits = _splits(subsets[subset], paths)
    wanted = words or (["validation", "test"] if is_val else ["train"])
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        problem = f"the subset {subset} has no split {' or '.join(wanted)}"
        raise UserError(f"{problem}; its splits are {', '.join(splits)}, and the subsets are {', '.join(subsets)}")
    if unused := [str(key) for key in subsets[subset] if key not in _UNDERSTOOD]:
        warn(f"{address}: its README.md sets {', '.join(unused)}, which is not used; check the rows with --dryrun")
    chosen = _in_the_main_format(splits[split], address)

    say(one_line(f"Hub: {repo}@{commit}:{subset}:{split}, {len(chosen)} file(s)"))
    with ThreadPoolExecutor(8) as pool:
        downloads = list(pool.map(fetch, chosen))
    root = f"hf://datasets/{repo}@{revision}" if revision else f"hf://datasets/{repo}"
    return [File(one_line(f"{root}/{path}"), Path(local)) for path, local in zip(chosen, downloads, strict=True)]


def download(address: str, for_validation: bool) -> list[File]:
    shown, one_file = one_line(address), _ONE_FILE.fullmatch(address)
    match = one_file or _BY_NAME.fullmatch(address)
    if not match:
        raise UserError(f"{shown}: expected {_FORMS}")
    repo, revision, rest = match.groups()
    try:
        if one_file:
            return [File(shown, Path(hub.hf_hub_download(repo, rest, repo_type="dataset", revision=revision)))]
        return _download_split(shown, repo, revision, rest.split(":")[1:], for_validation)
    except UserError as error:
        raise UserError(f"{shown}: {one_line(str(error))}") from error
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"{shown}: {explain(error, repo, 'dataset')}") from error

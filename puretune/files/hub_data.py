"""Data from the Hugging Face hub, or from its cache: one file, or a dataset's split by name."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from puretune.files import splits
from puretune.files.names import File, as_text
from puretune.hub import explain, status
from safeio import UserError, lock, read_json, read_text, require, say, warn, write_json

_ONE_FILE = re.compile(r"hf://datasets/([^/@:]+/[^/@:]+)(?:@([^/:]+))?/(.+)")
_BY_NAME = re.compile(r"hf://datasets/([^/@:]+/[^/@:]+)(?:@([^/:]+))?((?::[^/:]+){0,2})/?")
_FORMS = (
    "hf://datasets/OWNER/NAME[@REVISION][:SUBSET][:SPLIT], or hf://datasets/OWNER/NAME[@REVISION]/PATH for one file"
)


@contextmanager
def _explaining(address: str, repo: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{address}: {as_text(str(error))}") from error
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(f"{address}: {explain(error, repo, 'dataset')}") from error


def _listing(repo: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit that a revision stands for, and its files. The last answer is kept, for when there is no network."""
    import huggingface_hub as hub

    kept = hub.cached_assets_path("puretune", repo) / f"{quote(revision or 'main', safe='')}.json"
    try:
        commit = str(hub.dataset_info(repo, revision=revision, timeout=10).sha)
        paths = sorted(hub.list_repo_files(repo, revision=commit, repo_type="dataset"))
    except Exception as error:
        is_refused = status(error) in (401, 403, 404)
        if is_refused or not kept.exists():
            raise
        warn(f"the hub cannot be reached, so {repo} is read from the cache")
        listing = read_json(kept)
        return listing["commit"], listing["paths"]
    with lock(kept.with_suffix(".lock")):  # every rank comes here
        write_json(kept, {"commit": commit, "paths": paths})
    return commit, paths


def _card(path: Path) -> dict[str, Any]:
    """The YAML at the top of a README."""
    import huggingface_hub as hub
    import yaml

    text = re.sub(r"(?m)^---[ \t]+", "---", read_text(path))  # a space after its dashes would hide it from the library
    try:
        return hub.DatasetCard(text, ignore_metadata_errors=True).data.to_dict()
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"the top of its README.md is not valid YAML: {' '.join(str(error).split())}") from error


def _split_files(address: str, repo: str, revision: str | None, asked: list[str], for_validation: bool) -> list[File]:
    import huggingface_hub as hub

    commit, paths = _listing(repo, revision)
    fetch = partial(hub.hf_hub_download, repo, repo_type="dataset", revision=commit)
    card = _card(Path(fetch("README.md"))) if "README.md" in paths else {}
    script = f"{repo.partition('/')[2]}.py"
    advice = f"name its data files one by one, as hf://datasets/{repo}/PATH"
    require(card.get("configs") or script not in paths, f"its rows are made by {script}, which is never run; {advice}")

    usual_splits = ("validation", "test") if for_validation else ("train",)
    subset, split, chosen = splits.choose(splits.subsets_in(card), paths, asked, usual_splits, address)
    say(as_text(f"Hub: {repo}@{commit}:{subset}:{split}, {len(chosen)} file(s)"))
    with ThreadPoolExecutor(8) as pool:
        downloads = list(pool.map(fetch, chosen))
    root = f"hf://datasets/{repo}@{revision}" if revision else f"hf://datasets/{repo}"
    return [File(as_text(f"{root}/{path}"), Path(local)) for path, local in zip(chosen, downloads, strict=True)]


def download(address: str, for_validation: bool) -> list[File]:
    import huggingface_hub as hub

    one_file, by_name, shown = _ONE_FILE.fullmatch(address), _BY_NAME.fullmatch(address), as_text(address)
    if one_file:
        repo, revision, path = one_file.groups()
        with _explaining(shown, repo):
            return [File(shown, Path(hub.hf_hub_download(repo, path, repo_type="dataset", revision=revision)))]
    if not by_name:
        raise UserError(f"{shown}: expected {_FORMS}")
    repo, revision, asked = by_name.groups()
    with _explaining(shown, repo):
        return _split_files(shown, repo, revision, asked.split(":")[1:], for_validation)

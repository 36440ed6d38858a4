"""Fetch a model or an adapter into the hub's cache. It goes file by file, since a mirror may give no listing."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub

from puretune.folder import MANIFEST
from puretune.hf import peft_folder
from puretune.hf.source import INDEX, SMALL_FILES, TEMPLATE_FILES, weight_files
from puretune.hub import explain, status
from safeio import UserError, warn, write_text

_CONFIGS = ("config.json", peft_folder.CONFIG)  # a model has the first, and an adapter the second
_OPTIONAL = [*SMALL_FILES, *TEMPLATE_FILES, INDEX, MANIFEST, peft_folder.CONFIG, peft_folder.WEIGHTS]


def _needed(folder: Path, weights: bool) -> list[Path]:
    if not (folder / "config.json").exists():
        return [folder / peft_folder.WEIGHTS]
    return [folder / "tokenizer.json", folder / "tokenizer_config.json", *(weight_files(folder) if weights else [])]


def _record(folder: Path) -> Path:
    """Lists the optional files that a commit has. Another program may have put only some of them into the cache."""
    return folder.parent.with_name(f".puretune-{folder.name}")


def _has_the_optional(folder: Path) -> bool:
    return _record(folder).exists() and all((folder / name).exists() for name in _record(folder).read_text().split())


def _check_network(repo: str) -> None:
    """Fail at once if there is no way to the hub, where the library would retry for minutes."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, "config.json"))
    except Exception as error:
        if type(error).__name__ in ("ConnectError", "ConnectTimeout"):  # its HTTP library differs between releases
            raise


def _fetch(repo: str, revision: str | None, name: str) -> Path | None:
    """The file, or None if the hub says that there is none. The library retries a request that fails."""
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision))
    except hub.errors.EntryNotFoundError as error:
        if 404 in (status(error), status(error.__cause__)):
            return None
        raise


def download(address: str, weights: bool, flag: str) -> Path:
    """The folder of REPO or REPO@REVISION. The cache's commit comes first, so a resumed run never gets a newer one."""
    repo, _, given = address.partition("@")
    revision, folder = given or None, None
    try:
        cached = (hub.try_to_load_from_cache(repo, name, revision=revision) for name in _CONFIGS)
        folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
        if folder and _has_the_optional(folder) and all(map(Path.exists, _needed(folder, weights))):
            return folder
        _check_network(repo)
        if not folder:
            config = _fetch(repo, revision, "config.json")
            folder = Path(config or hub.hf_hub_download(repo, peft_folder.CONFIG, revision=revision)).parent
        if not _has_the_optional(folder):
            found = [name for name in _OPTIONAL if _fetch(repo, folder.name, name)]
            with suppress(OSError):  # a cache that cannot be written is only asked about again
                write_text(_record(folder), "\n".join(found))
        if weights:  # as for transformers, a single file comes before an index, which may be a leftover
            _fetch(repo, folder.name, "model.safetensors")
        for path in _needed(folder, weights):
            _fetch(repo, folder.name, path.name)  # if there is none, opening the folder says so
    except UserError:
        raise
    except Exception as error:  # the HTTP library's errors as well as the client's
        if not folder or not (peft_folder.is_adapter(folder) or all(map(Path.exists, _needed(folder, weights)))):
            raise UserError(f"{flag} {address}: {explain(error, repo, 'model')}") from error
        warn(f"the hub does not answer, so {repo} is read from the cache, which may lack some of its small files")
    return folder

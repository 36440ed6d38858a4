"""Fetch a model from the hub, or from its cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from puretune.hf import peft_folder
from puretune.hf.source import SMALL_FILES, weight_files
from puretune.hub import explain
from safeio import UserError


def _needed(folder: Path, weights: bool) -> list[Path]:
    if peft_folder.is_adapter(folder):
        return [folder / peft_folder.WEIGHTS]
    needed = [folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
    return needed + weight_files(folder) if weights else needed


def download(address: str, weights: bool, flag: str = "--model.source") -> Path:
    import huggingface_hub as hub

    repo, _, revision = address.partition("@")
    patterns = [*SMALL_FILES, "*chat_template*", peft_folder.CONFIG, peft_folder.WEIGHTS]
    if weights:
        patterns += ["model*.safetensors", "*.index.json"]
    fetch = partial(hub.snapshot_download, repo, revision=revision or None, allow_patterns=patterns)
    with suppress(Exception):  # the cache comes first: no wait, and no new revision under a run that is resumed
        folder = Path(fetch(local_files_only=True))
        if all(path.exists() for path in _needed(folder, weights)):
            return folder
    try:
        hub.model_info(repo, revision=revision or None, timeout=10)
        return Path(fetch())
    except Exception as error:  # the HTTP library's errors as well as the client's
        raise UserError(f"{flag} {address}: {explain(error, repo, 'model')}") from error

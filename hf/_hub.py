"""Fetch a model from the hub, or from its cache."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from hf import _peft
from hf.source import SMALL_FILES, weight_files
from safeio.errors import UserError


def _explain(error: BaseException, repo: str) -> str:
    from huggingface_hub import errors

    refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__  # a download wraps its own
    status = refusal.response.status_code if isinstance(refusal, errors.HfHubHTTPError) else None
    token = "set HF_TOKEN to a token of that account, or run `hf auth login`"
    if isinstance(refusal, errors.GatedRepoError):
        return f"this model is gated. Accept its licence at https://huggingface.co/{repo}, and then {token}."
    if isinstance(refusal, errors.RepositoryNotFoundError) or status in (401, 403):
        return (
            "there is no such folder, and the hub shows no such model. If it is private or gated, get access to it "
            f"(a gated model's page asks you to accept its licence), and then {token}."
        )
    if status or isinstance(error, errors.HFValidationError):
        return f"there is no such folder, and the hub does not give it: {str(error).splitlines()[0]}"
    return (
        f"it is not in the cache, and the hub cannot be reached: {error}\nWith no network, "
        "`python train.py --config examples/scratch.toml` trains a small model from random weights."
    )


def _needed(folder: Path, weights: bool) -> list[Path]:
    if _peft.is_adapter(folder):
        return [folder / _peft.WEIGHTS]
    needed = [folder / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
    return needed + weight_files(folder) if weights else needed


def download(address: str, weights: bool, flag: str = "--model.source") -> Path:
    import huggingface_hub as hub

    repo, _, revision = address.partition("@")
    patterns = [*SMALL_FILES, "*chat_template*", _peft.CONFIG, _peft.WEIGHTS]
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
        raise UserError(f"{flag} {address}: {_explain(error, repo)}") from error

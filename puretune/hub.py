"""Why the Hugging Face hub did not give a model or a dataset, and what the user can do about it."""

from typing import Literal

_SIGN_IN = "set HF_TOKEN to a token of that account, or run `hf auth login`"
_OFFLINE = "With no network, `python train.py --config examples/scratch.toml` trains a small model from random weights."


def status(error: BaseException | None) -> int | None:
    """The HTTP status of the hub's answer, or None if the hub did not answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


def explain(error: BaseException, repo: str, kind: Literal["model", "dataset"]) -> str:
    from huggingface_hub import errors

    answer = error if status(error) else error.__cause__  # a download wraps the hub's answer in an error of its own
    page = f"https://huggingface.co/{repo}" if kind == "model" else f"https://huggingface.co/datasets/{repo}"
    no_folder = "there is no such folder, and " if kind == "model" else ""  # a model's name may be a mistyped path
    if isinstance(answer, errors.GatedRepoError):
        return f"this {kind} is gated. Accept its licence or ask for access at {page}, and then {_SIGN_IN}."
    if isinstance(answer, errors.RevisionNotFoundError):
        return f"the {kind} has no such branch, tag or commit"
    if isinstance(answer, errors.RemoteEntryNotFoundError) and kind == "dataset":
        return "the dataset has no such file; a subset or a split follows a colon, as in NAME:SUBSET:SPLIT"
    if isinstance(answer, errors.RepositoryNotFoundError) or status(answer) in (401, 403):
        return (
            f"{no_folder}the hub shows no such {kind}. If it is private or gated, get access to it "
            f"(a gated {kind}'s page asks you to accept its licence), and then {_SIGN_IN}."
        )
    if status(answer) or isinstance(error, errors.HFValidationError):
        return f"{no_folder}the hub does not give it: {str(answer or error).splitlines()[0]}"
    unreachable = f"it is not in the cache, and the hub cannot be reached: {error}"
    return f"{unreachable}\n{_OFFLINE}" if kind == "model" else unreachable

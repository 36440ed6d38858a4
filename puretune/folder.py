"""Where a run keeps what, and which of the files there are ours to replace.

The user's own files may lie in the same folder, even under our names. One rule tells them apart: a file is ours if it
lies in a run's folder and begins as we begin a file of that name. Users edit configs, so a config is ours only while it
is exactly as we write one.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

import ckpt
from safeio import UserError, as_user_error, lock, read_json, require, set_aside

MANIFEST = "puretune.json"  # marks an exported model as ours to replace, and says which step it holds
CURVES_OPENING = '<svg xmlns="http://www.w3.org/2000/svg" class="puretune"'
EVALUATION_KEY = "puretune_evaluation"
CONFIGS = ("config.toml", "config.resolved.toml")

# How each file begins, in every release. Spaces and JSON's values are not compared.
_RECORDS = {
    "launch.json": ['{"format_version": 1, "time": "", "command"'],
    "wandb.json": ['{"format_version": 1, "id"'],
    "data.json": ['{"train": {"rows": 0, "kept"'],
    "preview.jsonl": ['{"file": "", "line": 0, "tokens"'],
    "metrics.jsonl": ['{"step": 0, "train/', '{"step": 0, "val/', '{"step": 0}'],
    "conversations.jsonl": ['{"step": 0, "split"'],
}
_OPENINGS = _RECORDS | {"curves.svg": [CURVES_OPENING], "evaluation.json": [f'{{"{EVALUATION_KEY}"']}
_OPENINGS |= {name: ["format_version = "] for name in CONFIGS}

_RUN_FOLDERS = ("checkpoints", "export", "adapter", "base", "tensorboard", "wandb", "profile")
_RUN_NAMES = {*_OPENINGS, *_RUN_FOLDERS, "config.original.toml"}  # an earlier release wrote the last
_EVALUATION_NAMES = ("evaluation.json", "metrics.jsonl", "conversations.jsonl")
_IN_THE_WAY = "{} is in the way, and puretune did not write it"


def _inside(name: str) -> Any:
    return property(lambda folder: folder.root / name)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    checkpoints = _inside("checkpoints")
    export = _inside("export")
    adapter = _inside("adapter")
    base = _inside("base")  # a copy of the checkpoint that the run began from
    launch = _inside("launch.json")  # written before any other file
    metrics = _inside("metrics.jsonl")
    curves = _inside("curves.svg")
    evaluation = _inside("evaluation.json")
    lock_file = _inside(".lock")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep any other run out of it."""
        with ExitStack() as stack:
            with as_user_error(f"--out: cannot write to {self.root}", OSError):
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock(self.lock_file, f"another run is using {self.root}"))
            yield


def trunk_of(checkpoint: Path) -> RunFolder:
    """The folder of the run that saved this checkpoint."""
    return RunFolder(checkpoint.expanduser().resolve().parent.parent)


# Which files are ours


def _without_values(text: bytes) -> bytes:
    return re.sub(rb'(?<=":)(\d+|"(?:[^"\\]|\\.)*"?)', b"", b"".join(text.split()))


def begins_as_ours(path: Path, may_be_cut: bool = True) -> bool:
    """A crash can leave a file short or full of zeros. With `may_be_cut`, only what is left of it has to match."""
    try:
        with open(path, "rb") as file:
            start = _without_values(file.read(2**14).rstrip(b"\0"))
    except OSError:
        return False
    openings = [_without_values(opening.encode()) for opening in _OPENINGS[path.name]]
    return any(start.startswith(opening) or (may_be_cut and opening.startswith(start)) for opening in openings)


def written_config(path: Path) -> dict[str, Any] | None:
    """The options in a config that is exactly as we write one. After the user has added a comment, it is not."""
    try:
        text = path.read_bytes().decode()
        table = tomllib.loads(text)
    except (OSError, ValueError, RecursionError):
        return None
    is_ours = text.startswith("format_version = ") and "profile" in table and tomli_w.dumps(table) == text
    return table if is_ours else None


def config_path(folder: RunFolder) -> Path:
    """Where a run writes its config: config.toml, unless that file is the user's."""
    usual, beside = (folder.root / name for name in CONFIGS)
    return usual if not usual.exists() or written_config(usual) else beside


def trained_options(out: Path) -> dict[str, Any] | None:
    """The options of the last launch that trained, if its config is still as we wrote it."""
    return written_config(config_path(RunFolder(out)))


def is_run(folder: RunFolder) -> bool:
    """Has a run or a dry run been launched here? If launch.json is damaged, a checkpoint or our config still tells."""
    return (
        begins_as_ours(folder.launch, may_be_cut=False)
        or any(map(ckpt.is_checkpoint, ckpt.find(folder.checkpoints).values()))
        or (folder.launch.exists() and written_config(config_path(folder)) is not None)
    )


def _is_evaluation(folder: RunFolder) -> bool:
    return begins_as_ours(folder.evaluation, may_be_cut=False)


def is_damaged(path: Path) -> bool:
    """Is this a config or a JSON record of ours that can no longer be read? Ask only about a run's folder."""
    # We write launch.json first, so in a run's folder an unreadable one is ours, however it begins.
    if not path.is_file() or not (begins_as_ours(path) or path.name == "launch.json"):
        return False
    try:
        text = path.read_bytes().decode()
        table = tomllib.loads(text) if path.name in CONFIGS else json.loads(text)
    except (ValueError, RecursionError):
        return True
    return path.name in CONFIGS and not text.endswith("\n") and "profile" not in table  # TOML that is cut may be valid


def set_damaged_aside(out: Path) -> None:
    """Rename each record that cannot be read. The logs are not among these, since they drop their own broken lines."""
    if not is_run(RunFolder(out)):
        return
    for path in filter(is_damaged, [out / name for name in ("launch.json", "data.json", "wandb.json", *CONFIGS)]):
        set_aside(path, "it cannot be read, and will be written anew")


def is_from_a_run(path: Path, top: Path) -> bool:
    """Does a run or an evaluation, in `top` or below it, keep its records at this path? Those are no training data."""
    folder = RunFolder(top)
    for name in path.relative_to(top).parts:
        if (name in _RUN_NAMES and is_run(folder)) or (name in _EVALUATION_NAMES and _is_evaluation(folder)):
            return True
        folder = RunFolder(folder.root / name)
    return False


# What a folder holds


def has_weights(folder: RunFolder) -> bool:
    return bool(ckpt.find(folder.checkpoints)) or (folder.export / MANIFEST).exists()


def has_trained(folder: RunFolder) -> bool:
    """False for a folder that only a dry run has written to."""
    return has_weights(folder) or folder.metrics.exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    """An exported model's puretune.json. Empty if the file is missing or damaged."""
    try:
        info = read_json(folder / MANIFEST)
    except UserError:
        return {}
    info.setdefault("run_step", info.get("step"))  # how far the run had come; the export may hold an earlier step
    kinds = {"step": int, "run_step": int, "identity": dict, "files": list}
    return info if all(isinstance(info.get(key), kind) for key, kind in kinds.items()) else {}


# Refusals, before anything is touched


def _require_free(path: Path, is_ours: object) -> None:
    require(not path.exists() or is_ours, f"{_IN_THE_WAY.format(path)}; choose another --out")


def check_replaceable(folder: Path) -> None:
    """Refuse to export into a folder, unless it is empty or holds an earlier export."""
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free or (folder / MANIFEST).exists(), _IN_THE_WAY.format(folder))


def check_for_training(folder: RunFolder) -> None:
    """Refuse a folder in which a run would write its records, checkpoints or export over something of the user's."""
    in_a_run, config = is_run(folder), config_path(folder)
    for path in (folder.root / name for name in _RECORDS):
        _require_free(path, in_a_run and (begins_as_ours(path) or is_damaged(path)))
    _require_free(config, written_config(config) or (in_a_run and is_damaged(config)))
    check_replaceable(folder.export)
    check_replaceable(folder.adapter)
    for path in ckpt.find(folder.checkpoints).values():
        _require_free(path, ckpt.is_checkpoint(path) or folder.launch.exists())


def check_for_evaluation(folder: RunFolder) -> None:
    """An evaluation replaces an earlier evaluation, and nothing else."""
    out = folder.root
    is_taken = any(path.exists() for path in (folder.launch, folder.checkpoints, out / MANIFEST, out / "info.json"))
    advice = f"give the evaluation its own --out, such as {out / 'evaluation'}"
    require(not is_taken, f"{out} belongs to a training run, whose records must stay as they are; {advice}")
    for path in (out / name for name in _EVALUATION_NAMES):
        is_free = _is_evaluation(folder) or not os.path.lexists(path)
        require(is_free, f"{path} is in the way, and no evaluation wrote it; choose another --out")

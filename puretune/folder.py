"""Where a run keeps what."""

import json
import os
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from ckpt import find, is_checkpoint
from safeio import UserError, crc32, lock, read_json, require

STAMP = "puretune.json"  # marks an exported model as ours to replace, and says which step it holds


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
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock(self.lock_file, f"another run is using {self.root}"))
            except OSError as error:
                raise UserError(f"--out: cannot write to {self.root}: {error.strerror}") from error
            yield


def trunk_of(checkpoint: Path) -> RunFolder:
    """The run that a checkpoint lies in."""
    return RunFolder(checkpoint.expanduser().resolve().parent.parent)


# What our files of each kind begin with.
CURVES_OPENING = '<svg xmlns="http://www.w3.org/2000/svg" class="puretune"'
EVALUATION_KEY = "puretune_evaluation"
ANSWER_COLUMNS = ["file", "line", "prompt", "reply", "stopped", "row"]

CONFIGS = ("config.toml", "config.resolved.toml")
_EVALUATION_FILES = ("evaluation.json", "metrics.jsonl", "conversations.jsonl")
_RUN_FOLDERS = ("checkpoints", "export", "adapter", "base", "tensorboard", "wandb", "profile")
_IN_THE_WAY = "{} is in the way, and puretune did not write it; choose another --out"


# Single files


def _first_line(path: Path) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.readline(2**28))


def _whole(path: Path) -> Any:
    with open(path, "rb") as file:
        return json.loads(file.read(2**28))


def _names_metrics(line: dict[str, Any]) -> bool:
    return "step" in line and all(name.startswith(("train/", "val/")) for name in line.keys() - {"step"})


class _Sign(NamedTuple):
    """How a file that a run writes is known for ours."""

    read: Callable[[Path], Any]
    is_shown_by: Callable[[Any], bool]
    opening: bytes = b""  # one that cannot be read is a damaged one of ours if it begins like this


_SIGNS = {
    "launch.json": _Sign(_whole, lambda record: record.keys() >= {"format_version", "command", "versions"}),
    "wandb.json": _Sign(_whole, lambda note: note.keys() >= {"format_version", "id"}),
    "data.json": _Sign(_whole, lambda sets: sets["train"].keys() >= {"kept", "targets"}, b'{\n  "train": {'),
    "preview.jsonl": _Sign(_first_line, lambda line: line.keys() == {"file", "line", "tokens", "trained"}, b'{"file"'),
    "metrics.jsonl": _Sign(_first_line, _names_metrics, b'{"step"'),
    "conversations.jsonl": _Sign(_first_line, lambda line: line.keys() >= {"step", "split"}, b'{"step"'),
}


def _begins_like(path: Path, opening: bytes) -> bool:
    """As far as it goes. A crash can leave a file short, or full of zeros."""
    with open(path, "rb") as file:
        return opening.startswith(file.read(len(opening)).rstrip(b"\0"))


def looks_like_ours(path: Path) -> bool | None:
    """None if it may be ours, and damaged."""
    sign = _SIGNS[path.name]
    try:
        return sign.is_shown_by(sign.read(path))
    except (AttributeError, KeyError, TypeError, OSError):
        return False
    except (ValueError, RecursionError):
        return None if _begins_like(path, sign.opening) else False


def is_written_config(path: Path) -> bool | None:
    """Is this a config exactly as we write one? With a comment of the user's it is not. None if it cannot be read."""
    try:
        text = path.read_bytes().decode()
        table = tomllib.loads(text)
    except (OSError, ValueError, RecursionError):
        return None
    return text.startswith("format_version = ") and "profile" in table and tomli_w.dumps(table) == text


def is_cut_config(path: Path) -> bool:
    """It begins as ours do, and is unreadable or breaks off within a line."""
    if not path.is_file() or not _begins_like(path, b"format_version = "):
        return False
    content = path.read_bytes()
    return is_written_config(path) is None or not (content.endswith(b"\n") or b"[profile]" in content)


def is_curves(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(CURVES_OPENING.encode())


def holds_answers(path: Path) -> bool:
    """As sample.py writes them."""
    try:
        return not path.stat().st_size or list(_first_line(path).keys()) == ANSWER_COLUMNS
    except (ValueError, AttributeError, RecursionError):
        return False


# Folders


def read_stamp(folder: Path) -> dict[str, Any]:
    """An exported model's. Empty if it is missing or damaged."""
    try:
        stamp = read_json(folder / STAMP)
    except UserError:
        return {}
    kinds = {"step": int, "identity": dict, "files": list}
    return stamp if all(isinstance(stamp.get(key), kind) for key, kind in kinds.items()) else {}


def as_written(folder: Path, kind: str) -> dict[str, bool]:
    """For the "offered" or the "small" files of an earlier export: is each still as it was written?"""
    listed = read_stamp(folder).get(kind)
    checksums = listed.items() if isinstance(listed, dict) else ()
    return {name: crc32(folder / name) == crc for name, crc in checksums if (folder / name).is_file()}


def unedited(folder: Path) -> list[str]:
    return [name for name, is_same in as_written(folder, "offered").items() if is_same]


def was_launched(folder: RunFolder) -> bool:
    """Beyond doubt, since this lets us replace records."""
    return any(map(is_checkpoint, find(folder.checkpoints).values())) or bool(looks_like_ours(folder.launch))


def has_weights(folder: RunFolder) -> bool:
    return bool(find(folder.checkpoints)) or (folder.export / STAMP).exists()


def has_trained(folder: RunFolder) -> bool:
    """Unlike a folder that only a dry run has written to."""
    return has_weights(folder) or folder.metrics.exists()


def _is_evaluation(folder: RunFolder) -> bool:
    with suppress(OSError), open(folder.evaluation, "rb") as file:
        return f'"{EVALUATION_KEY}"'.encode() in file.read(100)
    return False


def _may_be_a_run(folder: RunFolder) -> bool:
    """If its launch.json is damaged, the config beside that still tells."""
    if not folder.launch.is_file():
        return False
    if any((folder.root / name).exists() for name in CONFIGS):
        return True
    with open(folder.launch, "rb") as file:
        start = file.read(100)
    return not start or b'"format_version"' in start


def is_from_a_run(path: Path, top: Path) -> bool:
    """Did a run or an evaluation in `top`, or below it, write this? The user's own files may lie in the same folder."""
    of_a_run = {*_SIGNS, *CONFIGS, *_EVALUATION_FILES, *_RUN_FOLDERS, "config.original.toml", "curves.svg"}
    folder = RunFolder(top)
    for name in path.relative_to(top).parts:
        if (name in of_a_run and _may_be_a_run(folder)) or (name in _EVALUATION_FILES and _is_evaluation(folder)):
            return True
        folder = RunFolder(folder.root / name)
    return False


# Refusals, before anything is touched


def check_records(folder: RunFolder, config: Path) -> None:
    """`config` is where the run would write its config."""
    is_ours = was_launched(folder)
    for path in (folder.root / name for name in _SIGNS):
        require(not path.exists() or (is_ours and looks_like_ours(path) is not False), _IN_THE_WAY.format(path))
    is_free = not config.exists() or is_written_config(config) or (is_ours and is_cut_config(config))
    require(is_free, _IN_THE_WAY.format(config))


def check_replaceable(folder: Path) -> None:
    """For an exported model."""
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    require(is_free or (folder / STAMP).exists(), f"{folder} is in the way, and puretune did not write it")


def check_weights(folder: RunFolder) -> None:
    check_replaceable(folder.export)
    check_replaceable(folder.adapter)
    for path in find(folder.checkpoints).values():
        require(is_checkpoint(path) or folder.launch.exists(), _IN_THE_WAY.format(path))


def check_for_evaluation(folder: RunFolder) -> None:
    """An evaluation replaces an earlier one, and nothing else."""
    out = folder.root
    is_a_run = any(path.exists() for path in (folder.launch, folder.checkpoints, out / STAMP, out / "info.json"))
    advice = f"give the evaluation its own --out, such as {out / 'evaluation'}"
    require(not is_a_run, f"{out} belongs to a training run, whose records must stay as they are; {advice}")
    for path in (out / name for name in _EVALUATION_FILES):
        is_free = _is_evaluation(folder) or not os.path.lexists(path)
        require(is_free, f"{path} is in the way, and no evaluation wrote it; choose another --out")

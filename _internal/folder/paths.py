"""Where a run keeps what."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeio import UserError, aside, lock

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


def find(root: Path) -> dict[int, Path]:
    """The checkpoints under `root` by step, oldest first."""
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in root.glob("step_*") if path.is_dir())
    return dict(sorted((int(name[1]), root / name[0]) for name in names if name))


def link(path: Path, target: str) -> None:
    """Make or move a link such as `best`. A file of that name is the user's, and stays."""
    if path.is_symlink() or not path.exists():
        aside(path).unlink(missing_ok=True)
        aside(path).symlink_to(target)
        aside(path).replace(path)

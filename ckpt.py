"""Checkpoints: tensors in safetensors files, the rest in info.json; and the rule for which to keep.

A tensor is stored as one or more runs of its rows, under the key `NAME@FIRST_ROW`. So every process writes what it
holds, no file is large, and any number of processes can read it back. docs/checkpoints.md has the format.
"""

import errno
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from _internal.folder.ownership import is_checkpoint as is_checkpoint
from _internal.folder.paths import find as find
from _internal.folder.paths import link
from _internal.scores import comparable_metrics
from safeio.atomic import crc32, remove_folder, sync, write_json
from safeio.errors import UserError, WriteError, require

FORMAT_VERSION = 2
FILE_BYTES = 2**29
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES)
_INFO_TYPES: dict[str, Any] = {
    "step": int,
    "epoch": int,
    "total_steps": int,
    "metrics": dict,
    "identity": dict,
    "base": str | None,
    "dtype": str,
    "lora_scale": int | float,
    "shapes": dict,
    "files": dict,
}


@dataclass(frozen=True)
class CkptConfig:
    """Checkpoints and the export. The last step is always saved."""

    every_steps: int = 0
    """Save every N steps; 0 for never."""
    every_epochs: int | None = None
    """Save at the end of every Nth epoch; 0 for never. None: each epoch, unless --ckpt.every-steps is given."""
    every_minutes: float = 30.0
    """Also save, without validating, when this long has passed since the last save; 0 for never."""
    metric: str | None = None
    """Rank checkpoints by train:NAME or val:NAME. None: val:loss or a recipe's own; or the newest first."""
    higher_is_better: bool = False
    """Rank the highest value first."""
    keep_top_k: int | None = 2
    """Keep this many of the best, and the latest. None or -1 keeps all."""
    must_save_by: str | None = None
    """Save and stop in time for this limit, DD:HH:MM:SS from the start of the process."""
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The type of the exported weights. None: the source's."""
    accept_new_data: bool = False
    """Resume although the rows are not those that the run was trained on so far."""
    export: Literal["last", "best"] = "last"
    """Export the last step, or the best checkpoint by --ckpt.metric. With best, each validated step is saved."""
    background: bool = True
    """Write checkpoints while training goes on, from a copy in the host's memory if there is room for one."""
    branch_from: str | None = None
    """Begin a new run in --out from this checkpoint: its step, its optimizer, and its run's options unless you give
    others."""

    def __post_init__(self) -> None:
        require(min(self.every_steps, self.every_epochs or 0, self.every_minutes) >= 0, "--ckpt.every-* is negative")
        require((self.keep_top_k or 0) >= -1, "--ckpt.keep-top-k must be 0 or more, or -1 for all")
        is_duration = re.fullmatch(r"\d+:\d+:\d+:\d+", self.must_save_by or "0:0:0:0")
        require(is_duration, f"--ckpt.must-save-by takes DD:HH:MM:SS, not {self.must_save_by!r}")
        keeps_it = self.export == "last" or self.keep_top_k != 0
        require(keeps_it, "--ckpt.export best needs the best checkpoint, which --ckpt.keep-top-k 0 would delete")

    @property
    def deadline_seconds(self) -> float:
        parts = zip((self.must_save_by or "inf").split(":"), (86400, 3600, 60, 1), strict=False)
        return sum(float(count) * unit for count, unit in parts)


class Stored(NamedTuple):
    """Where a tensor lies on disk."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    pieces: list[tuple[Path, str, int, int]]  # file, key, first row, end row


def row_count(shape: Sequence[int]) -> int:
    return shape[0] if shape else 0


def is_finite(tensor: Tensor) -> bool:
    """A NaN spreads to both extremes, so they tell, and no tensor of flags is made."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def in_files(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group tensors, on the CPU, into files of about `limit` bytes. A group is emptied to make the next."""
    group: dict[str, Tensor] = {}
    for key, tensor in tensors:
        if group and sum(held.nbytes for held in group.values()) + tensor.nbytes > limit:
            yield group
            group.clear()
        group[key] = tensor.detach().cpu().contiguous()
    if group:
        yield group


def write(folder: Path, rank: int, parts: dict[str, tuple[Tensor, int]], limit: int = FILE_BYTES) -> dict[str, int]:
    """Write this rank's parts, each (rows, index of the first). Return each file's checksum."""

    def pieces() -> Iterator[tuple[str, Tensor]]:
        for name, (part, first) in parts.items():
            if part.ndim == 0:
                yield f"{name}@0", part
            elif part.numel():
                rows = max(limit // part[0].nbytes, 1)
                yield from ((f"{name}@{first + i}", part[i : i + rows]) for i in range(0, len(part), rows))

    checksums = {}
    for i, group in enumerate(in_files(pieces(), limit)):
        path = folder / f"state-{rank:05}-{i:05}.safetensors"
        save_file(group, path)
        sync(path)
        checksums[path.name] = crc32(path)
    return checksums


def index(paths: Iterable[Path]) -> dict[str, Stored]:
    """Find the tensors in a checkpoint's files, or in any other safetensors files, without reading them."""
    found: dict[str, Stored] = {}
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                headers = {key: (view.get_shape(), view.get_dtype()) for key, view in views.items()}
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the weights in {path}: {error}") from error
        for key, (shape, dtype) in headers.items():
            match = re.fullmatch(r"(.*)@(\d+)", key)
            name, first = (match[1], int(match[2])) if match else (key, 0)
            pieces = found[name].pieces if name in found else []
            pieces = [*pieces, (path, key, first, first + row_count(shape))]
            rows = max(stop for _, _, _, stop in pieces)
            found[name] = Stored((rows, *shape[1:]) if shape else (), dtype, pieces)
    return found


def read_into(out: Tensor, stored: Stored, first: int = 0) -> Tensor:
    """Fill `out`, in place, with the stored rows from `first` on."""
    for path, key, start, stop in stored.pieces:
        low, high = max(start, first), min(stop, first + row_count(out.shape))
        if low < high or not stored.shape:
            with safe_open(path, "pt") as file:  # closed each time, or its mapped pages would count as our memory
                piece = file.get_slice(key)[low - start : high - start] if stored.shape else file.get_tensor(key)
                (out[low - first : high - first] if stored.shape else out).copy_(piece)
    return out


def read(stored: Stored, rows: slice = slice(None)) -> Tensor:
    """Some rows of a tensor, in float32."""
    first, stop, _ = rows.indices(row_count(stored.shape))
    return read_into(torch.empty((stop - first, *stored.shape[1:]) if stored.shape else ()), stored, first)


def _seal(info: dict[str, Any]) -> int:
    """A checksum of info.json. It leaves out `base`, which a user may point to a model that has moved."""
    sealed = {key: value for key, value in info.items() if key not in ("crc32", "base")}
    return zlib.crc32(json.dumps(sealed, sort_keys=True).encode())


def write_info(folder: Path, info: dict[str, Any]) -> None:
    metrics = {name: x if x is not None and math.isfinite(x) else None for name, x in info["metrics"].items()}
    info = info | {"format_version": FORMAT_VERSION, "metrics": metrics}
    write_json(folder / "info.json", info | {"crc32": _seal(info)})


def read_info(folder: Path) -> dict[str, Any]:
    """A checkpoint's info.json; empty if it is missing or damaged."""
    try:
        info = json.loads((folder / "info.json").read_bytes())
        version = info["format_version"]
        require(version <= FORMAT_VERSION, f"{folder} has format version {version}; it needs a newer puretune")
        is_sealed = info.get("crc32") == _seal(info) or (version == 1 and "crc32" not in info)
        is_typed = all(isinstance(info[key], kind) for key, kind in _INFO_TYPES.items())
        has_numbers = all(isinstance(value, int | float | None) for value in info["metrics"].values())
        return info if is_sealed and is_typed and has_numbers else {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with a checkpoint, if anything. Each rank checks its share of the files."""
    info = read_info(folder)
    if not info:
        return "its info.json is missing, unreadable or changed"
    for name, checksum in list(info["files"].items())[rank::ranks]:
        if not (folder / name).is_file() or crc32(folder / name) != checksum:
            return f"{name} is missing, cut short or changed"
    return None


def tensors(folder: Path, prefix: str = "") -> dict[str, Stored]:
    names = read_info(folder).get("files", {})
    found = index(folder / name for name in names if name.endswith(".safetensors"))
    return {name.removeprefix(prefix): where for name, where in found.items() if name.startswith(prefix)}


def infos(root: Path) -> dict[int, dict[str, Any]]:
    """The info.json of each checkpoint under `root` that has a sound one, oldest first."""
    found, paths = {}, find(root)
    for step, path in paths.items():
        try:
            info = read_info(path)
        except UserError:  # a later release cannot have written any but the newest, so in another this is damage
            if step == max(paths):
                raise
            continue
        if info.get("step") == step:
            found[step] = info
    return found


@contextmanager
def explaining_failed_writes(folder: Path, still_safe: Callable[[], str]) -> Iterator[None]:
    """Turn the error of a full or failing disk into a message that says what is still safe."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        is_of_the_disk = getattr(error, "errno", None) in _DISK_ERRORS or "I/O error" in str(error)
        file = Path(str(getattr(error, "filename", None) or folder)).resolve()
        is_elsewhere = not file.is_relative_to(folder.resolve().parent)
        if isinstance(error, WriteError) or is_elsewhere or not is_of_the_disk:
            raise
        raise WriteError(f"cannot write to {folder}: {error}. {still_safe()}") from error


def what_is_safe(root: Path) -> str:
    steps = list(find(root))
    if not steps:
        return "The run has no checkpoint yet."
    return f"The checkpoints up to {root / f'step_{steps[-1]}'} are untouched, and the same command resumes from there."


def metric_name(metric: str) -> str:
    return metric.replace(":", "/", 1)


def score(config: CkptConfig, metrics: dict[str, Any]) -> float | None:
    """Higher is better; None is unranked."""
    value = metrics.get(metric_name(config.metric or ""))
    return None if value is None or not math.isfinite(value) else value if config.higher_is_better else -value


def ranking(scores: dict[int, float | None]) -> list[int]:
    """Steps, best first. The later step wins a tie, and unranked ones come last."""
    return sorted(scores, key=lambda step: (scores[step] is not None, scores[step] or 0, step), reverse=True)


def to_keep(scores: dict[int, float | None], k: int | None) -> set[int]:
    """The best k and the latest."""
    return set(ranking(scores)[: None if k == -1 else k]) | set(sorted(scores)[-1:])


def tidy(root: Path, config: CkptConfig) -> None:
    """Link `best` and the epochs, then prune.

    A checkpoint is left alone if it holds a file that we did not write, or if a link best_until_N names it.
    """
    sound = infos(root)
    comparable = comparable_metrics(metric_name(config.metric or ""), sound)
    scores = {step: score(config, metrics) for step, metrics in comparable.items()}
    kept = to_keep(scores, config.keep_top_k)
    links = {f"epoch_{sound[step]['epoch']}": step for step in kept if sound[step].get("ends_epoch")}
    if kept:
        links["best"] = min(kept, key=ranking(scores).index)
    for name, step in links.items():
        link(root / name, f"step_{step}")
    former_bests = {path.resolve().name for path in root.glob("best_until_*")}
    for step in sound.keys() - kept:
        folder = root / f"step_{step}"
        if folder.name not in former_bests and set(os.listdir(folder)) <= {"info.json", *sound[step]["files"]}:
            remove_folder(folder)
    for path in root.glob(".*step_*.partial"):
        shutil.rmtree(path, ignore_errors=True)
    for path in root.glob("*"):
        if re.fullmatch(r"best|(epoch|best_until)_\d+", path.name) and path.is_symlink() and not path.exists():
            path.unlink()

"""Checkpoints: write one, read it back, rank them by a metric, and prune all but the best.

A checkpoint is a folder: tensors in safetensors files, and the rest in info.json. A tensor is stored as one or more
runs of its rows, under the key `NAME@FIRST_ROW`. So every process writes what it holds, no file is large, and any
number of processes can read it back. docs/checkpoints.md has the format.
"""

import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map_only, tree_unflatten
from tyro.conf import DisallowNone

import parallel
import safeio
from optim import TrainState
from parallel import World
from safeio import IntFrom0, UserError, as_user_error, aside, check_types, crc32, require

FORMAT_VERSION = 3
FILE_BYTES = 2**29
# 1 where higher is better, and -1 where lower is. Other metrics have no best value that we know of.
DIRECTIONS = {"loss": -1, "perplexity": -1, "accuracy": 1, "token_accuracy": 1, "margin": 1, "reward": 1, "pass@k": 1}
# What every info.json has: each key's type, and its value if the caller of `save` gives none.
_INFO: dict[str, tuple[Any, Any]] = {
    "step": (int, 0),
    "epoch": (int, 1),
    "total_steps": (int, 0),
    "metrics": (dict, {}),
    "identity": (dict, {}),
    "base": (str | None, None),
    "dtype": (str, "float32"),
    "lora_scale": (int | float, 1),
    "shapes": (dict, {}),
    "files": (dict, {}),
}

Info = dict[str, Any]  # an info.json
Parts = dict[str, tuple[Tensor, int]]  # for each tensor: the rows that one process writes, and the index of the first
# (a metric's name, the checkpoints by step) -> the steps whose values of that metric can be compared
Comparable = Callable[[str, dict[int, Info]], Collection[int]]


@dataclass(frozen=True)
class CkptConfig:
    """Checkpoints and the export. The last step is always saved."""

    every_steps: IntFrom0 = 0
    """Save every N steps; 0 for never."""
    every_epochs: IntFrom0 | None = None
    """Save at the end of every Nth epoch; 0 for never. None: each epoch, unless --ckpt.every-steps is given."""
    every_minutes: float = 30.0
    """Also save, without validating, when this long has passed since the last save; 0 for never."""
    metric: str | None = None
    """Rank checkpoints by train:NAME or val:NAME. None: val:loss or a recipe's own; or the newest first."""
    higher_is_better: DisallowNone[bool | None] = None
    """Rank the highest value first. None: so for an accuracy, a margin, a reward or pass@k, and for nothing else."""
    keep_top_k: int | None = 2
    """Keep this many of the best, and the latest. None or -1 keeps all."""
    must_save_by: str | None = None
    """Save and stop in time for this limit, DD:HH:MM:SS from the start of the process."""
    export_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The type of the exported weights. None: the source's, or float32 if rounding would lose the update."""
    accept_new_data: bool = False
    """Resume although the rows are not those that the run was trained on so far."""
    export: Literal["last", "best"] = "last"
    """last exports the last step. best exports the best by --ckpt.metric, and so saves each validated step."""
    background: bool = True
    """Write checkpoints while training goes on, from a copy in the host's memory if there is room for one."""
    branch_from: str | None = None
    """Begin a new run in --out from this checkpoint: its step, its optimizer, and its run's options unless you give
    others."""

    def __post_init__(self) -> None:
        check_types(self, "ckpt.")
        require(self.every_minutes >= 0, "--ckpt.every-minutes cannot be negative")
        require((self.keep_top_k or 0) >= -1, "--ckpt.keep-top-k must be 0 or more, or -1 for all")
        is_duration = re.fullmatch(r"\d+:\d+:\d+:\d+", self.must_save_by or "0:0:0:0")
        require(is_duration, f"--ckpt.must-save-by takes DD:HH:MM:SS, not {self.must_save_by!r}")
        keeps_it = self.export == "last" or self.keep_top_k != 0
        require(keeps_it, "--ckpt.export best needs the best checkpoint, which --ckpt.keep-top-k 0 would delete")

    @property
    def deadline_seconds(self) -> float:
        parts = zip((self.must_save_by or "inf").split(":"), (86400, 3600, 60, 1), strict=False)
        return sum(float(count) * unit for count, unit in parts)


# Saving and loading. All processes call these together.


def _named(state: TrainState) -> dict[str, Tensor]:
    weights = {f"params/{name}": tensor for name, tensor in state.params.items()}
    return weights | {f"opt_state/{name}": tensor for name, tensor in state.opt_state.items()}


def _place(tensor: Tensor) -> str:
    return "sharded" if hasattr(tensor, "to_local") else tensor.device.type


def _of_the_feed(state: TrainState) -> dict[str, Tensor]:
    """A feed's tensors, numbered by their places among its values; and all the rest of its state, as JSON's bytes."""
    if state.feed_state is None:
        return {}
    found = {i: x for i, (_, x) in enumerate(tree_flatten_with_path(state.feed_state)[0]) if isinstance(x, Tensor)}
    layout = {
        "values": tree_map_only(Tensor, lambda _: None, state.feed_state),
        "tensors": [[i, parallel.dtype_name(x.dtype), x.shape, _place(x)] for i, x in found.items()],
        "weights": _place(next(iter(state.params.values()))),
    }
    text = torch.frombuffer(bytearray(json.dumps(layout).encode()), dtype=torch.uint8)
    return {"feed/json": text} | {f"feed/{i}": tensor for i, tensor in found.items()}


def _read_feed_state(world: World, stored: dict[str, "Stored"], shapes: dict[str, list[int]]) -> Any:
    """A copy of a weight, under that weight's name, comes back where the weights now are, and split as they are."""
    text = read_into(torch.empty(stored["json"].shape, dtype=torch.uint8), stored["json"])
    layout = json.loads(text.numpy().tobytes())
    leaves, structure = tree_flatten_with_path(layout["values"])
    values = [value for _, value in leaves]
    for i, dtype, shape, place in layout["tensors"]:
        has_a_weights_name = any(shapes.get(getattr(step, "key", "")) == shape for step in leaves[i][0])
        is_split = place == "sharded" or (has_a_weights_name and place == layout["weights"])
        rows = parallel.own_rows(world, row_count(shape)) if is_split else slice(0, row_count(shape))
        device = world.device if is_split or place != "cpu" else "cpu"
        size = (rows.stop - rows.start, *shape[1:]) if shape else ()
        part = torch.empty(size, dtype=getattr(torch, dtype), device=device)
        if part.numel():
            read_into(part, stored[str(i)], rows.start)
        values[i] = parallel.from_rows(world, part, shape) if is_split else part
    return tree_unflatten(values, structure)


def own_parts(world: World, state: TrainState) -> Parts:
    """What this process writes: its rows of each sharded tensor, and on rank 0 every tensor that is not sharded."""
    parts = {}
    for name, tensor in (_named(state) | _of_the_feed(state)).items():
        rows = parallel.to_rows(world, tensor)
        if world.rank < (world.shards if rows else 1):  # with several copies of the weights, the first is written
            parts[name] = rows or (tensor, 0)
    return parts


def not_finite(parts: Parts) -> list[str]:
    trained = {name: part for name, (part, _) in parts.items() if not name.startswith("feed/")}
    return [name for name, part in trained.items() if part.is_floating_point() and not is_finite(part)]


def save(world: World, root: Path, parts: Parts, info: Info, files: Mapping[str, bytes] = {}) -> Path:
    """Write ROOT/step_N. `info` has at least the "step" and its "metrics", and `files` go beside the tensors.

    Every process writes into a draft folder, which gets its name only once it is whole.
    """
    path = root / f"step_{info['step']}"
    if spoiled := parallel.join(world, not_finite(parts)):
        raise safeio.NotFiniteError(
            f"step {info['step']} is not saved: {len(spoiled)} tensor(s) are not finite, such as {spoiled[0]}. "
            f"Check --optim.lr, --optim.eps and your hooks. {what_is_safe(root)}"
        )
    with safeio.atomic_folder(path) if world.rank == 0 else nullcontext():
        parallel.collect(world, "the draft folder is there")
        checksums = dict(parallel.join(world, write(aside(path), world.rank, parts).items()))
        if world.rank == 0:
            complete(aside(path), checksums, info, files)
    return path


def complete(draft: Path, checksums: dict[str, int], info: Info, files: Mapping[str, bytes]) -> None:
    """Add the small files and info.json to a folder in which all processes have written their tensors."""
    for name, content in files.items():
        (draft / name).write_bytes(content)
    unstated = {key: value for key, (_, value) in _INFO.items() if key not in info}
    write_info(draft, info | unstated | {"files": checksums | {name: crc32(draft / name) for name in files}})


def load(world: World, path: Path, state: TrainState) -> tuple[TrainState, dict[str, float]]:
    """A checkpoint's state and metrics. It is read into `state`, which has the same tensors, so it takes no memory."""
    info, stored, named = read_info(path), tensors(path), _named(state)
    has_the_weights = {name for name in stored if name.startswith("params/")} == {f"params/{n}" for n in state.params}
    require(has_the_weights, f"{path} was saved by a model that trains other weights; choose another --out")
    of_the_feed = {name.removeprefix("feed/"): stored.pop(name) for name in list(stored) if name.startswith("feed/")}
    require(stored.keys() == named.keys(), f"{path} was saved with another optimizer; choose another --out")
    for name, tensor in named.items():
        part, first = parallel.to_rows(world, tensor) or (tensor, 0)
        read_into(part, stored[name], first)
    metrics = {name: math.nan if value is None else value for name, value in info["metrics"].items()}
    feed_state = _read_feed_state(world, of_the_feed, info["shapes"]) if of_the_feed else None
    return state._replace(step=info["step"], feed_state=feed_state), metrics


def _with_sound_info(root: Path) -> list[Path]:
    """The checkpoints whose info.json is whole, oldest first. The others are set aside."""
    for path in root.glob(".step_*.previous"):
        safeio.recover(root / path.stem.removeprefix("."))
    found, sound = find(root), infos(root)
    for step in found.keys() - sound.keys():
        safeio.set_aside(found[step], "its info.json is missing, unreadable or changed")
    return [found[step] for step in sound]


def latest(world: World, root: Path) -> Path | None:
    """The newest whole checkpoint. Damaged ones that are newer are set aside."""
    for path in reversed(parallel.on_leader(world, lambda: _with_sound_info(root))):
        problems = list(filter(None, parallel.collect(world, damage(path, world.rank, world.size))))
        if not problems:
            return path
        if world.rank == 0:
            safeio.set_aside(path, problems[0])
    return None


# Ranking and pruning


def metric_name(metric: str) -> str:
    """--ckpt.metric val:loss is logged as val/loss."""
    return metric.replace(":", "/", 1)


def kind_of(name: str) -> str:
    """What a metric measures, whatever its split, set or reward: val/gsm/loss is a loss, and val/reward/f a reward."""
    parts = re.sub(r"\bpass@\d+", "pass@k", name).split("/")
    return next((part for part in parts[:-1] if part in ("reward", "accuracy", "pass@k")), parts[-1])


def direction(config: CkptConfig) -> int:
    """1 if the highest value of the metric ranks first, and -1 if the lowest does."""
    if config.higher_is_better is None:
        return DIRECTIONS.get(kind_of(metric_name(config.metric or "")), -1)
    return 1 if config.higher_is_better else -1


def score(config: CkptConfig, metrics: dict[str, Any]) -> float | None:
    """Higher is better; None is unranked."""
    value = metrics.get(metric_name(config.metric or ""))
    return None if value is None or not math.isfinite(value) else direction(config) * value


def scores(root: Path, config: CkptConfig, comparable: Comparable | None = None) -> dict[int, float | None]:
    """Each checkpoint's score, by its step. One that is not `comparable` is unranked."""
    sound = infos(root)
    ranked = comparable(metric_name(config.metric or ""), sound) if comparable else sound
    return {step: score(config, info["metrics"]) if step in ranked else None for step, info in sound.items()}


def ranking(scores: dict[int, float | None]) -> list[int]:
    """Steps, best first. The later step wins a tie, and unranked ones come last."""
    return sorted(scores, key=lambda step: (scores[step] is not None, scores[step] or 0, step), reverse=True)


def to_keep(scores: dict[int, float | None], k: int | None) -> set[int]:
    """The best k and the latest."""
    return set(ranking(scores)[: None if k == -1 else k]) | set(sorted(scores)[-1:])


def link(path: Path, target: str) -> None:
    """Make or move a link such as `best`. A file of that name is the user's, and stays."""
    if path.is_symlink() or not path.exists():
        aside(path).unlink(missing_ok=True)
        aside(path).symlink_to(target)
        aside(path).replace(path)


def prune(root: Path, config: CkptConfig, comparable: Comparable | None = None) -> None:
    """Link `best` and the epochs, and then delete all but the best checkpoints and the latest.

    A checkpoint is left alone if it holds a file that we did not write, or if a link best_until_N names it.
    """
    sound, by_step = infos(root), scores(root, config, comparable)
    kept = to_keep(by_step, config.keep_top_k)
    links = {f"epoch_{sound[step]['epoch']}": step for step in kept if sound[step].get("ends_epoch")}
    if kept:
        links["best"] = min(kept, key=ranking(by_step).index)
    for name, step in links.items():
        link(root / name, f"step_{step}")
    former_bests = {path.resolve().name for path in root.glob("best_until_*")}
    for step in sound.keys() - kept:
        folder = root / f"step_{step}"
        if folder.name not in former_bests and set(os.listdir(folder)) <= {"info.json", *sound[step]["files"]}:
            safeio.remove_folder(folder)
    for path in root.glob(".*step_*.partial"):
        shutil.rmtree(path, ignore_errors=True)
    for path in root.glob("*"):
        if re.fullmatch(r"best|(epoch|best_until)_\d+", path.name) and path.is_symlink() and not path.exists():
            path.unlink()


# The tensors' files


class Stored(NamedTuple):
    """Where a tensor lies on disk."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    pieces: list[tuple[Path, str, int, int]]  # file, key, first row, end row


def row_count(shape: Sequence[int]) -> int:
    return shape[0] if shape else 0


def is_finite(tensor: Tensor) -> bool:
    """A NaN shows in the minimum and the maximum, so no tensor of flags is needed."""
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


def write(folder: Path, rank: int, parts: Parts, limit: int = FILE_BYTES) -> dict[str, int]:
    """Write one process's parts, and return each file's checksum."""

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
        safeio.sync(path)
        checksums[path.name] = crc32(path)
    return checksums


def index(paths: Iterable[Path]) -> dict[str, Stored]:
    """Find the tensors in a checkpoint's files, or in any other safetensors files, without reading them."""
    found: dict[str, Stored] = {}
    for path in paths:
        unreadable = as_user_error(f"cannot read the weights in {path}", OSError, SafetensorError)
        with unreadable, safe_open(path, "pt") as file:
            views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            headers = {key: (view.get_shape(), view.get_dtype()) for key, view in views.items()}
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


def tensors(folder: Path, prefix: str = "") -> dict[str, Stored]:
    names = read_info(folder).get("files", {})
    found = index(folder / name for name in names if name.endswith(".safetensors"))
    return {name.removeprefix(prefix): where for name, where in found.items() if name.startswith(prefix)}


# info.json, and what is under a run's checkpoints/


def _checksum(info: Info) -> int:
    """A checksum of info.json. It leaves out `base`, which a user may point to a model that has moved."""
    checked = {key: value for key, value in info.items() if key not in ("crc32", "base")}
    return zlib.crc32(json.dumps(checked, sort_keys=True).encode())


def write_info(folder: Path, info: Info) -> None:
    info = info | {"format_version": FORMAT_VERSION, "metrics": safeio.with_nulls(info["metrics"])}
    safeio.write_json(folder / "info.json", info | {"crc32": _checksum(info)})


def read_info(folder: Path) -> Info:
    """A checkpoint's info.json; empty if it is missing or damaged."""
    try:
        info = json.loads((folder / "info.json").read_bytes())
        version = info["format_version"]
        require(version <= FORMAT_VERSION, f"{folder} has format version {version}; it needs a newer puretune")
        is_checksumed = info.get("crc32") == _checksum(info) or (version == 1 and "crc32" not in info)
        is_typed = all(isinstance(info[key], kind) for key, (kind, _) in _INFO.items())
        has_numbers = all(isinstance(value, int | float | None) for value in info["metrics"].values())
        return info if is_checksumed and is_typed and has_numbers else {}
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


def is_checkpoint(folder: Path) -> bool:
    return any(folder.glob("state-*.safetensors"))


def find(root: Path) -> dict[int, Path]:
    """The checkpoints under `root` by step, oldest first."""
    names = (re.fullmatch(r"step_(\d+)", path.name) for path in root.glob("step_*") if path.is_dir())
    return dict(sorted((int(name[1]), root / name[0]) for name in names if name))


def infos(root: Path) -> dict[int, Info]:
    """The info.json of each checkpoint under `root` that has a sound one, oldest first."""
    found, paths = {}, find(root)
    for step, path in paths.items():
        try:
            info = read_info(path)
        except UserError:  # a newer format: true of the newest checkpoint, perhaps, but damage in an older one
            if step == max(paths):
                raise
            continue
        if info.get("step") == step:
            found[step] = info
    return found


def what_is_safe(root: Path) -> str:
    steps = list(find(root))
    if not steps:
        return "The run has no checkpoint yet."
    return f"The checkpoints up to {root / f'step_{steps[-1]}'} are untouched, and the same command resumes from there."

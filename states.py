"""The training state, and its way to and from a checkpoint, on any number of ranks."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ckpt
import export
import hf
import parallel
from grad import Params, exact_names
from hf import _four_bits
from hf._peft import is_adapter
from hf.network import SCORE
from job import Job, has_chats
from optim import Optimizer
from parallel import World
from safeio.atomic import aside, atomic_folder, crc32, recover, to_json
from safeio.errors import NotFiniteError, require
from safeio.terminal import warn
from template import Chat, decode


class TrainState(NamedTuple):
    step: int
    params: Params  # the trained ones, in float32; frozen weights stay outside
    opt_state: Params


def _named(state: TrainState) -> Params:
    weights = {f"params/{name}": tensor for name, tensor in state.params.items()}
    return weights | {f"opt_state/{name}": tensor for name, tensor in state.opt_state.items()}


def _set_aside(path: Path, problem: str) -> None:
    moved = path.replace(tempfile.mkdtemp(prefix=f"damaged_{path.name}_", dir=path.parent))
    warn(f"the checkpoint {path} is damaged: {problem}. It is set aside as {moved.name}.")


def _sound_checkpoints(root: Path) -> list[Path]:
    """Those whose info.json can be believed, oldest first. The others are set aside."""
    for path in root.glob(".step_*.previous"):
        recover(root / path.stem.removeprefix("."))
    found, sound = ckpt.find(root), ckpt.infos(root)
    for step in found.keys() - sound.keys():
        _set_aside(found[step], "its info.json is missing, unreadable or changed")
    return [found[step] for step in sound]


def latest(job: Job) -> Path | None:
    """The newest whole checkpoint. Damaged ones that are newer are set aside."""
    world = job.world
    for path in reversed(parallel.on_leader(world, lambda: _sound_checkpoints(job.out / "checkpoints"))):
        problems = list(filter(None, parallel.collect(world, ckpt.damage(path, world.rank, world.size))))
        if not problems:
            return path
        if world.rank == 0:
            _set_aside(path, problems[0])
    return None


def load_weights(net: hf.Model, names: Iterable[str], world: World, dtype: torch.dtype) -> Params:
    """The first values of some of a model's weights. Under --shard, a rank reads only its own rows.

    One in four bits stays packed, and whole on every rank, until a `Transport` gathers it.
    """
    weights: dict[str, Any] = {}
    exact = exact_names(net.stages)  # a reference must have them as the model that is trained does
    for name in names:
        if name in net.packed:
            weights[name] = _four_bits.load(net.packed[name], world.device)
            continue
        shape = net.shapes[name]
        require(shape or not world.mesh, f"--shard cannot split the scalar weight {name}")
        part = net.read(name, parallel.own_rows(world, ckpt.row_count(shape)))
        its_dtype = torch.float32 if name in exact else dtype
        part = part.to(world.device, its_dtype, copy=not net.arch)  # a user's `read` may hand out its own tensor
        weights[name] = parallel.from_rows(world, part, shape)
    return weights


def _placeholders(net: hf.Model, names: Iterable[str], dtype: torch.dtype) -> Params:
    """What `load_weights` gives to a single process, on the meta device. Nothing is read."""
    empty = net._replace(read=lambda name, rows: torch.empty(net.shapes[name], device="meta"))
    return load_weights(empty, names, World(0, 1, torch.device("meta")), dtype)


def _frozen_bytes(job: Job) -> int:
    """What a rank keeps of the weights that are not trained."""
    plain = job.dtype.itemsize * job.size(job.net.shapes.keys() - job.trained - job.net.packed.keys())
    packed = sum(packable.nbytes for packable in job.net.packed.values())
    return packed + plain // (job.world.size if job.config.shard else 1)


def load(job: Job, optimizer: Optimizer, resume: Path | None) -> tuple[TrainState, Params, dict[str, float]]:
    """The state, the frozen weights, and the last step's metrics. A checkpoint is read in place."""
    params = load_weights(job.net, job.trained, job.world, torch.float32)
    frozen = load_weights(job.net, [name for name in job.net.shapes if name not in params], job.world, job.dtype)
    state = TrainState(0, params, optimizer.init(params))
    if resume is None:
        return state, frozen, {}
    info, stored, tensors = ckpt.read_info(resume), ckpt.tensors(resume), _named(state)
    has_the_weights = {name for name in stored if name.startswith("params/")} == {f"params/{n}" for n in params}
    require(has_the_weights, f"{resume} was saved by a model that trains other weights; choose another --out")
    require(stored.keys() == tensors.keys(), f"{resume} was saved with another optimizer; choose another --out")
    for name, tensor in tensors.items():
        part, first = parallel.to_rows(job.world, tensor) or (tensor, 0)
        ckpt.read_into(part, stored[name], first)
    metrics = {name: math.nan if value is None else value for name, value in info["metrics"].items()}
    return state._replace(step=info["step"]), frozen, metrics


def own_parts(world: World, state: TrainState) -> dict[str, tuple[Tensor, int]]:
    """What this rank writes, as `ckpt.write` takes it: its rows of a sharded tensor, and on rank 0 all the others."""
    parts = {}
    for name, tensor in _named(state).items():
        rows = parallel.to_rows(world, tensor)
        if rows or world.rank == 0:
            parts[name] = rows or (tensor, 0)
    return parts


def not_finite(parts: dict[str, tuple[Tensor, int]]) -> list[str]:
    return [name for name, (part, _) in parts.items() if part.is_floating_point() and not ckpt.is_finite(part)]


def _model_files(source: hf.Source, changes: dict[str, Any], chat: Chat, with_template: bool) -> dict[str, bytes]:
    """The config and tokenizer, which make a checkpoint a model of its own."""
    edits = {"config.json": changes}
    if "pad_token_id" in changes:  # the tokenizer has to pad with what the model takes for padding
        pad = {"pad_token": decode(chat, [changes["pad_token_id"]])}
        edits |= {name: pad for name in ("tokenizer_config.json", "special_tokens_map.json") if name in source.files}
    edited = {name: to_json(source.json(name) | edit).encode() for name, edit in edits.items()}
    source = source._replace(files=source.files | edited)
    return export.small_files(source, chat.template if with_template else None, chat.stops)


def complete(job: Job, step: int, metrics: dict[str, float], draft: Path, checksums: dict[str, int]) -> None:
    """Add the model's small files and info.json to a folder in which all ranks have written their tensors."""
    net, source, data = job.net, job.source, job.config.data
    # A base model that sees only plain text stays without a template.
    with_template = bool(source.template or data.template or data.train_on == "all" or has_chats(job))
    files = _model_files(source, dict(net.config), job.tokenizer, with_template)
    for name, content in files.items():
        (draft / name).write_bytes(content)
    needs_base = len(job.trained) < len(net.shapes) or net.carried
    has_other_weights = bool(set(net.fresh) - {SCORE}) or job.config.model.train_tower
    info = {
        "step": step,
        "epoch": job.epoch_of(step),
        "ends_epoch": step % job.steps_per_epoch == 0,
        "total_steps": job.total_steps,
        "date": data.date,
        "metrics": metrics,
        "identity": job.identity,
        "base": source.address if needs_base else None,
        "dtype": source.dtype,
        "compute_dtype": str(job.dtype).removeprefix("torch."),
        "dtypes": dict(source.dtypes),
        "lora_scale": job.config.lora.scale,
        "trained_tokens": list(source.trained_tokens),
        "fits_peft": not has_other_weights and not is_adapter(source.folder),
        "shapes": net.shapes,
        "stored_as": dict(net.stored_as),
        "carried": {name: source.shapes[name] for name in net.carried},
        "files": checksums | {name: crc32(draft / name) for name in files},
    }
    ckpt.write_info(draft, info)


def _rank(world: World, path: Path, config: ckpt.CkptConfig, metrics: dict[str, float]) -> None:
    split = (config.metric or "").partition(":")[0]
    was_measured = any(name.startswith(f"{split}/") for name in metrics)
    if was_measured and ckpt.score(config, metrics) is None:
        warn(f"{path.name} has no finite {config.metric}, so that checkpoint is unranked")
    parallel.on_leader(world, lambda: ckpt.tidy(path.parent, config))


def save(job: Job, state: TrainState, metrics: dict[str, float]) -> Path:
    return _save_parts(job, state.step, own_parts(job.world, state), metrics)


def _save_parts(job: Job, step: int, parts: dict[str, tuple[Tensor, int]], metrics: dict[str, float]) -> Path:
    """Every rank writes its part aside; rank 0 adds the rest, renames the folder, and only then prunes."""
    world, path = job.world, job.out / "checkpoints" / f"step_{step}"
    spoiled = [name for names in parallel.collect(world, not_finite(parts)) for name in names]
    if spoiled:
        raise NotFiniteError(
            f"step {step} is not saved: {len(spoiled)} tensor(s) are not finite, such as {spoiled[0]}. "
            f"Check --optim.lr, --optim.eps and your hooks. {ckpt.what_is_safe(path.parent)}"
        )
    with atomic_folder(path) if world.rank == 0 else nullcontext():
        parallel.collect(world, "the draft folder is there")
        written = parallel.collect(world, ckpt.write(aside(path), world.rank, parts))
        if world.rank == 0:
            checksums = {name: checksum for files in written for name, checksum in files.items()}
            complete(job, step, metrics, aside(path), checksums)
    _rank(world, path, job.config.ckpt, metrics)
    return path


def rescore(world: World, path: Path, config: ckpt.CkptConfig, metrics: dict[str, float]) -> None:
    """Give a checkpoint the metrics of a validation that came after its save."""
    parallel.on_leader(world, lambda: ckpt.write_info(path, ckpt.read_info(path) | {"metrics": metrics}))
    _rank(world, path, config, metrics)


def write_export(job: Job, step: int, more_files: Mapping[str, bytes] = {}, notes: Mapping[str, Any] = {}) -> Path:
    """Rank 0 streams the export from the checkpoint on disk. Under --shard it holds no more than a rank's share."""
    net, out = job.net, job.out
    share = 2 * job.size(net.shapes) // job.world.size if job.world.mesh else ckpt.FILE_BYTES

    def read_untrained(name: str, rows: slice) -> Tensor:
        return (net if name in net.shapes else job.source).read(name, rows)

    def write() -> None:
        checkpoint, base = out / "checkpoints" / f"step_{step}", job.source._replace(read=read_untrained)
        dtype, file_bytes = job.config.ckpt.export_dtype, min(share, ckpt.FILE_BYTES)
        export.export(
            checkpoint, out / "export", out / "adapter", dtype, base, net.write, file_bytes, more_files, notes
        )

    parallel.on_leader(job.world, write)
    return out / "export"

"""A run's checkpoints: what it puts into one besides the tensors, and the state that it starts or goes on from."""

from pathlib import Path

import torch

import ckpt
import model
import parallel
from puretune import hf
from grad import Params
from hooks import Metrics
from layers.weight_names import SCORE
from optim import Optimizer, TrainState
from puretune.hf.exports import small_files
from puretune.hf.peft_folder import is_adapter
from puretune.job import Job
from puretune.job.checks import has_chats
from puretune.scores import comparable_steps
from puretune.template import decode
from safeio import to_json, warn


def size_in_bytes(job: Job) -> int:
    return 12 * job.size(job.trained)  # float32 weights and AdamW's two moments


def load_state(job: Job, optimizer: Optimizer, resume: Path | None) -> tuple[TrainState, Metrics]:
    """The state at step 0 or at the checkpoint `resume`, and the last step's metrics."""
    params = hf.load_weights(job.net, job.trained, job.world, torch.float32)
    first = TrainState(0, params, optimizer.init(params))
    return ckpt.load(job.world, resume, first) if resume else (first, {})


def load(job: Job, optimizer: Optimizer, resume: Path | None) -> tuple[TrainState, Params, Metrics]:
    """`load_state`, with the frozen weights."""
    state, metrics = load_state(job, optimizer, resume)
    untrained = [name for name in job.net.shapes if name not in state.params]
    return state, hf.load_weights(job.net, untrained, job.world, job.dtype), metrics


def _edited_formulas(job: Job, step: int) -> list[str]:
    """Those that are edited now, and those that were at an earlier checkpoint, since the weights remember them."""
    earlier = [info for at, info in ckpt.infos(job.folder.checkpoints).items() if at < step]
    now = model.edits(job.net.arch).functions if job.net.arch else ()
    return sorted({*now, *(name for info in earlier for name in info.get("edited_formulas", ()))})


def info_at(job: Job, step: int, metrics: Metrics) -> ckpt.Info:
    """What a checkpoint's info.json says. docs/checkpoints.md lists the keys."""
    net, source, schedule, edited = job.net, job.source, job.schedule, _edited_formulas(job, step)
    needs_base = len(job.trained) < len(net.shapes) or net.carried
    has_other_weights = bool(set(net.fresh) - {SCORE}) or bool(set(net.tower) & set(job.trained))
    return {
        "step": step,
        "epoch": schedule.epoch_of(step),
        "ends_epoch": step % schedule.steps_per_epoch == 0,
        "total_steps": schedule.total_steps,
        "metrics": metrics,
        "date": job.config.data.date,
        "identity": job.identity,
        "base": source.address if needs_base else None,
        "began_from": source.at_start.address,
        "dtype": source.dtype,
        "compute_dtype": parallel.dtype_name(job.dtype),
        "dtypes": dict(source.dtypes),
        "lora_scale": job.config.lora.scale,
        "trained_tokens": list(source.trained_tokens),
        "fits_peft": not has_other_weights and not is_adapter(source.folder),
        "shapes": net.shapes,
        "stored_as": dict(net.stored_as),
        "carried": {name: source.shapes[name] for name in net.carried},
        **({"edited_formulas": edited} if edited else {}),
    }


def model_files(job: Job) -> dict[str, bytes]:
    """The config and tokenizer, which make a checkpoint a model of its own."""
    source, chat, rows, changes = job.source, job.tokenizer, job.config.data, dict(job.net.config)
    edits = {"config.json": changes}
    if "pad_token_id" in changes:  # the tokenizer has to pad with what the model takes for padding
        pad = {"pad_token": decode(chat, [changes["pad_token_id"]])}
        edits |= dict.fromkeys(source.files.keys() & {"tokenizer_config.json", "special_tokens_map.json"}, pad)
    edited = {name: to_json(source.json(name) | edit).encode() for name, edit in edits.items()}
    # A base model that sees only plain text stays without a template.
    has_template = source.template or rows.template or rows.train_on == "all" or has_chats(job.sets["train"])
    return small_files(
        source._replace(files=source.files | edited), chat.template if has_template else None, chat.stops
    )


def prune(job: Job) -> None:
    """All ranks call this together."""
    parallel.on_leader(job.world, lambda: ckpt.prune(job.folder.checkpoints, job.config.ckpt, comparable_steps))


def _rank(job: Job, path: Path, metrics: Metrics) -> None:
    config = job.config.ckpt
    split = (config.metric or "").partition(":")[0]
    was_measured = any(name.startswith(f"{split}/") for name in metrics)
    if was_measured and ckpt.score(config, metrics) is None:
        warn(f"{path.name} has no finite {config.metric}, so that checkpoint is unranked")
    prune(job)


def save(job: Job, step: int, parts: ckpt.Parts, metrics: Metrics) -> Path:
    """Write a checkpoint, and only then prune the others. All ranks call this together."""
    info, files = (info_at(job, step, metrics), model_files(job)) if job.world.rank == 0 else ({"step": step}, {})
    path = ckpt.save(job.world, job.folder.checkpoints, parts, info, files)
    _rank(job, path, metrics)
    return path


def rescore(job: Job, step: int, metrics: Metrics) -> None:
    """Give a checkpoint the metrics of a validation that came after its save."""
    path = job.folder.checkpoint(step)
    parallel.on_leader(job.world, lambda: ckpt.write_info(path, ckpt.read_info(path) | {"metrics": metrics}))
    _rank(job, path, metrics)

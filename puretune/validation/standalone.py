"""An evaluation without training, as evaluate.py and --val.only run it, and the report that it leaves."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ckpt
import grad
import hooks
import parallel
from puretune import feeds, hf, loggers, prepare
from hooks import Event, Hook, Metrics
from optim import TrainState
from puretune.folder import EVALUATION_KEY, read_manifest
from puretune.hf import peft_folder
from puretune.hf.opening import open_adapter
from puretune.job import BuildModel, Job, decoder
from puretune.options import Config
from puretune.privacy import redacted
from puretune.runs.opening import opened
from puretune.validation.breakdown import Shown
from puretune.validation.sets import Validated, check, groups, sets_of_replies, validate
from safeio import aligned, require, say, with_nulls, write_json


def _without_training(config: Config) -> Config:
    """The training files are read only to find the rows that were held out of them."""
    require(config.data.val or config.data.val_fraction, "name the data to evaluate on with --data.val")
    config = replace(config, val=replace(config.val, only=True))
    if config.data.val_fraction:
        require(config.data.train, "--data.val-fraction holds out rows of --data.train, and there is none")
        return config
    return replace(config, data=replace(config.data, train=(), repeats=()))


def _without_what_is_merged(config: Config) -> Config:
    """A run's config may be given with that run's result, to which the adapter and the 4 bits are already applied."""
    folder = Path(config.model.source).expanduser()
    manifest = read_manifest(folder)
    identity = (manifest or ckpt.read_info(folder)).get("identity", {})
    if config.lora.adapter and identity.get("--lora.adapter") == peft_folder.digest(open_adapter(config.lora.adapter)):
        say(f"{folder} was trained from --lora.adapter, so that is not applied again.")
        config = replace(config, lora=replace(config.lora, adapter=None))
    if config.model.quantize and manifest.get("was_in_four_bits") and not peft_folder.is_adapter(folder):
        say(f"{folder} was merged into 4-bit weights, so it is not rounded again.")
        config = replace(config, model=replace(config.model, quantize=None))
    return config


def _evaluate(job: Job, own_hooks: list[Hook], build_feed: feeds.BuildFeed | None) -> Validated:
    config, objective = job.config, job.objective
    built_in = [hooks.on(post_validation=_perplexities)] if objective.is_cross_entropy else []
    if job.world.rank == 0:
        built_in += [loggers.jsonl(job.folder.root), hooks.on(conversations=loggers.console())]
        built_in += [loggers.wandb(job.folder.root, config.log.wandb)] if config.log.wandb else []
    feed = build_feed(job) if build_feed else None
    params = hf.load_weights(job.net, job.net.shapes, job.world, job.dtype)
    first = Event("pre_training", 0, 1, job.world.rank, state=TrainState(0, params, {}), config=config)
    with hooks.running([*built_in, *own_hooks], first) as emit:
        with parallel.failing_together(job.world, last_act=lambda: None):
            validated = validate(job, params, 0, emit, feed)
        emit.update(outcome="completed", metrics=validated.metrics)
    return validated


def alone(
    config: Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: prepare.Encode | prepare.Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    feed: feeds.BuildFeed | None = None,
    on_plan: Callable[[Job], object] | None = None,
) -> Metrics:
    """Validate the model as it is, with the parts that `train.train` takes. A dry run returns no metrics."""
    config = _without_what_is_merged(_without_training(config))
    with opened(config, hooks, model, encode, loss) as (job, own_hooks), ExitStack() as stack:
        sets, val = job.held_out, config.val
        if val.reward and not val.generate:
            val = replace(val, generate=sum(len(dataset.members) for dataset in sets.values()))
            job = job.with_options(val=val)
        check(job, has_hooks=bool(own_hooks))
        if on_plan:
            on_plan(job)
        statistics = prepare.statistics(sets)
        say(f"Model: {' with '.join(filter(None, [config.model.source, config.lora.adapter]))}")
        say(prepare.describe(statistics))
        if config.dryrun:
            entries = [entry for rows in sets.values() for entry in prepare.preview(rows, config.data.preview)]
            say("\n".join(prepare.show(job.tokenizer, entry) for entry in entries))
            return {}

        write = partial(_write, job, statistics)
        parallel.on_leader(job.world, lambda: stack.enter_context(job.folder.locked()))
        parallel.on_leader(job.world, partial(write, {}, {}))  # the empty report marks the folder as ours
        metrics, losses = _evaluate(job, own_hooks, feed)
        parallel.on_leader(job.world, partial(write, metrics, losses))
    say(f"\n{_table(job, metrics)}\n{_worst_rows(losses, val.worst)}")
    say(f"""The figures{", and each row's," if any(losses.values()) else ""} are in {job.folder.evaluation}""")
    return metrics


# The report


def _by_falling_loss(rows: list[Shown]) -> list[Shown]:
    """Samples have no loss, and keep their order."""
    return sorted(rows, key=lambda row: -math.inf if math.isnan(row.get("loss", 0)) else -row.get("loss", 0))


def _write(job: Job, statistics: dict[str, Any], metrics: Metrics, losses: dict[str, list[Shown]]) -> None:
    record = {
        EVALUATION_KEY: 1,  # the format's version; it also marks the folder
        "config": redacted(json.loads(json.dumps(asdict(job.config), default=str))),
        "data": statistics,
        "metrics": with_nulls(metrics),
        "rows": {name: list(map(with_nulls, _by_falling_loss(rows))) for name, rows in losses.items()},
    }
    write_json(job.folder.evaluation, record)


def _perplexities(event: Event) -> Metrics:
    names = [name for name in event.metrics if name.endswith("/loss")]
    losses = torch.tensor([event.metrics[name] for name in names], dtype=torch.float64)
    return dict(zip([name.removesuffix("loss") + "perplexity" for name in names], losses.exp().tolist(), strict=True))


def _table(job: Job, metrics: Metrics) -> str:
    """A column for each set and, if there are several, one for all together."""
    sets, by_prefix = job.held_out, groups(list(job.held_out), is_alone=True)
    of_one_set = tuple(f"{prefix}/" for prefix in by_prefix if prefix != "val")
    names = [name.removeprefix("val/") for name in metrics if not name.startswith(of_one_set)]
    names.sort(key=lambda name: name not in ("loss", "perplexity"))
    titles = {f"val/{name}": name for name in sets} | {"val": "all"} if len(sets) > 1 else {"val": next(iter(sets))}

    counts = {"rows": {name: len(dataset.members) for name, dataset in sets.items()}}
    if job.config.val.generate:
        counts["replies"] = Counter(sets_of_replies(job))
    cells = [["", *titles.values()]]
    for unit, by_set in counts.items():
        cells.append([unit, *(f"{sum(by_set[name] for name in by_prefix[prefix]):,}" for prefix in titles)])
    for name in names:
        values = [metrics.get(f"{prefix}/{name}") for prefix in titles]
        cells.append([name, *("-" if value is None else f"{value:.4f}" for value in values)])
    return aligned(cells, gap=2)


def _worst_rows(losses: dict[str, list[Shown]], count: int) -> str:
    lines = []
    for name, found in losses.items():
        rows = [row for row in found if "start" in row and "loss" in row]
        if rows and count:
            lines.append(f"\nHighest loss in {name}:")
        for row in _by_falling_loss(rows)[:count]:
            lines.append(f"  {row['loss']:7.4f}  {row['file']}:{row['line']}  {row['start']}")
    return "".join(f"{line}\n" for line in lines)

"""Validation, between a run's steps or on its own. validation/ has the parts.

python evaluate.py --model.source MODEL --data.val [NAME=]FILE ... [train.py's flags]
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

import ckpt
import data
import feeds
import grad
import hooks
import launch
import loggers
import options
import parallel
import prepare
import runs
import states
from export import read_stamp
from grad import Params
from hf import _peft
from hf.opening import open_adapter
from hooks import STEP_METRICS, Dispatcher, Event, Hook, Metrics
from job import BuildModel, Job, decoder, plan
from options import ValConfig as ValConfig
from recipes._rewards import may_log_metrics
from safeio.errors import exit_on_user_error, require
from safeio.terminal import say, warn
from validation import _accuracy, _output, _replies, _rows, _sets
from validation._rows import Shown as Shown
from validation._rows import by_source as by_source
from validation._rows import conversations as conversations
from validation._rows import table as table


def _known_metrics(job: Job, reward_names: list[str]) -> list[str]:
    """All that the run itself logs, as --ckpt.metric spells it."""
    objective, sets = grad.as_objective(job.loss), _sets.held_out(job)
    own = ["loss", *(objective.metrics or ())]
    validated = [*own, *_replies.reward_metrics(reward_names)]
    if _accuracy.can_be_measured(job):
        validated.append("token_accuracy")
    trained = [*own, *STEP_METRICS]
    if _rows.can_be_taken_apart(objective):
        trained += [f"{name}/loss" for name in data.files_by_source(job.sets["train"])]
    groups = ["val:"] if sets else []
    groups += [f"val:{name}/" for name in sets if name != "val"]
    return [group + name for group in groups for name in validated] + [
        f"train:{name}" for name in dict.fromkeys(trained)
    ]


def check(job: Job, has_hooks: bool) -> None:
    """Refuse, at the start, options that could never have an effect."""
    val, metric, objective = job.config.val, job.config.ckpt.metric, grad.as_objective(job.loss)
    sets = _sets.held_out(job)
    require(sets or not val.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not val.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    require(objective.needs != "scores" or not val.generate, "--val.generate: a reward model writes no replies")
    require(val.generate or not val.reward, "--val.reward scores generated replies, so it needs --val.generate N")
    rewards = _replies.load_rewards(job)
    if not metric or val.only:
        return

    known = _known_metrics(job, list(rewards))
    if metric not in known:
        is_open_ended = has_hooks or objective.metrics is None or may_log_metrics(rewards)  # they may add any name
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")
    direction = ckpt._DIRECTIONS.get(ckpt._kind_of(ckpt.metric_name(metric)))
    if direction == 1 and not job.config.ckpt.higher_is_better:
        warn(f"the lowest {metric} will count as the best; add --ckpt.higher-is-better for the highest")


def validate(job: Job, params: Params, emit: Dispatcher, feed: feeds.Feed = feeds.unchanged) -> Metrics:
    """Total loss over total count, each row once. The rows that are shown are the sets' first, taken in turn."""
    return _sets.run(job, params, emit, feed).metrics


# On its own


def _without_training(config: options.Config) -> options.Config:
    """The training files are read only to find the rows that were held out of them."""
    require(config.data.val or config.data.val_fraction, "name the data to evaluate on with --data.val")
    config = replace(config, val=replace(config.val, only=True))
    if config.data.val_fraction:
        require(config.data.train, "--data.val-fraction holds out rows of --data.train, and there is none")
        return config
    return replace(config, data=replace(config.data, train=(), repeats=()))


def _without_what_is_merged(config: options.Config) -> options.Config:
    """A run's config may be given with its own result, which has its adapter in it, and its rounding to 4 bits."""
    folder = Path(config.model.source).expanduser()
    stamp = read_stamp(folder)
    identity = (stamp or ckpt.read_info(folder)).get("identity", {})
    if config.lora.adapter and identity.get("--lora.adapter") == _peft.digest(open_adapter(config.lora.adapter)):
        say(f"{folder} was trained from --lora.adapter, so that is not applied again.")
        config = replace(config, lora=replace(config.lora, adapter=None))
    if config.model.quantize and stamp.get("was_in_four_bits") and not _peft.is_adapter(folder):
        say(f"{folder} was merged into 4-bit weights, so it is not rounded again.")
        config = replace(config, model=replace(config.model, quantize=None))
    return config


def _replying_to_all(job: Job) -> Job:
    count = sum(len(dataset.members) for dataset in _sets.held_out(job).values())
    return job._replace(config=replace(job.config, val=replace(job.config.val, generate=count)))


def _progress(job: Job) -> Hook:
    bar = tqdm(desc="evaluating", unit=" batches", delay=2, leave=False, disable=None)

    def advance(event: Event) -> None:
        bar.total = event.batch_count
        bar.update()
        if event.batch_index == event.batch_count:
            bar.close()
            if job.config.val.generate:
                say(f"Generating replies to {job.config.val.generate:,} row(s)")

    return hooks.on(post_validation_step=advance)


def _built_in_hooks(job: Job) -> list[Hook]:
    found = [hooks.on(post_validation=_output.with_perplexity)] if job.loss is grad.token_loss else []
    if job.world.rank == 0:
        found += [_progress(job), loggers.jsonl(job.out), hooks.on(conversations=loggers.console())]
        found += [loggers.wandb(job.out, job.config.log.wandb)] if job.config.log.wandb else []
    return found


def _evaluate(job: Job, own_hooks: list[Hook], build_feed: feeds.BuildFeed | None) -> _sets.Validated:
    feed = build_feed(job) if build_feed else feeds.unchanged
    params = states.load_weights(job.net, job.net.shapes, job.world, job.dtype)
    first = Event("pre_training", 0, 1, job.world.rank, state=states.TrainState(0, params, {}), config=job.config)
    with hooks.running([*_built_in_hooks(job), *own_hooks], first) as emit:
        with parallel.failing_together(job.world, last_act=lambda: None):
            validated = _sets.run(job, params, emit, feed)
        emit.update(outcome="completed", metrics=validated.metrics)
    return validated


def alone(
    config: options.Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: prepare.Encode | prepare.Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    feed: feeds.BuildFeed | None = None,
) -> Metrics:
    """Validate the model as it is, with the parts that `train.train` takes. Return the metrics; none in a dry run."""
    config = _without_what_is_merged(_without_training(config))
    launch.configure_process(config)
    own_hooks = [*hooks, *(launch.load_function(address, "--hooks") for address in config.hooks)]
    out = options.run_folder(config)
    _output.check_folder(out)
    failed_writes = ckpt.explaining_failed_writes(out, lambda: "The evaluation is not saved.")
    with parallel.connect(config.shard, alone=config.dryrun) as world, failed_writes, ExitStack() as stack:
        job = plan(config, model, encode, loss, world, trains=False)
        if config.val.reward and not config.val.generate:
            job = _replying_to_all(job)
        check(job, has_hooks=bool(own_hooks))
        statistics = prepare.statistics(_sets.held_out(job))
        say(f"Model: {' with '.join(filter(None, [config.model.source, config.lora.adapter]))}")
        say(prepare.describe(statistics))
        if config.dryrun:
            say(_output.preview(job))
            return {}

        parallel.on_leader(world, lambda: stack.enter_context(runs._locked(job.out)))
        parallel.on_leader(world, partial(_output.write, job, statistics, {}, {}))  # it marks the folder as ours
        with launch.advise_on_memory():
            metrics, losses = _evaluate(job, own_hooks, feed)
        parallel.on_leader(world, partial(_output.write, job, statistics, metrics, losses))
    say(f"\n{_output.table(job, metrics)}\n{_output.worst(losses, config.val.worst)}")
    say(f"The figures, and each row's, are in {job.out / 'evaluation.json'}")
    return metrics


@dataclass(frozen=True)
class _Config(options.Config):
    """Evaluate --model.source on --data.val, without training. With no data, use the demo's validation rows.

    It takes train.py's flags and config files; those that only concern training have no effect.
    """


def main() -> None:
    with exit_on_user_error():
        alone(options.parse(_Config, ["--val.only", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

"""An evaluation without training, as evaluate.py and --val.only run it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from tqdm import tqdm

import ckpt
import grad
import hooks
import parallel
from puretune import feeds, hf, loggers, options, prepare
from hooks import Event, Hook, Metrics
from optim import TrainState
from puretune.folder import read_stamp
from puretune.hf import peft_folder
from puretune.hf.opening import open_adapter
from puretune.job import BuildModel, Job, decoder
from puretune.runs.opening import opened
from puretune.validation import output
from puretune.validation import sets as validation
from puretune.validation.checks import check
from safeio import require, say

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
    if config.lora.adapter and identity.get("--lora.adapter") == peft_folder.digest(open_adapter(config.lora.adapter)):
        say(f"{folder} was trained from --lora.adapter, so that is not applied again.")
        config = replace(config, lora=replace(config.lora, adapter=None))
    if config.model.quantize and stamp.get("was_in_four_bits") and not peft_folder.is_adapter(folder):
        say(f"{folder} was merged into 4-bit weights, so it is not rounded again.")
        config = replace(config, model=replace(config.model, quantize=None))
    return config


def _progress(reply_count: int) -> Hook:
    bar = tqdm(desc="evaluating", unit=" batches", delay=2, leave=False, disable=None)

    def advance(event: Event) -> None:
        bar.total = event.batch_count
        bar.update()
        if event.batch_index == event.batch_count:
            bar.close()
            if reply_count:
                say(f"Generating replies to {reply_count:,} row(s)")

    return hooks.on(post_validation_step=advance)


def _evaluate(job: Job, own_hooks: list[Hook], build_feed: feeds.BuildFeed | None) -> validation.Validated:
    config, objective = job.config, job.objective
    built_in = [hooks.on(post_validation=output.with_perplexity)] if objective.is_cross_entropy else []
    if job.world.rank == 0:
        built_in += [
            _progress(config.val.generate),
            loggers.jsonl(job.folder.root),
            hooks.on(conversations=loggers.console()),
        ]
        built_in += [loggers.wandb(job.folder.root, config.log.wandb)] if config.log.wandb else []
    feed = build_feed(job) if build_feed else None
    params = hf.load_weights(job.net, job.net.shapes, job.world, job.dtype)
    first = Event("pre_training", 0, 1, job.world.rank, state=TrainState(0, params, {}), config=config)
    with hooks.running([*built_in, *own_hooks], first) as emit:
        with parallel.failing_together(job.world, last_act=lambda: None):
            validated = validation.validate(job, params, 0, emit, feed)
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
    on_plan: Callable[[Job], object] | None = None,
) -> Metrics:
    """Validate the model as it is, with the parts that `train.train` takes. Return the metrics; none in a dry run."""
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
            say(output.preview(sets, job.tokenizer, config.data.preview))
            return {}

        write = partial(output.write, job.folder.evaluation, job.config, statistics)
        parallel.on_leader(job.world, lambda: stack.enter_context(job.folder.locked()))
        parallel.on_leader(job.world, partial(write, {}, {}))  # it marks the folder as ours
        metrics, losses = _evaluate(job, own_hooks, feed)
        parallel.on_leader(job.world, partial(write, metrics, losses))
    say(f"\n{output.table(sets, val, metrics)}\n{output.worst(losses, val.worst)}")
    say(f"""The figures{", and each row's," if any(losses.values()) else ""} are in {job.folder.evaluation}""")
    return metrics

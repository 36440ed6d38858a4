"""Validation, between a run's steps or on its own. _internal/validation/ has the parts.

python evaluate.py --model.source MODEL --data.val [NAME=]FILE ... [train.py's flags]
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from torch import Tensor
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
import rollout
import settings
import states
from _internal.adapters import peft_folder
from _internal.opening import opened
from _internal.plan.values import Program
from _internal.scores import DIRECTIONS, kind_of
from _internal.validation import accuracy, breakdown, output, replies
from _internal.validation import sets as validation
from _internal.validation.breakdown import Shown as Shown
from export import read_stamp
from grad import Batch, Params
from hf.opening import open_adapter
from hooks import STEP_METRICS, Dispatcher, Event, Hook, Metrics
from job import BuildModel, Job, decoder
from options import ValConfig as ValConfig
from pack import Row
from safeio import UserError, exit_on_user_error, require, say, warn


def _known_metrics(program: Program, sets: dict[str, data.Dataset], rewarded: list[str]) -> list[str]:
    """All that the run itself logs, as --ckpt.metric spells it."""
    own = ["loss", *(program.objective.metrics or ())]
    validated = [*own, *rewarded]
    if accuracy.can_be_measured(program):
        validated.append("token_accuracy")
    trained = [*own, *STEP_METRICS]
    if breakdown.can_be_taken_apart(program.objective):
        trained += [f"{name}/loss" for name in data.files_by_source(sets["train"])]
    groups = ["val:"] if len(sets) > 1 else []
    groups += [f"val:{name}/" for name in sets if name not in ("train", "val")]
    known = [group + name for group in groups for name in validated] + [f"train:{name}" for name in trained]
    return list(dict.fromkeys(known))


def check(job: Job, has_hooks: bool) -> None:
    """Refuse, at the start, options that could never have an effect. `has_hooks`: any metric may still appear."""
    val, metric, objective, sets = job.config.val, job.config.ckpt.metric, grad.as_objective(job.loss), job.held_out
    require(sets or not val.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not val.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    require(objective.needs != "scores" or not val.generate, "--val.generate: a reward model writes no replies")
    require(val.generate or not val.reward, "--val.reward scores generated replies, so it needs --val.generate N")
    has_replies = val.generate or (objective.replies and objective.ranked_by == "reward")
    require(has_replies or not val.draws, "--val.samples and --val.temperature need --val.generate N")
    rewards = rollout.load_rewards(val.reward, "--val.reward")
    if not metric or val.only:
        return

    passes = rollout.pass_rates([], val.samples) if rewards else {}
    known = _known_metrics(job.program, job.sets, [*replies.reward_metrics(list(rewards)), *passes])
    if metric not in known:
        is_open_ended = has_hooks or objective.metrics is None or any(one.logs_metrics for one in rewards.values())
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")
    if DIRECTIONS.get(kind_of(ckpt.metric_name(metric))) == 1 and not job.config.ckpt.higher_is_better:
        warn(f"the lowest {metric} will count as the best; add --ckpt.higher-is-better for the highest")


def validate(
    job: Job, params: Params, emit: Dispatcher, feed: feeds.Feed = feeds.unchanged, step: int | None = None
) -> Metrics:
    """Total loss over total count, each row once. `step` is that of the weights; None: that of the last event."""
    return validation.validate(job, params, emit.now.step if step is None else step, emit, feed).metrics


def table(job: Job, step: int, split: str, fed: feeds.Fed, batches: list[Batch], values: list[Tensor]) -> list[Shown]:
    """What the feed wants shown of a batch, or else its rows. Every rank must call it."""
    return breakdown.at_step(step, split, breakdown.table(job.program, job.tokenizer, fed, batches, values))


def conversations(
    job: Job, step: int, split: str, rows: list[Row], batches: list[Batch], logprobs: list[Tensor]
) -> list[Shown]:
    """Each row as the template rendered it, with its own loss. Every rank must call it."""
    return table(job, step, split, feeds.Fed(rows, {}), batches, logprobs)


def by_source(job: Job, batches: list[Batch], values: list[Tensor]) -> Metrics:
    """NAME/loss for each source of a mixture that has a row in this step. Every rank must call it."""
    return breakdown.by_source(job.program, job.sets["train"], batches, values)


def load(*arguments: object, **options: object) -> NoReturn:
    """Hugging Face's library has this file's name, so a reward that wants that one comes here."""
    way = 'sys.modules.pop("evaluate", None); sys.path.insert(0, sysconfig.get_path("purelib")); import evaluate'
    raise UserError(f"`import evaluate` gives puretune's {__file__}. To get Hugging Face's, write: {way}")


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
    config, objective = job.config, grad.as_objective(job.loss)
    built_in = [hooks.on(post_validation=output.with_perplexity)] if objective.is_cross_entropy else []
    if job.world.rank == 0:
        built_in += [_progress(config.val.generate), loggers.jsonl(job.out), hooks.on(conversations=loggers.console())]
        built_in += [loggers.wandb(job.out, config.log.wandb)] if config.log.wandb else []
    feed = build_feed(job) if build_feed else feeds.unchanged
    params = states.load_weights(job.net, job.net.shapes, job.world, job.dtype)
    first = Event("pre_training", 0, 1, job.world.rank, state=states.TrainState(0, params, {}), config=config)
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
    on_plan: Callable[[Job], object] = bool,
) -> Metrics:
    """Validate the model as it is, with the parts that `train.train` takes. Return the metrics; none in a dry run."""
    config = _without_what_is_merged(_without_training(config))
    with opened(config, hooks, model, encode, loss) as (job, own_hooks), ExitStack() as stack:
        sets, val = job.held_out, config.val
        if val.reward and not val.generate:
            val = replace(val, generate=sum(len(dataset.members) for dataset in sets.values()))
            job = job._replace(config=replace(job.config, val=val))
        check(job, has_hooks=bool(own_hooks))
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


@dataclass(frozen=True)
class _Config(options.Config):
    """Evaluate --model.source on --data.val, without training. With no data, use the demo's validation rows.

    It takes train.py's flags and config files; those that only concern training have no effect. With --grpo.env,
    --grpo.tools or --grpo.reward, it plays episodes and takes the flags of `python -m recipes.grpo`.
    """

    build: str | None = None
    """FILE.py:NAME, the function that builds a model with weights or stages of your own, as `train` takes it."""


def main() -> None:
    with exit_on_user_error():
        if settings.mentions(sys.argv[1:], "grpo"):  # the command hands over, since that recipe plays episodes
            launch.load_function("recipes.grpo:evaluate", "evaluate.py")(sys.argv[1:])
            return
        config = options.parse(_Config, ["--val.only", *sys.argv[1:]])
        alone(config, model=launch.load_function(config.build, "--build") if config.build else decoder)


if __name__ == "__main__":
    main()

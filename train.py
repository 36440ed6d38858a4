"""Fine-tune a language model: compose the step, and run the loop. options.py has the flags.

python train.py [--config FILE.toml] [flags] [-- key.path=value ...]
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import background
import between
import capacity
import ckpt
import evaluate
import feeds
import grad
import hooks
import launch
import loggers
import options
import pack
import parallel
import profile
import rescue
import runs
import states
from data import prefetched
from grad import Batch, Params
from hooks import Dispatcher, Event, Hook, Metrics, Request, running
from job import BuildModel, Job, decoder, plan, rows_at
from model import flops
from optim import Optimizer, adamw, learning_rate, scaled_update
from options import Config
from prepare import Encode, Reading
from profile import span
from safeio.errors import exit_on_user_error, require
from states import TrainState

# The groups of a Config can be had from here too, to build one by hand.
ModelConfig, LoraConfig, DataConfig = options.ModelConfig, options.LoraConfig, options.DataConfig
OptimConfig, ValConfig, CkptConfig = options.OptimConfig, options.ValConfig, options.CkptConfig
LogConfig, ProfileConfig, demo = options.LogConfig, options.ProfileConfig, options.demo

Step = Callable[[TrainState, list[Batch]], tuple[TrainState, Metrics, list[Tensor]]]


def make_step(job: Job, optimizer: Optimizer, frozen: Params) -> Step:
    config, world, net, objective = job.config, job.world, job.net, grad.as_objective(job.loss)
    value_and_grad = partial(grad.value_and_grad, remat=config.remat, transport=job.transport, span=span)
    head_rows = 1 if objective.needs == "scores" else None
    count_flops = flops(net.arch, config.lora, job.trained, config.remat, head_rows) if net.arch else lambda batch: 0

    applied: Params = {}  # the last update's gradients, which hooks may look at

    def update(state: TrainState, batches: list[Batch], lr: float) -> tuple[TrainState, Metrics, list[Tensor]]:
        params, opt_state = state.params, state.opt_state
        applied.clear()
        weights = frozen | capacity.cast_once(job, params, len(batches))
        sums, values, grads = value_and_grad(net.stages, weights, params.keys(), batches, objective)
        parallel.add_up(world, [0])  # before any wait on a GPU, so that a dead peer is noticed at once
        with span("update"):
            totals = parallel.add_up_named(world, sums)
            count = totals["count"] or 1  # of the whole step's targets, however they were split
            norm = parallel.global_norm(world, grads) / count
            if math.isfinite(norm):
                clipping = min(config.optim.clip / (norm + 1e-6), 1.0) if config.optim.clip else 1.0
                applied.update({name: parallel.from_rows(world, grads[name], net.shapes[name]) for name in grads})
                params, opt_state = scaled_update(optimizer, clipping / count, applied, opt_state, params, lr)
        return TrainState(state.step, params, opt_state), grad.averages(totals) | {"grad_norm": norm}, values

    def step(state: TrainState, batches: list[Batch]) -> tuple[TrainState, Metrics, list[Tensor]]:
        """It consumes `state`, as JAX does a donated argument: use only the state that it returns."""
        number = state.step + 1
        torch.manual_seed(hash((config.seed, number, world.rank)))  # a resume neither replays nor loses randomness
        lr = learning_rate(config.optim, job.total_steps, job.steps_per_epoch, number)
        state, first_metrics, values = update(state, batches, lr)
        history = [first_metrics]
        for _ in range(objective.updates - 1):
            again = [pack.with_values(batch, "first_values", v) for batch, v in zip(batches, values, strict=True)]
            state, later_metrics, _ = update(state, again, lr)
            history.append(later_metrics)
        work = parallel.add_up_named(world, pack.measure(batches * objective.updates, count_flops))
        metrics = feeds.means(history) | {"lr": lr} | work
        return state._replace(step=number), _under("train", metrics), values

    return step


def _under(split: str, metrics: Metrics) -> Metrics:
    return {f"{split}/{name}": value for name, value in metrics.items()}


def _train_step(
    job: Job,
    step: Step,
    state: TrainState,
    frozen: Params,
    emit: Dispatcher,
    feed: feeds.Feed,
    loaded: Iterator[Any],
    saver: background.Saver,
) -> TrainState:
    """Fetch the next rows, feed them, take the step, and tell the hooks."""
    log, number = job.config.log, state.step + 1
    emit.update(step=number, epoch=job.epoch_of(number), is_last=number == job.total_steps)
    added = emit("pre_training_step")
    with span(f"step {number}"):
        began = time.perf_counter()
        with span("data"):
            rows, batches = next(loaded)
        fed, timing = feeds.Fed(rows, {}), {"data_seconds": time.perf_counter() - began}
        if feed is not feeds.unchanged:
            torch.manual_seed(hash((job.config.seed, number)))  # alike on all ranks, which must get the same rows
            with span("feed"), between.saving_on_error(job, emit, saver):
                fed = feeds.Fed(*feed(frozen | state.params, rows, number, "train"))
                require(fed.rows, f"the feed has left no row to train on at step {number}")
                batches = job.deal(fed.rows)
            timing["feed_seconds"] = time.perf_counter() - began - timing["data_seconds"]
        state, metrics, values = step(state, batches)
    timing["step_seconds"] = time.perf_counter() - began
    metrics |= _under("train", feeds.means([fed.metrics]) | timing) | added
    metrics |= _under("train", evaluate.by_source(job, batches, values))
    emit.update(state=state, metrics=metrics)

    places = [{"file": row.file, "line": row.line} for row in rows]
    metrics = metrics | emit("post_training_step", metrics, rows=places)
    emit.now.grads.clear()
    emit.update(metrics=metrics)
    if job.is_due(number, log.every_steps):
        emit("metrics", metrics)
    if log.conversations and (number == 1 or job.is_due(number, log.conversations_every_steps)):
        emit("conversations", rows=evaluate.table(job, number, "train", fed, batches, values)[: log.conversations])
    if number % job.steps_per_epoch == 0:
        emit("epoch_end", metrics)
    return state


def loop(
    job: Job, step: Step, state: TrainState, frozen: Params, emit: Dispatcher, feed: feeds.Feed = feeds.unchanged
) -> TrainState:
    """Train to the last step, or until a hook asks to stop; then export."""
    numbers = range(state.step + 1, job.total_steps + 1)
    load = job.load_step if feed is feeds.unchanged else lambda number: (rows_at(job, number), [])
    loaded = map(load, numbers) if job.config.deterministic else prefetched(load, numbers)

    # The state that we start from needs no save, and no validation if its checkpoint has one.
    was_validated = any(name.startswith("val/") for name in emit.now.metrics)
    done = Request.SAVE | Request.VALIDATE if was_validated else Request.SAVE
    emit.update(step=state.step, state=state)
    with background.saver(job, emit) as saver:
        asked = between.serve(job, frozen | state.params, emit, feed, saver, done)
        emit.requests |= asked & done  # so these wait for the end of the first step
        while state.step < job.total_steps and not asked & between.ENDING:
            state = _train_step(job, step, state, frozen, emit, feed, loaded, saver)
            asked = between.serve(job, frozen | state.params, emit, feed, saver, done=Request(0))

    completed = state.step >= job.total_steps
    if state.step and (completed or Request.SUSPEND not in asked):
        emit.update(path=runs.export_model(job, state.step))
    emit.update(outcome="completed" if completed else "stopped")
    return state


def built_in_hooks(job: Job, first_step: int) -> list[Hook]:
    config, (rank, ranks, device, *_) = job.config, job.world
    return [
        hooks.stop_on_signals(),
        hooks.stop_by(
            config.ckpt.deadline_seconds, save_seconds=job.checkpoint_bytes / 200e6, saves=1 + config.ckpt.background
        ),
        hooks.stop_on_non_finite(),
        hooks.save_every(60 * config.ckpt.every_minutes),
        *profile.windows(config.profile, job.out / "profile", rank, ranks, device, first_step),
        profile.speed_monitor(config.profile, ranks, device, job.dtype),
        *(loggers.from_config(config.log, job.out) if rank == 0 else []),
    ]


def first_event(job: Job, state: TrainState, metrics: Metrics) -> Event:
    return Event(
        "pre_training",
        state.step,
        job.epoch_of(state.step),
        job.world.rank,
        metrics,
        state,
        job.config,
        total_steps=job.total_steps,
        total_epochs=job.epoch_of(job.total_steps),
        steps_per_epoch=job.steps_per_epoch,
        resumed_from=state.step,
    )


def _watched(optimizer: Optimizer, emit: Dispatcher, before_update: Callable[[], None]) -> Optimizer:
    """The optimizer, leaving the gradients where the hooks will find them."""

    def update(grads: Params, state: Params, params: Params, lr: float, grad_scale: float = 1) -> tuple[Params, Params]:
        before_update()
        emit.update(grads=grads)
        return scaled_update(optimizer, grad_scale, grads, state, params, lr)

    return Optimizer(optimizer.init, update)


def train(
    config: Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: Encode | Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    optimizer: Optimizer | None = None,
    feed: feeds.BuildFeed | None = None,
) -> TrainState | None:
    """Run, or resume, the job that `config` describes. docs/hacking.md shows how to pass your own parts.

    Return the final state; None after a dry run or --val.only, or if the run had already finished.
    """
    if config.val.only:
        evaluate.alone(config, hooks, model=model, encode=encode, loss=loss, feed=feed)
        return None
    launch.configure_process(config)
    own_hooks = [*hooks, *(launch.load_function(address, "--hooks") for address in config.hooks)]
    optimizer, out = optimizer or adamw(config.optim), options.run_folder(config)
    runs._check_source(config.model)
    failed_writes = ckpt.explaining_failed_writes(out, partial(ckpt.what_is_safe, out / "checkpoints"))
    with parallel.connect(config.shard, alone=config.dryrun) as world, failed_writes:
        is_own_loss = not isinstance(loss, grad.Objective)
        if not config.dryrun:
            parallel.on_leader(world, partial(runs.keep_base, config.model.source, out, is_own_loss))
        plan_for = partial(plan, build=model, encode=encode, loss=loss, world=world)
        job, holds_more = plan_for(config), bool(feed) or is_own_loss
        evaluate.check(job, has_hooks=bool(own_hooks) or (feed is not None and loss is grad.token_loss))
        if config.dryrun:
            runs.dry_run(job)
            capacity.describe(job, optimizer, holds_more, plan_for)
            return None
        with runs.claim(job) as job, launch.advise_on_memory():
            job = capacity.fitted(job, optimizer, holds_more, is_our_model=model is decoder)
            return _run(job, own_hooks, optimizer, feed)


def _run(
    job: Job, own_hooks: list[Hook], optimizer: Optimizer, build_feed: feeds.BuildFeed | None
) -> TrainState | None:
    resume = states.latest(job)
    if not runs.begin(job, resume):
        return None
    feed = build_feed(job) if build_feed else feeds.unchanged
    state, frozen, metrics = states.load(job, optimizer, resume)
    all_hooks = [*built_in_hooks(job, state.step + 1), *own_hooks]
    with running(all_hooks, first_event(job, state, metrics)) as emit:
        if resume:
            emit("checkpoint_loaded", metrics, path=resume)
        with rescue.on_sigterm(job, lambda: emit.now) as before_update:
            step = make_step(job, _watched(optimizer, emit, before_update), frozen)
            state = loop(job, step, state, frozen, emit, feed)
    runs.summarize(job, state.step)
    return state


def parse(argv: Sequence[str] | None = None) -> Config:
    """The config that a command line describes. One that names no training data gets the demo beneath it."""
    return options.parse(Config, sys.argv[1:] if argv is None else argv)


def main(run: Callable[[Any], object] = train, config: type[Config] | None = None) -> None:
    """Call `run` with the command line's config, and turn a user's mistake into a message and exit status 2."""
    with exit_on_user_error():
        run(options.parse(config, sys.argv[1:]) if config else parse())


if __name__ == "__main__":
    sys.modules.setdefault("train", sys.modules[__name__])  # a hook file that imports train gets this very module
    main()

"""Fine-tune a language model: the step, the loop, and the run around them. options.py has the flags.

python train.py [--config FILE.toml] [flags] [-- key.path=value ...]

examples/minimal.py is the same step and loop with nothing around them, and is the page to read first.
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import capacity
import evaluate
import feeds
import grad
import hooks
import loggers
import options
import pack
import parallel
import profile
import runs
import states
from _internal.opening import opened
from _internal.plan.values import ENDING, NOTHING, Program
from _internal.report.curves import best_values
from _internal.saving.saver import Saver
from _internal.saving.sigterm import saving_on_sigterm
from _internal.scores import under
from data import prefetched
from grad import Batch, Params
from hooks import Dispatcher, Event, Hook, Metrics, Request, running
from job import BuildModel, Job, decoder, plan, rows_at
from optim import Optimizer, adamw, scaled_update
from options import Config
from prepare import Encode, Reading
from profile import span
from safeio.errors import exit_on_user_error, require
from states import TrainState

# The groups of a Config can be had from here too, to build one by hand.
ModelConfig, LoraConfig, DataConfig = options.ModelConfig, options.LoraConfig, options.DataConfig
OptimConfig, ValConfig, CkptConfig = options.OptimConfig, options.ValConfig, options.CkptConfig
LogConfig, ProfileConfig, demo = options.LogConfig, options.ProfileConfig, options.demo

# (state, this rank's micro-batches) -> (the next state, metrics, each micro-batch's values for its targets)
Step = Callable[[TrainState, list[Batch]], tuple[TrainState, Metrics, list[Tensor]]]


# The step


def _gradient(
    program: Program, params: Params, frozen: Params, batches: list[Batch]
) -> tuple[Metrics, list[Tensor], list[Tensor], Params]:
    """A pure function: the loss and its metrics, this rank's values and first values, and the loss's gradient.

    The loss and the gradient are sums over all targets on all ranks.
    """
    stages, objective = program.net.stages, program.objective
    weights = frozen | program.cast(params, len(batches))
    # Of logits, only each target's term of the loss is kept. A later update needs its log-probability too.
    both = objective.needs == "logits" and objective.updates > 1
    how: dict[str, Any] = {"remat": program.remat, "transport": program.transport, "span": span, "with_logprobs": both}
    sums, kept, grads = grad.value_and_grad(stages, weights, params.keys(), batches, objective, **how)
    values, first_values = ([x[:, 0] for x in kept], [x[:, 1] for x in kept]) if both else (kept, kept)
    parallel.add_up(program.world, [0])  # before any wait on a GPU, so that a dead peer is noticed at once
    return parallel.add_up_named(program.world, sums), values, first_values, grads


def make_step(
    job: Job, optimizer: Optimizer, frozen: Params, before_update: Callable[[Params], object] = lambda grads: None
) -> Step:
    """The step consumes its state, as JAX does a donated argument: use only the state that it returns.

    `before_update` is given the gradients just before that happens. The optimizer then divides and clips them in place.
    """
    program, schedule, seed, clip = job.program, job.schedule, job.config.seed, job.config.optim.clip
    world, shapes, updates, count_flops = job.world, job.net.shapes, program.objective.updates, program.flops()

    def update(state: TrainState, totals: Metrics, grads: Params, lr: float) -> tuple[TrainState, Metrics]:
        params, opt_state, count = state.params, state.opt_state, totals["count"] or 1
        with span("update"):
            norm = parallel.global_norm(world, grads) / count
            if math.isfinite(norm):
                clipping = min(clip / (norm + 1e-6), 1.0) if clip else 1.0
                grads.update({name: parallel.from_rows(world, grads[name], shapes[name]) for name in grads})
                before_update(grads)
                params, opt_state = scaled_update(optimizer, clipping / count, grads, opt_state, params, lr)
        return TrainState(state.step, params, opt_state), grad.averages(totals) | {"grad_norm": norm}

    def step(state: TrainState, batches: list[Batch]) -> tuple[TrainState, Metrics, list[Tensor]]:
        number = state.step + 1
        lr = schedule.lr(number)
        torch.manual_seed(hash((seed, number, world.rank)))  # a resume neither replays nor loses randomness
        totals, values, first_values, grads = _gradient(program, state.params, frozen, batches)
        state, metrics = update(state, totals, grads, lr)
        history = [metrics]
        while len(history) < updates:  # more updates on the same rows, as in PPO
            grads.clear()  # their memory is needed for the next
            again = [pack.with_values(batch, "first_values", x) for batch, x in zip(batches, first_values, strict=True)]
            totals, _, _, grads = _gradient(program, state.params, frozen, again)
            state, metrics = update(state, totals, grads, lr)
            history.append(metrics)
        work = parallel.add_up_named(world, pack.measure(batches * updates, count_flops))
        return state._replace(step=number), under("train", feeds.means(history) | {"lr": lr} | work), values

    return step


# The loop


def loop(
    job: Job,
    step: Step,
    state: TrainState,
    frozen: Params,
    emit: Dispatcher,
    feed: feeds.Feed | None = None,
    saver: Saver | None = None,
) -> TrainState:
    """Train to the last step, or until a hook asks to stop; then export.

    After a step it validates and saves, each at most once. Hooks may ask for either, also while the other is done.
    """
    schedule, saver = job.schedule, saver or Saver(job.archive, emit, state, emit.now.metrics)
    take_step = _stepping(job, step, frozen, emit, feed, saver, first=state.step + 1)
    # The state that we start from needs no save, and no validation if its checkpoint has one.
    is_validated = any(name.startswith("val/") for name in saver.last_finished()[1])
    done = postponed = Request.SAVE | Request.VALIDATE if is_validated else Request.SAVE
    asked = NOTHING
    emit.update(step=state.step, state=state)
    with saver:
        while True:
            saver.finish_if_written()
            asked |= emit.take_requests(partial(parallel.add_up, job.world))
            due = schedule.due(state.step, asked) & ~done
            is_ending = state.step >= schedule.total_steps or bool(asked & ENDING)
            if Request.VALIDATE in due:
                with span("validation"), saver.saving_on_error():
                    scores = evaluate.validate(job, frozen | state.params, emit, feed or feeds.unchanged, state.step)
                saver.add_scores(scores, is_saved=Request.SAVE in done)
                done |= Request.VALIDATE
            elif Request.SAVE in due:
                saver.save(at_once=is_ending)
                done |= Request.SAVE
            elif is_ending:
                break
            else:
                state = take_step(state)
                asked, done, postponed = asked & postponed, NOTHING, NOTHING

    is_complete = state.step >= schedule.total_steps
    if state.step and (is_complete or Request.SUSPEND not in asked):
        emit.update(path=runs.export_model(job, state.step))
    emit.update(outcome="completed" if is_complete else "stopped")
    return state


def _stepping(
    job: Job, step: Step, frozen: Params, emit: Dispatcher, feed: feeds.Feed | None, saver: Saver, first: int
) -> Callable[[TrainState], TrainState]:
    """What takes the steps from `first` on: it fetches the rows, feeds them, takes the step, and tells the hooks."""
    config, schedule, log = job.config, job.schedule, job.config.log
    load = (lambda number: (rows_at(job, number), [])) if feed else job.load_step  # a feed's rows are dealt later
    numbers = range(first, schedule.total_steps + 1)
    loaded = map(load, numbers) if config.deterministic else prefetched(load, numbers)

    def take_step(state: TrainState) -> TrainState:
        number = state.step + 1
        emit.update(**schedule.place(number))
        added = emit("pre_training_step")
        with span(f"step {number}"):
            began = time.perf_counter()
            with span("data"):
                rows, batches = next(loaded)
            fed, timing = feeds.Fed(rows, {}), {"data_seconds": time.perf_counter() - began}
            if feed:
                torch.manual_seed(hash((config.seed, number)))  # alike on all ranks, which must get the same rows
                with span("feed"), saver.saving_on_error():
                    fed = feeds.Fed(*feed(frozen | state.params, rows, number, "train"))
                    require(fed.rows, f"the feed has left no row to train on at step {number}")
                    batches = job.deal(fed.rows)
                timing["feed_seconds"] = time.perf_counter() - began - timing["data_seconds"]
            state, metrics, values = step(state, batches)
        timing["step_seconds"] = time.perf_counter() - began
        metrics |= under("train", feeds.means([fed.metrics]) | timing) | added
        metrics |= under("train", evaluate.by_source(job, batches, values))
        saver.note(state, metrics)  # already now, in case a hook takes long

        places = [{"file": row.file, "line": row.line} for row in rows]
        metrics = metrics | emit("post_training_step", metrics, rows=places)
        emit.now.grads.clear()  # a hook may have kept the event
        saver.note(state, metrics)
        if schedule.is_due(number, log.every_steps):
            emit("metrics", metrics)
        if log.conversations and (number == 1 or schedule.is_due(number, log.conversations_every_steps)):
            emit("conversations", rows=evaluate.table(job, number, "train", fed, batches, values)[: log.conversations])
        if number % schedule.steps_per_epoch == 0:
            emit("epoch_end", metrics)
        return state

    return take_step


# The run


def built_in_hooks(job: Job, first_step: int) -> list[Hook]:
    config, (rank, ranks, device, *_) = job.config, job.world
    summary = partial(best_values, job.folder, config.ckpt, job.program.objective)
    return [
        hooks.stop_on_signals(),
        hooks.stop_by(
            config.ckpt.deadline_seconds, save_seconds=job.checkpoint_bytes / 200e6, saves=1 + config.ckpt.background
        ),
        hooks.stop_on_non_finite(),
        hooks.save_every(60 * config.ckpt.every_minutes),
        *profile.windows(config.profile, job.out / "profile", rank, ranks, device, first_step),
        profile.speed_monitor(config.profile, ranks, device, job.dtype),
        *(loggers.from_config(config.log, job.out, summary) if rank == 0 else []),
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


def train(
    config: Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: Encode | Reading | None = None,
    loss: grad.Loss = grad.token_loss,
    optimizer: Optimizer | None = None,
    feed: feeds.BuildFeed | None = None,
    held: capacity.Held | None = None,
    on_plan: Callable[[Job], object] = bool,
) -> TrainState | None:
    """Run, or resume, the job that `config` describes. docs/hacking.md shows how to pass your own parts.

    Return the final state; None after a dry run or --val.only, or if the run had already finished.
    """
    if config.val.only:
        evaluate.alone(config, hooks, model=model, encode=encode, loss=loss, feed=feed, on_plan=on_plan)
        return None
    optimizer, objective = optimizer or adamw(config.optim), grad.as_objective(loss)
    may_hold_a_model = held is None and (feed is not None or objective.holds_a_model)
    with opened(config, hooks, model, encode, loss) as (job, own_hooks):
        evaluate.check(job, has_hooks=bool(own_hooks) or (feed is not None and not objective.metrics))
        on_plan(job)
        if config.dryrun:
            runs.dry_run(job)
            plan_for = partial(plan, build=model, encode=encode, loss=loss, world=job.world)
            capacity.describe(job, optimizer, may_hold_a_model, plan_for, held)
            return None
        with runs.claim(job) as job:
            job = capacity.fitted(job, optimizer, may_hold_a_model, job.program.runs_on_meta, held)
            return _run(job, own_hooks, optimizer, feed)


def _run(
    job: Job, own_hooks: list[Hook], optimizer: Optimizer, build_feed: feeds.BuildFeed | None
) -> TrainState | None:
    resume = states.latest(job)
    if not runs.begin(job, resume):
        return None
    feed = build_feed(job) if build_feed else None
    state, frozen, metrics = states.load(job, optimizer, resume)
    all_hooks = [*built_in_hooks(job, state.step + 1), *own_hooks]
    with running(all_hooks, first_event(job, state, metrics)) as emit:
        if resume:
            emit("checkpoint_loaded", metrics, path=resume)
        saver = Saver(job.archive, emit, state, metrics)
        with saving_on_sigterm(job.archive, saver.last_finished) as release_state:

            def before_update(grads: Params) -> None:
                release_state()  # it waits if that thread is saving the state
                emit.update(grads=grads)

            state = loop(job, make_step(job, optimizer, frozen, before_update), state, frozen, emit, feed, saver)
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

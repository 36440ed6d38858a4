"""Fine-tune a language model: the step, the loop, and the set-up before them.

python train.py [--config FILE.toml] [flags] [-- key.path=value ...]

examples/minimal.py is the same step and loop with nothing around them. puretune/options/ has the flags.
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

import data
import grad
import pack
import parallel
from puretune import capacity, feeds, launch, options, validation
from grad import Batch, Params
from hooks import Dispatcher, Hook, Metrics, Request
from optim import Optimizer, TrainState, adamw, scaled_update
from profile import span
from puretune.job import BuildModel, Job, decoder, plan
from puretune.options import Config
from puretune.prepare import Encode, Reading
from puretune.runs import beginning, checkpoints, ending
from puretune.runs.opening import claim, leaving_nothing_behind, opened
from puretune.runs.saver import Saver
from puretune.runs.watching import Agenda, hooks_running, report_step
from puretune.scores import under
from puretune.validation import breakdown
from safeio import Interrupted, exit_on_user_error, require

# (state, this rank's micro-batches) -> (the next state, metrics, each micro-batch's values for its targets)
Step = Callable[[TrainState, list[Batch]], tuple[TrainState, Metrics, list[Tensor]]]


def make_step(
    job: Job, optimizer: Optimizer, frozen: Params, before_update: Callable[[Params], object] | None = None
) -> Step:
    """One training step: the gradient, divided once and clipped, and then the optimizer's update.

    The update writes into the state, as JAX does with a donated argument, so use only the state that the step returns.
    `before_update` is given the gradients just before that.
    """
    config, world, objective, count_flops = job.config, job.world, job.objective, job.flop_counter()
    # Logits are too large to keep. Later updates on the same rows get the targets' log-probabilities in their place.
    with_logprobs = objective.needs == "logits" and objective.updates > 1

    def gradient(params: Params, batches: list[Batch]) -> tuple[Metrics, list[Tensor], Params]:
        """The loss and its gradient, both summed over all targets on all ranks; and each target's value."""
        weights = frozen | job.cast(params, len(batches))
        how: dict[str, Any] = {"remat": job.remat(), "transport": job.transport, "with_logprobs": with_logprobs}
        sums, values, grads = grad.value_and_grad(job.net.stages, weights, params, batches, objective, span=span, **how)
        parallel.add_up(world, [0])  # before any wait on a GPU, so that a dead peer is noticed at once
        return parallel.add_up_named(world, sums), values, grads

    @span("update")
    def update(state: TrainState, sums: Metrics, grads: Params, lr: float) -> tuple[TrainState, Metrics]:
        count = sums["count"] or 1
        norm = parallel.global_norm(world, grads) / count
        if math.isfinite(norm):  # otherwise the state stays as it is, and a hook counts the step as skipped
            clipping = min(config.optim.clip / (norm + 1e-6), 1.0) if config.optim.clip else 1.0
            grads.update({name: parallel.from_rows(world, grads[name], job.net.shapes[name]) for name in grads})
            if before_update:
                before_update(grads)
            params, opt_state = scaled_update(optimizer, clipping / count, grads, state.opt_state, state.params, lr)
            state = state._replace(params=params, opt_state=opt_state)
        return state, grad.averages(sums) | {"grad_norm": norm}

    def step(state: TrainState, batches: list[Batch]) -> tuple[TrainState, Metrics, list[Tensor]]:
        number = state.step + 1
        lr = job.schedule.lr(number)
        launch.seed_all(hash((config.seed, number, world.rank)))  # so a resumed run draws the same numbers
        sums, values, grads = gradient(state.params, batches)
        state, metrics = update(state, sums, grads, lr)

        history = [metrics]
        values, firsts = ([x[:, 0] for x in values], [x[:, 1] for x in values]) if with_logprobs else (values, values)
        for _ in range(objective.updates - 1):  # more updates on the same rows, as in PPO
            grads.clear()  # their memory is needed for the next
            again = [pack.with_values(batch, "first_values", x) for batch, x in zip(batches, firsts, strict=True)]
            sums, _, grads = gradient(state.params, again)
            state, metrics = update(state, sums, grads, lr)
            history.append(metrics)

        work = parallel.add_up_named(world, pack.measure(batches * objective.updates, count_flops))
        return state._replace(step=number), under("train", feeds.means(history) | {"lr": lr} | work), values

    return step


def loop(
    job: Job, step: Step, state: TrainState, frozen: Params, feed: feeds.Feed | None, emit: Dispatcher, saver: Saver
) -> TrainState:
    """Step, validate if that is due, and save if that is due: up to the last step, or until a hook asks to stop."""
    config, schedule, agenda = job.config, job.schedule, Agenda(job, emit, saver)

    def load(number: int) -> tuple[list[pack.Row], list[Batch]]:
        rows = job.rows_at(number)
        return rows, [] if feed else job.deal(rows)  # a feed's rows are dealt once it has made them

    def validate_if_due() -> None:
        if agenda.is_due(Request.VALIDATE):
            with span("validation"), saver.saving_on_error():
                done = validation.validate(job, frozen | state.params, state.step, emit, feed, state.feed_state)
            saver.add_scores(done.metrics)

    def take_step(number: int) -> TrainState:
        emit.update(**schedule.place(number))
        from_hooks = emit("pre_training_step")
        with span(f"step {number}"):
            began = time.perf_counter()
            with span("data"):
                rows, batches = next(loaded)
            fed, seconds = feeds.Fed(rows, {}), {"data_seconds": time.perf_counter() - began}
            if feed:
                launch.seed_all(hash((config.seed, number)))  # alike on all ranks, which must get the same rows
                with span("feed"), saver.saving_on_error():
                    fed = feeds.call(job, feed, frozen | state.params, rows, number, "train", state.feed_state)
                    require(fed.rows, f"the feed has left no row to train on at step {number}")
                    batches = job.deal(fed.rows)
                seconds["feed_seconds"] = time.perf_counter() - began - seconds["data_seconds"]
            after, metrics, values = step(state._replace(feed_state=fed.state), batches)
        seconds["step_seconds"] = time.perf_counter() - began

        metrics |= under("train", feeds.means([fed.metrics]) | seconds) | from_hooks
        metrics |= under("train", breakdown.by_source(job, batches, values))
        report_step(job, emit, saver, after, metrics, rows, partial(breakdown.table, job, fed, batches, values))
        return after

    numbers = range(state.step + 1, schedule.total_steps + 1)
    loaded = (load(number) for number in numbers) if config.deterministic else data.prefetched(load, numbers)
    try:
        validate_if_due()
        while not agenda.has_ended():
            state = take_step(state.step + 1)
            validate_if_due()
            if agenda.is_due(Request.SAVE):
                saver.save(at_once=agenda.has_ended())
                validate_if_due()  # a hook may ask for it on hearing of the save
    except Interrupted:  # by a signal, in the feed or in validation; the last finished step has been saved
        emit.update(outcome="stopped")
        return state
    finally:
        loaded.close()  # which ends its thread

    saver.finish()
    is_complete = state.step >= schedule.total_steps
    if state.step and (is_complete or Request.SUSPEND not in agenda.asked):
        emit.update(path=parallel.on_leader(job.world, partial(ending.export, job, state.step)))
    emit.update(outcome="completed" if is_complete else "stopped")
    return state


@leaving_nothing_behind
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
    on_plan: Callable[[Job], object] | None = None,
) -> TrainState | None:
    """Run, or resume, the job that `config` describes. docs/hacking.md shows how to pass your own parts.

    Return the last state, also if the run had finished already. A dry run and --val.only return None.
    """
    is_sft = loss is grad.token_loss and not (encode or feed)
    require(not (config.recipe and is_sft), f"this is a recipe's Config, so pass it to recipes.{config.recipe}.run")
    if config.val.only:
        validation.alone(config, hooks, model=model, encode=encode, loss=loss, feed=feed, on_plan=on_plan)
        return None
    optimizer = optimizer or adamw(config.optim)
    form = "init(params) -> state, and update(grads, state, params, lr) -> (params, state), as in examples/muon.py"
    require(hasattr(optimizer, "init"), f"`optimizer` takes an optim.Optimizer of two functions: {form}")

    with opened(config, hooks, model, encode, loss) as (job, hooks), ExitStack() as stack:
        validation.check(job, has_hooks=bool(hooks) or (feed is not None and not job.objective.metrics))
        if on_plan:
            on_plan(job)
        may_hold_more = held is None and (feed is not None or job.objective.holds_a_model)  # than the estimate sees
        plan_again = partial(plan, build=model, encode=encode, loss=loss, world=job.world)
        if config.dryrun:
            beginning.dry_run(job)
            capacity.describe(job, optimizer, may_hold_more, plan_again, held)
            return None

        job, resume = stack.enter_context(claim(job))
        job = capacity.fitted(job, optimizer, may_hold_more, plan_again, held)
        if not beginning.begin(job, resume):
            return checkpoints.load_state(job, optimizer, resume)[0] if resume else None
        its_feed = feed(job) if feed else None
        state, frozen, metrics = checkpoints.load(job, optimizer, resume)
        keeps_it = state.feed_state is None or feeds.takes_state(its_feed) or config.ckpt.branch_from
        require(keeps_it, f"{resume} holds the state of a feed; resume it with the program that has that feed")

        with hooks_running(job, hooks, state, metrics) as emit, Saver(job, emit, state, metrics) as saver:
            if resume:
                emit("checkpoint_loaded", metrics, path=resume)
            step = make_step(job, optimizer, frozen, saver.before_update)
            state = loop(job, step, state, frozen, its_feed, emit, saver)
        parallel.on_leader(job.world, partial(ending.say_all, job, state.step, emit.now.outcome == "completed"))
        return state


def parse(argv: Sequence[str]) -> Config:
    """The config that these flags describe. Those that name no training data get the demo."""
    return options.parse(Config, argv)


def main(run: Callable[[Any], object] = train, config: type[Config] | None = None) -> None:
    """Call `run` with the command line's config, and turn a user's mistake into a message and exit status 2."""
    with exit_on_user_error():
        run(options.parse(config or Config, sys.argv[1:]))


if __name__ == "__main__":
    main()

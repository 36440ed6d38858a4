"""Fine-tune a language model: nest the configs, compose the step, run the loop.

python train.py [--config FILE.toml] [flags] [-- key.path=value ...]
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

if not hasattr(sys.modules.get("profile"), "span"):  # Python's own `profile` may have been imported before ours
    sys.modules.pop("profile", None)

import torch
from torch import Tensor

import evaluate
import grad
import hooks
import launch
import loggers
import pack
import parallel
import profile
import runs
import settings
import states
from ckpt import CkptConfig
from data import DataConfig, prefetched
from evaluate import ValConfig
from grad import Batch, Params
from hf import ModelConfig
from hooks import Dispatcher, Event, Hook, Metrics, Request, running
from job import BuildModel, Job, decoder, demo, plan
from loggers import LogConfig
from model import LoraConfig, flops
from optim import OptimConfig, Optimizer, adamw, learning_rate
from prepare import Encode
from profile import ProfileConfig, span
from safeio.errors import exit_on_user_error
from states import TrainState


@dataclass(frozen=True)
class Config(launch.RunConfig):
    """Fine-tune a language model. With no --data.train, run a small demo.

    Options come from the defaults, then --config FILE.toml, then the flags, then any key.path=value after a bare --.
    The [custom] table, or -- custom.key=value, is for your own hooks and functions.
    """

    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    val: ValConfig = ValConfig()
    ckpt: CkptConfig = CkptConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()


Step = Callable[[TrainState, list[Batch]], tuple[TrainState, Metrics, list[Tensor]]]


def make_step(job: Job, optimizer: Optimizer, frozen: Params) -> Step:
    config, world = job.config, job.world
    value_and_grad = partial(grad.value_and_grad, loss=job.loss, remat=config.remat, transport=job.transport, span=span)
    count_flops = flops(job.net.arch, config.lora, job.trained, config.remat) if job.net.arch else lambda batch: 0

    def step(state: TrainState, batches: list[Batch]) -> tuple[TrainState, Metrics, list[Tensor]]:
        """One update. It consumes `state`, as JAX does a donated argument: use only the state that it returns."""
        number, params, opt_state = state.step + 1, state.params, state.opt_state
        torch.manual_seed(hash((config.seed, number, world.rank)))  # a resume neither replays nor loses randomness
        sums, logprobs, grads = value_and_grad(job.net.stages, frozen | params, params.keys(), batches)
        work = parallel.add_up_named(world, pack.measure(batches, count_flops))  # before any wait on a GPU: fails fast
        with span("update"):
            totals = parallel.add_up_named(world, sums)
            count = totals["count"] or 1  # of the whole step's targets, however they were split
            norm = parallel.global_norm(world, grads) / count
            lr = learning_rate(config.optim, job.total_steps, job.steps_per_epoch, number)
            if math.isfinite(norm):
                clipping = min(config.optim.clip / (norm + 1e-6), 1.0) if config.optim.clip else 1.0
                torch._foreach_mul_(list(grads.values()), clipping / count)
                grads = {name: parallel.from_rows(world, grads[name], job.net.shapes[name]) for name in grads}
                params, opt_state = optimizer.update(grads, opt_state, params, lr)
        metrics = grad.averages(totals) | {"grad_norm": norm, "lr": lr} | work
        return TrainState(number, params, opt_state), {f"train/{name}": x for name, x in metrics.items()}, logprobs

    return step


def loop(job: Job, step: Step, state: TrainState, frozen: Params, emit: Dispatcher) -> TrainState:
    """Train to the last step, or until a hook asks to stop; then export."""
    config, ending = job.config, Request.STOP | Request.SUSPEND
    requests = partial(emit.take_requests, partial(parallel.add_up, job.world))  # of any hook, on any rank

    def validate() -> Metrics:
        with span("validation"):
            return evaluate.validate(job, frozen | state.params, emit)

    asked = requests()
    if state.step == 0 and (config.val.at_start or Request.VALIDATE in asked):
        validate()
        asked = (asked | requests()) & ~Request.VALIDATE
    emit.requests |= asked  # what is still unserved waits for the end of the first step

    numbers = range(state.step + 1, job.total_steps + 1)
    feed = map(job.load_step, numbers) if config.deterministic else prefetched(job.load_step, numbers)
    for number in numbers:
        if asked & ending:
            break
        emit.update(step=number, epoch=job.epoch_of(number), is_last=number == job.total_steps)
        added = emit("pre_training_step")
        with span(f"step {number}"):
            began = time.perf_counter()
            with span("data"):
                rows, batches = next(feed)
            loaded = time.perf_counter()
            state, metrics, logprobs = step(state, batches)
        metrics |= {"train/step_seconds": time.perf_counter() - began, "train/data_seconds": loaded - began} | added
        emit.update(state=state)
        metrics |= emit("post_training_step", metrics, rows=[{"file": row.file, "line": row.line} for row in rows])

        if job.is_due(number, config.log.every_steps):
            emit("metrics", metrics)
        if config.log.conversations and (number == 1 or job.is_due(number, config.log.conversations_every_steps)):
            shown = evaluate.conversations(job, number, "train", rows, batches, logprobs)
            emit("conversations", rows=shown[: config.log.conversations])
        if number % job.steps_per_epoch == 0:
            emit("epoch_end", metrics)

        asked = requests()
        save_is_due = job.is_due(number, config.ckpt.every_steps, config.ckpt.every_epochs)
        needs_score = save_is_due and (config.ckpt.metric or "").startswith("val:")
        validation_is_due = job.is_due(number, config.val.every_steps, config.val.every_epochs)
        if validation_is_due or needs_score or asked & (Request.VALIDATE | Request.STOP):
            metrics |= validate()
            asked |= requests()
        if save_is_due or asked & (Request.SAVE | ending):
            with span("saving"):
                began, path = time.perf_counter(), states.save(job, state, metrics)
            emit("checkpoint_saved", metrics, path=path, seconds=time.perf_counter() - began)
            asked |= requests()
        emit.update(metrics=metrics)

    completed = state.step >= job.total_steps
    if state.step and (completed or Request.SUSPEND not in asked):
        emit.update(path=states.write_export(job, state.step))
    emit.update(outcome="completed" if completed else "stopped")
    return state


def built_in_hooks(job: Job, first_step: int) -> list[Hook]:
    config, (rank, ranks, device, *_) = job.config, job.world
    return [
        hooks.stop_on_signals(),
        hooks.stop_by(config.ckpt.deadline_seconds, save_seconds=job.checkpoint_bytes / 200e6),
        hooks.stop_on_non_finite(),
        hooks.save_every(60 * config.ckpt.every_minutes),
        *profile.windows(config.profile, job.out / "profile", rank, ranks, device, first_step),
        profile.speed_monitor(config.profile, ranks, device, job.dtype),
        *(loggers.from_config(config.log, job.out) if rank == 0 else []),
    ]


def first_event(job: Job, state: TrainState, metrics: Metrics) -> Event:
    event = Event("pre_training", state.step, job.epoch_of(state.step), job.world.rank, metrics, state, job.config)
    totals = replace(event, total_steps=job.total_steps, total_epochs=job.epoch_of(job.total_steps))
    return replace(totals, steps_per_epoch=job.steps_per_epoch, resumed_from=state.step)


def train(
    config: Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: Encode | None = None,
    loss: grad.Loss = grad.token_loss,
    optimizer: Optimizer | None = None,
) -> TrainState | None:
    """Run, or resume, the job that `config` describes. docs/hacking.md shows how to pass your own parts.

    Return the final state; None after a dry run, or if the run had already finished.
    """
    launch.configure_process(config)
    hooks = [*hooks, *(launch.load_function(address, "--hooks") for address in config.hooks)]
    optimizer = optimizer or adamw(config.optim)
    with parallel.connect(config.shard, alone=config.dryrun) as world:
        job = plan(config, model, encode, loss, world)
        evaluate.check(job, has_hooks=bool(hooks))
        if config.dryrun:
            runs.dry_run(job)
            return None
        with runs.claim(job) as job, launch.advise_on_memory():
            resume = states.latest(job)
            if not runs.begin(job, resume):
                return None
            state, frozen, metrics = states.load(job, optimizer, resume)
            with running([*built_in_hooks(job, state.step + 1), *hooks], first_event(job, state, metrics)) as emit:
                if resume:
                    emit("checkpoint_loaded", metrics, path=resume)
                state = loop(job, make_step(job, optimizer, frozen), state, frozen, emit)
        runs.summarize(job, state.step)
        return state


def parse(argv: Sequence[str] | None = None) -> Config:
    """The config that a command line describes. One that names no training data gets the demo beneath it."""
    argv = sys.argv[1:] if argv is None else argv
    return settings.parse(Config, argv, fallback=lambda given: {} if given["data"]["train"] else demo())


def main(run: Callable[[Config], object] = train) -> None:
    """Call `run` with the command line's config, and turn a user's mistake into a message and exit status 2."""
    with exit_on_user_error():
        run(parse())


if __name__ == "__main__":
    sys.modules.setdefault("train", sys.modules[__name__])  # a hook file that imports train gets this very module
    main()

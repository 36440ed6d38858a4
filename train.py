"""Fine-tune a language model: nest the configs, compose the step, run the loop.

python train.py [--config FILE.toml] [flags] [-- key.path=value ...]
"""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

if not hasattr(sys.modules.get("profile"), "span"):  # Python's own `profile` may have been imported before ours
    sys.modules.pop("profile", None)

import torch
from torch import Tensor

import evaluate
import grad
import hf
import job as jobs
import launch
import loggers
import pack
import parallel
import prepare
import profile
import runs
import settings
from ckpt import CkptConfig
from data import DataConfig, batch_at, prefetched, steps_per_epoch
from evaluate import Engine, ValConfig
from grad import Batch, Params
from hooks import Dispatcher, Event, Hook, Metrics, Request, running, stop_by, stop_on_signals
from job import Job
from model import LoraConfig, flops
from optim import OptimConfig, Optimizer, adamw, learning_rate
from profile import ProfileConfig, span
from runs import TrainState
from safeio import exit_on_user_error, require, say, warn

MAX_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class Config(launch.RunConfig):
    """Fine-tune a language model. With no --data.train, run a small demo.

    Options come from the defaults, then --config FILE.toml, then the flags, then any key.path=value after a bare --.
    The [custom] table, or -- custom.key=value, is for your own hooks and functions.
    """

    model: hf.ModelConfig = hf.ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    val: ValConfig = ValConfig()
    ckpt: CkptConfig = CkptConfig()
    log: loggers.LogConfig = loggers.LogConfig()
    profile: ProfileConfig = ProfileConfig()


Step = Callable[[TrainState, list[Batch]], tuple[TrainState, Metrics, list[Tensor]]]
BuildModel = Callable[[Config, hf.Source, torch.device], hf.Model]


def decoder(config: Config, source: hf.Source, device: torch.device) -> hf.Model:
    """The model that is trained unless you pass your own."""
    max_logits = 2**28 if device.type == "cuda" else 2**23
    return hf.decoder(source, config.lora, config.seed, max_logits=max_logits, compile=config.compile)


def make_step(config: Config, job: Job, engine: Engine, optimizer: Optimizer, frozen: Params) -> Step:
    count_flops = flops(job.net.arch, config.lora, job.trained, config.remat) if job.net.arch else lambda batch: 0

    def step(state: TrainState, batches: list[Batch]) -> tuple[TrainState, Metrics, list[Tensor]]:
        """One update. It consumes `state`, as JAX does a donated argument: use only the state that it returns."""
        sums, logprobs, grads = grad.value_and_grad(
            job.net.stages,
            frozen | state.params,
            state.params,
            batches,
            engine.loss,
            remat=config.remat,
            transport=engine.transport,
            span=span,
        )
        with span("update"):
            totals = evaluate.add_over_ranks(engine.world, sums)
            count, lr = (
                totals["count"] or 1,
                learning_rate(config.optim, job.total_steps, job.steps_per_epoch, state.step + 1),
            )
            norm = parallel.global_norm(engine.world, grads) / count
            if math.isfinite(norm):
                clipped = min(config.optim.clip / (norm + 1e-6), 1.0) if config.optim.clip else 1.0
                torch._foreach_mul_(list(grads.values()), clipped / count)  # the loss was a sum until here
                grads = {name: parallel.from_rows(engine.world, grads[name], job.net.shapes[name]) for name in grads}
                state = TrainState(state.step, *optimizer.update(grads, state.opt_state, state.params, lr))
        work = evaluate.add_over_ranks(engine.world, pack.measure(batches, count_flops))
        metrics = {f"train/{name}": value for name, value in {"grad_norm": norm, "lr": lr, **work}.items()}
        return state._replace(step=state.step + 1), evaluate.averages(totals, "train/") | metrics, logprobs

    return step


def loop(
    config: Config,
    job: Job,
    engine: Engine,
    state: TrainState,
    step: Step,
    validate: Callable[[TrainState], Metrics],
    save: Callable[[TrainState, Metrics], None],
    emit: Dispatcher,
) -> tuple[TrainState, Request]:
    """Train to the last step, or until a hook asks to stop. Return the state, and all that was asked for at the end."""

    def load(number: int) -> tuple[list[pack.Row], list[Batch]]:
        rows = batch_at(job.sets["train"], config.batch_size, config.seed if config.data.shuffle else None, number)
        return rows, engine.deal(rows)

    def requests() -> Request:
        """What any hook on any rank has asked for since the last call."""
        mine, emit.requests = emit.requests, Request(0)
        votes = parallel.add_up(engine.world, [request in mine for request in Request])
        return Request(sum(request.value for request, vote in zip(Request, votes, strict=True) if vote))

    asked, ending = requests(), Request.STOP | Request.SUSPEND
    if state.step == 0 and (config.val.at_start or Request.VALIDATE in asked):
        validate(state)
        asked |= requests()
    numbers = range(state.step + 1, job.total_steps + 1)
    feed = map(load, numbers) if config.deterministic else prefetched(load, numbers)
    skipped, skipped_rows = emit.now.metrics.get("train/skipped", 0.0), []  # type: ignore[var-annotated]
    for number in numbers:
        if asked & ending:
            break
        emit.update(step=number, epoch=job.epoch_of(number), is_last=number == job.total_steps)
        metrics, began = emit("pre_training_step"), time.perf_counter()
        with span(f"step {number}"):
            with span("data"):
                rows, batches = next(feed)
            metrics["train/data_seconds"] = time.perf_counter() - began
            state, measured, logprobs = step(state, batches)
        metrics = measured | {"train/step_seconds": time.perf_counter() - began} | metrics
        emit.update(state=state)

        if math.isfinite(metrics["train/grad_norm"]):
            skipped_rows = []
        else:
            skipped, skipped_rows = skipped + 1, [*skipped_rows, ", ".join(f"{row.file}:{row.line}" for row in rows)]
            warn(f"step {number} is skipped, because its gradient is not finite; its rows are {skipped_rows[-1]}")
            if len(skipped_rows) == MAX_SKIPPED_IN_A_ROW:
                raise FloatingPointError(
                    f"{len(skipped_rows)} steps in a row had no finite gradient: {'; '.join(skipped_rows)}"
                )
        metrics["train/skipped"] = skipped

        metrics |= emit("post_training_step", metrics)
        if job.is_due(number, config.log.every_steps):
            emit("metrics", metrics)
        if config.log.conversations and (number == 1 or job.is_due(number, config.log.conversations_every_steps)):
            pairs = zip(
                rows[: config.log.conversations],
                evaluate.row_losses(engine.world, rows, batches, logprobs),
                strict=False,
            )
            emit("conversations", rows=[evaluate.conversation(job, number, "train", *pair) for pair in pairs])
        if number % job.steps_per_epoch == 0:
            emit("epoch_end", metrics)

        asked = requests()
        save_is_due = job.is_due(number, config.ckpt.every_steps, config.ckpt.every_epochs)
        ranks_by_validation = save_is_due and (config.ckpt.metric or "").startswith("val:")
        scheduled = job.is_due(number, config.val.every_steps, config.val.every_epochs)
        if scheduled or ranks_by_validation or asked & (Request.VALIDATE | Request.STOP):
            metrics |= validate(state)
            asked |= requests()
        if save_is_due or asked & (Request.SAVE | ending):
            save(state, metrics)
            asked |= requests()
        emit.update(metrics=metrics)
    return state, asked


def plan(
    config: Config, world: parallel.World, build: BuildModel = decoder, encode: prepare.Encode | None = None
) -> tuple[Config, Job]:
    """Resolve what the config left open, and find the model and the data. No weight is loaded."""
    require(config.data.train, "name the data to train on with --data.train")
    out = Path(config.out or f"runs/{runs.name_after(config.data.train[0])}").expanduser()
    micro_tokens = config.micro_tokens or (8192 if world.device.type == "cuda" else 640)
    config = replace(
        config, out=str(out), micro_tokens=micro_tokens, compile=config.compile and not config.deterministic
    )
    source = hf.open_source(config.model, config.seed, download_weights=not config.dryrun)
    net = build(config, source, world.device)
    trained = jobs.choose_trained(net, config.lora.rank > 0, config.model.freeze)
    require(source.folder or len(trained) == len(net.shapes), "a model from scratch has to train all its weights")
    data = replace(
        config.data, max_len=jobs.max_len(config.data.max_len, net), date=config.data.date or runs.first_day(out)
    )
    tokenizer = jobs.open_tokenizer(source, data)
    sets = prepare.load_sets(data, tokenizer, encode, config.seed, config.val.max_rows)
    metric = config.ckpt.metric or ("val:loss" if len(sets) > 1 else None)
    config = replace(config, data=data, ckpt=replace(config.ckpt, metric=metric))
    per_epoch = steps_per_epoch(sets["train"], config.batch_size)
    identity = {"--batch-size": config.batch_size, "--seed": config.seed, "--data.shuffle": data.shuffle}
    identity |= {
        "--lora.rank": config.lora.rank,
        "--lora.targets": sorted(config.lora.targets),
        "--model.freeze": sorted(config.model.freeze),
    }  # type: ignore[dict-item]
    identity = jobs.identify(source, sets, identity | {"--lora.alpha / rank": config.lora.scale})
    return config, Job(
        out, source, tokenizer, net, trained, sets, per_epoch, config.max_steps or config.epochs * per_epoch, identity
    )


def train(
    config: Config,
    hooks: Sequence[Hook] = (),
    *,
    model: BuildModel = decoder,
    encode: prepare.Encode | None = None,
    loss: grad.Loss = grad.token_loss,
    optimizer: Optimizer | None = None,
) -> TrainState | None:
    """Run, or resume, the job that `config` describes. docs/hacking.md shows how to pass your own parts.

    Return the final state; None after a dry run, or if the run had already finished.
    """
    world = parallel.find_world()
    launch.configure_process(config, world.rank)
    hooks = [*hooks, *(launch.load_function(address, "--hooks") for address in config.hooks)]
    reward = launch.load_function(config.val.reward, "--val.reward") if config.val.reward else None
    config, job = plan(config, world, model, encode)
    evaluate.check(job, config.val, config.ckpt.metric, open_ended=bool(hooks) or loss is not grad.token_loss)
    jobs.check_model(job)
    statistics = prepare.statistics(job.sets)
    records = partial(
        runs.write_records,
        statistics=statistics,
        preview=config.data.preview,
        launch=launch.record(world.size, world.device),
    )
    if config.dryrun:
        say(settings.to_toml(config))
        jobs.describe(job, statistics, world.size, config.shard)
        for entry in prepare.preview(job.sets["train"], config.data.preview):
            say(prepare.show(job.tokenizer, entry))
        runs.dry_run(job, world, config.ckpt, partial(records, job, settings.to_toml(config)))
        return None

    with parallel.connect(world, config.shard) as world, runs.claim(job, world) as job:
        config, dtype = replace(config, out=str(job.out)), parallel.compute_dtype(config.dtype, world.device)
        resume, saved = runs.resume_point(job, world)
        if not runs.begin(job, world, config.ckpt, saved):
            return None
        jobs.describe(job, statistics, world.size, config.shard)
        parallel.on_leader(world, partial(records, job, settings.to_toml(config)))
        optimizer = optimizer or adamw(config.optim)
        state, frozen = runs.load(job, world, optimizer, dtype, resume)

        def deal(rows: Sequence[pack.Row]) -> list[Batch]:
            batches = pack.deal(rows, config.micro_tokens or 0, world.rank, world.size, lockstep=config.shard)
            return [pack.to_device(batch, world.device) for batch in batches]

        def validate(state: TrainState) -> Metrics:
            with span("validation"):
                shown = config.log.conversations
                return evaluate.validate(
                    job, config.val, engine, config.batch_size, shown, reward, frozen | state.params, emit
                )

        def save(state: TrainState, metrics: Metrics) -> None:
            with span("saving"):
                began, path = time.perf_counter(), runs.save(job, world, config.ckpt, files, state, metrics)
            emit("checkpoint_saved", metrics, path=path, seconds=time.perf_counter() - began)

        engine, files = (
            Engine(world, parallel.transport(world, dtype), deal, loss),
            jobs.files_to_carry(job, config.data),
        )
        built_in = [
            stop_on_signals(),
            stop_by(config.ckpt.deadline_seconds, save_seconds=job.checkpoint_bytes / 200e6),
            *profile.windows(config.profile, job.out / "profile", world.rank, world.size, world.device, state.step + 1),
            profile.speed_monitor(config.profile, world.size, world.device, dtype),
            *(loggers.from_config(config.log, job.out) if world.rank == 0 else []),
        ]
        totals = job.total_steps, job.epoch_of(job.total_steps), job.steps_per_epoch, state.step
        first = Event(
            "pre_training",
            state.step,
            job.epoch_of(state.step),
            world.rank,
            saved.get("metrics", {}),
            state,
            config,
            *totals,
        )
        with launch.advise_on_memory(), running([*built_in, *hooks], first) as emit:
            if resume:
                emit("checkpoint_loaded", saved["metrics"], path=resume)
            step = make_step(config, job, engine, optimizer, frozen)
            state, asked = loop(config, job, engine, state, step, validate, save, emit)
            completed = state.step >= job.total_steps
            if state.step and (completed or Request.SUSPEND not in asked):
                emit.update(path=runs.write_export(job, world, config.ckpt, state.step))
            emit.update(outcome="completed" if completed else "stopped")
        runs.summarize(job, config.ckpt, state.step)
        return state


def parse(argv: Sequence[str] | None = None) -> Config:
    """The config that a command line describes. One that names no training data gets the demo beneath it."""
    argv = sys.argv[1:] if argv is None else argv
    return settings.parse(Config, argv, fallback=lambda table: {} if table["data"]["train"] else jobs.demo())


def main(run: Callable[[Config], object] = train) -> None:
    """Call `run` with the command line's config, and turn a user's mistake into a message and exit status 2."""
    with exit_on_user_error():
        run(parse())


if __name__ == "__main__":
    sys.modules.setdefault("train", sys.modules[__name__])  # a hook file that imports train gets this very module
    main()

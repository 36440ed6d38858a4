"""The hooks of a training run: the built-in ones, what they are told of a step, and what they and the flags ask for."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import ckpt
import hooks
import parallel
import profile
from puretune import loggers
from hooks import ENDING, NOTHING, Dispatcher, Event, Hook, Metrics, Request
from optim import TrainState
from pack import Row
from puretune.job import Job
from puretune.report import best_values
from puretune.runs import checkpoints
from puretune.runs.saver import Saver
from puretune.scores import comparable_steps


def _loggers(job: Job) -> list[Hook]:
    log, out = job.config.log, job.folder.root
    found = [loggers.jsonl(out), loggers.console()]
    if log.tensorboard:
        summary = partial(best_values, job.folder, job.config.ckpt, job.objective)
        found.append(loggers.tensorboard(out / "tensorboard", summary))
    if log.wandb:
        found.append(loggers.wandb(out, log.wandb))
    return found


def _save_records(job: Job) -> Hook:
    """Ask for a save when a validation beats every checkpoint, so that `best` is the best step that was seen."""
    config, comparable = job.config.ckpt, partial(comparable_steps, identity=job.identity)
    scores = [x for x in ckpt.scores(job.folder.checkpoints, config, comparable).values() if x is not None]

    def hook(event: Event) -> Request | None:
        score = ckpt.score(config, event.metrics)
        if score is None or not event.step or score <= max(scores, default=-math.inf):
            return None
        scores.append(score)
        return Request.SAVE if event.step > event.resumed_from else None

    is_wanted = (config.metric or "").startswith("val:") and config.keep_top_k != 0
    return hooks.on(metrics=hook) if is_wanted else hooks.on()


def _built_in(job: Job, first_step: int) -> list[Hook]:
    config, out, (rank, ranks, device, *_) = job.config, job.folder.root, job.world
    save_seconds = checkpoints.size_in_bytes(job) / 200e6  # a first guess, for a slow disk
    return [
        hooks.stop_on_signals(),
        hooks.stop_by(config.ckpt.deadline_seconds, save_seconds, saves=1 + config.ckpt.background),
        hooks.stop_on_non_finite(),
        hooks.save_every(60 * config.ckpt.every_minutes),
        *profile.windows(config.profile, out / "profile", rank, ranks, device, first_step),
        profile.speed_monitor(config.profile, ranks, device, job.dtype),
        *([_save_records(job), *_loggers(job)] if rank == 0 else []),
    ]


def hooks_running(
    job: Job, own_hooks: Sequence[Hook], state: TrainState, metrics: Metrics
) -> AbstractContextManager[Dispatcher]:
    """Start the built-in hooks and the user's, at the state that the run begins from."""
    schedule = job.schedule
    first = Event(
        "pre_training",
        state.step,
        schedule.epoch_of(state.step),
        job.world.rank,
        metrics,
        state,
        job.config,
        total_steps=schedule.total_steps,
        total_epochs=schedule.epoch_of(schedule.total_steps),
        steps_per_epoch=schedule.steps_per_epoch,
        resumed_from=state.step,
    )
    return hooks.running([*_built_in(job, state.step + 1), *own_hooks], first)


def report_step(
    job: Job,
    emit: Dispatcher,
    saver: Saver,
    state: TrainState,
    metrics: Metrics,
    rows: list[Row],
    table: Callable[[], list[dict[str, Any]]],
) -> None:
    """Tell the saver and the hooks of a finished step. `table` gives its conversations, if those are to be logged."""
    step, schedule, log, shown = state.step, job.schedule, job.config.log, job.config.conversations
    saver.note(state, metrics)  # already now, in case a hook takes long
    places = [{"file": row.file, "line": row.line} for row in rows]
    metrics = metrics | emit("post_training_step", metrics, rows=places)
    emit.now.grads.clear()  # a hook may have kept the event
    saver.note(state, metrics)
    if schedule.is_due(step, log.every_steps):
        emit("metrics", metrics)
    if shown and (step == 1 or schedule.is_due(step, log.conversations_every_steps)):
        emit("conversations", rows=[{"step": step, "split": "train", **row} for row in table()[:shown]])
    if step % schedule.steps_per_epoch == 0:
        emit("epoch_end", metrics)
    saver.finish_if_written()


class Agenda:
    """What is due after the last finished step, by the flags and by the hooks' requests. All ranks ask together."""

    def __init__(self, job: Job, emit: Dispatcher, saver: Saver) -> None:
        self.job, self.emit, self.saver = job, emit, saver
        state, metrics = saver.last_finished()
        is_validated = any(name.startswith("val/") for name in metrics)
        # The state that we start from needs no save, and no validation if its checkpoint has one. A hook that asks
        # for these now gets them after the first step.
        self.done = self.postponed = Request.SAVE | Request.VALIDATE if is_validated else Request.SAVE
        self.step, self.asked = state.step, NOTHING

    def _listen(self) -> None:
        """Take in the hooks' requests, from all ranks."""
        step = self.saver.last_finished()[0].step
        if step != self.step:
            self.step, self.asked, self.done, self.postponed = step, self.asked & self.postponed, NOTHING, NOTHING
        self.asked |= self.emit.take_requests(partial(parallel.add_up, self.job.world))

    def is_due(self, task: Request) -> bool:
        """Is it time to validate, or to save? For one step, each is answered with yes at most once."""
        self._listen()
        is_due = task in self.job.schedule.due(self.step, self.asked) & ~self.done
        if is_due:
            self.done |= task
        return is_due

    def has_ended(self) -> bool:
        """Was this the last step, by the schedule or by a hook's request?"""
        self._listen()
        return self.step >= self.job.schedule.total_steps or bool(self.asked & ENDING)

"""Between two steps: validate and save. This is the one place where the hooks' requests are taken."""

from contextlib import AbstractContextManager
from functools import partial

import ckpt
import evaluate
import feeds
import parallel
import states
from background import Saver
from grad import Params
from hooks import Dispatcher, Request
from job import Job
from profile import span
from safeio.terminal import warn

ENDING = Request.STOP | Request.SUSPEND


def saving_on_error(job: Job, emit: Dispatcher, saver: Saver) -> AbstractContextManager[None]:
    """Around users' rewards and sampling, where the state is only read: an error there costs no finished step."""

    def save_if_new() -> None:
        step = emit.now.state.step
        saver.finish()
        if step and parallel.on_leader(job.world, lambda: step not in ckpt.find(job.out / "checkpoints")):
            emit.update(step=step, epoch=job.epoch_of(step), is_last=step == job.total_steps)
            saver.save(at_once=True)
            warn(f"step {step} is saved, before the run ends with an error")

    return parallel.failing_together(job.world, save_if_new)


def _due(job: Job, step: int) -> Request:
    val, saving = job.config.val, job.config.ckpt
    if step == 0:
        return Request.VALIDATE if val.at_start else Request(0)
    due = Request.VALIDATE if job.is_due(step, val.every_steps, val.every_epochs) else Request(0)
    if due and saving.export == "best":  # only a step that was saved can be exported
        due |= Request.SAVE
    if job.is_due(step, saving.every_steps, saving.every_epochs):
        needs_score = (saving.metric or "").startswith("val:")
        due |= Request.SAVE | Request.VALIDATE if needs_score else Request.SAVE
    return due


def serve(job: Job, params: Params, emit: Dispatcher, feed: feeds.Feed, saver: Saver, done: Request) -> Request:
    """Validate and save, each at most once, as the schedule and any rank's hooks ask. Return what the hooks asked."""
    step, asked = emit.now.step, Request(0)
    while True:
        saver.look()
        asked |= emit.take_requests(partial(parallel.add_up, job.world))
        wanted = asked | _due(job, step)
        if step and Request.STOP in asked:
            wanted |= Request.VALIDATE
        if asked & ENDING:
            wanted |= Request.SAVE

        if Request.VALIDATE in wanted & ~done:
            with span("validation"), saving_on_error(job, emit, saver):
                scores = evaluate.validate(job, params, emit, feed)
            emit.update(metrics=emit.now.metrics | scores)
            if step and scores and Request.SAVE in done:
                saver.finish()
                states.rescore(job.world, job.out / "checkpoints" / f"step_{step}", job.config.ckpt, emit.now.metrics)
            done |= Request.VALIDATE
        elif Request.SAVE in wanted & ~done:
            saver.save(at_once=bool(asked & ENDING) or step == job.total_steps)
            done |= Request.SAVE
        else:
            return asked

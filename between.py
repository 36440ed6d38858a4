"""For a loop of your own: what train.py's does between two steps, for the step and state that `emit.now` holds."""

from contextlib import AbstractContextManager
from functools import partial

import feeds
import parallel
from _internal.plan.values import ENDING as ENDING
from _internal.plan.values import NOTHING
from _internal.validation.sets import validate
from background import Saver
from grad import Params
from hooks import Dispatcher, Request
from job import Job
from profile import span


def saving_on_error(job: Job, emit: Dispatcher, saver: Saver) -> AbstractContextManager[None]:
    """Around code that only reads the state: an error there costs no finished step."""
    return saver.saving_on_error()


def serve(job: Job, params: Params, emit: Dispatcher, feed: feeds.Feed, saver: Saver, done: Request) -> Request:
    """Serve the schedule and the hooks' requests: validate and save, unless that is `done`. Return what they asked."""
    step, asked = emit.now.step, NOTHING
    while True:
        saver.look()
        asked |= emit.take_requests(partial(parallel.add_up, job.world))
        due = job.schedule.due(step, asked) & ~done
        if Request.VALIDATE in due:
            with span("validation"), saver.saving_on_error():
                scores = validate(job, params, step, emit, feed).metrics
            saver.add_scores(scores, is_saved=Request.SAVE in done)
            done |= Request.VALIDATE
        elif Request.SAVE in due:
            saver.save(at_once=bool(asked & ENDING) or step == job.total_steps)
            done |= Request.SAVE
        else:
            return asked

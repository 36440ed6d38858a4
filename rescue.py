"""For a loop of your own: save the last finished step when SIGTERM comes during a long one."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from _internal.saving.sigterm import saving_on_sigterm
from hooks import Event
from job import Job


def on_sigterm(job: Job, now: Callable[[], Event]) -> AbstractContextManager[Callable[[], None]]:
    """`now` gives the last finished state and its metrics. Yields what must be called before that state is changed."""
    return saving_on_sigterm(job.archive, lambda: ((event := now()).state, event.metrics))

"""For a loop of your own: train.py's saver, which here saves the state and the metrics that `emit.now` holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from _internal.saving import saver as saving
from hooks import Dispatcher, Metrics
from job import Job
from states import TrainState


class Saver(saving.Saver):
    """`save(at_once)` saves, in the background unless `at_once`. `finish()` waits for that, and tells the hooks."""

    def __init__(self, job: Job, emit: Dispatcher) -> None:
        super().__init__(job.archive, emit, emit.now.state, emit.now.metrics)
        self.job = job

    def last_finished(self) -> tuple[TrainState, Metrics]:
        return self.emit.now.state, self.emit.now.metrics

    def look(self) -> None:
        """Tell the hooks of a save that has ended, without waiting for one that has not."""
        self.finish_if_written()


@contextmanager
def saver(job: Job, emit: Dispatcher) -> Iterator[Saver]:
    """Whatever ends the block, a save that is under way is finished first. Only a second Ctrl-C leaves it behind."""
    with Saver(job, emit) as opened:
        yield opened

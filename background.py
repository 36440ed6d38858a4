"""Save while training goes on: copy the state to the host, and let a thread write and commit the copy.

The thread does just what a save in the foreground does, over a process group of its own. Hooks hear of a checkpoint
on the main thread, once it stands, and at the same step on all ranks.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

import capacity
import parallel
import states
from hooks import Dispatcher, Metrics
from job import Job
from profile import span
from safeio.terminal import warn
from states import TrainState

# A small checkpoint is waited for, unless the disk is slow, so that its event comes at its own step.
_SMALL_BYTES = 2**25
_PATIENCE_SECONDS = 2.0

_Parts = dict[str, tuple[Tensor, int]]


class _Pending(NamedTuple):
    step: int
    state: TrainState | None  # the copy, on a rank that has all of it
    metrics: Metrics
    written: Future[dict[str, Any]]  # the event's path and seconds


def _as_saved(state: TrainState, copies: _Parts) -> TrainState:
    """The state, from a copy of all of it."""
    params = {name: copies[f"params/{name}"][0] for name in state.params}
    return TrainState(state.step, params, {name: copies[f"opt_state/{name}"][0] for name in state.opt_state})


class Saver:
    """At most one save is under way. All ranks call each method together."""

    def __init__(self, job: Job, emit: Dispatcher) -> None:
        self.job, self.emit = job, emit
        self.side_world = parallel.side_channel(job.world)
        self.pending: _Pending | None = None

    def save(self, at_once: bool) -> None:
        """Save the last finished step. `at_once`: no step will follow, so a copy would gain nothing."""
        self.finish()
        job, state, metrics = self.job, self.emit.now.state, self.emit.now.metrics
        began, parts = time.perf_counter(), states.own_parts(job.world, state)
        has_room = sum(part.nbytes for part, _ in parts.values()) < capacity.free_host_bytes() / 2
        if at_once or not job.config.ckpt.background or not parallel.all_agree(job.world, has_room):
            with span("saving"):
                path = states.save(job, state, metrics)
            self.emit("checkpoint_saved", metrics, path=path, seconds=time.perf_counter() - began)
            return

        with span("saving"):
            copies = {name: (part.detach().to("cpu", copy=True), first) for name, (part, first) in parts.items()}
            is_whole = job.world.rank == 0 and job.world.mesh is None
            self.pending = _Pending(state.step, _as_saved(state, copies) if is_whole else None, metrics, Future())
            threading.Thread(target=self._write, args=[self.pending, copies, began], daemon=True).start()
            if job.checkpoint_bytes < _SMALL_BYTES:
                wait([self.pending.written], _PATIENCE_SECONDS)

    def _write(self, pending: _Pending, copies: _Parts, began: float) -> None:
        job = self.job._replace(world=self.side_world)
        try:
            with parallel.failing_together(job.world, lambda: None):
                path = states._save_parts(job, pending.step, copies, pending.metrics)
            pending.written.set_result({"path": path, "seconds": time.perf_counter() - began})
        except BaseException as error:
            pending.written.set_exception(error)

    def look(self) -> None:
        """Tell the hooks of a save that has ended, without waiting for one that has not."""
        if self.pending and parallel.all_agree(self.job.world, self.pending.written.done()):
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way, if any. Raise its error, or tell the hooks."""
        pending, self.pending = self.pending, None
        if pending:
            now = self.emit.now
            state = now.state if now.state.step == pending.step else pending.state or now.state
            then = {"state": state, "step": pending.step, "epoch": self.job.epoch_of(pending.step), "is_last": False}
            self.emit("checkpoint_saved", pending.metrics, **then, **pending.written.result())


@contextmanager
def saver(job: Job, emit: Dispatcher) -> Iterator[Saver]:
    """Whatever ends the block, a save that is under way is finished first. Only a second Ctrl-C leaves it behind."""
    saving = Saver(job, emit)
    try:
        yield saving
    except (Exception, SystemExit):
        try:
            saving.finish()
        except Exception as error:
            warn(f"the save that was under way has failed too: {error}", every_rank=True)
        raise
    saving.finish()

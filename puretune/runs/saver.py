"""The loop's saver. It is told of each finished step, and saves that one when asked to, before an error, or on SIGTERM.

A save in the background copies the state to the host. A thread then does just what a save in the foreground does, over
a process group of its own. Once a checkpoint is whole, the hooks hear of it on the main thread, on all ranks at once.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import ckpt
import parallel
from ckpt import Parts
from grad import Params
from hooks import Dispatcher, Metrics, dropping_on_signal
from optim import TrainState
from profile import span
from puretune.job import Job
from puretune.memory import free_host_bytes
from puretune.runs import checkpoints
from puretune.runs.sigterm import saving_on_sigterm
from safeio import say, warn

# A small checkpoint is waited for, unless the disk is slow, so that its event comes at its own step.
_SMALL_BYTES = 2**25
_PATIENCE_SECONDS = 2.0


class _Pending(NamedTuple):
    step: int
    state: TrainState | None  # the copy, on a rank that has all of it
    metrics: Metrics
    written: Future[dict[str, Any]]  # the event's path and seconds


def _as_saved(state: TrainState, copies: Parts) -> TrainState:
    """The state, from a copy of all of it."""
    params = {name: copies[f"params/{name}"][0] for name in state.params}
    return state._replace(params=params, opt_state={name: copies[f"opt_state/{name}"][0] for name in state.opt_state})


def _write(job: Job, pending: _Pending, copies: Parts, began: float) -> None:
    try:
        with parallel.failing_together(job.world, lambda: None):
            path = checkpoints.save(job, pending.step, copies, pending.metrics)
        pending.written.set_result({"path": path, "seconds": time.perf_counter() - began})
    except BaseException as error:
        pending.written.set_exception(error)


class Saver:
    """At most one save is under way, and it is finished when the block ends. All ranks call each method together."""

    def __init__(self, job: Job, emit: Dispatcher, state: TrainState, metrics: Metrics) -> None:
        self.job, self.world, self.emit = job, job.world, emit
        self.for_threads = job._replace(world=parallel.side_channel(job.world))
        self._finished = state, metrics
        self.saved_step = state.step  # the state that a run starts from needs no save
        self.pending: _Pending | None = None
        self._sigterm = ExitStack()

    def last_finished(self) -> tuple[TrainState, Metrics]:
        return self._finished

    def note(self, state: TrainState, metrics: Metrics) -> None:
        """Make this the last finished step, which is also the one that events carry."""
        self._finished = state, metrics
        self.emit.update(state=state, metrics=metrics)

    def before_update(self, grads: Params) -> None:
        """The optimizer is about to write into the last finished state. The hooks will be shown its gradients."""
        self._release_state()
        self.emit.update(grads=grads)

    def save(self, at_once: bool) -> None:
        """Save the last finished step. If no step will follow, do that `at_once`, since a copy would gain nothing."""
        self.finish()
        world, (state, metrics) = self.world, self.last_finished()
        self.saved_step = state.step
        began, parts = time.perf_counter(), ckpt.own_parts(world, state)
        has_room = sum(part.nbytes for part, _ in parts.values()) < free_host_bytes() / 2
        if at_once or not self.job.config.ckpt.background or not parallel.all_agree(world, has_room):
            with span("saving"):
                path = checkpoints.save(self.job, state.step, parts, metrics)
            self.emit("checkpoint_saved", metrics, path=path, seconds=time.perf_counter() - began)
            return

        with span("saving"):
            copies = {name: (part.detach().to("cpu", copy=True), first) for name, (part, first) in parts.items()}
            is_whole = world.rank == 0 and world.mesh is None
            self.pending = _Pending(state.step, _as_saved(state, copies) if is_whole else None, metrics, Future())
            threading.Thread(target=_write, args=[self.for_threads, self.pending, copies, began], daemon=True).start()
            if checkpoints.size_in_bytes(self.job) < _SMALL_BYTES:
                wait([self.pending.written], _PATIENCE_SECONDS)
        self.finish_if_written()

    def finish_if_written(self) -> None:
        """Tell the hooks of a save that has ended, without waiting for one that has not."""
        if self.pending and parallel.all_agree(self.world, self.pending.written.done()):
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way, if any. Raise its error, or tell the hooks."""
        pending, self.pending = self.pending, None
        if pending:
            newest = self.last_finished()[0]
            state = newest if newest.step == pending.step else pending.state or newest
            then = self.job.schedule.place(pending.step) | pending.written.result()
            self.emit("checkpoint_saved", pending.metrics, state=state, **then)

    def add_scores(self, scores: Metrics) -> None:
        """Add a validation's scores to the last finished step, and to its checkpoint if that is saved already."""
        state, metrics = self.last_finished()
        self.note(state, metrics | scores)
        if state.step and scores and self.saved_step == state.step:
            self.finish()
            checkpoints.rescore(self.job, state.step, metrics | scores)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """For code that only reads the state, such as a reward. If that raises, the last finished step is saved."""

        def save_if_new() -> None:
            step, root = self.last_finished()[0].step, self.job.folder.checkpoints
            self.finish()
            self.emit.update(**self.job.schedule.place(step))
            if step and parallel.on_leader(self.world, lambda: step not in ckpt.find(root)):
                self.save(at_once=True)
                say(f"Step {step} is saved, and the work that was under way is dropped.")

        with parallel.failing_together(self.world, save_if_new), dropping_on_signal():
            yield

    def __enter__(self) -> Self:
        self._release_state = self._sigterm.enter_context(saving_on_sigterm(self.job, self.last_finished))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Only a second Ctrl-C leaves without waiting for the save that is under way."""
        with self._sigterm:
            if error is None:
                self.finish()
            elif isinstance(error, Exception | SystemExit):
                try:
                    self.finish()
                except Exception as second:
                    warn(f"the save that was under way has failed too: {second}", every_rank=True)

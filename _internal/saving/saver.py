"""The loop's saver. It is told of each finished step, and saves that one when asked to, or before an error.

A save in the background copies the state to the host. A thread then does just what a save in the foreground does, over
a process group of its own. Hooks hear of a checkpoint on the main thread, once it stands, at one step on all ranks.
"""

import threading
import time
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import ckpt
import parallel
from _internal.memory import free_host_bytes
from _internal.plan.values import Archive
from _internal.saving import writing
from _internal.saving.writing import Parts, State
from hooks import Dispatcher, Metrics
from profile import span
from safeio.terminal import warn

# A small checkpoint is waited for, unless the disk is slow, so that its event comes at its own step.
_SMALL_BYTES = 2**25
_PATIENCE_SECONDS = 2.0


class _Pending(NamedTuple):
    step: int
    state: State | None  # the copy, on a rank that has all of it
    metrics: Metrics
    written: Future[dict[str, Any]]  # the event's path and seconds


def _as_saved(state: State, copies: Parts) -> State:
    """The state, from a copy of all of it."""
    params = {name: copies[f"params/{name}"][0] for name in state.params}
    return state._replace(params=params, opt_state={name: copies[f"opt_state/{name}"][0] for name in state.opt_state})


def _write(archive: Archive, pending: _Pending, copies: Parts, began: float) -> None:
    try:
        with parallel.failing_together(archive.world, lambda: None):
            path = writing.write_checkpoint(archive, pending.step, copies, pending.metrics)
        pending.written.set_result({"path": path, "seconds": time.perf_counter() - began})
    except BaseException as error:
        pending.written.set_exception(error)


class Saver:
    """At most one save is under way, and it is finished when the block ends. All ranks call each method together."""

    def __init__(self, archive: Archive, emit: Dispatcher, state: State, metrics: Metrics) -> None:
        self.archive, self.world, self.emit = archive, archive.world, emit
        self.for_threads = archive._replace(world=parallel.side_channel(archive.world))
        self._finished = state, metrics
        self.pending: _Pending | None = None

    def last_finished(self) -> tuple[State, Metrics]:
        return self._finished

    def note(self, state: State, metrics: Metrics) -> None:
        """This is now the last finished step, here and in the hooks' events."""
        self._finished = state, metrics
        self.emit.update(state=state, metrics=metrics)

    def save(self, at_once: bool) -> None:
        """`at_once`: no step will follow, so a copy would gain nothing."""
        self.finish()
        world, (state, metrics) = self.world, self.last_finished()
        began, parts = time.perf_counter(), writing.own_parts(world, state)
        has_room = sum(part.nbytes for part, _ in parts.values()) < free_host_bytes() / 2
        if at_once or not self.archive.config.background or not parallel.all_agree(world, has_room):
            with span("saving"):
                path = writing.write_checkpoint(self.archive, state.step, parts, metrics)
            self.emit("checkpoint_saved", metrics, path=path, seconds=time.perf_counter() - began)
            return

        with span("saving"):
            copies = {name: (part.detach().to("cpu", copy=True), first) for name, (part, first) in parts.items()}
            is_whole = world.rank == 0 and world.mesh is None
            self.pending = _Pending(state.step, _as_saved(state, copies) if is_whole else None, metrics, Future())
            threading.Thread(target=_write, args=[self.for_threads, self.pending, copies, began], daemon=True).start()
            if self.archive.manifest.checkpoint_bytes < _SMALL_BYTES:
                wait([self.pending.written], _PATIENCE_SECONDS)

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
            then = self.archive.schedule.place(pending.step) | pending.written.result()
            self.emit("checkpoint_saved", pending.metrics, state=state, **then)

    def add_scores(self, scores: Metrics, is_saved: bool) -> None:
        """Of a validation of the last finished step. If that step is saved already, its checkpoint gets them too."""
        state, metrics = self.last_finished()
        self.note(state, metrics | scores)
        if state.step and scores and is_saved:
            self.finish()
            writing.rescore(
                self.world, self.archive.folder.checkpoint(state.step), self.archive.config, metrics | scores
            )

    def saving_on_error(self) -> AbstractContextManager[None]:
        """Around users' rewards and sampling, where the state is only read: an error there costs no finished step."""

        def save_if_new() -> None:
            step, root = self.last_finished()[0].step, self.archive.folder.checkpoints
            self.finish()
            if step and parallel.on_leader(self.world, lambda: step not in ckpt.find(root)):
                self.emit.update(**self.archive.schedule.place(step))
                self.save(at_once=True)
                warn(f"step {step} is saved, before the run ends with an error")

        return parallel.failing_together(self.world, save_if_new)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Only a second Ctrl-C leaves a save behind."""
        if error is None:
            self.finish()
        elif isinstance(error, Exception | SystemExit):
            try:
                self.finish()
            except Exception as second:
                warn(f"the save that was under way has failed too: {second}", every_rank=True)

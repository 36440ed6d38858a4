"""Save the last finished step when SIGTERM comes during a long one.

torchrun, SLURM and Kubernetes all kill a process about 30 s after they have asked it to end. If the loop has not begun
to save within a few seconds, a thread does. It uses no collective, since the other ranks may be stuck in one: each
rank writes its part, and rank 0 commits the checkpoint once it sees them all.
"""

import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

import ckpt
import states
from hooks import Event
from job import Job
from safeio.atomic import aside, publish, write_json
from safeio.terminal import warn

_GRACE_SECONDS = 3.0
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a signal to a child is not one to the run


def _write_part(job: Job, state: states.TrainState, draft: Path) -> None:
    note, parts = draft / f"rank-{job.world.rank}.json", states.own_parts(job.world, state)
    if parts and not note.exists() and not states.not_finite(parts):
        draft.mkdir(parents=True, exist_ok=True)
        write_json(note, ckpt.write(draft, job.world.rank, parts))


def _commit(job: Job, event: Event, draft: Path, path: Path) -> None:
    notes = list(draft.glob("rank-*.json"))
    if len(notes) < (job.world.size if job.world.mesh else 1):
        return
    checksums = {name: checksum for note in notes for name, checksum in json.loads(note.read_text()).items()}
    if not all((draft / name).exists() for name in checksums):
        return
    states.complete(job, event.state.step, event.metrics, draft, checksums)
    for note in notes:
        note.unlink()
    publish(draft, path)
    warn(f"this step is taking long, so {path} was saved in the meantime")


class _Watcher:
    def __init__(self, job: Job, now: Callable[[], Event]) -> None:
        self.job, self.now = job, now
        self.lock = threading.Lock()  # held while the state is read
        self.consumed_step = -1  # the state of this step is being written into
        self.ended = threading.Event()

    def before_update(self) -> None:
        with self.lock:
            self.consumed_step = self.now().state.step

    def try_to_save(self) -> None:
        with self.lock:
            event = self.now()
            path = self.job.out / "checkpoints" / f"step_{event.state.step}"
            # A draft may be an earlier step's, written in the background. That save ends by clearing all drafts away.
            if event.state.step in (0, self.consumed_step) or path.exists() or any(path.parent.glob(".step_*.partial")):
                return
            draft = aside(path.with_name(f"rescued_{path.name}"))
            _write_part(self.job, event.state, draft)
            if self.job.world.rank == 0:
                _commit(self.job, event, draft, path)

    def run(self, signals: int) -> None:
        while os.read(signals, 1)[0] != signal.SIGTERM:
            continue
        pause = _GRACE_SECONDS
        while not self.ended.wait(pause):
            with suppress(OSError, SafetensorError):  # as when the loop's own save has cleared the draft away
                self.try_to_save()
            pause = 0.5


@contextmanager
def on_sigterm(job: Job, now: Callable[[], Event]) -> Iterator[Callable[[], None]]:
    """`now` gives the last finished state and its metrics. Yields what must be called before that state is changed."""
    watcher = _Watcher(job, now)
    if threading.current_thread() is not threading.main_thread():  # no signal comes here
        yield watcher.before_update
        return
    # Python runs a handler only between the main thread's operations, but it writes to this pipe at once.
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing)
    thread = threading.Thread(target=watcher.run, args=[reading], daemon=True)
    thread.start()
    try:
        yield watcher.before_update
    finally:
        signal.set_wakeup_fd(previous)
        watcher.ended.set()
        with suppress(OSError):
            os.write(writing, bytes([signal.SIGTERM]))  # closing would not wake it, if a forked child has the pipe too
        thread.join()
        os.close(writing)
        os.close(reading)

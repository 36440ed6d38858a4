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
from hooks import Metrics
from optim import TrainState
from parallel import World
from puretune.job import Job
from puretune.runs import checkpoints
from safeio import aside, publish, warn, write_json

Finished = Callable[[], tuple[TrainState, Metrics]]  # gives the last finished step
_GRACE_SECONDS = 3.0
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a signal to a child is not one to the run


def _write_part(world: World, state: TrainState, draft: Path) -> None:
    note, parts = draft / f"rank-{world.rank}.json", ckpt.own_parts(world, state)
    if parts and not note.exists() and not ckpt.not_finite(parts):
        draft.mkdir(parents=True, exist_ok=True)
        write_json(note, ckpt.write(draft, world.rank, parts))


def _commit(job: Job, step: int, metrics: Metrics, draft: Path) -> None:
    notes, path = list(draft.glob("rank-*.json")), job.folder.checkpoint(step)
    if len(notes) < job.world.shards:
        return
    checksums = {name: checksum for note in notes for name, checksum in json.loads(note.read_text()).items()}
    if not all((draft / name).exists() for name in checksums):
        return
    ckpt.complete(draft, checksums, checkpoints.info_at(job, step, metrics), checkpoints.model_files(job))
    for note in notes:
        note.unlink()
    publish(draft, path)
    warn(f"this step is taking long, so {path} was saved in the meantime")


def _try_to_save(job: Job, state: TrainState, metrics: Metrics) -> None:
    path = job.folder.checkpoint(state.step)
    # A draft may be an earlier step's, written in the background. That save ends by clearing all drafts away.
    if path.exists() or any(path.parent.glob(".step_*.partial")):
        return
    draft = aside(path.with_name(f"rescued_{path.name}"))
    _write_part(job.world, state, draft)
    if job.world.rank == 0:
        _commit(job, state.step, metrics, draft)


@contextmanager
def saving_on_sigterm(job: Job, finished: Finished) -> Iterator[Callable[[], None]]:
    """Yield a function to call before the finished state is written into. That waits if the thread is saving it."""
    reading, ended = threading.Lock(), threading.Event()
    consumed_step = 0  # the state of this step is being written into; and step 0 needs no save

    def release_state() -> None:
        nonlocal consumed_step
        with reading:
            consumed_step = finished()[0].step

    def watch() -> None:
        # torchrun passes these on, and then kills as it does after SIGTERM.
        passed_on = (signal.SIGINT, signal.SIGHUP) if "TORCHELASTIC_RUN_ID" in os.environ else ()
        while os.read(from_signals, 1)[0] not in (signal.SIGTERM, *passed_on):
            continue
        pause = _GRACE_SECONDS
        while not ended.wait(pause):
            with reading, suppress(OSError, SafetensorError):  # as when the loop's own save has cleared the draft away
                state, metrics = finished()
                if state.step != consumed_step:
                    _try_to_save(job, state, metrics)
            pause = 0.5

    if threading.current_thread() is not threading.main_thread():  # no signal comes here
        yield release_state
        return
    # Python runs a handler only between the main thread's operations, but it writes to this pipe at once.
    from_signals, to_thread = os.pipe()
    os.set_blocking(to_thread, False)
    previous = signal.set_wakeup_fd(to_thread)
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield release_state
    finally:
        signal.set_wakeup_fd(previous)
        ended.set()
        with suppress(OSError):
            os.write(to_thread, bytes([signal.SIGTERM]))  # closing would not wake it, if a fork has the pipe too
        thread.join()
        os.close(to_thread)
        os.close(from_signals)

"""Events, how they reach the hooks, and the built-in hooks. A hook watches, and may ask to validate, save or stop."""

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safeio import Interrupted, NotFiniteError, require, warn

EVENTS = (
    "pre_training",
    "checkpoint_loaded",
    "pre_training_step",
    "post_training_step",
    "metrics",
    "epoch_end",
    "pre_validation",
    "pre_validation_step",
    "post_validation_step",
    "post_validation",
    "conversations",
    "checkpoint_saved",
    "post_training",
)
# What a step logs under train/, whatever its objective and hooks add.
STEP_METRICS = (
    "loss",
    "grad_norm",
    "lr",
    "skipped",
    "tokens",
    "computed_tokens",
    "trained_tokens",
    "flops",
    "step_seconds",
    "data_seconds",
    "feed_seconds",
    "data_wait_share",
    "peak_memory_gb",
    "tflops_per_device",
    "mfu",
    "tokens_per_second",
    "computed_tokens_per_second",
    "trained_tokens_per_second",
)
Metrics = dict[str, float]
_FIRST_PARENT = os.getppid()


class Request(enum.Flag):
    """What a hook may ask for; join several with |. All ranks obey when the step ends."""

    VALIDATE = enum.auto()
    SAVE = enum.auto()
    STOP = enum.auto()  # make this the last step: validate, save and export
    SUSPEND = enum.auto()  # save and leave without delay, to be resumed


NOTHING = Request(0)
ENDING = Request.STOP | Request.SUSPEND


@dataclass(frozen=True)
class Event:
    name: str
    step: int  # from 1; before the first step, the step resumed from, or 0
    epoch: int
    rank: int = 0
    metrics: Metrics = field(default_factory=dict)
    state: Any = field(default=None, repr=False)  # the next step writes into it, so copy what you want to keep
    config: Any = field(default=None, repr=False)
    total_steps: int = 0
    total_epochs: int = 0
    steps_per_epoch: int = 0
    resumed_from: int = 0
    is_last: bool = False
    batch_index: int | None = None  # validation: from 1
    batch_count: int | None = None
    path: Path | None = None  # the checkpoint loaded or saved; in post_training, the export
    seconds: float | None = None  # how long the save took
    rows: Sequence[dict[str, Any]] = ()  # conversations; in post_training_step, each row's file and line
    outcome: str | None = None  # post_training: completed, stopped or failed
    error: BaseException | None = None
    grads: dict[str, Any] = field(default_factory=dict, repr=False)  # only during post_training_step, as applied


Hook = Callable[[Event], Request | Mapping[str, float] | None]


def on(**handlers: Hook) -> Hook:
    """A hook from one function for each event: `on(epoch_end=f, post_training=g)`."""
    unknown = sorted(handlers.keys() - set(EVENTS))
    require(not unknown, f"there is no event {', '.join(unknown)}; the events are {', '.join(EVENTS)}")
    return lambda event: handlers[event.name](event) if event.name in handlers else None


def from_logger(logger: Callable[[Metrics, int], object]) -> Hook:
    """A hook that calls `logger(metrics, step)`, on rank 0, whenever metrics are logged."""

    def hook(event: Event) -> None:
        if event.name == "metrics" and event.rank == 0:
            logger(event.metrics, event.step)

    return hook


def forgiving(hook: Hook, name: str) -> Hook:
    """Wrap the hook of a logging service, so that its errors give one warning, and do not end the run."""
    warned = False

    def guarded(event: Event) -> Any:
        nonlocal warned
        try:
            return hook(event)
        except Exception as error:
            if not warned:
                warn(f"{name} failed at {event.name}, and training goes on: {error!r}")
            warned = True

    return guarded


@dataclass
class Dispatcher:
    """Sends events to the hooks, and keeps their requests until the loop takes them."""

    hooks: Sequence[Hook]
    now: Event  # what every event carries
    started: int = 0  # how many of the hooks have had an event
    requests: Request = NOTHING

    def update(self, **fields: Any) -> None:
        self.now = replace(self.now, **fields)

    def take_requests(self, add_over_ranks: Callable[[list[float]], list[float]]) -> Request:
        mine, self.requests = self.requests, NOTHING
        votes = add_over_ranks([request in mine for request in Request])
        return Request(sum(request.value for request, vote in zip(Request, votes, strict=True) if vote))

    def __call__(self, name: str, metrics: Metrics | None = None, **fields: Any) -> Metrics:
        """Emit an event. Return the metrics that hooks added, each under train/ or val/; later hooks see them."""
        added: Metrics = {}
        for i, hook in enumerate(self.hooks):
            self.started = max(self.started, i + 1)
            try:
                answer = hook(replace(self.now, name=name, metrics=(metrics or {}) | added, **fields))
            except Exception as error:
                if not is_signalled() or _signals.may_drop:
                    raise
                warn(f"a hook failed at {name} after the signal, and the run still saves: {error!r}", every_rank=True)
                continue
            if isinstance(answer, Request):
                self.requests |= answer
            elif isinstance(answer, Mapping):
                prefix = "val/" if "validation" in name else "train/"
                added |= {k if k.startswith(("train/", "val/")) else prefix + k: float(v) for k, v in answer.items()}
            elif answer is not None:
                raise TypeError(f"{hook} answered {name} with {answer!r}; expected None, a dict or a Request")
        return added


@contextmanager
def running(hooks: Sequence[Hook], first: Event) -> Iterator[Dispatcher]:
    """Emit pre_training, and at the end post_training, in reverse order. An error is raised only after that."""
    emit, failure = Dispatcher(hooks, first), None
    try:
        emit("pre_training")
        yield emit
    except BaseException as error:
        failure = error
    for hook in reversed(hooks[: emit.started]):
        if failure:
            emit.update(outcome="failed", error=failure)
        try:
            hook(replace(emit.now, name="post_training"))
        except BaseException as error:
            if failure:
                warn(f"a hook also failed at post_training: {error!r}", every_rank=True)
            failure = failure or error
    if failure:
        raise failure


def stop_on_non_finite(limit: int = 3) -> Hook:
    """The step never applies a gradient that is not finite. Count such steps, and fail after several in a row."""
    skipped, streak = 0.0, list[str]()

    def hook(event: Event) -> Metrics | None:
        nonlocal skipped
        if event.name == "checkpoint_loaded":
            skipped = event.metrics.get("train/skipped", 0.0)
        if event.name != "post_training_step":
            return None
        if math.isfinite(event.metrics["train/grad_norm"]):
            streak.clear()
        else:
            skipped += 1
            streak.append(", ".join(f"{row['file']}:{row['line']}" for row in event.rows))
            warn(f"step {event.step} is skipped, because its gradient is not finite; its rows are {streak[-1]}")
        if len(streak) == limit:
            raise NotFiniteError(f"{limit} steps in a row had no finite gradient; their rows: {'; '.join(streak)}")
        return {"skipped": skipped}

    return hook


@dataclass
class _Signals:
    received: list[int] = field(default_factory=list)  # those that have asked this process's run to stop
    may_drop: bool = False  # within `dropping_on_signal`
    at_once: bool = False  # and also within `interruptible`


_signals = _Signals()


class _Signalled(KeyboardInterrupt):
    """Users' code and asyncio let a KeyboardInterrupt through, and clean up after it."""


def is_signalled() -> bool:
    return bool(_signals.received)


@contextmanager
def dropping_on_signal() -> Iterator[None]:
    """An error after a signal becomes `Interrupted`, since the signal may have killed a program that the block runs."""
    _signals.may_drop = True
    try:
        yield
    except (Exception, _Signalled) as error:
        if is_signalled():
            raise Interrupted from error
        raise
    finally:
        _signals.may_drop = False


@contextmanager
def interruptible() -> Iterator[None]:
    """Within `dropping_on_signal`, a signal ends this block at once, and after one it does not begin."""
    try:
        _signals.at_once = _signals.may_drop
        if _signals.at_once and is_signalled():
            raise _Signalled
        yield
    finally:
        _signals.at_once = False
    if _signals.may_drop and is_signalled():  # the user's code has swallowed it
        raise _Signalled


def stop_on_signals() -> Hook:
    """SIGTERM, SIGUSR1, SIGHUP, Ctrl-C and the death of torchrun suspend the run. A second Ctrl-C leaves at once."""
    received = _signals.received
    previous: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        with suppress(OSError):  # print() is not safe in a handler
            os.write(2, f"\n{signal.Signals(number).name}: saving, then stopping\n".encode())
        if _signals.at_once and len(received) == 1:
            raise _Signalled

    def restore() -> None:
        while previous:
            signal.signal(*previous.popitem())
        received.clear()

    def hook(event: Event) -> Request | None:
        if event.name == "pre_training" and threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
                numbers.append(signal.SIGHUP)
            previous.update({number: signal.signal(number, handle) for number in numbers})
            os.register_at_fork(after_in_child=restore)  # a reward may fork, and then terminate its child
        is_orphan = "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _FIRST_PARENT
        if is_orphan and not received:
            received.append(signal.SIGTERM)
            warn("torchrun has gone: saving, then stopping")
        if event.name == "post_training":
            restore()
        return Request.SUSPEND if received else None

    return hook


def _process_age() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def stop_by(deadline: float, save_seconds: float, age: Callable[[], float] = _process_age, saves: int = 1) -> Hook:
    """Suspend the run once the time left would not cover one more step, a validation and `saves` saves.

    A save may be under way in the background, and then `saves` is 2. `save_seconds` is a guess, until one is timed.
    """
    began, longest = {}, {"training_step": 0.0, "validation": 0.0, "save": saves * save_seconds}

    def hook(event: Event) -> Request | None:
        nonlocal deadline
        when, _, what = event.name.partition("_")
        if event.name == "checkpoint_saved":
            longest["save"] = saves * (event.seconds or 0.0)
        elif what in longest and when == "pre":
            began[what] = age()
        elif what in longest:
            longest[what] = max(longest[what], age() - began[what])
        if event.name in ("post_training_step", "post_validation", "checkpoint_saved") and not event.is_last:
            if age() + 1.5 * sum(longest.values()) + 1 <= deadline:
                return None
            warn("--ckpt.must-save-by is near: saving, then stopping")
            deadline = math.inf  # asked once
            return Request.SUSPEND
        return None

    return hook


def save_every(seconds: float) -> Hook:
    """Save by the clock too, so that a crash costs little even in a long epoch."""
    last = time.monotonic()

    def hook(event: Event) -> Request | None:
        nonlocal last
        is_due = event.name == "post_training_step" and 0 < seconds < time.monotonic() - last
        if is_due or event.name == "checkpoint_saved":  # a save in the background must not be asked for again
            last = time.monotonic()
        return Request.SAVE if is_due else None

    return hook

"""Calling the user's rewards, tools and environments: concurrently, with timeouts and retries, and losing no error.

A plain function runs in the main thread unless there are several workers, because `signal.alarm`, which some checkers
use, works only there. It also runs outside our event loop, so that it can start a loop of its own.
"""

import asyncio
import inspect
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import chdir, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

from hooks import interruptible
from safeio import RunError, require

Call = Callable[[], Any]
_TICK = 0.02  # seconds between two looks at the clock
_CLEANUP_SECONDS = 1  # for async calls that are cancelled because the run stops


class Limits(NamedTuple):
    """How the user's functions are called."""

    workers: int = 1  # threads for the functions that are not async
    timeout: float | None = None  # seconds for one attempt
    retries: int = 0
    ends_on_signal: bool = True  # a signal that stops the run does not wait for the calls


class Failed(NamedTuple):
    """The result of a call that raised or timed out."""

    error: BaseException


class _TimedOut(BaseException):
    """This is not an `Exception`, so that an `except Exception` in the user's function lets it through."""


class _Alarm:
    """Interrupts the main thread as `signal.alarm` does, but by a signal and timers that the user's code leaves alone.

    A thread notices a call that waits too long. It cannot run beside one such as `9**9**9`, which a CPU timer notices.
    """

    seconds = deadline = math.inf
    timeouts = 0  # how many attempts have run out of time so far, here or in threads

    def limit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            self.deadline = time.monotonic() + self.seconds
            return function(*arguments)
        finally:
            self.deadline = math.inf

    def _is_in_a_call(self, frame: Any) -> bool:
        """The event loop's own work is late only if a thread has held Python's lock, and an error would spoil it."""
        while frame and frame.f_code is not self.limit.__code__:
            module = frame.f_globals.get("__name__", "")
            if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
                return True
            frame = frame.f_back
        return False

    def _ring(self, number: int, frame: Any) -> None:
        if time.monotonic() > self.deadline and self._is_in_a_call(frame):
            self.deadline = time.monotonic() + self.seconds  # for a function that catches even this
            raise _TimedOut

    def _watch(self, ended: threading.Event, main_thread: int) -> None:
        while not ended.wait(_TICK):
            if time.monotonic() > self.deadline:
                signal.pthread_kill(main_thread, signal.SIGVTALRM)

    @contextmanager
    def set_to(self, seconds: float) -> Iterator[None]:
        """The handler stays afterwards, to ignore a signal that is already sent."""
        self.seconds, ended = seconds, threading.Event()
        try:
            signal.signal(signal.SIGVTALRM, self._ring)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK)
            threading.Thread(target=self._watch, args=[ended, threading.get_ident()], daemon=True).start()
            yield
        finally:
            self.seconds = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            ended.set()


alarm = _Alarm()


class _EventLoop(asyncio.SelectorEventLoop):
    """asyncio's own timeouts end only a task that awaits. Here the alarm ends one that blocks."""

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        return super().call_soon(alarm.limit, callback, *arguments, context=context)


_event_loop = cache(_EventLoop)  # one for all calls, since a reward may keep a client or a semaphore


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _needs_threads(limits: Limits) -> bool:
    """A timeout can interrupt only the main thread. Any other thread hands its calls to threads that it can abandon."""
    return limits.workers > 1 or bool(limits.timeout and not _is_main_thread())


def _failure(error: BaseException, limits: Limits) -> Failed:
    if not isinstance(error, _TimedOut):
        return Failed(error)
    alarm.timeouts += 1
    return Failed(TimeoutError(f"no answer within {limits.timeout or alarm.seconds:g} s"))


def _attempt(call: Call, limits: Limits) -> Any:
    """Also catches `sys.exit()` and a cancelled task, which would end the run without a save or a message."""
    try:
        return call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return _failure(error, limits)


def _in_a_thread(call: Call) -> "asyncio.Future[Any]":
    """A thread cannot be stopped. One that hangs is left behind, and holds up neither other calls nor the exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(_attempt(call, Limits())), daemon=True).start()
    return asyncio.wrap_future(future)


async def _awaited(result: Any, limits: Limits) -> Any:
    if not inspect.isawaitable(result):
        return result
    deadline = asyncio.timeout(limits.timeout)
    try:
        async with deadline:
            return await result
    except BaseException as error:
        task: Any = asyncio.current_task()
        if isinstance(error, KeyboardInterrupt) or task.cancelling():
            raise
        return _failure(_TimedOut() if deadline.expired() else error, limits)


async def _finish(call: Call, begun: Any, limits: Limits, workers: asyncio.Semaphore) -> Any:
    """Make a call, with its retries. `begun` is the first attempt's awaitable, if that attempt has been made."""
    for _ in range(1 + limits.retries):
        if begun is None and _needs_threads(limits):
            async with workers:
                begun = await _awaited(_in_a_thread(call), limits)
        elif begun is None:
            begun = _attempt(call, limits)
        result, begun = await _awaited(begun, limits), None
        if not isinstance(result, Failed):
            break
        await asyncio.sleep(0)  # which sets the alarm anew
    return result


def _finish_all(waiting: dict[int, tuple[Call, Any]], limits: Limits) -> dict[int, Any]:
    loop, workers = _event_loop(), asyncio.Semaphore(limits.workers)
    tasks = [loop.create_task(_finish(call, begun, limits, workers)) for call, begun in waiting.values()]
    together = asyncio.gather(*tasks, return_exceptions=True)
    try:
        loop.run_until_complete(asyncio.wait([together]))
    except KeyboardInterrupt:
        together.cancel()
        loop.run_until_complete(asyncio.wait([together], timeout=_CLEANUP_SECONDS))
        raise
    return {i: task.result() for i, task in zip(waiting, tasks, strict=True)}


def try_all(calls: Sequence[Call], limits: Limits, stop_at_failure: bool = False) -> list[Any]:
    """Each call's result, or `Failed`, in order. With `stop_at_failure`, this thread starts no call after a failure."""
    results: dict[int, Any] = {}
    waiting: dict[int, tuple[Call, Any]] = {i: (call, None) for i, call in enumerate(calls) if _needs_threads(limits)}
    with (
        chdir(os.getcwd()),  # a program that the model wrote may change directory, and the run has relative paths
        alarm.set_to(limits.timeout) if limits.timeout and _is_main_thread() else nullcontext(),
        interruptible() if limits.ends_on_signal else nullcontext(),
    ):
        for i, call in enumerate(() if waiting else calls):
            for _ in range(1 + limits.retries):
                results[i] = _attempt(partial(alarm.limit, call), limits)
                if not isinstance(results[i], Failed):
                    break
            if inspect.isawaitable(results[i]):
                waiting[i] = call, results[i]
            elif stop_at_failure and isinstance(results[i], Failed):
                break
        results |= _finish_all(waiting, limits) if waiting else {}
    return [results[i] for i in sorted(results)]


async def enter_in_a_task(manager: Any, exits: list[Callable[..., Any]]) -> Any:
    """Enter an async context manager, and add the function that leaves it to `exits`. Returns the manager, or `Failed`.

    One task does both, and waits in between. anyio insists on that, and so every MCP client does.
    """
    entered, cause = asyncio.Future[None](), asyncio.Future[tuple[Any, ...]]()

    async def hold() -> None:
        await manager.__aenter__()
        entered.set_result(None)
        try:
            await asyncio.wait([cause])
        finally:  # a task group cancels this task if one of its own fails
            await manager.__aexit__(*(cause.result() if cause.done() else [None] * 3))

    async def leave(*error: Any) -> Any:
        cause.set_result(error)
        return await holder

    holder = asyncio.create_task(_awaited(hold(), Limits()))
    try:
        await asyncio.wait([entered, holder], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        holder.cancel()
        raise
    if not entered.done():
        return holder.result()
    exits.append(leave)
    return manager


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    """Add a note to any error, which says what has failed."""
    try:
        yield
    except Exception as error:
        error.add_note(failure)
        raise


def raise_first(failures: Sequence[str], results: Sequence[Any]) -> None:
    for failure, result in zip(failures, results, strict=False):
        if isinstance(result, Failed) and not isinstance(result.error, Exception):
            raise RunError(f"{failure}: it raised {result.error!r:.200}") from result.error
        if isinstance(result, Failed):
            with blaming(failure):
                raise result.error


def call_all(calls: Sequence[tuple[str, Call]], limits: Limits) -> list[Any]:
    """Each call's result. If one fails, its error is raised, with the text beside that call as a note."""
    results = try_all([call for _, call in calls], limits, stop_at_failure=True)
    raise_first([failure for failure, _ in calls], results)
    return results


def call_by_name(function: Callable[..., Any], signature: inspect.Signature, available: dict[str, Any]) -> Any:
    """Call the function with the available values that its signature asks for, as keyword arguments."""
    parameters, kinds = signature.parameters, inspect.Parameter
    for name, parameter in parameters.items():
        is_needed = parameter.default is kinds.empty and parameter.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        require(name in available or not is_needed, f"it takes {name!r}, and the rows have no such column")
    takes_all = any(parameter.kind is kinds.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in available.items() if takes_all or name in parameters})


def takes(signature: inspect.Signature, count: int) -> bool:
    """Whether the signature accepts this many positional arguments."""
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True

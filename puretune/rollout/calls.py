"""Calling the user's rewards, tools and environments: concurrently, with timeouts and retries, and losing no error.

A plain function runs in the main thread unless there are several workers, because `signal.alarm`, which some checkers
use, works only there. It also runs outside our event loop, so that it can start a loop of its own.
"""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import chdir, contextmanager
from functools import cache
from typing import Any, NamedTuple

from safeio import RunError, require

Call = Callable[[], Any]

_event_loop = cache(asyncio.new_event_loop)  # one for all calls, since a reward may keep a client or a semaphore


class Limits(NamedTuple):
    """How the user's functions are called."""

    workers: int = 1  # threads for the functions that are not async
    timeout: float | None = None  # seconds for one attempt
    retries: int = 0


class Failed(NamedTuple):
    """The result of a call that raised or timed out."""

    error: BaseException


class _TimedOut(BaseException):
    """This is not an `Exception`, so that an `except Exception` in the user's function lets it through."""


def _needs_threads(limits: Limits) -> bool:
    """A timeout can interrupt only the main thread. Any other thread hands its calls to threads that it can abandon."""
    return limits.workers > 1 or bool(limits.timeout and threading.current_thread() is not threading.main_thread())


def _timeout_failure(limits: Limits) -> Failed:
    return Failed(TimeoutError(f"no answer within {limits.timeout:g} s"))


@contextmanager
def _interrupted_after(seconds: float | None) -> Iterator[None]:
    """Uses a signal that nobody else does. The handler stays afterwards, to ignore a signal that is already sent."""
    if seconds is None:
        yield
        return
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _TimedOut

    signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGVTALRM])
    try:
        timer.start()
        yield
    finally:
        is_running = False
        timer.cancel()


def _attempt(call: Call, limits: Limits) -> Any:
    """Also catches `sys.exit()` and a cancelled task, which would end the run without a save or a message."""
    try:
        with _interrupted_after(limits.timeout):
            return call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return _timeout_failure(limits) if isinstance(error, _TimedOut) else Failed(error)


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
        return _timeout_failure(limits) if deadline.expired() else Failed(error)


async def _finish(call: Call, begun: Any, limits: Limits, workers: asyncio.Semaphore) -> Any:
    """Make a call, with its retries. `begun` is the first attempt's awaitable, if that attempt has been made."""
    for _ in range(1 + limits.retries):
        if begun is None and _needs_threads(limits):
            async with workers:
                begun = await _awaited(_in_a_thread(call), limits)
        elif begun is None:
            begun = _attempt(call, Limits())
        result, begun = await _awaited(begun, limits), None
        if not isinstance(result, Failed):
            break
    return result


def _finish_all(waiting: dict[int, tuple[Call, Any]], limits: Limits) -> dict[int, Any]:
    loop, workers = _event_loop(), asyncio.Semaphore(limits.workers)
    tasks = {i: loop.create_task(_finish(call, begun, limits, workers)) for i, (call, begun) in waiting.items()}
    try:
        loop.run_until_complete(asyncio.wait(tasks.values()))
    except KeyboardInterrupt:
        for task in tasks.values():
            task.cancel()
        raise
    return {i: task.result() for i, task in tasks.items()}


def try_all(calls: Sequence[Call], limits: Limits, stop_at_failure: bool = False) -> list[Any]:
    """Each call's result, or `Failed`, in order. With `stop_at_failure`, this thread starts no call after a failure."""
    results: dict[int, Any] = {}
    waiting: dict[int, tuple[Call, Any]] = {i: (call, None) for i, call in enumerate(calls) if _needs_threads(limits)}
    with chdir(os.getcwd()):  # a program that the model wrote may change directory, and the run has relative paths
        for i, call in enumerate(() if waiting else calls):
            for _ in range(1 + limits.retries):
                results[i] = _attempt(call, limits)
                if not isinstance(results[i], Failed):
                    break
            if inspect.isawaitable(results[i]):
                waiting[i] = call, results[i]
            elif stop_at_failure and isinstance(results[i], Failed):
                break
        results |= _finish_all(waiting, limits) if waiting else {}
    return [results[i] for i in sorted(results)]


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

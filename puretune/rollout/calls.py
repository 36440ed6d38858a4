"""Calling users' rewards, tools and environments: side by side, within limits, and with no failure lost.

A plain function runs in the main thread unless there are several workers, since one that uses `signal.alarm` fails in
any other. It also runs outside our event loop, so that it may start its own.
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
    """For calls of the user's functions."""

    workers: int = 1  # threads for those that are not async
    timeout: float | None = None  # seconds for one attempt
    retries: int = 0


class Failed(NamedTuple):
    """In place of a result."""

    error: BaseException


class _Late(BaseException):
    """No `except Exception` in the user's function catches it."""


def _needs_threads(limits: Limits) -> bool:
    """Only the main thread can be interrupted."""
    return limits.workers > 1 or bool(limits.timeout and threading.current_thread() is not threading.main_thread())


def _too_late(limits: Limits) -> Failed:
    return Failed(TimeoutError(f"no answer within {limits.timeout:g} s"))


@contextmanager
def _interrupted_after(seconds: float | None) -> Iterator[None]:
    """By a signal that nobody else uses. Its handler stays, and does nothing, in case the signal is on its way."""
    if seconds is None:
        yield
        return
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Late

    signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGVTALRM])
    try:
        timer.start()
        yield
    finally:
        is_running = False
        timer.cancel()


def _attempt(call: Call, limits: Limits) -> Any:
    """`sys.exit()` and a cancelled task are no `Exception`, and would end the run with nothing saved or said."""
    try:
        with _interrupted_after(limits.timeout):
            return call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return _too_late(limits) if isinstance(error, _Late) else Failed(error)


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
        return _too_late(limits) if deadline.expired() else Failed(error)


async def _finished(call: Call, begun: Any, limits: Limits, workers: asyncio.Semaphore) -> Any:
    """`begun` is what the first attempt has left to be awaited, or None if it has not been made."""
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


def _side_by_side(waiting: dict[int, tuple[Call, Any]], limits: Limits) -> dict[int, Any]:
    loop, workers = _event_loop(), asyncio.Semaphore(limits.workers)
    tasks = {i: loop.create_task(_finished(call, begun, limits, workers)) for i, (call, begun) in waiting.items()}
    try:
        loop.run_until_complete(asyncio.wait(tasks.values()))
    except KeyboardInterrupt:
        for task in tasks.values():
            task.cancel()
        raise
    return {i: task.result() for i, task in tasks.items()}


def try_all(calls: Sequence[Call], limits: Limits, gives_up: bool = False) -> list[Any]:
    """Each one's result, or `Failed`, in the calls' order. With `gives_up`, none is begun here after a failure."""
    results: dict[int, Any] = {}
    waiting: dict[int, tuple[Call, Any]] = {i: (call, None) for i, call in enumerate(calls) if _needs_threads(limits)}
    with chdir(os.getcwd()):  # a program that the model wrote may leave it, and the run's paths are relative to it
        for i, call in enumerate(() if waiting else calls):
            for _ in range(1 + limits.retries):
                results[i] = _attempt(call, limits)
                if not isinstance(results[i], Failed):
                    break
            if inspect.isawaitable(results[i]):
                waiting[i] = call, results[i]
            elif gives_up and isinstance(results[i], Failed):
                break
        results |= _side_by_side(waiting, limits) if waiting else {}
    return [results[i] for i in sorted(results)]


@contextmanager
def blaming(failure: str) -> Iterator[None]:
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
    """Each one's result. The text beside a call says what has failed, if it raises."""
    results = try_all([call for _, call in calls], limits, gives_up=True)
    raise_first([failure for failure, _ in calls], results)
    return results


def by_name(function: Callable[..., Any], signature: inspect.Signature, offered: dict[str, Any]) -> Any:
    """Call it with those of the offered values that it takes."""
    parameters, kinds = signature.parameters, inspect.Parameter
    for name, parameter in parameters.items():
        is_needed = parameter.default is kinds.empty and parameter.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        require(name in offered or not is_needed, f"it takes {name!r}, and the rows have no such column")
    takes_all = any(parameter.kind is kinds.VAR_KEYWORD for parameter in parameters.values())
    return function(**{name: value for name, value in offered.items() if takes_all or name in parameters})


def takes(signature: inspect.Signature, count: int) -> bool:
    """Can it be called with so many arguments?"""
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True

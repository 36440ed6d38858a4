"""Calling the user's rewards, tools, environments and agents: side by side, with timeouts and retries.

A plain function runs in the main thread unless there are several workers, because `signal.alarm`, which some checkers
use, works only there. It also runs outside any event loop, so that it can start a loop of its own.
"""

import asyncio
import inspect
import math
import os
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

from hooks import interruptible
from safeio import RunError, require

Call = Callable[[], Any]
Start = Callable[[Call], Future[Any]]
_TICK = 0.02  # seconds between two looks at the clock
_CLEANUP_SECONDS = 2  # for async calls that are cancelled because the run stops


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


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Alarm:
    """Interrupts the main thread as `signal.alarm` does, but by a signal and timers that the user's code leaves alone.

    A thread notices a call that waits too long. It cannot run beside one such as `9**9**9`, which a CPU timer notices.
    """

    seconds = deadline = math.inf
    timeouts = 0  # how many attempts have run out of time so far, here or in threads

    def limit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not _is_main_thread():
            return function(*arguments)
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
        self.seconds, ended = seconds, threading.Event()
        watcher = threading.Thread(target=self._watch, args=[ended, threading.get_ident()], daemon=True)
        handler_before = signal.signal(signal.SIGVTALRM, self._ring)
        watcher.start()
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _TICK)
            yield
        finally:
            self.seconds = math.inf
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            ended.set()
            watcher.join()  # a signal that came after the handler had gone would kill the process
            signal.signal(signal.SIGVTALRM, handler_before)


alarm = _Alarm()


class _EventLoop(asyncio.SelectorEventLoop):
    """A loop that is never closed, and so holds its sockets and threads only while it runs."""

    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())
        self._close_self_pipe()  # type: ignore[attr-defined]

    def __del__(self) -> None:
        """There is nothing to close."""

    def run_forever(self) -> None:
        threads = ThreadPoolExecutor()
        self.set_default_executor(threads)
        self._make_self_pipe()  # type: ignore[attr-defined]
        try:
            super().run_forever()
        finally:
            self._close_self_pipe()  # type: ignore[attr-defined]
            threads.shutdown(wait=False)

    def add_signal_handler(self, *arguments: Any) -> None:  # type: ignore[override]
        raise NotImplementedError("the run keeps its signals for itself")

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        """asyncio's own timeouts end only a task that awaits. Here the alarm ends one that blocks."""
        return super().call_soon(alarm.limit, callback, *arguments, context=context)


_users_loop = cache(_EventLoop)  # one for all calls and runs, since a reward may keep a client or a semaphore


@contextmanager
def _outside_the_callers_loop() -> Iterator[None]:
    """A notebook runs its cells inside an event loop, and asyncio would refuse to run another in this thread."""
    with ExitStack() as back:
        if loop := asyncio._get_running_loop():
            if task := asyncio.current_task():
                asyncio._leave_task(loop, task)
                back.callback(asyncio._enter_task, loop, task)
            asyncio._set_running_loop(None)
            back.callback(asyncio._set_running_loop, loop)
        yield


def _needs_threads(limits: Limits) -> bool:
    """A timeout can interrupt only the main thread. Any other thread hands its calls to threads that it can abandon."""
    return limits.workers > 1 or bool(limits.timeout and not _is_main_thread())


def _failure(error: BaseException, limits: Limits) -> Failed:
    if isinstance(error, KeyboardInterrupt) and _is_main_thread():
        raise error
    if not isinstance(error, _TimedOut):
        return Failed(error)
    alarm.timeouts += 1
    return Failed(TimeoutError(f"no answer within {limits.timeout or alarm.seconds:g} s"))


def _attempt(call: Call, limits: Limits) -> Any:
    """Also catches `sys.exit()` and a cancelled task, which would end the run without a save or a message."""
    try:
        return call()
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
        if task.cancelling():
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


async def _cancel(tasks: list["asyncio.Task[Any]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=_CLEANUP_SECONDS)


def _finish_all(waiting: dict[int, tuple[Call, Any]], limits: Limits) -> dict[int, Any]:
    loop, workers = _users_loop(), asyncio.Semaphore(limits.workers)
    tasks = [loop.create_task(_finish(call, begun, limits, workers)) for call, begun in waiting.values()]
    together = asyncio.gather(*tasks, return_exceptions=True)
    try:
        loop.run_until_complete(asyncio.wait([together]))
    except KeyboardInterrupt:
        loop.run_until_complete(_cancel(tasks))
        raise
    return {i: task.result() for i, task in zip(waiting, tasks, strict=True)}


def try_all(calls: Sequence[Call], limits: Limits, stop_at_failure: bool = False) -> list[Any]:
    """Each call's result, or `Failed`, in order. With `stop_at_failure`, this thread starts no call after a failure."""
    results: dict[int, Any] = {}
    waiting: dict[int, tuple[Call, Any]] = {i: (call, None) for i, call in enumerate(calls) if _needs_threads(limits)}
    with (
        _outside_the_callers_loop(),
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


@contextmanager
def in_the_background(is_users: bool = True) -> Iterator[Start]:
    """Yields `start(call)`, whose future gives the result or `Failed`. This thread is free meanwhile.

    Calls that are left at the end get a moment to end by themselves, and then another once they are cancelled.
    """
    loop, ended, tasks = _users_loop() if is_users else _EventLoop(), Future[None](), list[Any]()

    async def run(call: Call) -> Any:
        tasks.append(asyncio.current_task())
        begun = _attempt(call, Limits()) if inspect.iscoroutinefunction(call) else await _in_a_thread(call)
        return await _awaited(begun, Limits())

    async def wind_up() -> None:
        await asyncio.wrap_future(ended)
        if tasks:
            await asyncio.wait(tasks, timeout=_CLEANUP_SECONDS)
            await _cancel(tasks)

    thread = threading.Thread(target=loop.run_until_complete, args=[wind_up()], daemon=True)
    thread.start()
    try:
        with chdir(os.getcwd()):
            yield lambda call: asyncio.run_coroutine_threadsafe(run(call), loop)
    finally:
        ended.set_result(None)
        thread.join(3 * _CLEANUP_SECONDS)
        if thread.is_alive():  # an async call blocks, and holds the loop
            _users_loop.cache_clear()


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

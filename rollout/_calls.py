"""Calling users' rewards and environments: whatever one raises ends as an error that names it."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from typing import Any

from safeio.errors import RunError

Call = tuple[str, Callable[[], Any]]  # what to say if it fails, and what to call

_event_loop = cache(asyncio.new_event_loop)  # one for all calls, since a reward may keep a client or a semaphore


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    """`sys.exit()` and a cancelled task are no `Exception`, and would end the run with nothing saved or said."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except Exception as error:
        error.add_note(failure)
        raise
    except BaseException as error:
        raise RunError(f"{failure}: it raised {error!r:.200}") from error


async def _awaited(failure: str, result: Awaitable[Any]) -> Any:
    with blaming(failure):
        return await result


def call_all(calls: Sequence[Call]) -> list[Any]:
    """Each is called once, in order. Those that are async then run side by side."""
    results = []
    with chdir(os.getcwd()):  # a program that the model wrote may leave it, and the run's paths are relative to it
        for failure, call in calls:
            with blaming(failure):
                results.append(call())
        waiting = [i for i, result in enumerate(results) if inspect.isawaitable(result)]
        if waiting:
            tasks = [_event_loop().create_task(_awaited(calls[i][0], results[i])) for i in waiting]
            _event_loop().run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            for i, task in zip(waiting, tasks, strict=True):
                results[i] = task.result()
    return results

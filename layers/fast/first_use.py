"""Compare a GPU kernel with its reference, on the user's own device, before its first use."""

from collections.abc import Callable

from safeio import warn


def agrees(difference: Callable[[], float], otherwise: str) -> bool:
    """If the kernel raises, or differs by more than rounding, this warns with `otherwise`."""
    try:
        gap = difference()
        problem = None if gap < 0.02 else f"it differs from the reference by {gap:.1%}"
    except (RuntimeError, TypeError) as error:
        problem = str(error)
    if problem:
        warn(f"{otherwise}: {problem}", every_rank=True)
    return not problem

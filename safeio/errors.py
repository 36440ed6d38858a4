"""The errors that the command line reports as a message, with no traceback."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any

from safeio.terminal import printable


class UserError(Exception):
    """A mistake in flags, config, data or model files. The command line prints it and exits with status 2."""


class RunError(Exception):
    """The run cannot go on, for a known cause. The command line prints it and exits with status 1."""


class WriteError(RunError, OSError):
    pass


class NotFiniteError(RunError, FloatingPointError):
    pass


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def _show_as_text(show: Callable[..., object], *error: Any) -> None:
    """A traceback may quote what a model or a server wrote."""
    with redirect_stderr(io.StringIO()) as shown:
        show(*error)
    print(printable(shown.getvalue()), end="", file=sys.stderr)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, RunError) as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", [])])
        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception:
        sys.excepthook = partial(_show_as_text, sys.excepthook)
        raise

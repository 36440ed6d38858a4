"""The errors that the command line reports as a message, with no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from safeio.terminal import printable


class UserError(Exception):
    """A mistake in flags, config, data or model files. The command line prints it and exits with status 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)

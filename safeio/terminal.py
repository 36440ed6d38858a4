"""Printing: once for all processes, and with users' text kept as text."""

import os
import re
import sys


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal, and any that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda m: ascii(m[0])[1:-1], text)


def say(message: str) -> None:
    """Print once, however many processes run."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message), flush=True)


def warn(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def aligned(cells: list[list[str]], gap: int) -> str:
    """A table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in cells]
    return "\n".join((" " * gap).join(line) for line in lines)

"""Previews, logged conversations, answers and trained weights all tell of the rows. They are as private as those."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safeio import say

_READERS = {0o040: 0o070, 0o004: 0o007}  # for the group and for others: the right to read, and all their rights


@contextmanager
def as_private_as(paths: Iterable[Path]) -> Iterator[None]:
    """Within the block, new files are closed to the group, or to others, if any of these files is."""
    modes = [path.stat().st_mode for path in paths]
    closed = sum(rights for read, rights in _READERS.items() if not all(mode & read for mode in modes))
    before = os.umask(0o077)  # the mask can be read only by setting it
    os.umask(before | closed)
    try:
        if closed & ~before & 0o044:
            say("Not everyone may read the data, so the files that are written are as private.")
        yield
    finally:
        os.umask(before)

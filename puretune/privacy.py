"""Keep what is private from leaking: the rows, through the files that tell of them, and secrets, through logs."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safeio import say

_READERS = {0o040: 0o070, 0o004: 0o007}  # for the group and for others: the right to read, and all their rights


@contextmanager
def as_private_as(paths: Iterable[Path]) -> Iterator[None]:
    """Within the block, new files are closed to the group, or to others, if any of these files is.

    Previews, logged conversations, answers and trained weights all tell of the rows.
    """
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


# Secrets are blanked in all that is logged: options, command lines and diffs. A run's config.toml alone keeps them.

_BLANK = "[redacted]"
_NOT_A_TOKENIZERS = "".join(f"(?<!{name}_)" for name in ("bos", "eos", "pad", "unk", "stop", "image"))
_NAME = rf"(?:{_NOT_A_TOKENIZERS}token|secrets?|passwords?|passwd|credentials?|authorization|(?:[_-]|api|access)key)\b"
_ASSIGNED = rf"""{_NAME}["']?\]?(?:: str)? *[=:] *"""
# Each pattern's group is what stands before the secret. None may scan a word of any length and then fail, or a long
# word in a diff would take quadratic time.
_PATTERNS = [
    r"(\b(?:bearer|authorization: basic) +)[\w.+/=~-]{6,}",
    rf"""({_ASSIGNED}["'])[^"'\n]{{6,}}""",
    rf"""({_ASSIGNED}|--[\w.-]{{0,64}}{_NAME} +)(?![\w.]{{0,64}}[(\[])[^\s"']{{6,}}""",  # unless it is a call
    r"(://[^\s/:@]+:)[^\s/@]+(?=@)",  # a password in a URL
    r"\b()(?:hf_|sk-|gh[pous]_|wandb_v1_)[\w-]{20,}",
]


def _is_secret(name: str) -> bool:
    return bool(re.search(f"{_NAME}$", name, re.IGNORECASE))


def _secrets_in(value: Any, is_secret: bool = False) -> list[str]:
    """The texts in a table that stand under a secret's name."""
    if isinstance(value, dict):
        return [text for key, item in value.items() for text in _secrets_in(item, is_secret or _is_secret(str(key)))]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _secrets_in(item, is_secret)]
    return [value] if is_secret and isinstance(value, str) and value else []


def redacted(value: Any, options: dict[str, Any] | None = None) -> Any:
    """A text or a table with its secrets blanked. Those of `options` and of the environment are looked for too."""
    named = _secrets_in([value, options])
    # Within a longer text, a short one would be found by chance.
    telling = sorted((text for text in named + _secrets_in(dict(os.environ)) if len(text) >= 8), key=len, reverse=True)

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(clean, item))
        if not isinstance(item, str):
            return item
        for secret in telling:
            item = item.replace(secret, _BLANK)
        for pattern in _PATTERNS:
            item = re.sub(pattern, rf"\1{_BLANK}", item, flags=re.IGNORECASE)
        return _BLANK if item in named else item

    return clean(value)

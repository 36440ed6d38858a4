"""--help: the flags of a first run, then a recipe's own groups, and then the other options."""

import ast
import inspect
import re
import sys
import textwrap
from contextlib import suppress
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from safeio import as_flag

_FIRST = ("model.source", "data.train", "data.val", "out", "epochs", "batch_size", "optim.lr", "lora.rank", "dryrun")
_SOURCES = """Options come from the defaults, then --config FILE.toml, then the flags, then any key.path=value after
a bare --. Your own hooks and functions get what you give as -- custom.key=value."""


@cache
def _docstrings(cls: type) -> dict[str, str]:
    """The string that stands under each field in the source."""
    found = {}
    for base in filter(is_dataclass, reversed(cls.__mro__)):
        with suppress(OSError, TypeError):  # a class that was typed in has no source
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for pair in pairwise(getattr(definition, "body", [])):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = " ".join(text.split())
    return found


def kinds_of(cls: Any, prefix: str = "") -> dict[str, Any]:
    """Each option's type, by its key, such as optim.lr."""
    found: dict[str, Any] = {}
    for name, kind in get_type_hints(cls).items():
        found |= kinds_of(kind, f"{prefix}{name}.") if is_dataclass(kind) else {prefix + name: kind}
    return found


def _values(kind: Any) -> str:
    """How the values of a type are written after a flag."""
    inner = [one for one in get_args(kind) if one is not type(None)]
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, inner)) + "}"
    if inner:
        return " ".join(map(_values, inner))
    return {bool: "", int: "N", float: "X", ...: "..."}.get(kind, "TEXT")


def _entry(cls: type, key: str, kind: Any) -> str:
    group, _, name = key.rpartition(".")
    owner = attrgetter(group)(cls) if group else cls
    default = getattr(owner, name, None)
    flag, text = f"{as_flag(key)} {_values(kind)}", _docstrings(type(owner) if group else cls).get(name, "")
    if kind in (bool, bool | None) and default is not False:
        flag = flag.strip() + ", " + re.sub(r"^--(.*\.)?", r"\g<0>no-", flag)
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default)
    text += "" if shown in ("", "None", "False") else f" (default: {shown})"
    return textwrap.fill(f"  {flag:<27}  {text}", 120, subsequent_indent=" " * 31, break_on_hyphens=False)


def help_for(cls: Any) -> str:
    """`cls` is `options.Config`, or a subclass. The options that a subclass adds come before those that it inherits."""
    kinds = kinds_of(cls)
    keys = [key for key, kind in kinds.items() if get_origin(kind) is not dict]  # a table has no flag
    keys = [key for key in keys if not any(fnmatchcase(key, pattern) for pattern in cls.unlisted)]
    first = [key for key in (*_FIRST[:4], *cls.first_flags, *_FIRST[4:]) if key in keys]
    sections = {"For a first run": [_entry(cls, key, kinds[key]) for key in first]}
    inherited = {field.name for field in fields(cls.__mro__[-2])}
    for key in sorted((key for key in keys if key not in first), key=lambda key: key.partition(".")[0] in inherited):
        group = getattr(cls, key.rpartition(".")[0], None)
        title = inspect.getdoc(group) if group else "The run" if key in inherited else "This command's own"
        sections.setdefault(str(title), []).append(_entry(cls, key, kinds[key]))
    usage = f"usage: {Path(sys.argv[0]).name} [--config FILE.toml] [flags] [-- key.path=value ...]"
    parts = ["\n".join([title, *entries]) for title, entries in sections.items()]
    return "\n\n".join([usage, f"{inspect.getdoc(cls)}", *parts, _SOURCES])

"""--help: the flags of a first run, then a recipe's own groups, and then the other options."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

_FIRST = ("model.source", "data.train", "data.val", "out", "epochs", "batch_size", "optim.lr", "lora.rank", "dryrun")
_SOURCES = """Options come from the defaults, then --config FILE.toml, then the flags, then any key.path=value after
a bare --. Your own hooks and functions get what you give as -- custom.key=value."""


class Option(NamedTuple):
    kind: Any
    default: Any
    text: str


def _docstrings(cls: type) -> Iterator[tuple[str, str]]:
    """Each field's name, with the string that stands under it in the source."""
    for base in filter(is_dataclass, reversed(cls.__mro__)):
        with suppress(OSError, TypeError):  # a class that was typed in has no source
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            for pair in pairwise(getattr(definition, "body", [])):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        yield name, " ".join(text.split())


def options_of(cls: Any, defaults: Any = None, prefix: str = "") -> dict[str, Option]:
    """A dataclass's options by their keys, such as optim.lr."""
    found: dict[str, Option] = {}
    texts, hints = dict(_docstrings(cls)), get_type_hints(cls)
    for name in (field.name for field in fields(cls)):
        default = getattr(defaults or cls, name, None)
        if is_dataclass(hints[name]):
            found |= options_of(hints[name], default, f"{prefix}{name}.")
        elif get_origin(hints[name]) is not dict:  # a table has no flag
            found[prefix + name] = Option(hints[name], default, texts.get(name, ""))
    return found


def _values(kind: Any) -> str:
    """How the values of a type are written after a flag."""
    inner = [one for one in get_args(kind) if one is not type(None)]
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, inner)) + "}"
    if inner:
        return " ".join(map(_values, inner))
    return {bool: "", int: "N", float: "X", ...: "..."}.get(kind, "TEXT")


def _entry(key: str, option: Option) -> str:
    flag = f"--{key.replace('_', '-')} {_values(option.kind)}"
    if option.kind in (bool, bool | None) and option.default is not False:
        flag = flag.strip() + ", " + re.sub(r"^--(.*\.)?", r"\g<0>no-", flag)
    default = " ".join(map(str, option.default)) if isinstance(option.default, tuple) else str(option.default)
    text = option.text if default in ("", "None", "False") else f"{option.text} (default: {default})"
    return textwrap.fill(f"  {flag:<27}  {text}", 120, subsequent_indent=" " * 31, break_on_hyphens=False)


def help_for(cls: Any) -> str:
    """`cls` is `options.Config`, or a subclass. The options that a subclass adds come before those that it inherits."""
    options = {key: x for key, x in options_of(cls).items() if not any(fnmatchcase(key, p) for p in cls.unlisted)}
    first = [key for key in (*_FIRST[:4], *cls.first_flags, *_FIRST[4:]) if key in options]
    sections = {"For a first run": [_entry(key, options.pop(key)) for key in first]}
    inherited = {field.name for field in fields(cls.__mro__[-2])}
    for key in sorted(options, key=lambda key: key.partition(".")[0] in inherited):
        group = getattr(cls, key.rpartition(".")[0], None)
        title = inspect.getdoc(group) if group else "The run" if key in inherited else "This command's own"
        sections.setdefault(str(title), []).append(_entry(key, options[key]))
    usage = f"usage: {Path(sys.argv[0]).name} [--config FILE.toml] [flags] [-- key.path=value ...]"
    parts = ["\n".join([title, *entries]) for title, entries in sections.items()]
    return "\n\n".join([usage, f"{inspect.getdoc(cls)}", *parts, _SOURCES])

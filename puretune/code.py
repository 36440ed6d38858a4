"""Finds the source files that a cached result depends on, so that an edit to one of them changes the cache's key."""

import re
from collections.abc import Collection
from pathlib import Path

from puretune.importing import PACKAGE, ROOT, TOP_LEVEL

# Users edit these files all the time. They do not decide the tokenized rows, so an edit must not tokenize again.
TRAINING_CODE = ("model", "grad", "pack", "optim", "parallel", "ckpt", "hooks", "profile")

_IMPORT = re.compile(r"^ *(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def _file_of(module: str) -> Path | None:
    """None if the module is not one of ours."""
    parts = module.removeprefix("puretune.").split(".")
    stem = (ROOT if parts[0] in TOP_LEVEL else PACKAGE).joinpath(*parts)
    return next(filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"]), None)


def code_behind(*modules: str, but: Collection[str] = ()) -> list[Path]:
    """The files of these modules, and of all our modules that they import, directly or not.

    The modules in `but` are left out, and their imports are not followed. Name them without `puretune.` in front.
    """
    assert all(map(_file_of, modules)), f"one of {modules} has moved, and a cache would no longer follow its code"
    found: list[Path] = []
    waiting, seen = list(modules), set(but)
    while waiting:
        module = waiting.pop().removeprefix("puretune.")
        path = None if module in seen else _file_of(module)
        seen.add(module)
        if path and path not in found:
            found.append(path)
            for package, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
                listed = re.findall(r"\w+(?:\.\w+)*", names)
                waiting += [package, *(f"{package}.{name}" for name in listed)] if package else listed
    return sorted(found)

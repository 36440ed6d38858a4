"""The source files behind a result, for the key of its cache. They are found by their imports, wherever they lie."""

import re
from collections.abc import Collection
from pathlib import Path

from puretune.importing import PACKAGE, ROOT, TOP_LEVEL

_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def _file_of(module: str) -> Path | None:
    parts = module.removeprefix("puretune.").split(".")
    stem = (ROOT if parts[0] in TOP_LEVEL else PACKAGE).joinpath(*parts)
    return next(filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"]), None)


def code_behind(*modules: str, but: Collection[str] = ()) -> list[Path]:
    """The files of these modules, and of all of ours that they import. A module in `but` is not followed.

    Modules are named without `puretune.` before them.
    """
    assert all(map(_file_of, modules)), f"one of {modules} has moved, and a cache would no longer follow its code"
    found: list[Path] = []
    waiting = list(modules)
    while waiting:
        module = waiting.pop().removeprefix("puretune.")
        path = _file_of(module)
        if path and path not in found and module not in but:
            found.append(path)
            for package, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
                listed = re.findall(r"[\w]+(?:\.\w+)*", names)
                waiting += [package, *(f"{package}.{name}" for name in listed)] if package else listed
    return sorted(found)

"""The source files behind a result, for the key of its cache. They are found by their imports, wherever they lie."""

import re
from collections.abc import Collection
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def code_behind(*modules: str, but: Collection[str] = ()) -> list[Path]:
    """The files of these modules, and of all of ours that they import. A module in `but` is not followed."""
    found: list[Path] = []
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        stem = _ROOT.joinpath(*module.split("."))
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file() and path not in found and module not in but:
                found.append(path)
                for package, names in _IMPORT.findall(path.read_text(encoding="utf-8")):
                    listed = re.findall(r"[\w]+(?:\.\w+)*", names)
                    waiting += [package, *(f"{package}.{name}" for name in listed)] if package else listed
    return sorted(found)

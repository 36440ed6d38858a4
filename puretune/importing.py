"""One copy of each module, under the name `puretune.NAME`, however puretune is run.

In a checkout, the core and the commands lie at the top level, and import each other by plain names. `puretune.grad` is
then a second name for `grad`. In a wheel they lie inside the package, with their imports rewritten, and take no name of
the user's. After `pip install -e .`, the checkout's files are rewritten in the same way as they are loaded.

The wheel's build runs this file alone, so it imports nothing of ours.
"""

import ast
import importlib
import io
import re
import sys
import tokenize
from collections.abc import Collection, Iterable, MutableSequence, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

CORE = (
    "model",
    "data",
    "hooks",
    "profile",
    "ckpt",
    "grad",
    "pack",
    "optim",
    "parallel",
    "safeio",
    "layers",
    "families",
)
COMMANDS = ("train", "recipes", "sample", "evaluate", "export", "verify")
TOP_LEVEL = (*CORE, *COMMANDS)

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE if (PACKAGE / "model.py").exists() else PACKAGE.parent  # it holds the core, the commands and examples/
HAS_PLAIN_NAMES = ROOT != PACKAGE and any(Path(folder).resolve() == ROOT for folder in sys.path)


def source_files(core: Iterable[str]) -> list[Path]:
    """For a cache's key: all of puretune/, and these files and folders of the core, such as "layers/pictures"."""
    homes = [path for path in PACKAGE.iterdir() if path.stem not in TOP_LEVEL]  # a wheel has the core in there too
    homes += [ROOT / f"{name}.py" if (ROOT / f"{name}.py").exists() else ROOT / name for name in core]
    found = [path for home in homes for path in [home, *home.rglob("*.py")]]
    return sorted(path for path in found if path.suffix == ".py" and path.is_file())


def _through_the_package(alias: ast.alias, names: Collection[str]) -> str:
    """A statement that binds the same name as `import ALIAS` does."""
    top, dot, _ = alias.name.partition(".")
    if top not in names:
        return f"import {ast.unparse(alias)}"
    if not dot:
        return f"from puretune import {ast.unparse(alias)}"
    return f"import puretune.{ast.unparse(alias)}" + ("" if alias.asname else f"; from puretune import {top}")


def rewritten(source: bytes, names: Collection[str] = TOP_LEVEL) -> bytes:
    """The source, with these modules imported from `puretune`. All else stays as it is, byte for byte."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
    lines = source.decode(encoding).encode().splitlines(keepends=True)  # ast counts columns in bytes of UTF-8
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    imports.sort(key=lambda node: (node.lineno, node.col_offset))
    for node in reversed(imports):  # from the end, so that the earlier positions stay true
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, statement = lines[first][: node.col_offset], lines[first][node.col_offset :]
        if isinstance(node, ast.ImportFrom):
            if not node.level and (node.module or "").partition(".")[0] in names:
                lines[first] = before + re.sub(rb"^from\s+", b"from puretune.", statement)
        elif any(alias.name.partition(".")[0] in names for alias in node.names):
            statements = "; ".join(_through_the_package(alias, names) for alias in node.names)
            lines[first : last + 1] = [before + statements.encode() + lines[last][node.end_col_offset :]]
    return b"".join(lines).decode().encode(encoding)


def as_installed(path: Path) -> bytes:
    """One of our files as it stands in a wheel. An example there needs no line that puts the checkout on the path."""
    return re.sub(rb"(?m)^sys\.path\.insert\(.*\n\n", b"", rewritten(path.read_bytes()))


class _SecondName(SourceFileLoader):
    """Gives `puretune.grad` the module `grad`, or the reverse."""

    def exec_module(self, module: ModuleType) -> None:
        first_name = self.name.removeprefix("puretune.") if HAS_PLAIN_NAMES else f"puretune.{self.name}"
        sys.modules[self.name] = importlib.import_module(first_name)


class _Rewriting(SourceFileLoader):
    """Loads a file as it would stand in a wheel. Its bytecode is cached apart from that of the file as written."""

    def source_to_code(self, data: Any, path: Any, *_: Any, **__: Any) -> CodeType:  # type: ignore[override]
        return compile(as_installed(Path(path)), path, "exec", dont_inherit=True)

    def get_data(self, path: str) -> bytes:
        return super().get_data(path if path == self.path else f"{path}.installed")

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        super().set_data(f"{path}.installed", data, _mode=_mode)


class _Finder:
    """Chooses the loader for each of a checkout's files. It finds no file that Python would not find."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_in_the_package, home = name.startswith("puretune."), name.removeprefix("puretune.").partition(".")[0]
        spec = PathFinder.find_spec(name, path) if is_in_the_package or home in TOP_LEVEL else None
        if not spec or not spec.origin:
            return None
        file = Path(spec.origin).resolve()
        is_top_level = home in TOP_LEVEL and (file == ROOT / f"{home}.py" or file.is_relative_to(ROOT / home))
        if is_in_the_package and not HAS_PLAIN_NAMES:
            spec.loader = _Rewriting(name, spec.origin)
        elif is_top_level and is_in_the_package == HAS_PLAIN_NAMES:
            # An editable install meets a plain name if the checkout joins the path later, as a hook's folder does.
            spec.loader = _SecondName(name, spec.origin)
        else:
            return None
        return spec


def offer_the_top_level(package_path: MutableSequence[str]) -> None:
    """Make a checkout's top-level modules importable from the package. A wheel needs nothing."""
    if ROOT == PACKAGE:
        return
    package_path.append(str(ROOT))
    sys.meta_path.insert(0, _Finder())
    if HAS_PLAIN_NAMES and not hasattr(sys.modules.get("profile"), "span"):  # Python's own, as under `-m cProfile`
        sys.modules.pop("profile", None)

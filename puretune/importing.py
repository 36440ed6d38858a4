"""One copy of each module, under the name `puretune.NAME`, however puretune is run.

In a checkout, the core and the commands lie at the top level, and import each other by plain names. `puretune.grad` is
then a second name for `grad`. In a wheel they lie inside the package, with their imports rewritten, and take no name of
the user's. After `pip install -e .`, the checkout's files are rewritten in the same way as they are loaded.

The wheel's build runs this file alone, so it imports nothing of ours.
"""

import ast
import importlib
import re
import sys
from collections.abc import Collection, MutableSequence, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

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
    bom = b"\xef\xbb\xbf" if source.startswith(b"\xef\xbb\xbf") else b""
    lines = source.removeprefix(bom).splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: -node.col_offset):  # from the right, so that the columns stay true
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before, statement = lines[first][: node.col_offset], lines[first][node.col_offset :]
        if isinstance(node, ast.ImportFrom):
            if not node.level and (node.module or "").partition(".")[0] in names:
                lines[first] = before + re.sub(rb"^from\s+", b"from puretune.", statement)
        elif any(alias.name.partition(".")[0] in names for alias in node.names):
            statements = "; ".join(_through_the_package(alias, names) for alias in node.names)
            line = before + statements.encode() + lines[last][node.end_col_offset :]
            lines[first : last + 1] = [line, *[b""] * (last - first)]
    return bom + b"".join(lines)


def as_installed(path: Path) -> bytes:
    """One of our files as it stands in a wheel. An example there needs no line that puts the checkout on the path."""
    return re.sub(rb"(?m)^sys\.path\.insert\(.*\n\n", b"", rewritten(path.read_bytes()))


class _SecondName(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(self.name.removeprefix("puretune."))


class _Rewriting(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """It leaves __pycache__ alone, which belongs to the files as they are written."""
        return compile(as_installed(Path(self.path)), self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("puretune.") or (HAS_PLAIN_NAMES and name.split(".")[1] not in TOP_LEVEL):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = (_SecondName if HAS_PLAIN_NAMES else _Rewriting)(name, spec.origin)
        return spec


def offer_the_top_level(package_path: MutableSequence[str]) -> None:
    """Make a checkout's top-level modules importable from the package. A wheel needs nothing."""
    if ROOT == PACKAGE:
        return
    package_path.append(str(ROOT))
    sys.meta_path.insert(0, _Finder())
    if HAS_PLAIN_NAMES and not hasattr(sys.modules.get("profile"), "span"):  # Python's own, as under `-m cProfile`
        sys.modules.pop("profile", None)

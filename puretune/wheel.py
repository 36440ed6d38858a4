"""Hatch's hooks for building the wheel. They are not part of it."""

import re
import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Requirements(MetadataHookInterface):
    """The dependencies are the lines of requirements.txt, each with the range that its comment gives."""

    def update(self, metadata: dict[str, Any]) -> None:
        lines = re.findall(r"^([\w-]+)==\S+ +# (\S+)$", Path(self.root, "requirements.txt").read_text(), re.MULTILINE)
        metadata["dependencies"] = [name + supported for name, supported in lines]


# All that `pip install -e .` installs. A real package is found even where a clone named puretune/ lies beside the
# user's script, which Python would otherwise import as an empty namespace.
_LINK = """import importlib.util
import sys

spec = importlib.util.spec_from_file_location("puretune", {path!r})
sys.modules["puretune"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["puretune"])
"""


def _files(root: Path) -> dict[str, bytes]:
    """The package's files by their paths in it. A user's own folder beside a module, such as data/, is not taken."""
    importing = runpy.run_path(str(root / "puretune/importing.py"))
    files = {}
    for name in ("puretune", "examples", *importing["TOP_LEVEL"]):
        module = root / f"{name}.py"
        for path in [module] if module.is_file() else sorted(root.glob(f"{name}/**/[!.]*.*")):
            inside = path.relative_to(root).as_posix().removeprefix("puretune/")
            if path.is_file() and "__pycache__" not in path.parts and inside != "wheel.py":
                files[inside] = importing["as_installed"](path) if path.suffix == ".py" else path.read_bytes()
    return files


class OnePackage(BuildHookInterface):
    """The core, the commands and the examples move into the package, and all imports of them are rewritten."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        link = _LINK.format(path=str(root / "puretune/__init__.py"))
        files = {"__init__.py": link.encode()} if version == "editable" else _files(root)
        for name, content in files.items():
            path = Path(self.scratch.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            build_data["force_include"][str(path)] = f"puretune/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()

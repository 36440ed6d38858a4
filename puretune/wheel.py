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


class OnePackage(BuildHookInterface):
    """The core, the commands and the examples move into the package, and all imports of them are rewritten."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        root = Path(self.root)
        importing = runpy.run_path(str(root / "puretune/importing.py"))
        paths = [path for path in root.glob("examples/**/*.*") if "__pycache__" not in path.parts]
        for name in ("puretune", *importing["TOP_LEVEL"]):
            paths += [*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py"), *root.glob(f"{name}/*.json")]
        for path in set(paths) - {root / "puretune/wheel.py"}:
            inside = Path("puretune", path.relative_to(root).as_posix().removeprefix("puretune/"))
            copy = self.scratch.name / inside
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(importing["as_installed"](path) if path.suffix == ".py" else path.read_bytes())
            build_data["force_include"][str(copy)] = str(inside)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()

"""Finds the source files that a cached result may depend on, so that an edit to one of them changes the cache's key."""

from collections.abc import Iterable
from pathlib import Path

from puretune.importing import PACKAGE, ROOT, TOP_LEVEL


def source_files(core: Iterable[str]) -> list[Path]:
    """All of puretune/, and these files and folders of the core, such as "data" or "layers/pictures"."""
    homes = [path for path in PACKAGE.iterdir() if path.stem not in TOP_LEVEL]  # a wheel has the core in there too
    homes += [ROOT / f"{name}.py" if (ROOT / f"{name}.py").exists() else ROOT / name for name in core]
    found = [path for home in homes for path in [home, *home.rglob("*.py")]]
    return sorted(path for path in found if path.suffix == ".py" and path.is_file())

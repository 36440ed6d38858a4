"""Building puretune, and running Python where only one given copy of it can be imported."""

import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def copy_of(names, folder):
    """A new folder with these top-level modules and files of the checkout."""
    folder.mkdir()
    for name in names:
        path = ROOT / f"{name}.py" if (ROOT / f"{name}.py").exists() else ROOT / name
        if path.is_dir():
            shutil.copytree(path, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(path, folder)
    return folder


def copy_of_the_checkout(folder):
    from puretune.importing import TOP_LEVEL

    beside = "puretune", "examples", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"
    return copy_of([*TOP_LEVEL, *beside], folder)


def build(kind, checkout, folder):
    """The file that pip would have hatchling build: a "wheel", an "editable" one, or an "sdist"."""
    code = f"from hatchling import build; print(build.build_{kind}({str(folder)!r}))"
    return folder / subprocess.check_output([sys.executable, "-P", "-c", code], cwd=checkout, text=True).strip()


def unpacked(wheel):
    """A folder that holds what pip would put into site-packages."""
    with zipfile.ZipFile(wheel) as files:
        files.extractall(wheel.parent / "site")
    return wheel.parent / "site"


def python(site, *words, status=0):
    """`PYTHONPATH=SITE python WORDS`, in a fork that has torch loaded already."""
    import kit

    return kit.cli(site, *words, script=__file__, status=status)


def _become_python(site, *words):
    """Take the checkout and its tests off the path, and put there what Python itself would."""
    is_module = words[0] == "-m"
    libraries = [folder for folder in sys.path if Path(folder).resolve() not in (ROOT, ROOT / "tests")]
    sys.path[:] = [os.getcwd() if is_module else str(Path(words[0]).resolve().parent), site, *libraries]
    assert not {"puretune", "grad", "safeio"} & sys.modules.keys()
    sys.argv = list(words[is_module:])
    if is_module:
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    _become_python(*sys.argv[1:])

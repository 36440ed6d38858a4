"""`puretune copy` and `puretune upgrade`: scripts for the user that run in a checkout and beside an installed copy."""

import shutil
from collections.abc import Callable
from pathlib import Path

from puretune.importing import ROOT, TOP_LEVEL, as_installed, rewritten
from safeio import UserError, as_user_error, aside, require, say

RECIPES = ("dpo", "reward", "grpo", "distill")
# What a script may once have imported by its plain name. `evaluate` is left out, since Hugging Face has one too.
PLAIN_NAMES = {*TOP_LEVEL, "capacity", "chat", "decoding", "feeds", "files", "hf", "job", "launch", "loggers"}
PLAIN_NAMES |= {"options", "prepare", "records", "rollout", "rows", "template", "vocab"}
PLAIN_NAMES -= {"evaluate"}


def copy(name: str, file: Path, /) -> None:
    """Write train.py, a recipe or an example to a new file, for you to change.

    Args:
        name: train, dpo, reward, grpo, distill, or an example, such as kto or examples/dpo.py.
        file: The file to write.
    """
    known = {path.stem: path for path in sorted(ROOT.glob("examples/*.py"))}
    known = {"train": ROOT / "train.py"} | known | {recipe: ROOT / f"recipes/{recipe}.py" for recipe in RECIPES}
    by_path = {path.relative_to(ROOT).as_posix(): path for path in [*ROOT.glob("examples/*.*"), *known.values()]}
    path = known.get(name) or by_path.get(name) or by_path.get(f"{name}.py")
    if not path:
        raise UserError(f"there is nothing to copy called {name!r}; choose from {', '.join(known)}")
    with as_user_error(f"cannot write {file}", OSError), open(file, "xb") as out:
        out.write(as_installed(path) if path.suffix == ".py" else path.read_bytes())
    say(f"Wrote {file}, a copy of {path.relative_to(ROOT)}")


def _names_to_rewrite(file: Path) -> set[str]:
    """A module that lies beside the script is the user's own, and keeps its name."""
    folder = file.parent
    beside = {name for name in PLAIN_NAMES if (folder / f"{name}.py").exists() or any(folder.glob(f"{name}/*.py"))}
    if not (folder / "puretune/importing.py").exists():
        beside.discard(file.stem)  # a hooks.py that imports hooks means ours
    elif file.stem not in TOP_LEVEL:  # in a checkout, only our own files go on using the plain names
        beside -= set(TOP_LEVEL)
    return PLAIN_NAMES - beside


def _upgraded(file: Path) -> bytes:
    try:
        return rewritten(file.read_bytes(), _names_to_rewrite(file.resolve()))
    except SyntaxError as error:
        raise UserError(f"{file}:{error.lineno or 1}: {error.msg}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file}: {error}") from error


def upgrade(files: tuple[Path, ...], /) -> None:
    """Rewrite scripts in place, so that they import our modules from `puretune`. Nothing else in them changes.

    Args:
        files: Python files: your scripts, hooks, rewards and environments.
    """
    require(files, "name the scripts to rewrite")
    for file, content in {file: _upgraded(file) for file in files}.items():
        path = file.resolve()
        if content == path.read_bytes():
            say(f"{file} needs no change")
            continue
        with as_user_error(f"cannot write {file}", OSError):
            aside(path).write_bytes(content)
            shutil.copymode(path, aside(path))
            aside(path).replace(path)
        say(f"Rewrote the imports of {file}")


COMMANDS: dict[str, Callable[..., None]] = {"copy": copy, "upgrade": upgrade}

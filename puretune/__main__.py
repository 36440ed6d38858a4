"""`puretune` and `python -m puretune`. With no command, it is train.py."""

import importlib
import sys

import tyro

from puretune import __version__, scripts
from safeio import exit_on_user_error, require

_MODULES = {name: f"recipes.{name}" for name in scripts.RECIPES}
_MODULES |= {name: name for name in ("evaluate", "sample", "export", "verify")}
_COMMANDS = ", ".join([*_MODULES, *scripts.COMMANDS])


def main() -> None:
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        print(f"puretune {__version__}")
        return
    if not arguments or arguments[0].startswith("-"):
        if arguments in (["-h"], ["--help"]):
            print(f"By itself, puretune runs SFT. Its other commands are {_COMMANDS}.\n")
        importlib.import_module("puretune.train").main()
        return
    command = arguments[0]
    sys.argv[:2] = [f"puretune {command}"]
    with exit_on_user_error():
        if command in scripts.COMMANDS:
            tyro.cli(scripts.COMMANDS[command])
            return
        require(command in _MODULES, f"there is no command {command!r}; the commands are {_COMMANDS}")
    module = importlib.import_module(f"puretune.{_MODULES[command]}")
    if command in scripts.RECIPES:
        importlib.import_module("puretune.train").main(module.run, module.Config)
    else:
        module.main()


if __name__ == "__main__":
    main()

"""`puretune` and `python -m puretune`. With no command, it is train.py."""

import importlib
import runpy
import sys

import puretune  # noqa: F401  (it makes the modules below importable)

_RECIPES = ("dpo", "reward", "grpo", "distill")
_COMMANDS = (*_RECIPES, "evaluate", "sample", "export", "verify")


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 and not sys.argv[1].startswith("-") else None
    if command is None:
        if sys.argv[1:] in (["-h"], ["--help"]):
            print(f"By itself, puretune runs SFT. Its other commands are {', '.join(_COMMANDS)}.\n")
        importlib.import_module("quick_help").if_asked()
        importlib.import_module("train").main()
        return
    if command not in _COMMANDS:
        print(f"error: there is no command {command!a}; the commands are {', '.join(_COMMANDS)}", file=sys.stderr)
        sys.exit(2)
    sys.argv[:2] = [f"puretune {command}"]
    runpy.run_module(f"recipes.{command}" if command in _RECIPES else command, run_name="__main__")


if __name__ == "__main__":
    main()

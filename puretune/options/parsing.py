"""Defaults, then a TOML file, then flags, then `key.path=value` overrides, to one checked and frozen config."""

import argparse
import dataclasses
import datetime
import difflib
import tomllib
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import tyro

from puretune.folder import RunFolder, has_trained
from puretune.options import trl_names
from puretune.options.helping import help_for, kinds_of
from puretune.options.kept import with_earlier_defaults
from safeio import UserError, as_flag, as_user_error, forgiving_console, hints_of, read_text, require, say, typed

_C = TypeVar("_C")
Table = dict[str, Any]
FORMAT_VERSION = 1


def cli(target: Any, **settings: Any) -> Any:
    """`tyro.cli`, which ends quietly if the reader of its output leaves early, as in `--help | head`."""
    with forgiving_console():
        return tyro.cli(target, **settings)


# Keys, and advice on one that is unknown


def _advice(key: str, root: Any, spell: Callable[[str], str] = str) -> str | None:
    """What to write in place of a key that is TRL's, or that belongs in another group. None for any other key."""
    name, keys = key.split(".")[-1], kinds_of(root)
    if name in trl_names.NOT_NEEDED:
        return f"leave it out, since {trl_names.NOT_NEEDED[name]}"
    if translated := [ours for ours in trl_names.OURS.get(name, "").split() if ours in keys]:
        return f"here that is {' or '.join(map(spell, translated))} (see docs/trl.md)"
    misplaced = [ours for ours in keys if ours.endswith(f".{name}")]
    return f"did you mean {' or '.join(map(spell, misplaced))}?" if misplaced else None


def _nearest(key: str, root: Any) -> str:
    close = difflib.get_close_matches(key, [*kinds_of(root), *hints_of(root)], n=1)
    return _advice(key, root) or (f"did you mean {close[0]}?" if close else "--help lists the options")


def _check_flags(cls: Any, flags: Sequence[str]) -> None:
    """Refuse an unknown flag for which we have advice. tyro reports the other unknown flags."""
    for flag in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        key = flag[2:].replace("-", "_")
        if "." not in key and key not in kinds_of(cls):
            advice = _advice(key, cls, spell=as_flag)
            require(not advice, f"unknown flag {flag}; {advice}")


# Tables of options


def _applied(config: Any, table: Table, where: str, root: Any = None, prefix: str = "") -> Any:
    """The config, or a group of the class `root`, with a table's options. Errors say `where` the table is from."""
    hints, values, root = hints_of(type(config)), {}, root or type(config)
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        if key.startswith("no_") and key[3:] in hints and isinstance(value, bool):  # as the flag is written
            key, value = key[3:], not value
        if key not in hints:
            raise UserError(f"{where}: unknown key {prefix}{spelling}; {_nearest(prefix + key, root)}")
        name, old = f"{where}: {prefix}{key}", getattr(config, key)
        require(key not in values, f"{name} is given twice")
        if dataclasses.is_dataclass(old):
            require(isinstance(value, dict), f"{name} should be a table, not {value!r}")
            values[key] = _applied(old, value, where, root, f"{prefix}{key}.")
        else:
            values[key] = _merged(old, typed(value, hints[key], name))
    return dataclasses.replace(config, **values)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def read_toml(path: str) -> Table:
    with as_user_error(f"{path} is not valid TOML", tomllib.TOMLDecodeError, RecursionError):
        table = tomllib.loads(read_text(path))
    # A run's own config names its folder, and lists every option of its release.
    is_from_a_run = "format_version" in table and "profile" in table and table.get("out") != "None"
    version = table.pop("format_version", FORMAT_VERSION)
    require(version in range(1, FORMAT_VERSION + 1), f"{path} has format_version {version}; it needs a newer puretune")
    return with_earlier_defaults(table) if is_from_a_run else table


def _override(cls: Any, argument: str) -> Table:
    """One `key.path=value`. The value is read as TOML if the key takes that, and is otherwise plain text."""
    path, equals, text = argument.partition("=")
    require(equals and path, f"after --, expected key.path=value, not {argument!r}")
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
        typed(value, kinds_of(cls).get(path.replace("-", "_"), Any), path)
    except (tomllib.TOMLDecodeError, UserError):
        value = text
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


# The command line


def _split(argv: Sequence[str]) -> tuple[str | None, list[str], Sequence[str]]:
    """The config file, the other flags, and the overrides."""
    flags, overrides = (argv[: argv.index("--")], argv[argv.index("--") + 1 :]) if "--" in argv else (argv, [])
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    named, others = parser.parse_known_args(flags)
    return named.config, others, overrides


def named(argv: Sequence[str]) -> set[str]:
    """The options that the flags and the overrides name, as keys such as val.max_new_tokens."""
    _, flags, overrides = _split(argv)
    words = [*(flag[2:] for flag in flags if flag.startswith("--")), *overrides]
    return {word.partition("=")[0].replace("-", "_") for word in words}


def mentions(argv: Sequence[str], group: str) -> bool:
    """Does the command line, or its config file, give any option of this group?"""
    path = _split(argv)[0]
    return any(key.startswith(f"{group}.") for key in named(argv)) or bool(path and group in read_toml(path))


def refuse_ignored(config: Any, argv: Sequence[str]) -> None:
    """Refuse each option of `config.ignored()` that the user has given.

    A config file may list such an option with its default, or give one that only the flags have set aside. The config
    of a run that has trained is taken as it is.
    """
    cls, path, given = type(config), _split(argv)[0], named(argv)
    if path and not has_trained(RunFolder(Path(path).parent)):
        alone = _applied(cls(), read_toml(path), path)
        given |= {key for key in alone.ignored() if attrgetter(key)(alone) != attrgetter(key)(cls)}
    for key, reason in config.ignored().items():
        require(key not in given, f"{as_flag(key)} would have no effect, so leave it out: {reason}")


def parse(cls: type[_C], argv: Sequence[str], fallback: Callable[[_C], Table] | None = None) -> _C:
    """`fallback` sees the options so far, and may return other defaults for those that the user did not give."""
    path, flags, overrides = _split(argv)
    if {"-h", "--help"} & set(flags):
        with forgiving_console():
            say(help_for(cls))
        raise SystemExit
    _check_flags(cls, flags)
    overridden: Table = reduce(_merged, (_override(cls, argument) for argument in overrides), {})

    def layered(defaults: Table) -> _C:
        config = _applied(_applied(cls(), defaults, "the defaults"), read_toml(path) if path else {}, path or "")
        return _applied(cli(cls, args=flags, default=config), overridden, "after --")

    config = layered({})
    defaults = fallback(config) if fallback else {}
    return layered(defaults) if defaults else config


def _as_toml(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _as_toml(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(item, name) for item in value]
    is_plain = isinstance(value, str | int | float | datetime.date | datetime.time | None)
    require(is_plain, f"{name} should be a value that config.toml can hold, not {value!r:.80}")
    return "None" if value is None else value


def to_table(config: Any) -> Table:
    """What config.toml holds. --dryrun is left out, so that a dry run's config starts the real run."""
    table = {key: value for key, value in dataclasses.asdict(config).items() if key != "dryrun"}
    return {"format_version": FORMAT_VERSION, **_as_toml(table, "")}

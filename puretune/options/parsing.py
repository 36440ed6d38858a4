"""Defaults, then a TOML file, then flags, then `key.path=value` overrides, to one checked and frozen config."""

import argparse
import dataclasses
import datetime
import difflib
import tomllib
import typing
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import tyro

from puretune.folder import RunFolder, has_trained
from puretune.options import trl_names
from puretune.options.helping import help_for
from puretune.options.kept import with_earlier_defaults
from safeio import UserError, forgiving_console, hints_of, read_text, require, say, typed

_C = TypeVar("_C")
Table = dict[str, Any]
FORMAT_VERSION = 1


def cli(target: Any, **settings: Any) -> Any:
    """`tyro.cli`, which ends quietly if the reader of its output leaves early, as in `--help | head`."""
    with forgiving_console():
        return tyro.cli(target, **settings)


# Keys, and advice on one that is unknown


def _keys(cls: Any, prefix: str = "") -> list[str]:
    hints = typing.get_type_hints(cls).items()
    nested = (
        _keys(kind, f"{prefix}{name}.") if dataclasses.is_dataclass(kind) else [prefix + name] for name, kind in hints
    )
    return [key for keys in nested for key in keys]


def _advice(key: str, root: Any, spell: Callable[[str], str] = str) -> str | None:
    """What to write in place of a key that is TRL's, or that belongs in another group. None for any other key."""
    name, keys = key.split(".")[-1], _keys(root)
    if name in trl_names.NOT_NEEDED:
        return f"leave it out, since {trl_names.NOT_NEEDED[name]}"
    if translated := [ours for ours in trl_names.OURS.get(name, "").split() if ours in keys]:
        return f"here that is {' or '.join(map(spell, translated))} (see docs/trl.md)"
    misplaced = [ours for ours in keys if ours.endswith(f".{name}")]
    return f"did you mean {' or '.join(map(spell, misplaced))}?" if misplaced else None


def _nearest(key: str, root: Any) -> str:
    close = difflib.get_close_matches(key, [*_keys(root), *typing.get_type_hints(root)], n=1)
    return _advice(key, root) or (f"did you mean {close[0]}?" if close else "--help lists the options")


def _check_flags(cls: Any, flags: Sequence[str]) -> None:
    """Refuse an unknown flag for which we have advice. tyro reports the other unknown flags."""
    for flag in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        key = flag[2:].replace("-", "_")
        if "." not in key and key not in _keys(cls):
            advice = _advice(key, cls, spell=lambda ours: f"--{ours.replace('_', '-')}")
            require(not advice, f"unknown flag {flag}; {advice}")


# Tables of options


def _checked(cls: Any, table: Table, where: str, root: Any, prefix: str = "") -> Table:
    """The table with its keys as the dataclass spells them, and its values of the right types.

    `cls` is the dataclass of one group of options, and `root` that of the whole config.
    """
    hints, result = hints_of(cls), {}
    for spelling, value in table.items():
        key = spelling.replace("-", "_")
        is_negated = key.startswith("no_") and key[3:] in hints  # as the flag is written
        if is_negated and isinstance(value, bool):
            key, value = key[3:], not value
        if key not in hints:
            raise UserError(f"{where}: unknown key {prefix}{spelling}; {_nearest(prefix + key, root)}")
        name = f"{where}: {prefix}{key}"
        require(key not in result, f"{name} is given twice")
        if dataclasses.is_dataclass(hints[key]):
            require(isinstance(value, dict), f"{name} should be a table, not {value!r}")
            result[key] = _checked(hints[key], value, where, root, f"{prefix}{key}.")
        else:
            result[key] = typed(value, hints[key], name)
    return result


def _merged(old: Table, new: Table) -> Table:
    both = {key for key in old.keys() & new.keys() if isinstance(old[key], dict) and isinstance(new[key], dict)}
    return old | new | {key: _merged(old[key], new[key]) for key in both}


def read_toml(path: str) -> Table:
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    # A run's own config names its folder, and lists every option of its release.
    is_from_a_run = "format_version" in table and "profile" in table and table.get("out") != "None"
    version = table.pop("format_version", FORMAT_VERSION)
    require(version in range(1, FORMAT_VERSION + 1), f"{path} has format_version {version}; it needs a newer puretune")
    return with_earlier_defaults(table) if is_from_a_run else table


def _override(cls: Any, argument: str) -> Table:
    """One `key.path=value`. The value is read as TOML if the key takes that, and is otherwise plain text."""
    path, equals, text = argument.partition("=")
    require(equals and path, f"after --, expected key.path=value, not {argument!r}")

    def nest(value: Any) -> Table:
        for key in reversed(path.split(".")):
            value = {key: value}
        return _checked(cls, value, "after --", cls)

    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    try:
        return nest(value)
    except UserError:
        return nest(text)


def _build(cls: Any, table: Table, default: Any = None) -> Any:
    """A config from its table. What a group's table leaves out comes from that group's default in the class."""
    hints, values = typing.get_type_hints(cls), {}
    for key, value in table.items():
        is_group = dataclasses.is_dataclass(hints[key])
        values[key] = _build(hints[key], value, getattr(cls, key, None)) if is_group else value
    return dataclasses.replace(default, **values) if default else cls(**values)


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
        alone = _build(cls, _checked(cls, read_toml(path), path, cls))
        given |= {key for key in alone.ignored() if attrgetter(key)(alone) != attrgetter(key)(cls)}
    for key, reason in config.ignored().items():
        require(key not in given, f"--{key.replace('_', '-')} would have no effect, so leave it out: {reason}")


def parse(cls: type[_C], argv: Sequence[str], fallback: Callable[[Table], Table] | None = None) -> _C:
    """`fallback` sees the options so far, and may return other defaults for those that the user did not give."""
    path, flags, overrides = _split(argv)
    if {"-h", "--help"} & set(flags):
        with forgiving_console():
            say(help_for(cls))
        raise SystemExit
    _check_flags(cls, flags)
    from_file = _checked(cls, read_toml(path), path, cls) if path else {}

    def layered(defaults: Table) -> Table:
        below = _build(cls, _merged(_checked(cls, defaults, "the defaults", cls), from_file))
        flagged = cli(cls, args=flags, default=below, config=(tyro.conf.HelptextFromCommentsOff,))
        return reduce(_merged, (_override(cls, argument) for argument in overrides), dataclasses.asdict(flagged))

    table = layered({})
    defaults = fallback(table) if fallback else {}
    return _build(cls, layered(defaults) if defaults else table)


def to_table(config: Any) -> Table:
    """What config.toml holds. --dryrun is left out, so that a dry run's config starts the real run."""

    def spell(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spell(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(spell, value))
        is_plain = isinstance(value, int | float | datetime.date | datetime.time)
        return value if is_plain else str(value)  # None too; and `custom` may hold any object

    table = {key: value for key, value in dataclasses.asdict(config).items() if key != "dryrun"}
    return {"format_version": FORMAT_VERSION, **spell(table)}

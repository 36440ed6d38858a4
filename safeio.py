"""The edges of the program: printing, errors for the user, options' values, reading text, and safe writing."""

import datetime
import errno
import fcntl
import gzip
import io
import json
import math
import os
import re
import reprlib
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TextIO, get_args, get_origin, get_type_hints

import numpy as np
import pydantic
from safetensors import SafetensorError

# Printing: once for all processes, and with users' text kept as text


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal, and any that it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda m: ascii(m[0])[1:-1], text)


def one_line(name: str) -> str:
    """Spell out line breaks and whatever is not text, so that a name cannot pass for a message or a table's row."""
    not_text = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
    return re.sub(not_text, lambda m: ascii(m[0])[1:-1], name)


def say(message: str) -> None:
    """Print once, however many processes run."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(message), flush=True)


def warn(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


class _Console:
    """A stream that goes to /dev/null once a write has failed. So do the programs that inherit it after that."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stream, name)
        return partial(self._call, found) if name in ("write", "writelines", "flush") else found

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            return method(*arguments)


@contextmanager
def forgiving_console() -> Iterator[None]:
    """Within the block, no `print` raises because a pipe has closed, a terminal has hung up or a log's disk is full."""
    out: Any = _Console(sys.stdout)
    errors: Any = _Console(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(errors):
            yield
    finally:  # or Python would flush them as it exits, fail, and give another exit status
        out.flush()
        errors.flush()


def aligned(cells: list[list[str]], gap: int) -> str:
    """A table, with its first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in cells]
    return "\n".join((" " * gap).join(line) for line in lines)


# Errors that the command line reports as a message, with no traceback


class UserError(Exception):
    """A mistake in flags, config, data or model files. The command line prints it and exits with status 2."""


class RunError(Exception):
    """The run cannot go on, for a known cause. The command line prints it and exits with status 1."""


class WriteError(RunError, OSError):
    """The disk is full, or failing."""


class NotFiniteError(RunError, FloatingPointError):
    """The gradients or the weights have become NaN or infinite."""


class Interrupted(RunError):
    """A signal has asked the run to stop, and may have spoiled what the user's code was doing. That work is dropped."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@contextmanager
def as_user_error(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """An error of these kinds becomes a UserError, which says `what` has failed and then why."""
    try:
        yield
    except kinds as error:
        raise UserError(f"{what}: {getattr(error, 'strerror', None) or error}") from error


def import_extra(module: str, use: str, requirement: str) -> Any:
    """Like `import module`, for a package that only some runs need. Returns the package."""
    try:
        return __import__(module)
    except ImportError:
        raise UserError(f"{use} needs {module.partition('.')[0]}: pip install {requirement}") from None


def _show_as_text(show: Callable[..., object], *error: Any) -> None:
    """Print a traceback with its control characters spelled out, since it may quote what a model or a server wrote."""
    with redirect_stderr(io.StringIO()) as shown:
        show(*error)
    print(printable(shown.getvalue()), end="", file=sys.stderr)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, RunError) as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", [])])
        with forgiving_console():
            print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception:
        sys.excepthook = partial(_show_as_text, sys.excepthook)
        raise


# The values of options, which come from TOML or from Python

FROM_PYTHON = "<python>:"


class Passed(str):
    """A function or rows, in the place of an address or a path. Its text, which is stored and logged, says what."""

    value: Any

    def __new__(cls, text: str, value: Any = None) -> "Passed":
        passed = super().__new__(cls, text)
        passed.value = value
        return passed

    def __deepcopy__(self, memo: Any) -> "Passed":
        return self


def refuse_if_lost(text: str, flag: str) -> None:
    """A stored config has only the text of what was passed."""
    advice = f"run the Python program that passed it, or give {flag} in its place"
    require(not text.startswith(FROM_PYTHON), f"a command line cannot rebuild {text}; {advice}")


def _address(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not all(map(callable, value.values() if isinstance(value, dict) else [value])):  # a dict has environments
        raise ValueError("a function or a class, or its FILE.py:NAME")
    function = value.func if isinstance(value, partial) else value
    return Passed(FROM_PYTHON + getattr(function, "__name__", type(function).__name__), value)


def _rows(value: Any) -> Any:
    is_list = isinstance(value, list | tuple) and all(isinstance(row, Mapping) for row in value[:1])
    is_dataset = isinstance(value, getattr(sys.modules.get("datasets"), "Dataset", ()))
    if not (isinstance(value, str) or is_list or is_dataset):
        raise ValueError("a path, a list of dicts or a datasets.Dataset, or a tuple of those")
    return value


# On a command line, both are text.
Address = Annotated[str, pydantic.PlainValidator(_address)]
Rows = Annotated[str, pydantic.PlainValidator(_rows)]
IntFrom0 = Annotated[int, pydantic.Field(ge=0)]
IntFrom1 = Annotated[int, pydantic.Field(ge=1)]
IntFrom2 = Annotated[int, pydantic.Field(ge=2)]
FloatFrom0 = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
FloatAbove0 = Annotated[float, pydantic.Field(gt=0)]
hints_of: Callable[[Any], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


@cache
def _checker(kind: Any) -> Any:
    return pydantic.TypeAdapter(kind, config=None if is_dataclass(kind) else {"arbitrary_types_allowed": True})


def _as_in_a_config(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_as_in_a_config, value))
    if isinstance(value, np.generic):  # as a sweep gives them
        return value.item()
    return str(value) if isinstance(value, os.PathLike | datetime.date) else value  # TOML reads an unquoted date


def as_flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def typed(value: Any, kind: Any, name: str) -> Any:
    """The value as the type `kind`. One value may stand for a tuple of one; but "1" is no number, and 1 is no bool."""
    readings = [None] if isinstance(value, str) and value == "None" else []  # TOML has no null
    for reading in [*readings, value, _as_in_a_config(value), (_as_in_a_config(value),)]:
        try:
            return _checker(kind).validate_python(reading, strict=True)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
        if problem["type"].startswith(("greater_than", "finite")):
            flag = re.sub(r"\S+$", lambda key: as_flag(key[0]), name)
            raise UserError(f"{flag}{problem['msg'].removeprefix('Input')}, not {value}")
    wanted = problem.get("ctx", {}).get("error")
    kind = get_type_hints(SimpleNamespace(__annotations__={"": kind}))[""]  # which leaves the annotations out
    if get_origin(kind) is Literal:
        wanted = " or ".join(map(repr, get_args(kind)))
    spelled = re.sub(r"Optional\[(.*)\]", r"\1 | None", str(kind).replace("typing.", ""))
    wanted = wanted or (kind.__name__ if isinstance(kind, type) else spelled)
    raise UserError(f"{name} should be {wanted}, not {reprlib.repr(value)}")


def check_types(options: Any, prefix: str) -> None:
    """For the `__post_init__` of a dataclass of options: give each value its type, or name the option in an error."""
    for option in fields(options):
        value, kind = getattr(options, option.name), hints_of(type(options))[option.name]
        # A group has checked itself. Where a recipe has a subclass of one, the plain group will do.
        is_group = is_dataclass(value) and type(value) in getattr(kind, "__mro__", ())
        if value is not option.default and not is_group:
            object.__setattr__(options, option.name, typed(value, kind, prefix + option.name))


# Reading text


def open_text(path: str | Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32, with or without a BOM. A file whose name ends in .gz is unpacked.

    Bytes that are not UTF-8 arrive as lone surrogates, so that the reader can name the line that holds them.
    """
    stream: Any = (gzip.open if str(path).lower().endswith(".gz") else open)(path, "rb")
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")


def read_pieces(path: str | Path, size: int = 2**16) -> Iterator[str]:
    """A file's text, `size` characters at a time."""
    line = 1
    with as_user_error(f"cannot read {path}", OSError, EOFError, UnicodeError, zlib.error), open_text(path) as file:
        while piece := file.read(size):
            if bad := re.search("[\x00\ud800-\udfff]", piece):
                line += piece.count("\n", 0, bad.start())
                raise UserError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")
            line += piece.count("\n")
            yield piece


def read_text(path: str | Path) -> str:
    return "".join(read_pieces(path))


def read_json(path: Path) -> dict[str, Any]:
    with as_user_error(f"{path} is not valid JSON", ValueError, RecursionError):
        value = json.loads(read_text(path))
    require(isinstance(value, dict), f"{path} should hold one JSON object")
    return value


# Writing that a crash cannot leave half done

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES)


def crc32(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path) -> Path:
    """Where a file or folder is built before it takes its name. Whatever is found there is ours, and unfinished."""
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    """After a crash the file is whole: either the old one or the new one."""
    aside(path).write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(aside(path))
    aside(path).replace(path)


def with_nulls(numbers: dict[str, Any]) -> dict[str, Any]:
    """Put None in place of NaN and infinity, which JSON does not have."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in numbers.items()}


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value))


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder never stands under its own name."""
    trash = aside(path.with_name(path.name + ".old"))
    shutil.rmtree(trash, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(trash))


def set_aside(path: Path, problem: str) -> None:
    """Rename a damaged file or folder, and say so. It is not deleted, since the user may want what is left of it."""
    moved = path.rename(path.with_name(f"damaged_{path.name}_{os.urandom(4).hex()}"))
    warn(f"{path} is damaged: {problem}. It is set aside as {moved.name}.")


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def recover(path: Path) -> None:
    """Finish or undo a replacement of this folder that was interrupted between its two renames."""
    if _previous(path).exists() and not path.exists():
        _previous(path).rename(path)
    remove_folder(_previous(path))


def publish(draft: Path, path: Path) -> None:
    """Sync a finished folder, and give it its name. The old one is deleted only once the new one stands."""
    for file in draft.iterdir():
        if file.suffix == ".safetensors" and not file.is_symlink():  # the library lets only their owner read them
            file.chmod(draft.stat().st_mode & 0o666)
        if file.exists():  # not a dangling link
            sync(file)
    sync(draft)
    try:
        if path.exists():
            path.rename(_previous(path))
        draft.rename(path)
        sync(path.parent)
    finally:
        recover(path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path`, synced to disk, if the block succeeds."""
    recover(path)
    draft = aside(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def explaining_failed_writes(folder: Path, still_safe: Callable[[], str]) -> Iterator[None]:
    """Turn the error of a full or failing disk, or of a deleted folder, into a message that says what is still safe."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        is_of_the_disk = getattr(error, "errno", None) in _DISK_ERRORS or "I/O error" in str(error)
        file = Path(str(getattr(error, "filename", None) or folder)).resolve()
        is_elsewhere = not file.is_relative_to(folder.resolve().parent)
        if isinstance(error, FileNotFoundError) and file.is_relative_to(folder.resolve()) and not folder.exists():
            raise WriteError(f"{folder} was deleted or moved while the run was using it") from error
        if isinstance(error, WriteError) or is_elsewhere or not is_of_the_disk:
            raise
        raise WriteError(f"cannot write to {folder}: {error}. {still_safe()}") from error


# Locks

_lock_files: set[TextIO] = set()


def _close_lock_files() -> None:
    """A forked child shares its parent's locks, and as an orphan it would keep them."""
    while _lock_files:
        _lock_files.pop().close()


os.register_at_fork(after_in_child=_close_lock_files)


def _holder(path: Path) -> str:
    with suppress(OSError):  # only Linux has this list
        if found := re.search(rf": FLOCK\D+(\d+) \w+:\w+:{path.stat().st_ino} ", Path("/proc/locks").read_text()):
            return f"process {found[1]}"
    return "a process, perhaps on another machine,"


@contextmanager
def lock(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with the process. If another holds it, wait; or raise `refusal`, and name the holder."""
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise UserError(f"{refusal}: {_holder(path)} holds {path}") from None
        _lock_files.add(file)
        try:
            yield
        finally:
            _lock_files.discard(file)

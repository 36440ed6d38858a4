"""Users' own functions, named on the command line as FILE.py:NAME or MODULE:NAME.

Such a file may import its neighbours. Once puretune is installed they may have any name, but in a checkout our own
top-level files have taken names such as `data` and `model`. puretune/importing.py explains the difference.
"""

import ast
import dis
import importlib
import importlib.util
import inspect
import re
import sys
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from puretune.importing import HAS_PLAIN_NAMES, ROOT
from puretune.scripts import PLAIN_NAMES
from safeio import Address, Passed, UserError, refuse_if_lost, require, typed

# The project folders that an import looks in, in order. The first is the checkout, or the folder of the user's program.
_folders = [ROOT if HAS_PLAIN_NAMES else Path(sys.path[0]).resolve()]


def _look_in(folder: Path) -> None:
    if folder not in _folders:
        _folders.append(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _module_in(folder: Path, name: str) -> Path | None:
    return next(filter(Path.is_file, [folder / name / "__init__.py", folder / f"{name}.py"]), None)


def _imports(path: Path) -> list[str]:
    """The modules that the file may import, also inside functions. A relative import begins with dots."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            prefix = f"{module}." if node.module else module  # what is taken from a package may be a module too
            names += [module, *(prefix + alias.name for alias in node.names)]
    return names


def _check_neighbours(path: Path, folder: Path, flag: str) -> None:
    """A process has one module of each name. Refuse a file whose import would give another file than its neighbour."""
    if (folder / "puretune/importing.py").exists():  # another checkout, whose files stand for ours
        return
    files = [path]
    for file in files:
        for name in sorted({name.partition(".")[0] for name in _imports(file)} - {""}):
            neighbour = _module_in(folder, name)
            if neighbour and neighbour not in files:
                first = next(filter(None, (_module_in(earlier, name) for earlier in _folders)))
                clash = f"{file} imports {name}, which would be {first}, and not its neighbour {neighbour}"
                require(first == neighbour, f"{flag}: {clash}; rename the neighbour")
                files.append(neighbour)


def _is_importable_as(name: str, path: Path) -> bool:
    """Would `import name` give this file or folder?"""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    return spec is not None and str(path) in [spec.origin, *(spec.submodule_search_locations or ())]


def _import_file(path: Path, flag: str) -> ModuleType:
    """Import the file under its own name if that is free, so that a process that it spawns can import it too."""
    dots = max((len(name) - len(name.lstrip(".")) for name in _imports(path)), default=0)
    top = path.parents[dots - 1] if dots else path
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    for folder in (top.parent, path.parent):
        _look_in(folder)
    _check_neighbours(path, top.parent if dots else path.parent, flag)
    if dots:  # only a file with relative imports runs its package, which may import much that the file does not need
        is_free = "." not in top.name and _is_importable_as(top.name, top)
        require(is_free, f"{flag}: {path} is part of a package that cannot be imported as {top.name}; rename {top}")
        return importlib.import_module(".".join(path.relative_to(top.parent).with_suffix("").parts))
    alias = re.sub(r"\W", "_", str(path))
    if alias not in sys.modules and "." not in path.stem and _is_importable_as(path.stem, path):
        return importlib.import_module(path.stem)
    if alias not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(alias, path)
        sys.modules[alias] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[alias])
    return sys.modules[alias]


def _import_module(name: str, flag: str) -> ModuleType:
    """Import a module that is installed, or that lies in the working directory."""
    _look_in(Path.cwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        require(not f"{name}.".startswith(f"{error.name}."), f"{flag}: there is no module {name}")
        raise
    if own := _module_in(Path.cwd(), name.replace(".", "/")):
        _check_neighbours(own, Path.cwd(), flag)
    return module


def _name_the_main_module() -> None:
    """After `python train.py`, a hook that imports train must get the module that is running, and not a second copy."""
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", "")).resolve()
    if ROOT in (path.parent, path.parent.parent) and path.stem != "__main__":
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        sys.modules.setdefault(name if HAS_PLAIN_NAMES else f"puretune.{name}", main)


def load_named(address: str, flag: str) -> Any:
    """NAME from FILE.py or from MODULE. A file is run once, however many of its names are asked for."""
    address = typed(address, Address, flag)
    if isinstance(address, Passed):
        return address.value
    refuse_if_lost(address, flag)
    where, _, name = address.rpartition(":")
    is_file, is_module = where.endswith(".py"), all(map(str.isidentifier, where.split(".")))
    require(name and (is_file or is_module), f"{flag} takes FILE.py:NAME or MODULE:NAME, not {address!r}")
    require(not is_file or Path(where).is_file(), f"{flag}: there is no file {where}")
    _name_the_main_module()
    try:
        module = _import_file(Path(where).resolve(), flag) if is_file else _import_module(where, flag)
    except SyntaxError as error:
        raise UserError(f"{flag}: {error.filename}:{error.lineno}: {error.msg}") from None
    except ModuleNotFoundError as error:
        advice = f"write `from puretune import {error.name}`, or let `python -m puretune upgrade FILE` do that"
        require(error.name not in PLAIN_NAMES, f"{flag}: {where} imports {error.name}; if that is ours, {advice}")
        raise
    except SystemExit:
        advice = "put what it does as a script under `if __name__ == '__main__':`"
        raise UserError(f"{flag}: {where} exits when it is imported; {advice}") from None
    require(hasattr(module, name), f"{flag}: {module.__file__ or where} has no function {name}")
    return getattr(module, name)


def _assigned(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}


def _parts(value: Any, scope: dict[str, Any]) -> list[Any]:
    """What a function or a class is made of. `scope` has the globals of the function that `value` is in."""
    if inspect.iscode(value):
        assigned = _assigned(value)
        used = [scope[name] for name in value.co_names if name in scope and name not in assigned]
        own = [one for one in used if getattr(one, "__module__", None) in (None, scope.get("__name__"))]
        return [value.co_code, value.co_names, value.co_consts, *own]
    if inspect.isfunction(value):
        assigned = _assigned(value.__code__)
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        enclosed = [cell.cell_contents for name, cell in cells if name not in assigned]
        return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *enclosed]
    if inspect.isclass(value):
        return [*value.__bases__, *(one for name, one in vars(value).items() if callable(one) or name[:2] != "__")]
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.items()]
    if isinstance(value, tuple | frozenset):
        return sorted(value, key=repr) if isinstance(value, frozenset) else list(value)
    return [getattr(value, "__func__", type(value))] if callable(value) else []


def _code_of(passed: Any) -> list[str]:
    """A notebook's function has no file. Its code and its constants count, and those of the helpers beside it.

    Lists, dicts, other objects and the variables that it assigns are left out, since it may keep its notes in those.
    """
    found, seen = [], set()
    waiting: list[Any] = [(one, {}) for one in (passed.items() if isinstance(passed, dict) else [passed])]
    for value, scope in waiting:
        if isinstance(value, str | bytes | int | float | re.Pattern | None):
            found.append(repr(value))
        elif isinstance(value, tuple) or id(value) not in seen:  # a function may call itself
            seen.add(id(value))
            waiting += [(part, getattr(value, "__globals__", scope)) for part in _parts(value, scope)]
    return found


def code_at(address: str, flag: str) -> list[str] | None:
    """The code in an address's file and in the neighbours that it imports, without comments. None for no address."""
    if isinstance(address, Passed):
        return _code_of(address.value)
    where = address.rpartition(":")[0]
    if not where:
        return None
    load_named(address, flag)
    files = [Path(where if where.endswith(".py") else str(sys.modules[where].__file__)).resolve()]
    for file in files:
        names = [name.lstrip(".").replace(".", "/") for name in _imports(file)]
        if file.parent == ROOT:  # in a checkout, these neighbours are the trainer
            names = [name for name in names if name.partition("/")[0] not in ("puretune", *PLAIN_NAMES)]
        neighbours = dict.fromkeys(_module_in(file.parent, name) for name in names)
        files += [path for path in neighbours if path and path not in files]
    return [ast.unparse(ast.parse(file.read_bytes())) for file in files]


def load_function(address: str, flag: str) -> Any:
    function, (where, _, name) = load_named(address, flag), str(address).rpartition(":")
    require(callable(function), f"{flag}: {where} has no function {name}")
    return function

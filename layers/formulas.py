"""Notice an edit to a formula, so that the edit is what trains.

Each fast path in layers/fast/ stands for a formula, and the tests hold the two to the same numbers. tested.json has a
digest of each function's syntax as it was in those tests. Here we follow each formula through all that it calls, as
those functions now are in memory. If any of them has another digest, that fast path is off, and the formula runs. So
an edit in a file and a patch at run time count alike. Comments, docstrings and annotations do not count.
"""

import ast
import hashlib
import json
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from layers.attention import Attention
from layers.delta import GatedDelta
from layers.experts import Experts
from layers.norm import Norm
from layers.rope import Rope
from layers.scoring import Scoring
from layers.weights import Weights
from safeio import warn

# A fast path's name -> the formula that it stands for: a piece's method, or with no piece, a function of model.py.
FAST_PATHS: dict[str, tuple[type | None, str]] = {
    "embedding": (None, "embed"),
    "norm": (Norm, "__call__"),
    "projections": (Weights, "linears"),
    "gated": (Weights, "gated_linear"),
    "rope": (Rope, "rotate"),
    "attention": (Attention, "packed"),
    "delta": (GatedDelta, "packed"),
    "delta_step": (GatedDelta, "decode"),
    "experts": (Experts, "__call__"),
    "head": (None, "head"),
}
_STAGES = ("embed", "head", "head_with_entropy", "score")  # with the blocks, they are the whole model
_NO_FORMULAS = r"layers\.fast|torch\.cuda"  # the fast paths themselves, and questions about the hardware
_LAYERS = Path(__file__).parent
_FILES = {str(path) for path in [*_LAYERS.glob("*.py"), _LAYERS.with_name("model.py")]} - {__file__}
_TESTED: dict[str, str] = json.loads((_LAYERS / "tested.json").read_text())

Namespace = Mapping[str, Any]  # a module's or a class's
_Place = tuple[str, Namespace, str]  # a module's or a class's name, its namespace, and a name in that


class Edits(NamedTuple):
    functions: tuple[str, ...]  # those of the model that differ from the tested ones, such as "model.logits"
    fast: frozenset[str]  # the fast paths that may still be used
    spoil_the_cache: bool  # a mixer's `decode` would not follow an edit to its `packed`


# One function: a digest of its syntax, and the names in it


def _without_prose(function: ast.FunctionDef) -> ast.FunctionDef:
    """Take out, in place, all that computes nothing: docstrings and annotations."""
    for node in ast.walk(function):
        if isinstance(node, ast.FunctionDef):
            node.body, node.returns = node.body[ast.get_docstring(node) is not None :], None
        if isinstance(node, ast.arg | ast.AnnAssign):
            node.annotation = ast.Constant(None)
    return function


def _as_data(node: Any) -> Any:
    """Unlike `ast.dump`, this gives the same in every version of Python, since it leaves empty fields out."""
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: _as_data(x) for name, x in ast.iter_fields(node) if x not in (None, [])}]
    return list(map(_as_data, node)) if isinstance(node, list) else repr(node)


def _with_inner(code: CodeType) -> list[CodeType]:
    return [code, *(inner for one in code.co_consts if isinstance(one, CodeType) for inner in _with_inner(one))]


@cache
def _definitions(source: bytes) -> dict[CodeType, ast.FunctionDef]:
    """A file's functions, by the code that each compiles to."""
    tree = ast.parse(source)
    codes = _with_inner(compile(tree, "", "exec", dont_inherit=True))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    by_start = {(node.name, min([node.lineno, *(one.lineno for one in node.decorator_list)])): node for node in nodes}
    return {code: by_start[start] for code in codes if (start := (code.co_name, code.co_firstlineno)) in by_start}


@cache
def _read(code: CodeType) -> tuple[str, list[list[str]]]:
    """A function's digest, and each dotted name in it, such as ["F", "linear"]. Its file may have changed since."""
    found = _definitions(Path(code.co_filename).read_bytes()).get(code)
    if not found:
        return "not as in its file", []
    function, loaded = _without_prose(found), {name for one in _with_inner(code) for name in one.co_names}
    nodes = [node for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name | ast.Attribute)]
    names = [name.split(".") for name in dict.fromkeys(map(ast.unparse, nodes))]
    names = [name if name[0] in loaded else ["", *name[1:]] for name in names]  # a local variable is no global
    return hashlib.sha256(json.dumps(_as_data(function)).encode()).hexdigest()[:16], names


# All that a formula calls


def _is_a_cache(value: Any) -> bool:
    return hasattr(type(value), "cache_clear")


def _inside(value: Any) -> Any:
    """The function within a property, a partial or a cache."""
    if isinstance(value, property | partial):
        return _inside(value.fget if isinstance(value, property) else value.func)
    return value.__wrapped__ if _is_a_cache(value) else value


def _is_ours(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_filename in _FILES


def _digest(value: Any) -> str:
    """Our functions count by their syntax, any others by the library that they are from, and data by its value."""
    value = _inside(value)
    if _is_ours(value):
        return _read(value.__code__)[0]
    if isinstance(value, dict):
        return " ".join(f"{key}={_digest(x)}.{getattr(_inside(x), '__name__', '')}" for key, x in value.items())
    if isinstance(value, ModuleType | type):
        return value.__name__.rpartition(".")[2]
    if not callable(value):
        return repr(value)
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else getattr(value, "__module__", "")
    return str(module).removeprefix("puretune.").partition(".")[0]


def _methods(classes: Collection[type], name: str) -> list[_Place]:
    """Each method of this name in these classes and their bases. A piece's fields are settings, and no formulas."""
    bases = [base for one in classes for base in one.__mro__ if base not in (object, tuple) and name in vars(base)]
    return [(base.__name__, vars(base), name) for base in bases if callable(_inside(vars(base)[name]))]


def _named_by(function: FunctionType, classes: Collection[type]) -> Iterator[_Place]:
    """What a function may call: its globals, what it takes from modules, and any method whose name it uses."""
    for *owners, name in _read(function.__code__)[1]:
        namespace: Any = function.__globals__
        for owner in owners:
            module = namespace.get(owner)
            namespace = vars(module) if isinstance(module, ModuleType) else {}
        if name in namespace and not re.search(_NO_FORMULAS, namespace["__name__"]):
            yield namespace["__name__"].rpartition(".")[2], namespace, name
        elif owners and not namespace:
            yield from _methods(classes, name)


def reached(model: Namespace, classes: Collection[type], names: Collection[str]) -> dict[str, _Place]:
    """These functions of model.py or methods of the classes, and all that they call. A key is such as "Rope.rotate"."""
    classes = [*classes, Weights, Scoring]
    waiting = [place for name in names for place in _methods(classes, name)]
    waiting += [("model", model, name) for name in names if name in model]
    found: dict[str, _Place] = {}
    while waiting:
        owner, namespace, name = place = waiting.pop()
        if f"{owner}.{name}" not in found:
            found[f"{owner}.{name}"], value = place, _inside(namespace.get(name))
            waiting += _named_by(value, classes) if _is_ours(value) else []
    return found


def digests(places: dict[str, _Place]) -> dict[str, str]:
    return {key: _digest(namespace.get(name)) for key, (_, namespace, name) in places.items()}


def _stood_for(path: str, model: Namespace, pieces: Collection[type]) -> dict[str, _Place]:
    kind, name = FAST_PATHS[path]
    return reached(model, [one for one in pieces if kind and issubclass(one, kind)], [name])


def whole(model: Namespace, pieces: Collection[type]) -> dict[str, _Place]:
    """All that a model of these pieces trains with, and what the sampler's kernel stands for."""
    trained = reached(model, [*pieces, model["BlockStage"]], [*_STAGES, "__call__"])
    return trained | _stood_for("delta_step", model, pieces)


# The verdict


def _judge(model: Namespace, pieces: frozenset[type], places: dict[str, _Place]) -> Edits:
    edited = {key for key, digest in digests(places).items() if _TESTED.get(key) != digest}
    fast = {path for path in FAST_PATHS if not edited & _stood_for(path, model, pieces).keys()}
    # A mixer with a `decode` of the user's own answers for that. Ours follow an edit only to what they call.
    mixers = [one for one in pieces if _is_ours(getattr(one, "decode", None))]
    missed = [reached(model, [one], ["packed"]).keys() - reached(model, [one], ["decode"]).keys() for one in mixers]
    return Edits(tuple(sorted(edited)), frozenset(fast), any(edited & names for names in missed))


class _Verdict(NamedTuple):
    edits: Edits
    places: list[_Place]  # all that it was made from,
    bound: list[Any]  # and what stood there


def _bound(places: list[_Place]) -> list[Any]:
    """What stands in these places now. A notebook's autoreload keeps a function, and replaces its code."""
    values = [namespace.get(name) for _, namespace, name in places]
    values += [x for value in values if type(value) is dict for x in value.values()]
    return values + [value.__code__ for value in values if type(value) is FunctionType]


_verdicts: dict[frozenset[type], _Verdict] = {}


def edits(model: Namespace, pieces: frozenset[type]) -> Edits:
    """What is edited in a model of these pieces. `model` is model.py's namespace. It is cheap to ask again."""
    last = _verdicts.get(pieces)
    if last and len(now := _bound(last.places)) == len(last.bound) and all(map(operator.is_, now, last.bound)):
        return last.edits
    places = whole(model, pieces)
    found = _judge(model, pieces, places)
    if found.functions and not (last and last.edits == found):
        slower = ", ".join(path for path in FAST_PATHS if path not in found.fast)
        cost = f" These fast paths are off, which takes more time and memory: {slower}." if slower else ""
        cost += " Sampling has no cache." if found.spoil_the_cache else ""
        warn(f"the model's formulas are edited, and train as they now read: {', '.join(found.functions)}.{cost}")
    if found.functions or (last and last.edits.functions):  # a cache may hold what another version has computed
        for value in filter(_is_a_cache, _bound(list(places.values()))):
            value.cache_clear()
    _verdicts[pieces] = _Verdict(found, list(places.values()), _bound(list(places.values())))
    return found

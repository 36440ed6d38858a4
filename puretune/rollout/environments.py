"""The user's tools and environments: loading them, and keeping their instances.

A class follows TRL's rules. Its public methods are tools, `reset` begins an episode, and `get_reward` scores one.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from puretune import launch, prepare
from puretune.rollout.calls import Limits, alarm, call_all, enter_in_a_task, raise_first, takes, try_all
from puretune.rollout.prompts import kind_for, reading_for
from puretune.rollout.replies import Tools, transformers_utils
from puretune.template import Message
from safeio import Address, UserError, require, typed, warn

Make = Callable[[], Any]  # a class, or a function that makes an instance
Respond = Callable[[list[Message], Any], list[Message] | None]  # (all turns so far, the row) -> the next turns


class Kind(NamedTuple):
    """One kind of environment. --grpo.env may name several, from which each row chooses."""

    schemas: Tools = []  # noqa: RUF012
    respond: Respond | None = None  # if it is a function
    make: Make | None = None  # if it has instances
    cls: Any = None
    methods: tuple[str, ...] = ()  # the class's tools


@dataclass(eq=False)
class Environment:
    """Everything that can answer the model's replies, as `load_environment` gives it."""

    kinds: dict[str | None, Kind]  # by a row's `environment` column; a single kind is under None
    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)  # the tools that all kinds share
    limits: Limits = Limits()
    column_names: list[str] = field(default_factory=list)  # of all the run's rows
    idle: dict[Make, list[Any]] = field(default_factory=dict)  # instances to reuse, by the function that made them
    in_use: list[tuple[Make, Any]] = field(default_factory=list)  # those to reuse once `leaving` ends
    exits: list[Callable[..., Any]] = field(default_factory=list)  # of those that are context managers
    warned_of: set[str] = field(default_factory=set)

    @property
    def reading(self) -> prepare.Reading:
        """For `train`'s `encode`: prompts with their tools."""
        if not any(kind.schemas or kind.make or name for name, kind in self.kinds.items()):
            return prepare.PROMPTS
        return reading_for({name: (kind.schemas, bool(kind.make)) for name, kind in self.kinds.items()})

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned_of:
            self.warned_of.add(topic)
            warn(message, every_rank=True)

    def kind_of(self, record: Any) -> Kind:
        return kind_for(self.kinds, record)

    def _ready(self, make: Make, reused: Any) -> Any:
        instance = make() if reused is None else reused
        if hasattr(instance, "__enter__"):
            instance.__enter__()
            self.exits.append(instance.__exit__)
        elif hasattr(instance, "__aenter__"):
            return enter_in_a_task(instance, self.exits)
        else:
            self.in_use.append((make, instance))
        return instance

    def instances(self, makers: Sequence[Make]) -> list[Any]:
        """An instance from each, new or reused. The caller may use them until `leaving` ends."""
        calls = []
        for make in makers:
            reused = self.idle[make].pop(0) if self.idle.get(make) else None
            calls.append(("--grpo.env failed to make an environment", partial(self._ready, make, reused)))
        return call_all(calls, self.limits._replace(ends_on_signal=False))  # one that is half entered could not be left

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """Play and score episodes within this block. However it ends, each instance that is a context manager is left.

        Other instances are kept for later episodes; but none after a timeout, since that call may still be at work.
        """
        cause: tuple[Any, ...] = None, None, None
        timeouts = alarm.timeouts
        try:
            yield
        except BaseException as error:
            cause = type(error), error, error.__traceback__
            raise
        finally:
            for make, instance in self.in_use if alarm.timeouts == timeouts else ():
                self.idle.setdefault(make, []).append(instance)
            exits, self.exits, self.in_use = [partial(leave, *cause) for leave in self.exits], [], []
            results = try_all(exits, self.limits._replace(retries=0, ends_on_signal=False))
            if not cause[0]:
                raise_first(["--grpo.env failed to leave an environment"] * len(exits), results)


_busy: set[int] = set()  # the ids of the instances in which a method is running


def is_busy(instance: Any) -> bool:
    """Between calls, this means that a thread which ran out of time is still at work in the instance."""
    return id(instance) in _busy


def call_method(instance: Any, name: str, /, **arguments: Any) -> Any:
    if is_busy(instance):
        raise TimeoutError("an earlier call has run out of time, and is still running")
    _busy.add(id(instance))
    try:
        return getattr(instance, name)(**arguments)
    finally:
        _busy.remove(id(instance))


# Loading


def _schema(tool: Any, flag: str) -> dict[str, Any]:
    is_function = inspect.isfunction(tool) or inspect.ismethod(tool)
    require(is_function, f"{flag}: a tool must be a function or a method, and {tool!r:.80} is none")
    utils = transformers_utils()
    try:
        return utils.get_json_schema(tool)
    except (utils.DocstringParsingException, utils.TypeHintParsingException, NameError) as error:
        advice = "A tool needs a docstring, and for each argument a type hint and a line under `Args:`"
        advice += ". To hide a method from the model, begin its name with an underscore" * inspect.ismethod(tool)
        raise UserError(f"{flag}: the tool {tool.__qualname__}: {str(error).rstrip('.')}. {advice}") from None


def _is_factory(given: Any) -> bool:
    """A function of (messages, row) can also be called with no arguments, if it has a decorator or defaults."""
    if inspect.isclass(given):
        return True
    signature = inspect.signature(given)
    return takes(signature, 0) and not takes(signature, 99) and "messages" not in signature.parameters


def _kind(given: Any, environment: Environment, schemas: Tools, where: str) -> Kind:
    forms = "a class, a function that makes an instance with no arguments, or a function of (messages, row)"
    if not callable(given) or not _is_factory(given):
        require(callable(given) and takes(inspect.signature(given), 2), f"{where} must be {forms}")
        return Kind(schemas, respond=given)
    require(takes(inspect.signature(given), 0), f"{where} needs arguments; name a function that calls it with them")
    require(not inspect.iscoroutinefunction(given), f"{where} cannot be async; await in `__aenter__` or in `reset`")
    with environment.leaving():
        [instance] = environment.instances([given])
        names = [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if name[0] != "_"]
        advice = "add `def reset(self, **row)`, which begins an episode"
        require("reset" in names, f"{where}: {type(instance).__name__} has no method reset; {advice}")
        methods = tuple(name for name in names if name not in ("reset", "get_reward"))
        own = [_schema(getattr(instance, name), "--grpo.env") for name in methods]
    environment.idle.clear()  # this instance was made before anything was seeded
    return Kind(schemas + own, make=given, cls=type(instance), methods=methods)


def load_environment(address: str | None, tools: Sequence[str] = (), limits: Limits = Limits()) -> Environment | None:  # noqa: B008
    """Takes the addresses that --grpo.env and --grpo.tools do. Returns None if neither is given."""
    if not address and not tools:
        return None
    loaded = [launch.load_named(one, "--grpo.tools") for one in typed(tools, tuple[Address, ...], "tools")]
    functions = [tool for one in loaded for tool in (one if isinstance(one, list | tuple) else [one])]
    schemas = [_schema(tool, "--grpo.tools") for tool in functions]
    environment = Environment({None: Kind(schemas)}, {tool.__name__: tool for tool in functions}, limits)
    if address:
        given, where = launch.load_named(address, "--grpo.env"), f"--grpo.env {address}"
        each = given if isinstance(given, dict) else {None: given}
        require(each, f"{where} is empty")
        environment.kinds = {
            name: _kind(one, environment, schemas, f"{where}[{name!r}]" if name else where)
            for name, one in each.items()
        }
    for kind in environment.kinds.values():
        names = [schema["function"]["name"] for schema in kind.schemas]
        for name in names:
            require(names.count(name) == 1, f"two tools are called {name}; rename one, or the model cannot choose")
    return environment

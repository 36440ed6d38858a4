"""Answer --help without loading torch, which takes seconds.

The options stand beside the code that uses them, so all our files are imported to list them. None of their functions
is run, and so stand-ins will do for the large libraries.
"""

import signal
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LARGE = {"torch", "numpy", "einops", "safetensors", "tokenizers", "huggingface_hub", "jinja2", "nvtx", "tqdm"}


class _StandIn(ModuleType):
    """Whatever a definition asks of it, as a type, a decorator or a base class, it answers with itself."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def _itself(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __call__ = __getitem__ = __or__ = __ror__ = _itself

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return (type("StandIn", (), {}),)


class _Importer:
    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.partition(".")[0] in _LARGE else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def if_asked() -> None:
    """Call this first thing in a program that will exit if its command line asks for help."""
    flags = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    if {"-h", "--help"} & set(flags) and "torch" not in sys.modules:
        sys.meta_path.insert(0, _Importer())
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` gets no traceback

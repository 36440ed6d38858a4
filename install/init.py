"""puretune, installed. Its files import each other by their plain names, as they do in a checkout.

`import puretune` makes those names importable, and `from puretune import train, hooks` gives the same modules.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent
sys.path.insert(0, str(_FOLDER))


def __getattr__(name: str) -> ModuleType:
    is_ours = (_FOLDER / f"{name}.py").exists() or (_FOLDER / name / "__init__.py").exists()
    if name.startswith("_") or not is_ours:
        raise AttributeError(f"module 'puretune' has no attribute {name!r}")
    return importlib.import_module(name)

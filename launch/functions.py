"""Users' own functions, named on the command line as FILE.py:NAME."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from safeio.errors import require


def load_function(address: str, flag: str) -> Any:
    """NAME from FILE.py. A file is run once, however many of its functions are named."""
    file, _, name = address.rpartition(":")
    require(file.endswith(".py") and name, f"{flag} takes FILE.py:NAME, not {address!r}")
    require(Path(file).is_file(), f"{flag}: there is no file {file}")
    key = re.sub(r"\W", "_", str(Path(file).resolve()))
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, file)
        sys.modules[key] = importlib.util.module_from_spec(spec)
        sys.path.append(str(Path(file).resolve().parent))  # so that it can import its neighbours
        spec.loader.exec_module(sys.modules[key])
    require(callable(getattr(sys.modules[key], name, None)), f"{flag}: {file} has no function {name}")
    return getattr(sys.modules[key], name)

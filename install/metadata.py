"""Build hook: the dependencies are the lines of requirements.txt, each with the range that its comment gives."""

import re
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = re.findall(r"^([\w-]+)==\S+ +# (\S+)$", Path(self.root, "requirements.txt").read_text(), re.MULTILINE)
        metadata["dependencies"] = [name + supported for name, supported in lines]

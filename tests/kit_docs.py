"""The scripts that the manual shows."""

import re

import kit


def snippets():
    manual = "".join((kit.ROOT / f"docs/{page}.md").read_text() for page in ("hacking", "toolkit"))
    return dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.DOTALL))

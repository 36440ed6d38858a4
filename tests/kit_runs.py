"""Planning a run, making it fail, and reading what it leaves: checkpoints, counts, the table and the card."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import kit
import markdown_it

import ckpt
import hooks
import train
from puretune.job import planning
from puretune.validation import standalone

CHECKPOINTS = Path("run/checkpoints")


def dry_run_counts(*flags, name="train"):
    kit.run(*flags, "--dryrun")
    return json.loads(Path("run/data.json").read_text())[name]


def evaluated(*flags, **parts):
    return standalone.alone(train.parse(["--val.only", *map(str, flags)]), **parts)


def fail(error=ValueError):
    def act():
        raise error("first")

    return act


RANKED = ["--ckpt.metric", "val:score", "--val.every-steps", 1]


def scoring(*values):
    """Lower is better."""
    return hooks.on(post_validation=lambda event: {"score": values[event.step - 1]})


def table_in(printed):
    rows = [re.split(r"\s{3,}", line) for line in printed.splitlines() if line.startswith(("val/", "train/"))]
    return {name: cells for name, *cells in rows}


def rendered(card):
    return ElementTree.fromstring(f"<body>{markdown_it.MarkdownIt('gfm-like', {'linkify': False}).render(card)}</body>")


def rows_of(card):
    rows = [["".join(cell.itertext()) for cell in row] for row in rendered(card.text).iter("tr")]
    return {name: cells for name, *cells in rows}


def plan(*flags, **parts):
    return planning.plan(train.parse(list(map(str, flags))), **parts)


def saved():
    return list(ckpt.find(CHECKPOINTS))

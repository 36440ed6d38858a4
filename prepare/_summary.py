"""What a run records and shows about its data: counts, a fingerprint and a preview."""

import hashlib
from itertools import islice
from typing import Any

import numpy as np

import data
from data import Dataset
from prepare._producing import BAD, DROPPED
from safeio.terminal import warn
from template import Chat, decode


def _counts(dataset: Dataset) -> dict[str, Any]:
    kept = len(dataset.members)
    bad = dataset.report.get(BAD, {}).get("count", 0)
    dropped = bad + sum(entry["count"] for note, entry in dataset.report.items() if note.endswith(DROPPED))
    return {
        "rows": kept + dropped,
        "kept": kept,
        "truncated": int(dataset.column("cut").sum()),
        "dropped": dropped,
        "bad": bad,
        "tokens": int(dataset.column("tokens").sum()),
        "targets": int(dataset.column("targets").sum()),
        "cached": dataset.cached,
    }


def statistics(sets: dict[str, Dataset]) -> dict[str, dict[str, Any]]:
    """What data.json holds. Warns of validation rows that are also training rows."""
    result = {name: _counts(dataset) for name, dataset in sets.items()}
    for name, dataset in sets.items():
        if name == "train":
            continue
        seen = np.flatnonzero(np.isin(dataset.column("digest"), sets["train"].column("digest")))
        result[name]["also_in_train"] = len(seen)
        if len(seen):
            first = data.row(dataset, seen[0])
            warn(f"{len(seen)} validation row(s) are also training rows (first: {first.file}:{first.line})")
    return result


def describe(statistics: dict[str, dict[str, Any]]) -> str:
    """`statistics`, for the terminal."""
    lines = []
    for name, counts in statistics.items():
        rows = "{kept:,} of {rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {targets:,} targets".format(**counts)
        lines.append(f"Data, {name}: {rows}{', cached' if counts['cached'] else ''}")
    return "\n".join(lines)


def fingerprint(dataset: Dataset) -> str:
    """Names the tokens and targets themselves, wherever their files have moved."""
    digest = hashlib.sha256(dataset.column("digest").tobytes()).hexdigest()
    return f"{len(dataset.members)} rows, tokens {digest[:16]}"


def preview(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """The first sequences, in file order."""
    rows = (data.row(dataset, i) for i in range(len(dataset.members)))
    entries = (
        {"file": row.file, "line": row.line, "tokens": ids.tolist(), "trained": trained.astype(int).tolist()}
        for row in rows
        for ids, trained in row.sequences
    )
    return list(islice(entries, count))


def show(tokenizer: Chat, entry: dict[str, Any]) -> str:
    """A preview entry as text, with what is trained between double brackets."""
    changes = np.flatnonzero(np.diff(entry["trained"])) + 1
    texts = [decode(tokenizer, run) for run in np.split(entry["tokens"], changes)]
    shown = [f"⟦{text}⟧" if i % 2 else text for i, text in enumerate(texts)]  # the first run is never trained
    return f"--- {entry['file']}:{entry['line']}\n" + "".join(shown)

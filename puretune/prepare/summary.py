"""What a run records and shows about its data: counts, a fingerprint and a preview."""

import hashlib
from itertools import islice, zip_longest
from typing import Any

import numpy as np

import data
from data import Dataset
from puretune.prepare.held_out import seen_in
from puretune.prepare.producing import BAD, DROPPED
from puretune.template import Chat, decode
from safeio import warn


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


def _shares(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """The rows and targets that each source gives to an epoch. Partial passes vary, so the targets are an average."""
    targets, shares = dataset.column("targets"), {}
    for name in data.files_by_source(dataset):
        entries = [source for source in dataset.sources if source.name == name]
        parts = [(data.rows_of(dataset, source), data.draws(dataset, source)) for source in entries]
        epoch_targets = sum(count * targets[rows.start : rows.stop].mean() for rows, count in parts if rows)
        shares[name] = {
            "kept": sum(len(rows) for rows, _ in parts),
            "epoch_rows": sum(count for _, count in parts),
            "epoch_targets": round(epoch_targets),
        }
    for unit in ("rows", "targets"):
        total = sum(share[f"epoch_{unit}"] for share in shares.values())
        for share in shares.values():
            share[f"share_of_{unit}"] = share[f"epoch_{unit}"] / (total or 1)
    return shares


def statistics(sets: dict[str, Dataset]) -> dict[str, dict[str, Any]]:
    """What data.json holds. Warns of validation rows whose prompts are trained on."""
    result = {name: _counts(dataset) for name, dataset in sets.items()}
    if "train" not in sets:
        return result
    if sets["train"].sources:
        result["train"]["sources"] = _shares(sets["train"])
    for name, dataset in sets.items():
        if name == "train":
            continue
        seen = seen_in(sets["train"], dataset)
        result[name]["also_in_train"] = len(seen)
        if len(seen):
            first = data.row(dataset, seen[0])
            place = f"(first: {first.file}:{first.line})"
            warn(f"{len(seen)} validation row(s) are also training rows {place}, or have the first prompt of one")
    return result


def describe(statistics: dict[str, dict[str, Any]]) -> str:
    """`statistics`, for the terminal."""
    lines = []
    for name, counts in statistics.items():
        rows = "{kept:,} of {rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {targets:,} targets".format(**counts)
        lines.append(f"Data, {name}: {rows}{', cached' if counts['cached'] else ''}")
        for source, share in counts.get("sources", {}).items():
            rows = "{epoch_rows:,} rows ({share_of_rows:.1%})".format(**share)
            targets = "{epoch_targets:,} targets ({share_of_targets:.1%})".format(**share)
            lines.append(f"  {source}, {share['kept']:,} rows, gives each epoch {rows} and {targets}")
    return "\n".join(lines)


def fingerprint(dataset: Dataset) -> str:
    """Identifies a set by its tokens and targets, not by its files' names. A run resumes only if this is unchanged."""
    digest = hashlib.sha256(dataset.column("digest").tobytes()).hexdigest()
    content = f"{len(dataset.members)} rows, tokens {digest[:16]}"
    if not data.is_repeated(dataset):
        return content
    repeats = [f"{source.repeat:.12g} of {len(data.rows_of(dataset, source))}" for source in dataset.sources]
    return f"{content}, repeats {', '.join(repeats)}"


def preview(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """The first sequences, in file order; of a mixture, from each source in turn."""
    parts = [data.rows_of(dataset, one) for one in dataset.sources if one.repeat] or [range(len(dataset.members))]
    rows = (data.row(dataset, i) for turn in zip_longest(*parts) for i in turn if i is not None)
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
    shown = [f"⟦{text}⟧" if i % 2 else text for i, text in enumerate(texts)]  # the first token is never trained
    return f"--- {entry['file']}:{entry['line']}\n" + "".join(shown)

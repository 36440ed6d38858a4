"""Rows to micro-batches: flat runs of tokens with no padding, in which a shared prefix is computed once.

A micro-batch is a dict. With T tokens computed and N targets, it holds:

    tokens, positions        (T)  what to compute
    predictors, labels       (N)  for each target, the computed token that predicts it, and its id
    target_sequence, target_row   (N)  for each target, its index in `sequences` and in `rows`
    rows, sequences               the `Row`s, and all their sequences in order
    queries, keys, outputs, groups, pairs   attention's plan (see `_attention_plan`)
    weight                        1, or 0 for a filler that only keeps this process in step with the others
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from grad import Batch

_SHARED_TOKEN_COST = 1 / 32  # a shared token is not computed again, but its keys and values are gathered again
_GROUP_FILL = 0.6  # a sequence joins an attention group if it fills this much of its padded place


class Tokens(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    trained: np.ndarray  # for each id: is it predicted? Never the first.


class Row(NamedTuple):
    """Sequences that stay together, and where they came from."""

    sequences: list[Tokens]
    file: str = ""
    line: int = 0
    record: bytes = b"{}"  # the row as it was in the file, as JSON
    slot: int = 0  # its place among the step's rows
    numbers: Mapping[str, Any] = {}  # each is one number for the row, or an array with an entry for each target


def _inputs(sequence: Tokens) -> np.ndarray:
    """Nothing from the last target on predicts anything."""
    return sequence.ids[: np.flatnonzero(sequence.trained)[-1]]


def _sort_key(ids: np.ndarray) -> bytes:
    return ids.astype(">u4").tobytes()


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _attention_plan(paths: list[tuple[np.ndarray, int]], computed: int) -> Batch:
    """Plan one batched attention call for each group of sequences of like length.

    A path gives where each of a sequence's tokens is computed, and how many an earlier sequence computes for it.
    A group is (sequences, queries each, keys each, the queries' positions); `queries` and `keys` gather all groups'
    inputs, and `outputs` finds each token's result. Padding repeats a sequence's last token, and is never looked at.
    """
    # Asking again about a short shared prefix is cheaper than a mask, and lets a GPU use flash attention.
    spans = [(path, shared, shared if 4 * shared > len(path) else 0) for path, shared in paths if shared < len(path)]
    spans.sort(key=lambda span: (span[2] > 0, -len(span[0]) * (len(span[0]) - span[2])))
    grouped: list[list[tuple[np.ndarray, int, int]]] = []
    masked, most_queries, most_keys = None, 0, 0
    for path, shared, first in spans:
        most_queries, most_keys = max(most_queries, len(path) - first), max(most_keys, len(path))
        if masked != (first > 0) or (len(path) - first) * len(path) < _GROUP_FILL * most_queries * most_keys:
            masked, most_queries, most_keys = first > 0, len(path) - first, len(path)
            grouped.append([])
        grouped[-1].append((path, shared, first))

    queries, keys, groups, outputs, offset = [], [], [], np.empty(computed, np.int64), 0
    for group in grouped:
        most_queries = max(len(path) - first for path, _, first in group)
        most_keys = max(len(path) for path, _, _ in group)
        positions = np.stack([np.minimum(first + np.arange(most_queries), len(path) - 1) for path, _, first in group])
        for (path, shared, first), asked in zip(group, positions, strict=True):
            queries.append(path[asked])
            keys.append(path.take(np.arange(most_keys), mode="clip"))
            outputs[path[shared:]] = offset + np.arange(shared, len(path)) - first
            offset += most_queries
        groups.append((len(group), most_queries, most_keys, positions if group[0][2] else None))
    pairs = sum((len(path) * (len(path) + 1) - shared * (shared + 1)) // 2 for path, shared in paths)
    plan = {"queries": np.concatenate(queries), "keys": np.concatenate(keys), "outputs": outputs}
    return plan | {"groups": groups, "pairs": pairs}


def pack(rows: Sequence[Row], weight: float = 1.0) -> Batch:
    """One micro-batch. In sorted order, each sequence computes only what follows the prefix it shares with the last."""
    sequences = [sequence for row in rows for sequence in row.sequences]
    inputs = [_inputs(sequence) for sequence in sequences]
    tokens, positions, paths = [], [], {}
    previous, path, computed = np.empty(0), np.empty(0, np.int64), 0
    for i in sorted(range(len(inputs)), key=lambda i: _sort_key(inputs[i])):
        shared, length = _shared(previous, inputs[i]), len(inputs[i])
        path = np.concatenate([path[:shared], computed + np.arange(length - shared)])
        tokens.append(inputs[i][shared:])
        positions.append(np.arange(shared, length))
        previous, paths[i], computed = inputs[i], (path, shared), computed + length - shared
    targets = [np.flatnonzero(sequence.trained) for sequence in sequences]
    target_sequence = np.repeat(np.arange(len(sequences)), [len(at) for at in targets])
    arrays = {
        "tokens": np.concatenate(tokens),
        "positions": np.concatenate(positions),
        "predictors": np.concatenate([paths[i][0][at - 1] for i, at in enumerate(targets)]),
        "labels": np.concatenate([sequence.ids[at] for sequence, at in zip(sequences, targets, strict=True)]),
        "target_sequence": target_sequence,
        "target_row": np.repeat(np.arange(len(rows)), [len(row.sequences) for row in rows])[target_sequence],
        **_attention_plan(list(paths.values()), computed),
    }
    batch = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.astype(np.int64)), arrays)
    return batch | {"rows": list(rows), "sequences": sequences, "weight": weight}


def measure(batches: list[Batch], flops: Callable[[Batch], float]) -> dict[str, float]:
    """The work in some micro-batches. `tokens` counts a shared token once for each sequence."""
    real = [batch for batch in batches if batch["weight"]]
    return {
        "tokens": sum(len(sequence.ids) for batch in real for sequence in batch["sequences"]),
        "computed_tokens": sum(len(batch["tokens"]) for batch in real),
        "trained_tokens": sum(len(batch["labels"]) for batch in real),
        "flops": sum(map(flops, real)),
    }


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    with torch.cuda.device(device):  # a background thread starts out on the first GPU
        return tree_map_only(torch.Tensor, lambda tensor: tensor.pin_memory().to(device, non_blocking=True), batch)


def _split(rows: list[Row], limit: int | None = None, parts: int | None = None) -> list[list[Row]]:
    """Cut sorted rows into even runs: `parts` at most, or as few as keep each run's cost within `limit`."""
    alone, saved, previous = [], [], np.empty(0)
    for row in rows:
        inputs = sorted(map(_inputs, row.sequences), key=_sort_key)
        shared = [(1 - _SHARED_TOKEN_COST) * _shared(*pair) for pair in zip([previous, *inputs], inputs, strict=False)]
        alone.append(sum(map(len, inputs)) - sum(shared[1:]))
        saved.append(shared[0])
        previous = inputs[-1]
    ends = list(accumulate(cost - saving for cost, saving in zip(alone, saved, strict=True)))

    def cut(most: float) -> list[list[Row]]:
        runs, start = [], 0
        while start < len(rows):
            # A prefix that the first two rows share is not counted: a cut between them would only compute it twice.
            spent = ends[start] - alone[start] + (sum(saved[start + 1 : start + 2]) if limit else 0)
            stop = max(bisect.bisect_right(ends, spent + most), start + 1)
            runs.append(rows[start:stop])
            start = stop
        return runs

    loosest = limit or int(sum(alone)) + 1
    count = parts or len(cut(loosest))
    return cut(bisect.bisect_left(range(loosest), True, key=lambda most: len(cut(most)) <= count))


def deal(rows: Sequence[Row], micro_tokens: int, rank: int = 0, ranks: int = 1, lockstep: bool = False) -> list[Batch]:
    """This rank's micro-batches of a step. Every rank works out the same deal, so none has to ask another.

    Each rank gets at least one micro-batch and, in `lockstep`, as many as any other; fillers make up the number.
    """
    ordered = sorted((row._replace(slot=i) for i, row in enumerate(rows)), key=lambda r: _sort_key(r.sequences[0].ids))
    hands = [_split(hand, limit=micro_tokens) for hand in _split(ordered, parts=ranks)]
    mine = [pack(run) for run in hands[rank]] if rank < len(hands) else []
    shortest = min(ordered, key=lambda row: sum(len(sequence.ids) for sequence in row.sequences))
    return mine + [pack([shortest], weight=0.0) for _ in range(len(mine), max(map(len, hands)) if lockstep else 1)]

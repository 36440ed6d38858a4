"""Rows to micro-batches: flat runs of tokens with no padding, in which a shared prefix is computed once.

A micro-batch is a dict of the T tokens to compute and the N targets among them. docs/hacking.md lists its keys.

Two arguments recur. `lag` is how many positions before a target the model's output is read: 1 to predict the target,
and 0 to score it, as a reward model does. `reach` is `Arch.reach`, for models whose RoPE changes with a sequence's
length: two sequences share a prefix only if it gives their lengths the same number.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grad import Batch
from layers.fast import varlen
from layers.pictures import FirstIds, Pictures, first_ids, in_batch, with_own_ids

SHARED_TOKEN_COST = 1 / 32  # a shared token is not computed again, but its keys and values are gathered again
_GROUP_FILL = 0.6  # a sequence joins an attention group if it fills this much of its padded place
_ID_BITS = 32
_NO_TOKENS = np.empty(0, np.int64)


class Tokens(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    trained: np.ndarray  # for each id: is it a target? The first cannot be predicted, so it never is.


class Row(NamedTuple):
    """Sequences that stay together, and where they came from."""

    sequences: list[Tokens]
    file: str = ""
    line: int = 0
    record: bytes = b"{}"  # the row as it was in the file, as JSON
    slot: int = 0  # its place among the step's rows
    numbers: Mapping[str, Any] = {}  # each is one number for the row, or an array with an entry for each target
    pictures: Pictures = ()


Reach = Callable[[int], int]  # from a sequence's length to a number that stands for its RoPE frequencies
_Inputs = Callable[[Row], list[np.ndarray]]


class _Path(NamedTuple):
    """Where in a micro-batch each of a sequence's tokens is computed."""

    places: np.ndarray
    shared: int  # this many of its first tokens are computed for an earlier sequence

    @property
    def first_query(self) -> int:
        """A short shared prefix gets queries of its own again, which is cheaper than the mask that it would need."""
        return self.shared if 4 * self.shared > len(self.places) else 0

    @property
    def query_count(self) -> int:
        return len(self.places) - self.first_query


def sort_key(ids: np.ndarray) -> bytes:
    """In this order, sequences that share a prefix are neighbours."""
    return ids.astype(">u8").tobytes()


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def marked_at_the_end(ids: Sequence[int] | np.ndarray) -> Tokens:
    """A sequence whose output is wanted at its last token alone: for a score, or for a reply's first token."""
    return Tokens(np.asarray(ids), np.arange(len(ids)) == len(ids) - 1)


def _targets(sequence: Tokens, lag: int) -> np.ndarray:
    """The targets' positions."""
    positions = np.flatnonzero(sequence.trained)
    return positions[positions >= lag]


def _inputs(row: Row, lag: int, reach: Reach | None, picture_ids: FirstIds) -> list[np.ndarray]:
    """The ids to compute for each of a row's sequences, up to the token that predicts its last target.

    Two prefixes are shared if these numbers are equal. So each picture's tokens get ids of their own, and a sequence's
    reach goes into the high bits of its ids.
    """
    inputs = []
    for sequence in row.sequences:
        ids = with_own_ids(sequence.ids, row.pictures, picture_ids)
        ids = ids[: _targets(sequence, lag)[-1] - lag + 1]
        inputs.append(ids + (reach(len(sequence.ids)) << _ID_BITS) if reach else ids)
    return inputs


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64))


def _lay_out(inputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, dict[int, _Path]]:
    """The tokens to compute, their positions, and each sequence's path through them.

    In sorted order, each sequence adds only what follows the prefix that it shares with the one before.
    """
    tokens, positions, paths = [], [], {}
    previous, places, computed = _NO_TOKENS, _NO_TOKENS, 0
    for i in sorted(range(len(inputs)), key=lambda i: sort_key(inputs[i])):
        ids = inputs[i]
        shared = common_length(previous, ids)
        added = len(ids) - shared
        tokens.append(ids[shared:])
        positions.append(np.arange(shared, len(ids)))
        places = np.concatenate([places[:shared], computed + np.arange(added)])
        paths[i] = _Path(places, shared)
        previous, computed = ids, computed + added
    return np.concatenate(tokens), np.concatenate(positions), paths


def _runs(paths: list[_Path]) -> tuple[tuple[int, int, int], ...]:
    """The tokens that each path adds: (start, stop, the token before them, or -1)."""
    runs = []
    for places, shared in paths:
        runs.append((int(places[shared]), int(places[-1]) + 1, int(places[shared - 1]) if shared else -1))
    return tuple(runs)


def _groups(paths: list[_Path]) -> list[list[_Path]]:
    """Paths of like size, largest first. Those that need a mask are kept apart from those that do not."""
    paths = sorted(paths, key=lambda path: (path.first_query > 0, -path.query_count * len(path.places)))
    groups: list[list[_Path]] = []
    masked, most_queries, most_keys = None, 0, 0
    for path in paths:
        queries, keys = path.query_count, len(path.places)
        most_queries, most_keys = max(most_queries, queries), max(most_keys, keys)
        is_too_small = queries * keys < _GROUP_FILL * most_queries * most_keys
        if is_too_small or masked != (path.first_query > 0):
            masked, most_queries, most_keys = path.first_query > 0, queries, keys
            groups.append([])
        groups[-1].append(path)
    return groups


def _attention_plan(paths: list[_Path], computed: int) -> Batch:
    """For attention's plain formula: plan one batched call for each group of paths.

    A group is (sequences, queries each, keys each, the queries' positions if it needs a mask). `queries` and `keys`
    gather all groups' inputs, and `outputs` finds each token's result. Padding repeats a sequence's last token, and
    is never looked at.
    """
    queries, keys, groups = [], [], []
    outputs, offset = np.empty(computed, np.int64), 0
    for group in _groups(paths):
        most_queries = max(path.query_count for path in group)
        most_keys = max(len(path.places) for path in group)
        positions = []
        for path in group:
            length = len(path.places)
            positions.append(np.minimum(path.first_query + np.arange(most_queries), length - 1))
            queries.append(path.places[positions[-1]])
            keys.append(path.places.take(np.arange(most_keys), mode="clip"))
            outputs[path.places[path.shared :]] = offset + np.arange(path.shared, length) - path.first_query
            offset += most_queries
        needs_mask = group[0].first_query > 0
        groups.append((len(group), most_queries, most_keys, _tensor(np.stack(positions)) if needs_mask else None))
    return {
        "queries": _tensor(np.concatenate(queries)),
        "keys": _tensor(np.concatenate(keys)),
        "outputs": _tensor(outputs),
        "groups": groups,
        "pairs": sum(sum(range(path.shared + 1, len(path.places) + 1)) for path in paths),
    }


def _with_numbers(batch: Batch) -> Batch:
    """Add each of the rows' numbers as one tensor, with an entry for each row or for each target."""
    batch, rows = dict(batch), batch["rows"]
    for name, first in rows[0].numbers.items():
        if name in batch:
            raise ValueError(f"a row's number cannot be called {name!r}: the batch has that key already")
        if np.ndim(first) == 0:
            batch[name] = torch.tensor([float(row.numbers[name]) for row in rows])
        else:
            batch = with_values(batch, name, torch.cat([torch.as_tensor(row.numbers[name]) for row in rows]))
    return batch


def pack(rows: Sequence[Row], weight: float = 1.0, lag: int = 1, reach: Reach | None = None) -> Batch:
    """One micro-batch. Its loss is multiplied by `weight`."""
    sequences = [sequence for row in rows for sequence in row.sequences]
    picture_ids = first_ids(row.pictures for row in rows)
    tokens, positions, paths = _lay_out([ids for row in rows for ids in _inputs(row, lag, reach, picture_ids)])

    predictors, labels, target_sequence = [], [], []
    for i, sequence in enumerate(sequences):
        targets = _targets(sequence, lag)
        predictors.append(paths[i].places[targets - lag])
        labels.append(sequence.ids[targets])
        target_sequence.append(np.full(len(targets), i))
    row_of_sequence = np.repeat(np.arange(len(rows)), [len(row.sequences) for row in rows])
    in_order = [paths[i] for i in range(len(sequences))]
    computing = [path for path in paths.values() if path.shared < len(path.places)]  # the others add no token

    batch = {
        "tokens": _tensor(tokens % 2**_ID_BITS),
        "positions": _tensor(positions),
        "predictors": _tensor(np.concatenate(predictors)),
        "labels": _tensor(np.concatenate(labels)),
        "target_sequence": _tensor(np.concatenate(target_sequence)),
        "target_row": _tensor(row_of_sequence[np.concatenate(target_sequence)]),
        "per_target": ("predictors", "labels", "target_sequence", "target_row"),
        "paths": _tensor(np.concatenate([path.places for path in in_order])),
        "lengths": [len(path.places) for path in in_order],
        "shared": [path.shared for path in in_order],
        "runs": _runs(computing),
        "rows": list(rows),
        "sequences": sequences,
        "weight": weight,
    }
    if reach:
        batch["reach"] = _tensor(tokens >> _ID_BITS)
    if picture_ids:
        pictures = [row.pictures for row in rows for _ in row.sequences]
        shown = [(sequence.ids, pictures[i], paths[i].places) for i, sequence in enumerate(sequences)]
        batch.update(in_batch(tokens % 2**_ID_BITS, picture_ids, shown))
    batch.update(varlen.plan([path.places for path in computing], [path.shared for path in computing]))
    batch.update(_attention_plan(computing, len(tokens)))
    return _with_numbers(batch)


def with_values(batch: Batch, name: str, values: Tensor) -> Batch:
    """The batch with one more tensor that has an entry for each target."""
    if len(values) != len(batch["labels"]):
        raise ValueError(f"{name!r} has {len(values)} entries for {len(batch['labels'])} targets")
    return batch | {name: values, "per_target": (*batch["per_target"], name)}


def by_row(values: Tensor, batch: Batch) -> list[Tensor]:
    """Values with an entry for each target, as one piece for each of the batch's rows."""
    return list(values.split(torch.bincount(batch["target_row"]).tolist()))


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
    def move(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        pinned = value.pin_memory() if value.is_cpu and device.type == "cuda" else value
        return pinned.to(device, non_blocking=True)

    if device.type == "cpu":
        return batch
    # A background thread starts out on the first GPU.
    with torch.accelerator.device_index(device.index) if device.type == "cuda" else nullcontext():
        moved = {key: move(value) for key, value in batch.items()}
        moved["groups"] = [tuple(map(move, group)) for group in batch["groups"]]
    return moved


def _costs(rows: list[Row], inputs_of: _Inputs, shared_cost: float) -> tuple[list[float], list[float]]:
    """For each row: the tokens that it costs alone, and how many of them it saves by following the row before."""
    alone, saved, previous = [], [], _NO_TOKENS
    for row in rows:
        inputs = sorted(inputs_of(row), key=sort_key)
        savings = [(1 - shared_cost) * common_length(a, b) for a, b in pairwise([previous, *inputs])]
        alone.append(sum(map(len, inputs)) - sum(savings[1:]))
        saved.append(savings[0])
        previous = inputs[-1]
    return alone, saved


def _split(
    rows: list[Row], inputs_of: _Inputs, shared_cost: float, limit: int | None = None, parts: int | None = None
) -> list[list[Row]]:
    """Cut sorted rows into even runs: `parts` at most, or as few as keep each run's cost within `limit`."""
    alone, saved = _costs(rows, inputs_of, shared_cost)
    cost_up_to = list(accumulate(cost - saving for cost, saving in zip(alone, saved, strict=True)))

    def cut(most: float) -> list[list[Row]]:
        """Cut greedily into runs that cost at most this much. A row that costs more is a run by itself."""
        runs, start = [], 0
        while start < len(rows):
            free = cost_up_to[start] - alone[start]  # a run's first row follows no other, so it pays in full
            if limit and start + 1 < len(rows):
                free += saved[start + 1]  # a cut between the first two rows would only compute their prefix twice
            stop = max(bisect.bisect_right(cost_up_to, free + most), start + 1)
            runs.append(rows[start:stop])
            start = stop
        return runs

    loosest = limit or int(sum(alone)) + 1
    count = parts or len(cut(loosest))
    tightest = bisect.bisect_left(range(loosest), True, key=lambda most: len(cut(most)) <= count)
    return cut(tightest)


def deal(
    rows: Sequence[Row],
    micro_tokens: int,
    rank: int = 0,
    ranks: int = 1,
    lockstep: bool = False,
    lag: int = 1,
    reach: Reach | None = None,
    shared_cost: float = 0.0,
) -> list[Batch]:
    """This rank's micro-batches of a step. Every rank works out the same deal, so none has to ask another.

    Each rank gets at least one micro-batch, and in `lockstep` as many as any other. Fillers of weight 0 make that up.
    `shared_cost` is the memory that a shared token takes in each sequence, as a share of a computed one's.
    """
    numbered = [row._replace(slot=i) for i, row in enumerate(rows)]
    numbered.sort(key=lambda row: (row.pictures, sort_key(row.sequences[0].ids)))
    picture_ids = first_ids(row.pictures for row in rows)
    inputs_of = partial(_inputs, lag=lag, reach=reach, picture_ids=picture_ids)
    by_rank = _split(numbered, inputs_of, SHARED_TOKEN_COST, parts=ranks)
    shared_cost = max(shared_cost, SHARED_TOKEN_COST)
    of_each_rank = [_split(mine, inputs_of, shared_cost, limit=micro_tokens) for mine in by_rank]
    mine = [pack(run, lag=lag, reach=reach) for run in of_each_rank[rank]] if rank < len(of_each_rank) else []

    wanted = max(map(len, of_each_rank)) if lockstep else 1
    shortest = min(numbered, key=lambda row: sum(len(sequence.ids) for sequence in row.sequences))
    return mine + [pack([shortest], weight=0.0, lag=lag, reach=reach) for _ in range(wanted - len(mine))]

"""Keeps validation rows unseen: which rows ask the same thing, and a split that leaves such rows on one side."""

from collections.abc import Sequence

import numpy as np

import data
from data import Dataset
from puretune.template import Message
from safeio import require, say


def prompts_in(messages: Sequence[Message]) -> tuple[str, str]:
    """A conversation's first prompt and its whole prompt: the turns before the first answer, and before the last."""
    roles = [message["role"] for message in messages]
    question = roles.index("user") if "user" in roles else 0
    answers = [i for i, role in enumerate(roles) if role == "assistant" and i > question]
    first, whole = min(answers, default=len(roles)), len(roles) - (roles[-1] == "assistant")
    texts = [f"{message['role']}\0{message['content'].strip()}\0" for message in messages]
    return "".join(texts[:first]), "".join(texts[:whole])


def _whole_groups(keys: np.ndarray, places: np.ndarray, wanted: int, sources: list[range]) -> np.ndarray:
    """For each row, whether it is held out. Rows with equal keys are a group, and groups are taken by their `places`.

    A group is passed over if it would make more than `wanted` rows. If all would, the smallest is taken.
    """
    _, firsts, group_of, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    free = np.argsort(places[firsts])
    for rows in filter(None, sources):  # each source keeps its largest group, so that some of it is trained
        own = np.unique(group_of[rows.start : rows.stop])
        largest = own[np.lexsort([places[firsts[own]], sizes[own]])[-1]]
        free = free[free != largest]
    taken, room = [], wanted
    for group, size in zip(free.tolist(), sizes[free].tolist(), strict=True):
        if size <= room:
            taken.append(group)
            room -= size
    return np.isin(group_of, taken or free[np.argsort(sizes[free], kind="stable")[:1]])


def split(dataset: Dataset, fraction: float, seed: int, by_prompt: bool) -> tuple[Dataset, Dataset]:
    """Hold out a random share of the rows. Returns the training set and the held-out set, both in file order."""
    count = len(dataset.members)
    wanted, places = max(round(fraction * count), 1), np.argsort(np.random.RandomState([seed, 0]).permutation(count))
    require(wanted < count, f"--data.val-fraction leaves none of the {count} rows to train on")
    sources = [data.rows_of(dataset, source) for source in dataset.sources] or [range(count)]
    is_held = places < wanted
    # If all rows begin alike, as they do with examples in the prompt, then more of a row has to tell them apart.
    for column in ("first_prompt", "prompt", "digest") if by_prompt else ():
        if (in_groups := _whole_groups(dataset.column(column), places, wanted, sources)).any():
            if (in_groups != is_held).any():
                say(f"Rows that share a prompt stay on one side, so {in_groups.sum():,} of {count:,} are held out.")
            is_held = in_groups
            break
    held_out = dataset._replace(members=dataset.members[is_held], report={}, sources=())
    return dataset._replace(members=dataset.members[~is_held]), held_out


def seen_in(train: Dataset, held_out: Dataset) -> np.ndarray:
    """The indices of the held-out rows that have the first prompt, or all the tokens, of a training row."""
    same_prompt, same_row = (np.isin(held_out.column(name), train.column(name)) for name in ("first_prompt", "digest"))
    return np.flatnonzero(same_prompt | same_row)

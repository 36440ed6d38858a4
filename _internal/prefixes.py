"""Sequences of ids, in an order in which those that share a prefix are neighbours."""

import numpy as np


def sort_key(ids: np.ndarray) -> bytes:
    return ids.astype(">u8").tobytes()


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length

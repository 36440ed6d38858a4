"""Packing rows into a batch."""

import numpy as np

import pack


def test_a_shared_prefix_is_computed_once_and_ranks_get_even_work():
    rows = [pack.Row([pack.Tokens(np.r_[[i % 2] * 100, [i + 2] * 11], np.arange(111) >= 100)]) for i in range(8)]
    assert [len(batch["tokens"]) for batch in pack.deal(rows, 10**6)] == [2 * 100 + 8 * 10]
    assert [[len(batch["tokens"]) for batch in pack.deal(rows, 99, rank, 2)] for rank in (0, 1)] == [[140], [140]]


# Hooks and users' functions


def test_a_first_token_that_is_marked_is_no_target():
    batch = pack.pack([pack.Row([pack.Tokens(np.array([5, 6, 7]), np.ones(3, bool))])])
    assert (batch["labels"].tolist(), batch["predictors"].tolist()) == ([6, 7], [0, 1])

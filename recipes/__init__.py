"""Objectives on train.py's loop, one in each file: its options, rows, loss and `main`. Copy one to make another.

They sample and score with rollout/. _reference.py is DPO's cache of the starting model's log-probabilities.
"""

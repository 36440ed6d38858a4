"""Objectives on train.py's loop, one in each file: its options, rows, loss and `main`. Copy one to make another.

The files with an underscore are their parts: a reference's log-probabilities, sampled episodes, and rewards.
"""

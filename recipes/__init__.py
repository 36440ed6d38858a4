"""Objectives on train.py's loop, one in each file: its options, rows, loss and `main`.

`puretune copy dpo mine.py` gives you one to change. They sample and score with puretune/rollout/.
"""

"""Objectives on train.py's loop, one in each file: its `Config`, rows, loss and `run`.

`puretune copy dpo mine.py` gives you one to change. They sample and score with puretune/rollout/.
"""

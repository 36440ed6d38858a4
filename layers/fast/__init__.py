"""Fast paths: each gives the numbers of a formula in layers/ or model.py, in less time or memory.

You need not read them to change the model. layers/formulas.py turns one off as soon as its formula is edited.
"""

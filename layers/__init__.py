"""The mathematics that a block can use, one piece in each file. decoder.py describes a block, and model.py runs it.

A piece is a frozen dataclass of its settings. `modules` lists its weights, and its other methods are pure functions.
Where one says `if "name" in w.fast`, a fast path from fast/ takes the place of the formula that follows.

Shapes: T tokens computed, N targets, D width, V vocabulary, H heads, K head size, S sequences, Q queries, L keys.
"""

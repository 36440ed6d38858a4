"""The mathematics that a block can use, one piece in each file. decoder.py says how the pieces fit together.

A piece is a frozen dataclass of its settings. `modules` lists its weights, and its other methods are pure functions.

Shapes: T tokens computed, N targets, D width, V vocabulary, H heads, K head size, S sequences, Q queries, L keys.
"""

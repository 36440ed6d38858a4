"""Quantized weights: how checkpoints store them, and how 4-bit ones stay packed in memory."""

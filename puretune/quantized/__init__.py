"""Weights in four bits: how they are packed, and how checkpoints store them."""

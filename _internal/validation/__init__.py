"""The parts of evaluate.py: token accuracy, replies and their rewards, rows' own losses, and an evaluation's output."""

"""The end of a run: which step is exported, its model card, and the metrics as a table and a picture."""

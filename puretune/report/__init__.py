"""The end of a run: its model card, its last lines, and the metrics as a table and a picture."""

"""What a run tells of itself: its model card, and its metrics as a table and a picture."""

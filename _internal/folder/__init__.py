"""A run folder: where its files are, and how they are told from the user's."""

"""Running a chat template, which is a stranger's code, within limits."""

"""What sample.py does: a reply as it is written, a conversation, and the answers to a file."""

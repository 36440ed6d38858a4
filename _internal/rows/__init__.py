"""The shapes of records: chats, pairs, prompts and their parts. rows/ offers them to users."""

from puretune.chat.tokens import with_bos  # noqa: F401  TEMPORARY

from puretune.chat import with_bos  # noqa: F401  TEMPORARY

from puretune.hf.changes import quantized  # noqa: F401  TEMPORARY

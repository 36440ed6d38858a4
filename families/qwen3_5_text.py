from families.qwen3_5 import describe_text  # noqa: F401  TEMPORARY

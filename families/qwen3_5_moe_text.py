from families.qwen3_5_moe import describe_text  # noqa: F401  TEMPORARY

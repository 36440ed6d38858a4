from families.gemma3 import describe_text  # noqa: F401  TEMPORARY

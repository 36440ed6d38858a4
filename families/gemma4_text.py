from families.gemma4 import describe_text  # noqa: F401  TEMPORARY

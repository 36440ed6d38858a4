from families.gemma4 import describe_unified  # noqa: F401  TEMPORARY

from families.gemma4 import describe_unified_text  # noqa: F401  TEMPORARY

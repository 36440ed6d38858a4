from families.idefics3 import describe  # noqa: F401  TEMPORARY

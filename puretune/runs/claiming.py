from puretune.runs.opening import claim  # noqa: F401  TEMPORARY

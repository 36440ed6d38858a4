from puretune.hf.exports import small_files, write_weights  # noqa: F401  TEMPORARY

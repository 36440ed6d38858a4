from puretune.images.sources import take_pictures, unwrapped  # noqa: F401  TEMPORARY

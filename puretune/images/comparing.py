from puretune.images.marking import conversation  # noqa: F401  TEMPORARY
from puretune.images.processing import model_inputs, with_picture_tokens  # noqa: F401  TEMPORARY

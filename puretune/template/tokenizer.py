"""The tokenizer that a template writes for."""

from tokenizers import Tokenizer

from safeio import UserError


def load_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises a bare Exception
        raise UserError(f"cannot read the model's tokenizer.json: {error}") from None

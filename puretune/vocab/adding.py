"""Add tokens to a model's tokenizer."""

from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken

from puretune.template.tokenizer import load_tokenizer
from puretune.vocab.settings import TOKEN_FLAGS, Files, is_text, settings
from puretune.vocab.tokenizer import whole_tokenizer
from safeio import require, to_json


def with_tokens(files: Files, tokens: Sequence[str], template: str) -> tuple[Files, dict[int, list[int]]]:
    """The files; and for each token's id, the ids that it had before. Those that the template writes are special."""
    before, after = (load_tokenizer(whole_tokenizer(files)) for _ in range(2))
    before.no_padding()
    before.no_truncation()
    pieces: dict[Any, list[int]] = {}
    for text in tokens:
        require(text and is_text(text), f"--model.add-tokens: {text!r} cannot be a token")
        spelled, known = before.encode(text, add_special_tokens=False).ids, before.token_to_id(text)
        # A vocabulary has spellings of its own: in a byte-level one, "é" names a single byte.
        means_another = known is not None and before.decode([known], skip_special_tokens=False) != text
        require(not means_another, f"--model.add-tokens: the vocabulary uses {text!r} as its name for other text")
        if spelled != [known]:
            after.add_tokens([AddedToken(text, special=text in template, normalized=False)])
        pieces[after.token_to_id(text)] = spelled if known is None else [known]

    files = {**files, "tokenizer.json": after.to_str().encode()}
    config = settings(files, "tokenizer_config.json")
    if "added_tokens_decoder" in config:  # transformers then takes this list for the whole truth
        added = settings(files, "tokenizer.json")["added_tokens"]
        listed = {str(token["id"]): {key: token[key] for key in ("content", *TOKEN_FLAGS)} for token in added}
        files["tokenizer_config.json"] = to_json({**config, "added_tokens_decoder": listed}).encode()
    return files, pieces

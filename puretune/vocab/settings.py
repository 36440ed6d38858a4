"""Reads the JSON files beside a tokenizer, and checks the type of each value that we use."""

import json
import re
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from safeio import UserError, require

Files = dict[str, bytes]  # a model folder's small files, by name
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Text = Annotated[str, Field(min_length=0)]  # with any constraint, pydantic also refuses text that is not valid Unicode
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_IdAsText = Annotated[str, Field(pattern=r"^\d{1,9}$")]


class _FlaggedToken(BaseModel):
    content: Text
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _NumberedToken(_FlaggedToken):
    id: _Id


class _NamedTemplate(BaseModel):
    name: Text
    template: Text


_Token = Text | _FlaggedToken

# A rule has a pattern of keys, the type of their values unless they are null, and that type in an error's words.
_Rule = tuple[str, Any, str]
_ID_RULES: list[_Rule] = [
    ("eos_token_id", _Id | list[_Id], "a token id or a list of them"),
    ("(bos|pad)_token_id", int | list[_Id], "a token id"),  # a negative id means that there is no such token
]
_TOKEN_RULES: list[_Rule] = [
    ("(bos|eos|unk|pad|sep|cls|mask)_token", _Token, "a token's text"),
    ("(additional|extra)_special_tokens", list[_Token] | dict[str, _Token], "a list of tokens"),
]
_RULES: dict[str, list[_Rule]] = {
    "config.json": _ID_RULES,
    "generation_config.json": _ID_RULES,
    "special_tokens_map.json": _TOKEN_RULES,
    "added_tokens.json": [("(?s).*", _Id, "a token id")],
    "tokenizer_config.json": [
        *_TOKEN_RULES,
        ("added_tokens_decoder", dict[_IdAsText, _Token], "an object of tokens by their ids"),
        ("legacy|add_prefix_space", bool, "true or false"),
        ("tokenizer_class", Text, "text"),
        ("chat_template", Text | list[_NamedTemplate], "text, or a list of objects with a name and a template"),
    ],
    "tokenizer.json": [
        ("added_tokens", list[_NumberedToken], "a list of tokens with their ids"),
        ("model|normalizer|pre_tokenizer", dict, "an object"),
    ],
}
_validator = cache(TypeAdapter)


def has_type(value: Any, kind: Any) -> bool:
    try:
        _validator(kind).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


def settings(files: Files, name: str) -> dict[str, Any]:
    """One file's values, exactly as it has them. A file that is missing counts as empty."""
    try:
        values = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"the model's {name} is not valid JSON: {error}") from None
    require(isinstance(values, dict), f"the model's {name} should hold one JSON object")
    for pattern, kind, wanted in _RULES[name]:
        for key, value in values.items():
            if value is not None and re.fullmatch(pattern, key) and not has_type(value, kind):
                raise UserError(f"the model's {name}: {key} should be {wanted}, not {json.dumps(value):.80}")
    return values


def check(files: Files) -> None:
    """Raise a UserError that names the file and the key, if a token's setting has the wrong type."""
    for name in _RULES.keys() - {"tokenizer.json"}:  # that file is large, so it is checked only when it is needed
        settings(files, name)


def text_of(token: Any) -> str:
    """A token is given as its text, or as an object with flags."""
    return token.get("content", "") if isinstance(token, dict) else token


def named_tokens(files: Files) -> dict[str, Any]:
    """bos_token, eos_token and the like, each as text or as an object with flags."""
    config, older = settings(files, "tokenizer_config.json"), settings(files, "special_tokens_map.json")
    values = {**older, **config} if "added_tokens_decoder" in config else {**config, **older}  # as in transformers
    return {key: value for key, value in values.items() if key.endswith("_token") and has_type(value, _Token)}

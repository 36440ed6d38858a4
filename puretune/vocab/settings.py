"""The JSON files beside a tokenizer, read with the type of each value that we use checked."""

import json
import re
from collections.abc import Callable
from typing import Any

from safeio import UserError, require

Files = dict[str, bytes]  # a model folder's small files, by name
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _is_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_ids(value: Any) -> bool:
    return all(map(_is_id, value)) if isinstance(value, list) else _is_id(value)


def is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool)


def _is_token(value: Any) -> bool:
    if not isinstance(value, dict):
        return is_text(value)
    return is_text(value.get("content")) and all(_is_switch(value.get(flag, False)) for flag in TOKEN_FLAGS)


def _is_tokens(value: Any) -> bool:
    tokens = list(value.values()) if isinstance(value, dict) else value
    return isinstance(tokens, list) and all(map(_is_token, tokens))


def _is_tokens_by_id(value: Any) -> bool:
    return isinstance(value, dict) and all(key.isdecimal() and len(key) < 10 for key in value) and _is_tokens(value)


def _is_numbered_tokens(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(token, dict) and _is_token(token) and _is_id(token.get("id")) for token in value)


def _is_named_template(value: Any) -> bool:
    return isinstance(value, dict) and is_text(value.get("name")) and is_text(value.get("template"))


def _is_template(value: Any) -> bool:
    return all(map(_is_named_template, value)) if isinstance(value, list) else is_text(value)


# For each file: a pattern of keys, the test that their values must pass unless they are null, and what that asks for.
_Rule = tuple[str, Callable[[Any], bool], str]
_ID_RULES: list[_Rule] = [
    ("eos_token_id", _is_ids, "a token id or a list of them"),
    ("(bos|pad)_token_id", lambda value: type(value) is int or _is_ids(value), "a token id"),  # below 0 for none
]
_TOKEN_RULES: list[_Rule] = [
    ("(bos|eos|unk|pad|sep|cls|mask)_token", _is_token, "a token's text"),
    ("(additional|extra)_special_tokens", _is_tokens, "a list of tokens"),
]
_RULES: dict[str, list[_Rule]] = {
    "config.json": _ID_RULES,
    "generation_config.json": _ID_RULES,
    "special_tokens_map.json": _TOKEN_RULES,
    "added_tokens.json": [("(?s).*", _is_id, "a token id")],
    "tokenizer_config.json": [
        *_TOKEN_RULES,
        ("added_tokens_decoder", _is_tokens_by_id, "an object of tokens by their ids"),
        ("legacy|add_prefix_space", _is_switch, "true or false"),
        ("tokenizer_class", is_text, "text"),
        ("chat_template", _is_template, "text, or a list of objects with a name and a template"),
    ],
    "tokenizer.json": [
        ("added_tokens", _is_numbered_tokens, "a list of tokens with their ids"),
        ("model|normalizer|pre_tokenizer", lambda value: isinstance(value, dict), "an object"),
    ],
}


def settings(files: Files, name: str) -> dict[str, Any]:
    """One file's values; none if the folder lacks it."""
    try:
        values = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"the model's {name} is not valid JSON: {error}") from None
    require(isinstance(values, dict), f"the model's {name} should hold one JSON object")
    for pattern, passes, wanted in _RULES[name]:
        for key, value in values.items():
            if value is not None and re.fullmatch(pattern, key) and not passes(value):
                raise UserError(f"the model's {name}: {key} should be {wanted}, not {json.dumps(value):.80}")
    return values


def check(files: Files) -> None:
    """Raise a UserError that names the file and the key, if a token's setting has the wrong type."""
    for name in _RULES.keys() - {"tokenizer.json"}:  # that one is large, and is checked when it is opened
        settings(files, name)


def text_of(token: Any) -> str:
    """A token is given as its text, or as an object with flags."""
    return token.get("content", "") if isinstance(token, dict) else token


def named_tokens(files: Files) -> dict[str, Any]:
    """bos_token, eos_token and the like, each as text or as an object with flags."""
    config, older = settings(files, "tokenizer_config.json"), settings(files, "special_tokens_map.json")
    values = {**older, **config} if "added_tokens_decoder" in config else {**config, **older}  # as in transformers
    return {key: value for key, value in values.items() if key.endswith("_token") and _is_token(value)}

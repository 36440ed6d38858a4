"""A model folder's tokenizer files: read as transformers reads them, and written back as they were trained.

transformers changes what tokenizer.json says by the files beside it, and so do we. The result is one tokenizer.json
that needs no such changes. We train with that file and export it, so training and inference get the same ids.
"""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from tokenizers import AddedToken, pre_tokenizers

from puretune.template import Chat, load_tokenizer, make_chat
from safeio import UserError, require, to_json

Files = dict[str, bytes]  # a model folder's small files, by name
_Values = dict[str, Any]  # an object in one of those files
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN2_WORDS = r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# The files' values, whose types are checked

_Text = Annotated[str, Field(min_length=0)]  # with any constraint, pydantic also refuses text that is not valid Unicode
_Id = Annotated[int, Field(ge=0, lt=2**31)]
_IdAsText = Annotated[str, Field(pattern=r"^\d{1,9}$")]


class _FlaggedToken(BaseModel):
    content: _Text
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class _NumberedToken(_FlaggedToken):
    id: _Id


class _NamedTemplate(BaseModel):
    name: _Text
    template: _Text


_Token = _Text | _FlaggedToken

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
        ("tokenizer_class", _Text, "text"),
        ("chat_template", _Text | list[_NamedTemplate], "text, or a list of objects with a name and a template"),
    ],
    "tokenizer.json": [
        ("added_tokens", list[_NumberedToken], "a list of tokens with their ids"),
        ("model|normalizer|pre_tokenizer", dict, "an object"),
    ],
}
_SMALL_FILES = _RULES.keys() - {"tokenizer.json"}  # that one is parsed only when it is needed
_validator = cache(TypeAdapter)


def _has_type(value: Any, kind: Any) -> bool:
    try:
        _validator(kind).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


def _settings(files: Files, name: str) -> _Values:
    """One file's values, exactly as it has them. A file that is missing counts as empty."""
    values = json.loads(files.get(name, b"{}"))
    for pattern, kind, wanted in _RULES[name]:
        for key, value in values.items():
            if value is not None and re.fullmatch(pattern, key) and not _has_type(value, kind):
                raise UserError(f"the model's {name}: {key} should be {wanted}, not {json.dumps(value):.80}")
    return values


def _text_of(token: Any) -> str:
    """A token is given as its text, or as an object with flags."""
    return token.get("content", "") if isinstance(token, dict) else token


def _named_tokens(files: Files) -> _Values:
    """bos_token, eos_token and the like, each as text or as an object with flags."""
    config, older = _settings(files, "tokenizer_config.json"), _settings(files, "special_tokens_map.json")
    values = {**older, **config} if "added_tokens_decoder" in config else {**config, **older}  # as in transformers
    return {key: value for key, value in values.items() if key.endswith("_token") and _has_type(value, _Token)}


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _part_with_eos(config: _Values) -> _Values:
    """The part of config.json that holds eos_token_id. A model with an image tower may keep it in text_config."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) and "eos_token_id" not in config else config


def stop_ids(files: Files) -> list[int]:
    fallback = _part_with_eos(_settings(files, "config.json")).get("eos_token_id")
    return _as_list(_settings(files, "generation_config.json").get("eos_token_id", fallback))


def _added_texts(files: Files) -> dict[int, str]:
    return {token["id"]: token["content"] for token in _settings(files, "tokenizer.json").get("added_tokens") or []}


def _special_texts(files: Files) -> dict[str, str]:
    """bos_token, eos_token and the like. config.json's ids stand in where the tokenizer's files say nothing."""
    texts = {name: _text_of(token) for name, token in _named_tokens(files).items()}
    mentioned = _settings(files, "special_tokens_map.json").keys() | _settings(files, "tokenizer_config.json").keys()
    for name in {"bos_token", "eos_token"} - mentioned:
        token_id = _settings(files, "config.json").get(f"{name}_id")
        if isinstance(token_id, int) and (text := _added_texts(files).get(token_id)):
            texts[name] = text
    return texts


# The tokenizer


def _class_of(config: _Values) -> str:
    return (config.get("tokenizer_class") or "").removesuffix("Fast")


def _as_token(given: str | _Values, **defaults: bool) -> _Values:
    flags = {flag: given[flag] for flag in _FLAGS if flag in given} if isinstance(given, dict) else {}
    return {"content": _text_of(given), **defaults, **flags}


def _special_tokens(files: Files) -> list[_Values]:
    tokens = list(_named_tokens(files).values())
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        values = _settings(files, name)
        more = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
        tokens += more.values() if isinstance(more, dict) else more
    return [_as_token(token, special=True, normalized=False) for token in tokens if _text_of(token)]


def _tokens_to_add(files: Files, added: list[_Values]) -> list[_Values]:
    """The tokens in the other files that tokenizer.json lacks, or has with other flags, in the order of their ids."""
    known = {token["content"]: token for token in added}
    special = _special_tokens(files)
    listed = _settings(files, "tokenizer_config.json").get("added_tokens_decoder")
    if listed is not None:
        tokens = [_as_token(listed[key]) for key in sorted(listed, key=int)]
    else:  # older folders have added_tokens.json instead
        ids = {text: i for text, i in _settings(files, "added_tokens.json").items() if i is not None}
        specials = {token["content"] for token in special}
        texts = [text for text in sorted(ids, key=ids.__getitem__) if text not in known]
        tokens = [_as_token(text, special=text in specials, normalized=text not in specials) for text in texts]
    tokens = [token for token in tokens if not token.items() <= known.get(token["content"], {}).items()]
    have = known.keys() | {token["content"] for token in tokens}
    return tokens + [token for token in special if token["content"] not in have]


def _prepend_scheme(config: _Values, hides_special_tokens: bool) -> str | None:
    """Where transformers' Llama class puts the ▁ instead. None if the rule in tokenizer.json can stay."""
    if _class_of(config) != "LlamaTokenizer":
        return None
    if config.get("add_prefix_space") is False:
        return "never"
    if config.get("legacy") is False or hides_special_tokens:
        return "always" if config.get("legacy") else "first"
    return None


def _whole_tokenizer(files: Files) -> bytes:
    """tokenizer.json with all that the other files add to it. If they add nothing, its bytes are unchanged."""
    spec, config = _settings(files, "tokenizer.json"), _settings(files, "tokenizer_config.json")
    missing = _tokens_to_add(files, spec.get("added_tokens") or [])
    # Llama 2's file puts a ▁ before every stretch of text between special tokens.
    prepends_a_space = '"Prepend"' in json.dumps(spec.get("normalizer"))
    if not missing and not prepends_a_space:
        return files["tokenizer.json"]
    tokenizer = load_tokenizer(files["tokenizer.json"])
    tokenizer.add_tokens([AddedToken(**token) for token in missing])
    if prepends_a_space:
        # A normalized token gets the ▁ too, so "</s>" is found only after a space, and is otherwise spelled out.
        added = tokenizer.get_added_tokens_decoder().values()
        hidden = [token for token in added if token.special and token.normalized]
        scheme = _prepend_scheme(config, bool(hidden))
        if scheme:
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        for token in hidden:
            flags = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
            tokenizer.add_tokens([AddedToken(token.content, normalized=False, special=True, **flags)])
    return tokenizer.to_str().encode()


def pad_id(files: Files) -> int | None:
    """The id of the token that the tokenizer pads with."""
    return load_tokenizer(_whole_tokenizer(files)).token_to_id(_special_texts(files).get("pad_token", ""))


def open_chat(files: Files, template: str | None, variables: _Values, day: date) -> Chat:
    """The model's tokenizer with this template, which can use bos_token, eos_token and the like."""
    for name in _SMALL_FILES:  # a value of the wrong type is an error now, and not at the export
        _settings(files, name)
    return make_chat(_whole_tokenizer(files), template, _special_texts(files), stop_ids(files), variables, day)


# Writing the files


def _changed(files: Files, values: dict[str, _Values]) -> Files:
    """The files with these values. One that has them already keeps its bytes."""
    return files | {name: to_json(new).encode() for name, new in values.items() if new != _settings(files, name)}


def _tokens_by_id(spec: _Values) -> dict[str, _Values]:
    """tokenizer.json's added tokens, as `added_tokens_decoder` lists them."""
    return {str(token["id"]): _as_token(token) for token in spec["added_tokens"]}


def with_tokens(files: Files, tokens: Sequence[str], template: str) -> tuple[Files, dict[int, list[int]]]:
    """The files with these tokens added; and for each token's id, the ids that used to spell its text.

    A token that the template writes becomes a special token.
    """
    before, after = (load_tokenizer(_whole_tokenizer(files)) for _ in range(2))
    before.no_padding()
    before.no_truncation()
    pieces: dict[Any, list[int]] = {}
    for text in tokens:
        require(text and _has_type(text, _Text), f"--model.add-tokens: {text!r} cannot be a token")
        spelled, known = before.encode(text, add_special_tokens=False).ids, before.token_to_id(text)
        # A token's name may differ from its text: in a byte-level vocabulary, "é" names a single byte.
        means_another = known is not None and before.decode([known], skip_special_tokens=False) != text
        require(not means_another, f"--model.add-tokens: the vocabulary uses {text!r} as its name for other text")
        if spelled != [known]:
            after.add_tokens([AddedToken(text, special=text in template, normalized=False)])
        pieces[after.token_to_id(text)] = spelled if known is None else [known]

    files = {**files, "tokenizer.json": after.to_str().encode()}
    config = _settings(files, "tokenizer_config.json")
    if "added_tokens_decoder" in config:  # transformers then ignores the added tokens that are not in this list
        config["added_tokens_decoder"] = _tokens_by_id(_settings(files, "tokenizer.json"))
    return _changed(files, {"tokenizer_config.json": config}), pieces


def _class_would_rebuild(config: _Values, spec: _Values) -> bool:
    """transformers 5 takes only the vocabulary from tokenizer.json for these classes, and has rules of its own."""
    splitting, normalizer = spec.get("pre_tokenizer") or {}, spec.get("normalizer")
    match _class_of(config):
        case "LlamaTokenizer":
            return bool((spec.get("model") or {}).get("byte_fallback"))
        case "GPT2Tokenizer":
            return splitting.get("type") != "ByteLevel" or bool(normalizer)
        case "Qwen2Tokenizer":  # Qwen3.5 names it too, but keeps combining marks within their words
            return json.dumps(_QWEN2_WORDS)[1:] not in json.dumps(splitting) or normalizer != {"type": "NFC"}
    return False


def _self_contained(files: Files) -> Files:
    """Rewrite the files so that transformers 4 and 5 both load exactly the tokenizer that we train with."""
    whole = files | {"tokenizer.json": _whole_tokenizer(files)}
    spec, config = _settings(whole, "tokenizer.json"), _settings(files, "tokenizer_config.json")
    if whole != files:
        config["added_tokens_decoder"] = _tokens_by_id(spec)
    if _class_would_rebuild(config, spec):
        if _class_of(config) == "LlamaTokenizer":
            config.setdefault("padding_side", "left")  # that class's default
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return _changed(whole, {"tokenizer_config.json": config})


def as_trained(files: Files, template: str | None, stops: list[int]) -> Files:
    """The files with the tokenizer, template and stop tokens that are being trained."""
    special, files = _special_texts(files), _self_contained(files)
    values = {name: _settings(files, name) for name in _SMALL_FILES}
    if template:
        eos = special.get("eos_token")
        stop = _added_texts(files).get(stops[0]) if stops else None
        if stop and stop != eos:  # many programs stop only at the tokenizer's eos_token
            special["eos_token"] = stop
            if "eos_token" in template:  # the template must still write the token that it wrote in training
                template = "{% set eos_token = " + repr(eos) + " %}{{ '' }}" + template
        values["tokenizer_config.json"]["chat_template"] = template
        files["chat_template.jinja"] = template.encode()

    # The special tokens and the stops are named in each file that a program may look in.
    for name in {"tokenizer_config.json"} | (files.keys() & {"special_tokens_map.json"}):
        values[name] |= {key: text for key, text in special.items() if _text_of(values[name].get(key)) != text}
    generation, config = values["generation_config.json"], _part_with_eos(values["config.json"])
    generation["eos_token_id"] = stops
    generation.pop("_from_model_config", None)  # with this key, transformers prefers config.json's stop token
    if stops and stops[0] not in _as_list(config.get("eos_token_id")):
        config["eos_token_id"] = stops[0]
    return _changed(files, values)

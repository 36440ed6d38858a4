"""Builds the tokenizer from a model's files, and adds a user's new tokens to it.

transformers changes what tokenizer.json says by the files beside it, and so do we. The result is one tokenizer.json
that needs no such changes. We train with that file and export it, so training and inference get the same ids.
"""

import json
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, pre_tokenizers

from puretune.template import load_tokenizer
from puretune.vocab.settings import TOKEN_FLAGS, Files, Text, has_type, named_tokens, settings, text_of
from safeio import require, to_json

Token = dict[str, Any]  # content, and some of TOKEN_FLAGS
_QWEN2_WORDS = r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _class_of(config: dict[str, Any]) -> str:
    return (config.get("tokenizer_class") or "").removesuffix("Fast")


def _as_token(given: str | dict[str, Any], **defaults: bool) -> Token:
    token: Token = {"content": text_of(given), **defaults}
    if isinstance(given, dict):
        token.update({flag: given[flag] for flag in TOKEN_FLAGS if flag in given})
    return token


def _special_tokens(files: Files) -> list[Token]:
    tokens = list(named_tokens(files).values())
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        values = settings(files, name)
        more = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
        tokens += more.values() if isinstance(more, dict) else more
    return [_as_token(token, special=True, normalized=False) for token in tokens if text_of(token)]


def _tokens_to_add(files: Files, added: list[Token]) -> list[Token]:
    """The tokens in the other files that tokenizer.json lacks, or has with other flags, in the order of their ids."""
    known = {token["content"]: token for token in added}
    special = _special_tokens(files)
    listed = settings(files, "tokenizer_config.json").get("added_tokens_decoder")
    if listed is not None:
        tokens = [_as_token(listed[key]) for key in sorted(listed, key=int)]
    else:  # older folders have added_tokens.json instead
        ids = {text: i for text, i in settings(files, "added_tokens.json").items() if i is not None}
        special_texts = {token["content"] for token in special}
        texts = [text for text in sorted(ids, key=ids.__getitem__) if text not in known]
        tokens = [
            _as_token(text, special=text in special_texts, normalized=text not in special_texts) for text in texts
        ]
    tokens = [token for token in tokens if not token.items() <= known.get(token["content"], {}).items()]
    have = known.keys() | {token["content"] for token in tokens}
    return tokens + [token for token in special if token["content"] not in have]


def _prepends_a_space(spec: dict[str, Any]) -> bool:
    """Llama 2's file puts a ▁ before every stretch of text between special tokens."""
    return '"Prepend"' in json.dumps(spec.get("normalizer"))


def _prepend_scheme(config: dict[str, Any], hides_special_tokens: bool) -> str | None:
    """Where transformers' Llama class puts the ▁ instead. None if the rule in tokenizer.json can stay."""
    if _class_of(config) != "LlamaTokenizer":
        return None
    if config.get("add_prefix_space") is False:
        return "never"
    if config.get("legacy") is False or hides_special_tokens:
        return "always" if config.get("legacy") else "first"
    return None


def whole_tokenizer(files: Files) -> bytes:
    """tokenizer.json with all that the other files add to it. If they add nothing, its bytes are unchanged."""
    spec, config = settings(files, "tokenizer.json"), settings(files, "tokenizer_config.json")
    missing = _tokens_to_add(files, spec.get("added_tokens") or [])
    if not missing and not _prepends_a_space(spec):
        return files["tokenizer.json"]
    tokenizer = load_tokenizer(files["tokenizer.json"])
    tokenizer.add_tokens([AddedToken(**token) for token in missing])
    if _prepends_a_space(spec):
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


def _class_would_rebuild(config: dict[str, Any], spec: dict[str, Any]) -> bool:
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


def self_contained(files: Files) -> Files:
    """Rewrite the files so that transformers 4 and 5 both load exactly the tokenizer that we train with."""
    result = dict(files)
    result["tokenizer.json"] = whole_tokenizer(files)
    spec, config = settings(result, "tokenizer.json"), settings(files, "tokenizer_config.json")
    if result["tokenizer.json"] != files["tokenizer.json"]:
        config["added_tokens_decoder"] = {str(token["id"]): _as_token(token) for token in spec["added_tokens"]}
    if _class_would_rebuild(config, spec):
        if _class_of(config) == "LlamaTokenizer":
            config.setdefault("padding_side", "left")  # that class's default
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config != settings(files, "tokenizer_config.json"):
        result["tokenizer_config.json"] = to_json(config).encode()
    return result


def with_tokens(files: Files, tokens: Sequence[str], template: str) -> tuple[Files, dict[int, list[int]]]:
    """The files with these tokens added; and for each token's id, the ids that used to spell its text.

    A token that the template writes becomes a special token.
    """
    before, after = (load_tokenizer(whole_tokenizer(files)) for _ in range(2))
    before.no_padding()
    before.no_truncation()
    pieces: dict[Any, list[int]] = {}
    for text in tokens:
        require(text and has_type(text, Text), f"--model.add-tokens: {text!r} cannot be a token")
        spelled, known = before.encode(text, add_special_tokens=False).ids, before.token_to_id(text)
        # A token's name may differ from its text: in a byte-level vocabulary, "é" names a single byte.
        means_another = known is not None and before.decode([known], skip_special_tokens=False) != text
        require(not means_another, f"--model.add-tokens: the vocabulary uses {text!r} as its name for other text")
        if spelled != [known]:
            after.add_tokens([AddedToken(text, special=text in template, normalized=False)])
        pieces[after.token_to_id(text)] = spelled if known is None else [known]

    files = {**files, "tokenizer.json": after.to_str().encode()}
    config = settings(files, "tokenizer_config.json")
    if "added_tokens_decoder" in config:  # transformers then ignores the added tokens that are not in this list
        added = settings(files, "tokenizer.json")["added_tokens"]
        listed = {str(token["id"]): {key: token[key] for key in ("content", *TOKEN_FLAGS)} for token in added}
        files["tokenizer_config.json"] = to_json({**config, "added_tokens_decoder": listed}).encode()
    return files, pieces

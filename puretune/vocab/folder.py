"""From a model folder's small files to a `Chat`, and back to the files of a checkpoint or an export."""

from datetime import date
from typing import Any

from puretune.template import Chat, load_tokenizer, make_chat
from puretune.vocab.settings import Files, check, named_tokens, settings, text_of
from puretune.vocab.tokenizer import self_contained, whole_tokenizer
from safeio import to_json


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _part_with_eos(config: dict[str, Any]) -> dict[str, Any]:
    """The part of config.json that holds eos_token_id. A model with an image tower may keep it in text_config."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) and "eos_token_id" not in config else config


def stop_ids(files: Files) -> list[int]:
    fallback = _part_with_eos(settings(files, "config.json")).get("eos_token_id")
    return _as_list(settings(files, "generation_config.json").get("eos_token_id", fallback))


def _added_texts(files: Files) -> dict[int, str]:
    return {token["id"]: token["content"] for token in settings(files, "tokenizer.json").get("added_tokens") or []}


def _special_texts(files: Files) -> dict[str, str]:
    """bos_token, eos_token and the like. config.json's ids stand in where the tokenizer's files say nothing."""
    texts = {name: text_of(token) for name, token in named_tokens(files).items()}
    mentioned = settings(files, "special_tokens_map.json").keys() | settings(files, "tokenizer_config.json").keys()
    for name in {"bos_token", "eos_token"} - mentioned:
        token_id = settings(files, "config.json").get(f"{name}_id")
        if isinstance(token_id, int) and (text := _added_texts(files).get(token_id)):
            texts[name] = text
    return texts


def pad_id(files: Files) -> int | None:
    """The id of the token that the tokenizer pads with."""
    return load_tokenizer(whole_tokenizer(files)).token_to_id(_special_texts(files).get("pad_token", ""))


def open_chat(files: Files, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    """The model's tokenizer with this template, which can use bos_token, eos_token and the like."""
    check(files)
    return make_chat(whole_tokenizer(files), template, _special_texts(files), stop_ids(files), variables, day)


def _updated(files: Files, name: str, **values: Any) -> bytes:
    return to_json({**settings(files, name), **values}).encode()


def _with_stop_ids(files: Files, stops: list[int]) -> Files:
    files = dict(files)
    generation = settings(files, "generation_config.json")
    generation["eos_token_id"] = stops
    generation.pop("_from_model_config", None)  # with this key, transformers prefers config.json's stop token
    files["generation_config.json"] = to_json(generation).encode()
    config = settings(files, "config.json")
    holder = _part_with_eos(config)
    if stops and stops[0] not in _as_list(holder.get("eos_token_id")):
        holder["eos_token_id"] = stops[0]
        files["config.json"] = to_json(config).encode()
    return files


def _with_names(files: Files, special: dict[str, str]) -> Files:
    """Name bos_token, eos_token and the like in each file that a program may look in."""
    files = dict(files)
    for name in {"tokenizer_config.json"} | (files.keys() & {"special_tokens_map.json"}):
        values = settings(files, name)
        changes = {key: text for key, text in special.items() if not values.get(key) or text_of(values[key]) != text}
        if changes:
            files[name] = _updated(files, name, **changes)
    return files


def as_trained(files: Files, template: str | None, stops: list[int]) -> Files:
    """The files with the tokenizer, template and stop tokens that are being trained."""
    special = _special_texts(files)
    files = self_contained(files)
    if template:
        eos = special.get("eos_token")
        stop = _added_texts(files).get(stops[0]) if stops else None
        if stop and stop != eos:  # many programs stop only at the tokenizer's eos_token
            special["eos_token"] = stop
            if "eos_token" in template:  # the template must still write the token that it wrote in training
                template = "{% set eos_token = " + repr(eos) + " %}{{ '' }}" + template
        files["tokenizer_config.json"] = _updated(files, "tokenizer_config.json", chat_template=template)
        files["chat_template.jinja"] = template.encode()
    return _with_stop_ids(_with_names(files, special), stops)

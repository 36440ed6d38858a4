"""A model folder's tokenizer files: read as transformers reads them, and written with what was trained."""

import json
from datetime import date
from typing import Any

from safeio.atomic import to_json
from template import Chat, make_chat

Files = dict[str, bytes]  # a model folder's small files, by name


def _json(files: Files, name: str) -> dict[str, Any]:
    return json.loads(files.get(name, b"{}"))


def stop_ids(files: Files) -> list[int]:
    ids = _json(files, "generation_config.json").get("eos_token_id", _json(files, "config.json").get("eos_token_id"))
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def open_chat(files: Files, template: str | None, variables: dict[str, Any], day: date) -> Chat:
    """The tokenizer with a template, which gets bos_token, eos_token and the like from wherever they are."""
    config, added = _json(files, "config.json"), _json(files, "tokenizer.json").get("added_tokens", [])
    named = {f"{kind}_token": x for x in added for kind in ("bos", "eos") if x["id"] == config.get(f"{kind}_token_id")}
    named |= _json(files, "special_tokens_map.json") | _json(files, "tokenizer_config.json")
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    special = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    return make_chat(files["tokenizer.json"], template, special, stop_ids(files), variables, day)


def as_trained(files: Files, template: str | None, stops: list[int]) -> Files:
    """The files with the template and stop tokens that are being trained."""
    generation = _json(files, "generation_config.json") | {"eos_token_id": stops}
    generation.pop("_from_model_config", None)  # with it, transformers prefers config.json's stop token
    files, contents = dict(files), {"generation_config.json": generation}
    if template:
        contents["tokenizer_config.json"] = _json(files, "tokenizer_config.json") | {"chat_template": template}
        files["chat_template.jinja"] = template.encode()
    return files | {name: to_json(content).encode() for name, content in contents.items()}

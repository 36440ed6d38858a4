"""What transformers needs of a reward model's export: a class, and a token to pad with, though we never pad."""

from typing import Any

from hf.source import Source
from safeio import warn
from template import Chat

# The model types for which transformers 5.27 has no class that scores a sequence.
NO_CLASSIFIER = {"gemma4", "gemma4_text", "granite", "idefics3", "smolvlm"}
NO_CLASSIFIER |= {"qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "qwen3_5_moe_text"}
NO_CLASSIFIER |= {"gemma4_unified", "gemma4_unified_text", "lfm2", "mistral3"}


def check_classifier(source: Source) -> None:
    if (kind := source.json("config.json").get("model_type")) in NO_CLASSIFIER:
        warn(
            f"transformers has no reward model of the type {kind}, so the export will not load in "
            "AutoModelForSequenceClassification. puretune takes it, as --grpo.reward or --val.reward."
        )


def _pad_id(chat: Chat) -> int:
    """transformers scores a padded row at its last token that is not the pad, so no chat may end on that one."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    last = chat.tokenizer.encode(chat.render(turns)).ids[-1]
    usual = chat.tokenizer.token_to_id(chat.variables.get("pad_token", ""))
    special = [token for token, added in sorted(chat.tokenizer.get_added_tokens_decoder().items()) if added.special]
    return next(token for token in [usual, *special, 0, 1] if token not in (None, last))


def padding(chat: Chat, source: Source) -> dict[str, Any]:
    """The changes to config.json. A model with a tower looks for its pad among the text's settings."""
    token = _pad_id(chat)
    changes: dict[str, Any] = {"pad_token_id": token}
    text = source.json("config.json").get("text_config")
    if text:
        changes["text_config"] = {**text, "pad_token_id": token}
    return changes

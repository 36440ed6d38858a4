"""A prompt to the text that a model goes on from. That may end inside the reply, which the file has then begun."""

from functools import lru_cache
from typing import Any

from puretune.chat.replies import added_texts, special_stops
from puretune.rows import Conversation, Fields
from puretune.rows.prompts import prompt_as_text
from puretune.template import MARK, Chat, Message, Render, encode

_THINK = "<think>"


@lru_cache(8)
def _around_question(render: Render) -> tuple[str, str]:
    """What the template writes before a lone question, and between it and the reply."""
    before, _, after = render([{"role": "user", "content": MARK}], None, True).partition(MARK)
    return before, after


def _has_special_token(chat: Chat, text: str) -> bool:
    return any(token in added_texts(chat.tokenizer) for token in encode(chat, text))


def _with_its_bos(chat: Chat, text: str) -> str:
    bos = chat.variables.get("bos_token", "")
    return (bos if _around_question(chat.render)[0].startswith(bos) else "") + text.removeprefix(bos)


def rendered_question(chat: Chat, text: str) -> str | None:
    """The text as a prompt, if it is one already: it ends as the template's prompts do."""
    before, after = _around_question(chat.render)
    opener = after.strip()
    if not opener or not text.rstrip().endswith(opener):
        return None
    text = _with_its_bos(chat, text)
    # An opener in plain words, such as "Assistant:", could end any question, so the start must fit as well.
    if not _has_special_token(chat, opener) and not text.startswith(before):
        return None
    return text.rstrip().removesuffix(opener) + after.lstrip()


def _rendered_with_a_reply_begun(chat: Chat, text: str) -> str | None:
    """A question may quote the template's words, so this text must also begin as a rendered one does."""
    before, after = _around_question(chat.render)
    opener = after.partition(_THINK)[0].strip()
    if not opener or opener not in text or any(stop in text.rpartition(opener)[2] for stop in special_stops(chat)):
        return None
    opens_with_a_tag = text.lstrip().startswith(tuple(filter(str.strip, added_texts(chat.tokenizer).values())))
    text = _with_its_bos(chat, text)
    return text if opens_with_a_tag or (before and text.startswith(before)) else None


def already_rendered(chat: Chat, record: Any, fields: Fields, said: Conversation) -> str | None:
    """The record's prompt, if that has been through the template before. Nothing is added to it."""
    is_one_turn = len(said.messages) == 1 and said.messages[0]["role"] == "user" and not said.tools
    text = prompt_as_text(record, fields) or (said.messages[0]["content"] if is_one_turn else "")
    return rendered_question(chat, text) or _rendered_with_a_reply_begun(chat, text)


def prompt_text(chat: Chat, messages: list[Message], tools: Any) -> str:
    *earlier, last = messages
    if last["role"] != "assistant":
        return chat.render(messages, tools, True)
    begun = last["content"]
    if _THINK not in begun:  # as transformers' `continue_final_message`
        text, mark, _ = chat.render([*earlier, dict(last, content=begun + MARK)], tools).rpartition(MARK)
        if mark:
            return text
    # In a finished turn, templates move reasoning, or put an empty one before it.
    opening = chat.render(earlier, tools, True)
    if opening.rstrip().endswith(_THINK) and begun.lstrip().startswith(_THINK):
        return opening.rstrip() + begun.lstrip().removeprefix(_THINK)
    return opening + begun

"""Renders a prompt as the text that the model continues. A prompt may end with the first words of the reply."""

from functools import lru_cache
from typing import Any

from puretune.chat.reading_back import context_notes
from puretune.rows import Conversation, Fields, prompt_as_text
from puretune.template import MARK, Chat, Message, Render, with_variables

_THINK = "<think>"


@lru_cache(8)
def _around_question(render: Render) -> tuple[str, str]:
    """What the template writes before a lone question, and between it and the reply."""
    before, _, after = render([{"role": "user", "content": MARK}], None, True).partition(MARK)
    return before, after


@lru_cache(4)
def _tags(tokenizer: Any) -> tuple[str, ...]:
    """The tokenizer's added tokens, but for those that are only white space."""
    return tuple(token.content for token in tokenizer.get_added_tokens_decoder().values() if token.content.strip())


def _with_template_bos(chat: Chat, text: str) -> str:
    """The text with a BOS if the template writes one, and without if it does not."""
    bos = chat.variables.get("bos_token", "")
    return (bos if _around_question(chat.render)[0].startswith(bos) else "") + text.removeprefix(bos)


def rendered_question(chat: Chat, text: str) -> str | None:
    """The text as a prompt, if it already ends with the template's generation prompt. Otherwise None."""
    before, after = _around_question(chat.render)
    opener = after.strip()
    if not opener or not text.rstrip().endswith(opener):
        return None
    text = _with_template_bos(chat, text)
    # An opener in plain words, such as "Assistant:", could end any question, so the start must match too.
    if not any(tag in opener for tag in _tags(chat.tokenizer)) and not text.startswith(before):
        return None
    return text.rstrip().removesuffix(opener) + after.lstrip()


def _rendered_with_a_reply_begun(chat: Chat, text: str) -> str | None:
    """Like `rendered_question`, with part of a reply at the end. The start must match too, or it may be a quotation."""
    before, after = _around_question(chat.render)
    opener = after.partition(_THINK)[0].strip()
    if not opener or opener not in text or any(stop in text.rpartition(opener)[2] for stop in chat.stop_texts):
        return None
    opens_with_a_tag = text.lstrip().startswith(_tags(chat.tokenizer))
    text = _with_template_bos(chat, text)
    return text if opens_with_a_tag or (before and text.startswith(before)) else None


def already_rendered(chat: Chat, record: Any, fields: Fields, said: Conversation) -> str | None:
    """The record's prompt, if the template has been applied to it already. Otherwise None."""
    chat = with_variables(chat, said.variables)
    is_one_turn = len(said.messages) == 1 and said.messages[0]["role"] == "user" and not said.tools
    text = prompt_as_text(record, fields) or (said.messages[0]["content"] if is_one_turn else "")
    return rendered_question(chat, text) or _rendered_with_a_reply_begun(chat, text)


def prompt_text(chat: Chat, messages: list[Message], tools: Any) -> str:
    """The messages with the generation prompt; or, if the last one is a reply, with that reply left open."""
    *earlier, last = messages
    if last["role"] != "assistant":
        return chat.render(messages, tools, True)
    begun = last["content"]
    if _THINK not in begun:  # as transformers' `continue_final_message`
        text, mark, _ = chat.render([*earlier, dict(last, content=begun + MARK)], tools).rpartition(MARK)
        if mark:
            return text
    # Templates move the reasoning of a finished turn, or put an empty one in front, so we append the reply ourselves.
    opening = chat.render(earlier, tools, True)
    if opening.rstrip().endswith(_THINK) and begun.lstrip().startswith(_THINK):
        return opening.rstrip() + begun.lstrip().removeprefix(_THINK)
    return opening + begun


def mark_prompt(chat: Chat, said: Conversation) -> tuple[str, set[str]]:
    """A row's prompt, and notes on what the user should know about it."""
    chat = with_variables(chat, said.variables)
    return prompt_text(chat, said.messages, said.tools), context_notes(chat, said)

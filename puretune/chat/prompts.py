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


def as_rendered(chat: Chat, text: str, may_begin_a_reply: bool) -> str | None:
    """The text as a prompt, if the template has been applied to it already. Otherwise None."""
    before, after = _around_question(chat.render)
    bos = chat.variables.get("bos_token", "")
    prompt = (bos if before.startswith(bos) else "") + text.removeprefix(bos)
    opener, header = after.strip(), after.partition(_THINK)[0].strip()
    # An opener in plain words, such as "Assistant:", could end any question, so then the start must match too.
    if opener and text.rstrip().endswith(opener) and (prompt.startswith(before) or any(x in opener for x in chat.tags)):
        return prompt.rstrip().removesuffix(opener) + after.lstrip()
    if not may_begin_a_reply or not header or header not in text:
        return None
    is_finished = any(stop in text.rpartition(header)[2] for stop in chat.stop_texts)
    starts_as_one = text.lstrip().startswith(chat.tags) or (
        before and prompt.startswith(before)
    )  # else it may quote one
    return prompt if starts_as_one and not is_finished else None


def already_rendered(chat: Chat, record: Any, fields: Fields, said: Conversation) -> str | None:
    """The record's prompt, if the template has been applied to it already. Otherwise None."""
    is_one_turn = len(said.messages) == 1 and said.messages[0]["role"] == "user" and not said.tools
    text = prompt_as_text(record, fields) or (said.messages[0]["content"] if is_one_turn else "")
    return as_rendered(with_variables(chat, said.variables), text, may_begin_a_reply=True)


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

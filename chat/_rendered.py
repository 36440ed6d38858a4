"""Text that has been through the template already must not get its stop token, or the whole template, again."""

from functools import lru_cache

from rows import Conversation
from template import MARK, Chat, Render, decode, encode


def stop_texts(chat: Chat) -> tuple[str, ...]:
    texts = [decode(chat, [stop]) for stop in chat.stops]
    return tuple(filter(None, texts))  # a model may list an id that its tokenizer lacks


def without_stop(text: str, stops: tuple[str, ...]) -> str:
    """A reply without the stop tokens that the file put after it. The template writes its own."""
    while text.rstrip().endswith(stops):
        text = text.rstrip()
        text = text.removesuffix(next(filter(text.endswith, stops)))
    return text


@lru_cache(8)
def _around_question(render: Render) -> tuple[str, str]:
    """What the template writes before a lone question, and between it and the reply."""
    before, _, after = render([{"role": "user", "content": MARK}], None, True).partition(MARK)
    return before, after


def rendered_prompt(chat: Chat, said: Conversation) -> str | None:
    """The first turn's text, if that is a whole prompt already: it ends as the template's prompts do."""
    first = said.messages[0]
    before, after = _around_question(chat.render)
    text, opener = first["content"], after.strip()
    if first["role"] != "user" or said.tools or not opener or not text.rstrip().endswith(opener):
        return None
    bos = chat.variables.get("bos_token", "")
    text, opening = text.removeprefix(bos), before.removeprefix(bos)
    # An opener in plain words, such as "Assistant:", could end any question, so the start must fit as well.
    has_special_token = not chat.tokenizer.get_added_tokens_decoder().keys().isdisjoint(encode(chat, opener))
    if not has_special_token and not text.startswith(opening):
        return None
    text = text.rstrip().removesuffix(opener) + after.lstrip()
    return bos + text if before.startswith(bos) else text

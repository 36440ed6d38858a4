"""Text that has been through the template already must not get its stop token, or the whole template, again."""

from functools import lru_cache

from tokenizers import Tokenizer

from rows import Conversation
from template import MARK, Chat, Render, encode


@lru_cache(4)
def _added_texts(tokenizer: Tokenizer) -> dict[int, str]:
    return {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items()}


def special_stops(chat: Chat) -> tuple[str, ...]:
    """The stop tokens as text. A model may also stop at an ordinary word, but in a file that is just a word."""
    added = _added_texts(chat.tokenizer)
    texts = [added[stop] for stop in chat.stops if stop in added]
    return (*filter(str.strip, texts), chat.variables["eos_token"])


def without_stop(reply: str, stops: tuple[str, ...]) -> str:
    """A reply without the stop token that the file put after it. The template writes its own."""
    trimmed = reply.rstrip()
    return next((trimmed.removesuffix(stop) for stop in stops if trimmed.endswith(stop)), reply)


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
    has_special_token = any(token in _added_texts(chat.tokenizer) for token in encode(chat, opener))
    if not has_special_token and not text.startswith(opening):
        return None
    text = text.rstrip().removesuffix(opener) + after.lstrip()
    return bos + text if before.startswith(bos) else text

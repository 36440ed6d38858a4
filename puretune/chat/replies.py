"""Finds one reply's text as the model has to write it, and the prompt that the model would get for it at inference."""

import re
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from puretune.chat.reading_back import shows
from puretune.template import MARK, Chat, Message, Render, decode, encode
from puretune.template.dialects import QUESTION, common_start, reasoning_and_answer
from puretune.template.formats import Thought
from safeio import require

_NEAR = 16  # characters on each side of the place where a prompt meets its reply
_PLAIN_REPLY = {"role": "assistant", "content": MARK}


@lru_cache(8)
def thinks(render: Render, thought: Thought, system: str) -> bool:
    """False if the template's prompt closes the thought, or if it would be another with thinking switched on."""
    messages = [{"role": "system", "content": system}, QUESTION] if system else [QUESTION]
    prompt = render(messages, None, True)
    is_switched_on = prompt == render(messages, None, True, {"enable_thinking": True})
    return is_switched_on and not prompt.rstrip().endswith(thought.closer)


@lru_cache(8)
def _before_a_reply(render: Render) -> tuple[str, str]:
    """What stands before a plain reply's words: the prompt's header, and what the model adds, such as a channel."""
    opening = render([QUESTION, _PLAIN_REPLY]).partition(MARK)[0]
    given = common_start(opening, render([QUESTION], None, True))
    return given.removeprefix(render([QUESTION])), opening.removeprefix(given)


def _last_turn(chat: Chat, earlier: list[Message], tools: Any, prompt: str, text: str) -> str:
    """The last turn of `text`, from the place where the model would take over."""
    header, added = _before_a_reply(chat.render)
    cue = prompt
    for marker in (chat.thought.closer, chat.thought.opener):  # a finished turn may lack the prompt's thought
        cue = cue.rstrip().removesuffix(marker) if cue.rstrip().endswith(marker) else cue
    start = next(filter(text.startswith, (prompt, cue)), None)
    if start is None:  # the template writes the earlier turns, or this one's header, otherwise than in its prompt
        opening = chat.render([*earlier, _PLAIN_REPLY], tools).partition(MARK)[0]
        start = common_start(opening.removesuffix(added), text)
    turn = text[len(start) :]
    return turn.removeprefix(header) if earlier[-1]["role"] == "tool" else turn  # some give no header after a result


def _without_empty_thought(thought: Thought, reply: str) -> str:
    return re.sub(rf"\A\s*({re.escape(thought.opener)}\s*)?{re.escape(thought.closer)}\n*", "", reply)


def with_thought(chat: Chat, prompt: str, reply: str, reasoning: str) -> str:
    """The reply, with its thought made to follow the prompt, which may have opened or closed one already."""
    opener, closer, form = chat.thought
    is_open, is_closed = prompt.rstrip().endswith(opener), prompt.rstrip().endswith(closer)
    # Some templates hide reasoning even in the last turn, but the model has to write it.
    is_hidden = reasoning and closer in chat.template and not shows(reply, reasoning)
    if is_hidden or (is_open and closer not in reply):
        reply = form.format(reasoning) + _without_empty_thought(chat.thought, reply).lstrip("\n")
    if is_open and reply.lstrip().startswith(opener):
        return reply.lstrip().removeprefix(opener).removeprefix("\n")
    return _without_empty_thought(chat.thought, reply) if is_closed else reply


def prompt_and_reply(chat: Chat, messages: list[Message], tools: Any, text: str) -> tuple[str, str]:
    """The prompt for the last message, and its reply as far as the template writes it. `text` is all the messages."""
    *earlier, last = messages
    prompt = chat.render(earlier, tools, True)
    reply = _last_turn(chat, earlier, tools, prompt, text).removesuffix(chat.trailer)
    reply = with_thought(chat, prompt, reply, reasoning_and_answer(last)[0])
    return prompt, reply.rstrip() if chat.ending else reply


@lru_cache(1024)
def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text).ids


def stop_for(chat: Chat, text: str, whole: str) -> str:
    """The stop token that ends a prompt and its reply: its own, the next in the `whole` text, or else the usual one."""
    stops = special_stops(chat)
    if not text.endswith(stops):
        stops = tuple(filter(None, (decode(chat, [stop]) for stop in chat.stops)))  # a tokenizer may lack a listed id
    own = next(filter(text.endswith, stops), None)
    stop = own or next((stop for stop in stops if whole.startswith(text + stop)), stops[0])
    is_a_token = _ids(chat.tokenizer, text.removesuffix(stop)[-1:] + stop)[-1] in chat.stops
    require(is_a_token, f"the reply ends on {stop}, but the tokenizer does not read that as the stop token there")
    return stop


@lru_cache(4)
def added_texts(tokenizer: Tokenizer) -> dict[int, str]:
    return {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items()}


def special_stops(chat: Chat) -> tuple[str, ...]:
    """The stop tokens as text. Ordinary words that the model also stops at are left out, since files may use them."""
    added = added_texts(chat.tokenizer)
    texts = [added[stop] for stop in chat.stops if stop in added]
    return (*filter(str.strip, texts), chat.variables["eos_token"])


def without_stop(reply: str, stops: tuple[str, ...]) -> str:
    """A reply without the stop token that the file put after it. The template writes its own."""
    trimmed = reply.rstrip()
    return next((trimmed.removesuffix(stop) for stop in stops if trimmed.endswith(stop)), reply)


def joins_its_reply(chat: Chat, prompt: str, reply: str) -> bool:
    """Is the prompt tokenized differently when its reply follows than alone, as it is at inference?"""
    alone = _ids(chat.tokenizer, prompt[-_NEAR:])
    return encode(chat, prompt[-_NEAR:] + reply[:_NEAR])[: len(alone)] != alone

"""Finds one reply's text as the model has to write it, and the prompt that the model would get for it at inference."""

import json
import re
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from puretune.template import MARK, Chat, Message, common_start, decode, encode
from safeio import require

_CLOSED_THOUGHT = re.compile(r"(</(\w+:)?think>|<channel\|>)\s*\Z")
_TAG_AT_THE_END = re.compile(r"<\|\w+\|?>\Z")
_NEAR = 16  # characters on each side of the place where a prompt meets its reply
THINKING_IS_OFF = "have reasoning, which is not trained: the template's prompt closes the reasoning before the reply"
NO_THOUGHT = "have a reply with no reasoning, which is trained without the <think> that ends the prompt"


def shows(text: str, part: str) -> bool:
    """Is `part` in the rendered `text`? Templates may change its whitespace, or escape it as JSON."""
    if part.strip() in text:
        return True
    escaped = json.dumps(part)[1:-1]
    return escaped in text or "".join(part.split()) in "".join(text.split())


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """A reply has its reasoning in a field of its own, or in its content before </think>."""
    thought, _, answer = (message["content"] or "").rpartition("</think>")
    return message.get("reasoning_content") or thought.replace("<think>", ""), answer


def without_reasoning_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}


def _only_the_answer(message: Message) -> Message:
    message = without_reasoning_fields(message)
    if "</think>" in (message["content"] or ""):
        message["content"] = reasoning_and_answer(message)[1].lstrip()
    return message


def _check_nothing_is_lost(reply: str, said: Message) -> None:
    reasoning, answer = reasoning_and_answer(said)
    require(shows(reply, answer), "the chat template drops or changes a reply")
    require(shows(reply, reasoning), "the chat template drops reasoning; see --data.template and --data.no-reasoning")
    for call in said.get("tool_calls", []):
        words = [call["function"]["name"], *map(str, call["function"]["arguments"])]
        shown = all(shows(reply, word) for word in words)
        require(shown, "the chat template drops a tool call; give one that has tool calls with --data.template")


def prompt_and_reply(
    chat: Chat, messages: list[Message], tools: Any, text: str, said: Message, notes: set[str]
) -> tuple[str, str]:
    """The prompt for the last message, and its reply up to the end of the stop token.

    `text` is all of the messages, rendered. `said` is the last message as it was read, before `marking.respelled`.
    """
    *earlier, last = messages
    prompt = chat.render(earlier, tools, True)
    reasoning = reasoning_and_answer(said)[0].strip()
    if reasoning and _CLOSED_THOUGHT.search(prompt[-100:]):
        notes.add(THINKING_IS_OFF)
        said, reasoning = _only_the_answer(said), ""
        text = chat.render([*earlier, _only_the_answer(last)], tools)
    thinking = prompt.rstrip().endswith("<think>")
    if text.startswith(prompt):
        reply = text[len(prompt) :]
    else:  # the template opens a finished turn with other text than its generation prompt
        opening, _, _ = chat.render([*earlier, {"role": "assistant", "content": MARK}], tools).partition(MARK)
        opening = common_start(opening, text)
        reply = text[len(opening) :]
        if thinking and not reasoning:
            notes.add(NO_THOUGHT)
            prompt = opening
    if reasoning and not shows(reply, reasoning) and "</think>" in chat.template:
        # The template hides reasoning even in the last turn, but the model has to write it.
        opener = "" if thinking else "<think>\n"
        reply = f"{opener}{reasoning}\n</think>\n\n{reply.lstrip()}"
    _check_nothing_is_lost(reply, said)
    reply = reply.removesuffix(chat.trailer)
    return prompt, reply.rstrip() if chat.ending else reply


def with_stop(chat: Chat, text: str, whole: str) -> str:
    """Add a stop token to a prompt and its reply, if the template wrote none. `whole` is the rendered conversation."""
    if chat.ending and text.endswith(chat.ending):
        return text
    texts = [decode(chat, [stop]) for stop in chat.stops]
    stops = tuple(filter(None, texts))  # a model may list an id that its tokenizer lacks
    if text.endswith(stops) or (chat.ending and _TAG_AT_THE_END.search(text)):
        return text  # tool calls may have a stop token of their own
    stop = next((stop for stop in stops if whole.startswith(text + stop)), stops[0])
    return text + stop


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


@lru_cache(1024)
def _ids_at_the_end(tokenizer: Tokenizer, end: str) -> list[int]:
    return tokenizer.encode(end).ids


def joins_its_reply(chat: Chat, text: str, start: int) -> bool:
    """Is the prompt `text[:start]` tokenized differently when its reply follows than alone, as it is at inference?"""

    def differs(first: int, ids: list[int]) -> bool:
        return encode(chat, text[first : start + _NEAR])[: len(ids)] != ids

    near = max(start - _NEAR, 0)  # the end of the prompt is quick to check, and clears nearly every row
    return differs(near, _ids_at_the_end(chat.tokenizer, text[near:start])) and differs(0, encode(chat, text[:start]))

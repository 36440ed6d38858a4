"""OpenAI's API as data: a request's body is read as a row is, and a sampled reply is written as a response."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt
from pydantic_core import from_json

from pack import Row
from puretune.decoding import Reply
from puretune.rollout.episodes import Episode
from puretune.rollout.history import Renderer, episode_of, message_in
from puretune.template import Chat, decode, encode
from safeio import require

# These keys of a request say nothing about the reply, and those ask for nothing while they have these values.
_REMARKS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
_NEUTRAL = {"response_format": {"type": "text"}, "logit_bias": {}, "top_logprobs": 0, "best_of": 1, "top_k": -1}
# Settings that the sampler lacks. They do not matter in training, where the run's own settings rule.
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
_Stop = Annotated[str, Field(min_length=1, max_length=256)]


class _Request(BaseModel, extra="forbid", allow_inf_nan=False):
    """What the two kinds of request have in common. A setting that is None is left to the server."""

    model: str = ""
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    stop: _Stop | list[_Stop] = Field([], max_length=256)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = None
    stream: bool = False
    stream_options: dict[str, bool | None] = {}

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class ChatRequest(_Request):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"  # any other would take constrained sampling
    parallel_tool_calls: bool = True
    logprobs: Literal[False] = False
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def episodes(self, renderer: Renderer) -> list[Episode]:
        variables = self.model_dump(include={"reasoning_effort"}, exclude_none=True) | self.chat_template_kwargs
        return [episode_of(renderer, self.messages, self.tools if self.tool_choice == "auto" else [], variables)]


class TextRequest(_Request):
    prompt: str | list[StrictInt] | list[str | list[StrictInt]]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)  # so many of the likeliest tokens are listed at each place

    def episodes(self, renderer: Renderer) -> list[Episode]:
        chat, episodes = renderer.chat, []
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: Any = [self.prompt] if is_one else self.prompt
        for prompt in prompts:
            ids = chat.bos + encode(chat, renderer.bounded(prompt)) if isinstance(prompt, str) else prompt
            require(ids, "the prompt is empty")
            require(0 <= min(ids) <= max(ids) < chat.tokenizer.get_vocab_size(), "the prompt has an unknown token id")
            renderer.check_room(len(ids) - (self.max_tokens == 0))
            episodes.append(Episode(Row([]), 0, prompt if isinstance(prompt, str) else decode(chat, ids), context=ids))
        return episodes


Request = ChatRequest | TextRequest


def read(kind: type[Request], body: bytes, is_training: bool) -> Request:
    """Every key of the body is obeyed, or raises a ValueError or a UserError."""
    given = from_json(body, allow_inf_nan=False)
    require(isinstance(given, dict), "the request should be a JSON object")
    given["max_tokens"] = given.pop("max_completion_tokens", None) or given.get("max_tokens")
    unused, neutral = {*_REMARKS, *(_PENALTIES if is_training else ())}, _NEUTRAL | _PENALTIES
    given = {key: value for key, value in given.items() if key not in unused and value not in (None, neutral.get(key))}
    return kind.model_validate(given)


@dataclass(eq=False)
class Ask:
    """One reply that a client waits for. The server's thread makes it, and the sampler's thread fills it in."""

    request: Request
    episode: Episode
    seed: list[int] = field(default_factory=list)
    drawn: list[int] = field(default_factory=list)  # the ids so far, where they are streamed as they are drawn
    logprobs: dict[str, Any] | None = None  # as a response has them
    reply: Future[Reply] = field(default_factory=Future)  # cancelled if none will come
    is_abandoned: bool = False  # the client has hung up

    def label(self, number: int) -> str:
        """An id that is the same in every run, since it may come back in a prompt. Mistral insists on nine letters."""
        return hashlib.sha256(str([self.seed, self.episode.context, number]).encode()).hexdigest()[:9]


@dataclass(eq=False)
class Desk:
    """Whoever samples the replies for one key."""

    renderer: Renderer
    model: str
    # Gets a request's asks, and whether it is marked as a retry. Returns those to wait for, or raises a UserError.
    take: Callable[[list[Ask], bool], list[Ask]]
    is_training: bool
    has_been_asked: bool = False  # whether or not the request could be read


# Responses


def _settled(text: str, marks: Sequence[str]) -> str:
    """The text of an unfinished reply, without an end that may yet turn into a whole character, or one of the marks."""
    text = text.rstrip("\ufffd")
    begun = [n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n])]
    return text[: len(text) - max(begun, default=0)]


def text_of(chat: Chat, ask: Ask, reply: Reply | None) -> str:
    """The reply's text, up to a stop that the client has given. With no reply yet, what is certain of its text."""
    text = decode(chat, reply.words if reply else [token for token in ask.drawn[:] if token not in chat.stops])
    text = text[: min((text.index(stop) for stop in ask.request.stops if stop in text), default=None)]
    return text if reply else _settled(text, [*ask.request.stops, chat.thought.opener, chat.thought.closer])


def message_of(renderer: Renderer, ask: Ask, reply: Reply | None) -> dict[str, Any]:
    """The turn that the client is given, with each call's arguments still as an object."""
    message = message_in(renderer, ask.episode, text_of(renderer.chat, ask, reply), reply)
    if "tool_calls" in message and isinstance(ask.request, ChatRequest) and not ask.request.parallel_tool_calls:
        del message["tool_calls"][1:]
    return message


def _said(renderer: Renderer, ask: Ask, reply: Reply | None) -> dict[str, Any]:
    """What a choice says. While the reply is drawn, each text is a start of what it will be."""
    request = ask.request
    if isinstance(request, TextRequest):
        text = text_of(renderer.chat, ask, reply) if request.max_tokens != 0 else ""
        return {"text": str(ask.episode.prompt) * request.echo + text, "logprobs": ask.logprobs if reply else None}
    message = message_of(renderer, ask, reply)
    for index, call in enumerate(message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call.update({"id": ask.label(index)} | ({"index": index} if request.stream else {}))
    return message


def choice(renderer: Renderer, ask: Ask, sent: Counter[str]) -> dict[str, Any]:
    """A choice of the response. In a stream it has only what is new: `sent` counts each text's characters."""
    reply = ask.reply.result() if ask.reply.done() else None
    said = _said(renderer, ask, reply)
    new = {key: x[sent[key] :] if isinstance(x, str) else x for key, x in said.items()}
    sent.update({key: len(x) for key, x in new.items() if isinstance(x, str)})
    ending = "tool_calls" if "tool_calls" in said else "stop"
    found = {"finish_reason": reply and (ending if reply.stopped else "length")}
    if isinstance(ask.request, TextRequest):
        return found | new
    if ask.request.stream:
        return found | {"delta": {key: value for key, value in new.items() if value or key == "content"}}
    return found | {"message": said | ({"content": said["content"] or None} if "tool_calls" in said else {})}


def response(asks: list[Ask], model: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
    """A whole response, or a chunk of a stream. It has no time, so that no prompt can come to depend on one."""
    request = asks[0].request
    kind = "text_completion" if isinstance(request, TextRequest) else "chat.completion" + ".chunk" * request.stream
    return {"id": f"cmpl-{asks[0].label(-1)}", "object": kind, "created": 0, "model": model, "choices": choices}


def usage(asks: list[Ask]) -> dict[str, Any]:
    request = asks[0].request
    prompts = sum(len(ask.episode.context or ()) for ask in asks[:: request.n])
    replies = sum(len(ask.reply.result().ids[: request.max_tokens]) for ask in asks)
    return {"usage": {"prompt_tokens": prompts, "completion_tokens": replies, "total_tokens": prompts + replies}}

"""Builds a `Chat`. Trial conversations show how the template ends a reply, and in which form it needs the turns."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from puretune.template.formats import FORMATS, Format, Thought, split_calls, thought_of
from puretune.template.sandbox import Message, Render, compile_template, with_parts
from safeio import UserError, as_user_error, require

# The template for a base model that has none. docs/data.md shows what it writes.
PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\\n' }}
    {%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
    {{- eos_token + '\\n' if message.role == 'assistant' else '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"""

MARK = "Zq7Mark"  # stands in for a text, to see what a template does with one
REASONING_FIELDS = ("reasoning_content", "thinking")  # some templates read the one, and some the other
_INLINE_THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*?)</think>\n*", re.DOTALL)

# The trial conversation
_PARAMETERS = {"type": "object", "properties": {"code": {"type": "string", "description": "a"}}, "required": ["code"]}
TOOLS = [{"type": "function", "function": {"name": "probe", "description": MARK + "Tool", "parameters": _PARAMETERS}}]
FUNCTION = {"name": "probe", "arguments": {"code": "007"}}
QUESTION = {"role": "user", "content": "a"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "name": "probe", "content": MARK + "Result"}


class Chat(NamedTuple):
    """A tokenizer and a template, and what `make_chat` has learned about them."""

    tokenizer: Tokenizer
    template: str
    variables: dict[str, Any]  # bos_token, eos_token, ..., and those that the user has set for the run
    render: Render
    bos: list[int]  # what the tokenizer puts before plain text
    ending: str  # what the template writes to end a reply; empty if nothing
    trailer: str  # what the template writes after `ending`, at the end of a conversation
    stops: list[int]  # the tokens that stop generation; the first is the one that ends a reply
    stop_texts: tuple[str, ...]  # as text, without the ordinary words among them, since files may use those
    tags: tuple[str, ...]  # the tokenizer's added tokens, but for those that are only white space
    thought: Thought
    calls: Format | None  # None if the template writes no calls, or in a format that is not known here


def encode(chat: Chat, text: str) -> list[int]:
    """The ids of a text as it stands, with no BOS or EOS added."""
    return chat.tokenizer.encode(text).ids


def decode(chat: Chat, ids: Any) -> str:
    return chat.tokenizer.decode(np.asarray(ids, int).tolist(), skip_special_tokens=False)


def without_stop(chat: Chat, reply: str) -> str:
    trimmed = reply.rstrip()
    return next((trimmed.removesuffix(stop) for stop in chat.stop_texts if trimmed.endswith(stop)), reply)


@lru_cache(64)  # rows with equal variables share a `render`, since trial renderings are cached for each one
def _render_with(render: Render, as_json: str) -> Render:
    def for_the_row(messages: list[Message], tools: Any = None, prompt: bool = False, more: Any = None) -> str:
        return render(messages, tools, prompt, json.loads(as_json) | (more or {}))

    return for_the_row


def with_variables(chat: Chat, variables: Mapping[str, Any]) -> Chat:
    """The chat for one row, whose own variables go before the run's."""
    return chat._replace(render=_render_with(chat.render, json.dumps(variables, default=str))) if variables else chat


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """A reply has its reasoning in a field of its own, or in its content before </think>."""
    reasoning, content = message.get("reasoning_content") or "", message["content"]
    inline = _INLINE_THOUGHT.match(content) if "</think>" in content else None
    if not inline:
        return reasoning.strip(), content
    thoughts = dict.fromkeys([reasoning.strip(), inline[1].strip()])  # some servers give the same text in both places
    return "\n".join(thoughts).strip(), content[inline.end() :]


def with_reasoning(message: Message, reasoning: str) -> Message:
    """The message with this text in the fields for reasoning, or with no such fields if it is empty."""
    others = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return others | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else others


# The form in which a template needs the turns


class _Dialect(NamedTuple):
    needs_ids: bool = False
    arguments_as_text: bool = False
    content_as_null: bool = False  # beside a call that has no words
    moves_thoughts: bool = False  # from the content, where the template would take them for words
    holds_results: bool = False  # in the turn that made the calls, as Gemma's `tool_responses`


def _respelled(dialect: _Dialect, message: Message) -> Message:
    content = message.get("content")
    if dialect.moves_thoughts and isinstance(content, str) and "</think>" in content:
        reasoning, content = reasoning_and_answer(message)
        message = with_reasoning(message, reasoning) | {"content": content}
    if not message.get("tool_calls"):
        return message
    calls = [dict(call, function=dict(call["function"])) for call in message["tool_calls"]]
    for function in (call["function"] for call in calls):
        if dialect.arguments_as_text and isinstance(function["arguments"], dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return dict(message, tool_calls=calls, content=content or (None if dialect.content_as_null else ""))


def _with_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on an id of nine characters for each call, and on the same id for its result."""
    numbered, calls, results = [], 0, 0
    for message in messages:
        if message.get("tool_calls"):
            with_ids = [{"id": f"call{calls + i:05}", **call} for i, call in enumerate(message["tool_calls"])]
            message, results, calls = dict(message, tool_calls=with_ids), calls, calls + len(with_ids)
        elif message["role"] == "tool":
            message, results = {"tool_call_id": f"call{results:05}", **message}, results + 1
        numbered.append(message)
    return numbered


def _render_in(
    dialect: _Dialect, render: Render, messages: list[Message], tools: Any = None, prompt: bool = False, *rest: Any
) -> str:
    turns: list[Message] = []
    for message in messages:
        if dialect.holds_results and "response" in message and turns:
            turns[-1] = dict(turns[-1], tool_responses=[*turns[-1].get("tool_responses", []), message])
        else:
            turns.append(_respelled(dialect, message) if message["role"] == "assistant" else message)
    turns = _with_ids(turns) if dialect.needs_ids else turns
    if tools and (listed := turns[0].get("functions")):  # OLMo's templates write this key's own text, if given no tools
        text = render(turns, None, prompt, *rest)
        if listed in text and all(tool["function"]["name"] in listed for tool in tools):
            return text
    return render(turns, tools, prompt, *rest)


def common_start(a: str, b: str) -> str:
    """The longest start that two texts share, but never ending in the middle of a tag such as <|end|>."""
    return re.sub(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z", "", os.path.commonprefix([a, b]))  # noqa: RUF071


def _try_calls(render: Render, ending: str) -> tuple[int, Format | None]:
    """How well a template takes the trial call, from 0 to 3, and the format in which it writes it."""
    with suppress(UserError):
        prompt, text = render([QUESTION], TOOLS, True), render([QUESTION, CALL], TOOLS)
        reply = text.removeprefix(common_start(prompt, text)).removesuffix(ending)
        for form in FORMATS.values():
            _, calls = split_calls(form, reply) or ("", [])
            if [{key: call[key] for key in FUNCTION} for call in calls] == [FUNCTION]:
                return 2 + (RESULT["content"] in render([QUESTION, CALL, RESULT], TOOLS, True)), form
        return int("007" in reply), None
    return 0, None


def _in_its_dialect(render: Render, template: str, ending: str) -> tuple[Render, Format | None]:
    """A `render` that takes plain conversations, and the format of its calls, if that is a known one."""
    dialects = [_Dialect(*choices) for choices in product((False, True), repeat=3)]
    trials = {dialect: _try_calls(partial(_render_in, dialect, render), ending) for dialect in dialects}
    best, moves_thoughts = max(trials, key=lambda dialect: trials[dialect][0]), False
    with suppress(UserError):  # does it write reasoning from its field, and leave a thought in the content as it is?
        apart = _render_in(best, render, [QUESTION, with_reasoning(CALL, MARK)])
        inline = _render_in(best, render, [QUESTION, dict(CALL, content=f"<think>{MARK}</think>")])
        moves_thoughts = MARK in apart and inline.count("</think>") > apart.count("</think>")
    dialect = best._replace(moves_thoughts=moves_thoughts, holds_results="tool_responses" in template)
    return partial(_render_in, dialect, render), trials[best][1]


# How it ends a reply


def _after_reply(render: Render) -> tuple[str, str, str]:
    """What follows a reply: its ending, the trailer after a last reply, and the next turn after an earlier one."""
    reply = {"role": "assistant", "content": MARK}
    _, written, at_the_end = render([QUESTION, reply]).partition(MARK)
    _, _, going_on = render([QUESTION, reply, QUESTION]).partition(MARK)
    prints_a_list = at_the_end.startswith("'")  # as in [{'type': 'text', 'text': 'MARK'}]
    require(written and not prints_a_list, "the chat template drops a reply")
    ending = common_start(at_the_end, going_on).rstrip() or at_the_end.rstrip()
    if render([QUESTION]) == render([QUESTION], None, True):  # the template always opens a further reply
        tag, bracket, _ = ending.partition(">")
        ending = tag + bracket
    return ending, at_the_end[len(ending) :], going_on[len(ending) :]


def _try_template(render: Render) -> tuple[Render, str, str, str]:
    """A `render` that works, with content as text or else as a list of parts, and what `_after_reply` finds with it."""
    try:
        return render, *_after_reply(render)
    except UserError as error:
        with suppress(UserError):
            return partial(with_parts, render), *_after_reply(partial(with_parts, render))
        raise UserError(f"even for a plain question and reply, {error} (see --data.template)") from None


def load_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    with as_user_error("cannot read the model's tokenizer.json", Exception):  # the library raises a bare Exception
        return Tokenizer.from_buffer(tokenizer_json)


def _stops(tokenizer: Tokenizer, render: Render, ending: str, next_turn: str, listed: list[int]) -> list[int]:
    """The token with which the template ends a reply, those that the model lists, and the one that ends a call."""
    own = [token for token in tokenizer.encode(ending).ids[-1:] if token in tokenizer.get_added_tokens_decoder()]
    if not ending:  # then generation may stop at the token that opens the next turn
        own = [token for token in tokenizer.encode(next_turn).ids[:1] if token in listed]
    of_a_call = None
    with suppress(UserError):  # gpt-oss and Gemma 4 have a separate one
        text = render([QUESTION, CALL])
        if ending and ending not in text.rpartition("probe")[2] and (tag := re.search(r"<\|\w+\|?>\Z", text)):
            of_a_call = tokenizer.token_to_id(tag[0])
    return [token for token in dict.fromkeys([*own, *listed, of_a_call]) if token is not None]


def make_chat(
    tokenizer_json: bytes,
    template: str | None,
    special_tokens: dict[str, str],
    stops: Sequence[int] = (),
    template_vars: dict[str, Any] | None = None,
    day: date | None = None,
) -> Chat:
    tokenizer = load_tokenizer(tokenizer_json)
    eos = tokenizer.token_to_id(special_tokens.get("eos_token", ""))
    if eos is None:
        raise UserError("the model's tokenizer_config.json names no eos_token")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    first = tokenizer.encode("a").ids[:1]
    tokenizer.post_processor = None  # it would add a second BOS, and trim the offsets that map spans to tokens
    bos = [] if first == tokenizer.encode("a").ids[:1] else first
    if not template:
        template = "{{ bos_token }}" + PLAIN_TEMPLATE if bos else PLAIN_TEMPLATE
    # Variables become defaults inside the template, so the cache key and the export carry them too.
    defaults = [f"{{% set {name} = {name} | default({value!r}) %}}" for name, value in (template_vars or {}).items()]
    template = "".join(defaults) + template
    render, ending, trailer, next_turn = _try_template(compile_template(template, special_tokens, day or date.today()))
    render, calls = _in_its_dialect(render, template, ending + trailer)
    stops, added = _stops(tokenizer, render, ending, next_turn, [eos, *stops]), tokenizer.get_added_tokens_decoder()
    tags = {token: one.content for token, one in added.items() if one.content.strip()}
    texts = (*(tags[stop] for stop in stops if stop in tags), special_tokens["eos_token"])
    learned = bos, ending, trailer, stops, texts, tuple(tags.values()), thought_of(template), calls
    return Chat(tokenizer, template, (template_vars or {}) | special_tokens, render, *learned)

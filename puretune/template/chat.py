"""Builds a `Chat`. A few trial conversations are rendered, to learn how the template ends a reply."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from puretune.template.dialects import CALL, MARK, QUESTION, common_start, in_its_dialect
from puretune.template.formats import Format, Thought, thought_of
from puretune.template.limits import OverLimit
from puretune.template.sandbox import Message, Render, compile_template, with_parts
from safeio import UserError, require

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
    thought: Thought
    calls: Format | None  # None if the template writes no calls, or in a format that is not known here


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
        if not isinstance(error, OverLimit):
            with suppress(UserError):
                return partial(with_parts, render), *_after_reply(partial(with_parts, render))
        raise UserError(f"even for a plain question and reply, {error} (see --data.template)") from None


def load_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    try:
        return Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises a bare Exception
        raise UserError(f"cannot read the model's tokenizer.json: {error}") from None


def _strip_extras(tokenizer: Tokenizer) -> list[int]:
    """Stop the tokenizer from padding, cutting and adding tokens. Returns the BOS that it used to add, if any."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    first = tokenizer.encode("a").ids[:1]
    tokenizer.post_processor = None  # it would add a second BOS, and trim the offsets that map spans to tokens
    return [] if first == tokenizer.encode("a").ids[:1] else first


def _template_stop(tokenizer: Tokenizer, ending: str, next_turn: str, stops: Sequence[int]) -> list[int]:
    """The token with which the template ends a reply, if there is one."""
    if not ending:  # then generation may stop at the token that opens the next turn
        opener = tokenizer.encode(next_turn).ids[:1]
        return opener if set(opener) <= set(stops) else []
    return [token for token in tokenizer.encode(ending).ids[-1:] if token in tokenizer.get_added_tokens_decoder()]


def _call_stop(tokenizer: Tokenizer, render: Render, ending: str) -> list[int]:
    """The token with which the template ends a reply that calls a tool. gpt-oss and Gemma 4 have a separate one."""
    with suppress(UserError):
        text = render([QUESTION, CALL])
        if ending and ending not in text.rpartition("probe")[2] and (tag := re.search(r"<\|\w+\|?>\Z", text)):
            return [token for token in [tokenizer.token_to_id(tag[0])] if token is not None]
    return []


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
    bos = _strip_extras(tokenizer)
    if not template:
        template = "{{ bos_token }}" + PLAIN_TEMPLATE if bos else PLAIN_TEMPLATE
    # Variables become defaults inside the template, so the cache key and the export carry them too.
    defaults = [f"{{% set {name} = {name} | default({value!r}) %}}" for name, value in (template_vars or {}).items()]
    template = "".join(defaults) + template
    render, ending, trailer, next_turn = _try_template(compile_template(template, special_tokens, day or date.today()))
    render, calls = in_its_dialect(render, template, ending + trailer)
    stops = [*_template_stop(tokenizer, ending, next_turn, stops), eos, *stops, *_call_stop(tokenizer, render, ending)]
    variables, stops = (template_vars or {}) | special_tokens, list(dict.fromkeys(stops))
    return Chat(tokenizer, template, variables, render, bos, ending, trailer, stops, thought_of(template), calls)


def with_variables(chat: Chat, variables: Mapping[str, Any]) -> Chat:
    """The chat for one row, whose own variables go before the run's."""

    def render(messages: list[Message], tools: Any = None, prompt: bool = False, more: Any = None) -> str:
        return chat.render(messages, tools, prompt, {**variables, **(more or {})})

    return chat._replace(render=render) if variables else chat


def encode(chat: Chat, text: str) -> list[int]:
    """The ids of a text as it stands, with no BOS or EOS added."""
    return chat.tokenizer.encode(text).ids


def vocabulary(chat: Chat) -> dict[str, int]:
    return chat.tokenizer.get_vocab(with_added_tokens=True)


def decode(chat: Chat, ids: Any) -> str:
    return chat.tokenizer.decode(np.asarray(ids, int).tolist(), skip_special_tokens=False)

"""A tokenizer and its chat template, run unchanged in a sandbox; and how that template ends a reply."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import jinja2.ext
import jinja2.sandbox
import numpy as np
from tokenizers import Tokenizer

from safeio.errors import UserError, require
from safeio.terminal import warn

# For a base model that has no template. docs/data.md shows it.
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

Message = dict[str, Any]  # role, content (text), and perhaps reasoning_content, tool_calls, name, tool_call_id
Render = Callable[..., str]  # (messages, tools=None, add_generation_prompt=False) -> text
MARK = "Zq7Mark"  # stands in for a reply, to see what a template puts around one


class Chat(NamedTuple):
    """A tokenizer and a template, and what `make_chat` has learned about them."""

    tokenizer: Tokenizer
    template: str
    variables: dict[str, Any]  # bos_token, eos_token, ...
    render: Render
    bos: list[int]  # what the tokenizer puts before plain text
    ending: str  # what the template writes to end a reply; empty if nothing
    trailer: str  # what it writes after that, at the end of a conversation
    stops: list[int]  # the tokens at which generation ends; first, the one that ends a reply


class _Generation(jinja2.ext.Extension):
    """Some templates mark replies with {% generation %}. We do not need the marks."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _compile(template: str, variables: dict[str, Any], day: date) -> Render:
    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **kw: json.dumps(
        value, ensure_ascii=ensure_ascii, **kw
    )
    sandbox.globals.update(raise_exception=refuse, strftime_now=day.strftime, documents=None)
    try:
        compiled = sandbox.from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template has a mistake on line {error.lineno}: {error.message}") from None

    def render(messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return compiled.render(variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"the chat template refuses this row: {error}") from None

    return render


def common_start(a: str, b: str) -> str:
    """The shared start of two texts, without a tag that they only begin to share."""
    return re.sub(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z", "", os.path.commonprefix([a, b]))  # noqa: RUF071


def _with_parts(render: Render, messages: list[Message], *rest: Any) -> str:
    """For the templates, most of them vision models', that take content only as a list of parts."""
    texts = [m["content"] if isinstance(m["content"], str) else None for m in messages]
    parts = [{} if text is None else {"content": [{"type": "text", "text": text}]} for text in texts]
    return render([message | part for message, part in zip(messages, parts, strict=True)], *rest)


def _around_reply(render: Render) -> tuple[str, str, str]:
    """What the template writes after a reply: always; after that, if the conversation ends; and if it goes on."""
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", MARK), ("user", "b")]]
    (_, written, tail), followed = render(turns[:2]).partition(MARK), render(turns).partition(MARK)[2]
    require(written and not tail.startswith("'"), "the chat template drops a reply")  # or prints Python's list
    ending = common_start(tail, followed).rstrip() or tail.rstrip()
    if render(turns[:1]) == render(turns[:1], None, True):  # it may open a next reply, asked or not
        ending = "".join(ending.partition(">")[:2])
    return ending, tail[len(ending) :], followed[len(ending) :]


def _study(render: Render) -> tuple[Render, str, str, str]:
    try:
        return render, *_around_reply(render)
    except UserError as error:
        with suppress(UserError):
            return partial(_with_parts, render), *_around_reply(partial(_with_parts, render))
        raise UserError(f"even for a plain question and reply, {error} (see --data.template)") from None


def make_chat(
    tokenizer_json: bytes,
    template: str | None,
    special_tokens: dict[str, str],
    stops: Sequence[int] = (),
    template_vars: dict[str, Any] | None = None,
    day: date | None = None,
) -> Chat:
    try:
        tokenizer = Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises a bare Exception
        raise UserError(f"cannot read the model's tokenizer.json: {error}") from None
    if (eos := tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is None:
        raise UserError("the model's tokenizer_config.json names no eos_token")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    first = tokenizer.encode("a").ids[:1]
    tokenizer.post_processor = None  # it would add a second BOS, and trim the offsets that spans are mapped by
    bos = first if first != tokenizer.encode("a").ids[:1] else []
    # Variables become defaults inside the template, so the cache key and the export carry them too.
    defaults = "".join(f"{{% set {k} = {k} | default({v!r}) %}}" for k, v in (template_vars or {}).items())
    template = defaults + (template or "{{ bos_token }}" * len(bos) + PLAIN_TEMPLATE)
    render, ending, trailer, next_turn = _study(_compile(template, special_tokens, day or date.today()))
    stop = [token for token in tokenizer.encode(ending).ids[-1:] if token in tokenizer.get_added_tokens_decoder()]
    if not ending:  # with no terminator, generation may stop at the token that opens the next turn
        stop = [token for token in tokenizer.encode(next_turn).ids[:1] if token in stops]
    elif not stop:
        warn(f"the chat template ends a reply with {ending!r}, which is no special token, so generation will not stop")
    stops = list(dict.fromkeys([*stop, eos, *stops]))
    return Chat(tokenizer, template, special_tokens, render, bos, ending, trailer, stops)


def decode(chat: Chat, ids: Any) -> str:
    return chat.tokenizer.decode(np.asarray(ids, int).tolist(), skip_special_tokens=False)

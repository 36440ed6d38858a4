"""Renders a conversation, and marks the spans of text to train on.

One method serves every template. For each reply, we render the conversation twice: up to the reply, with the generation
prompt, and then including the reply. What the second text adds is the reply, and it is read back to be sure. If the
whole conversation starts with that prompt and reply, the reply is a span of it. If the template rewrites earlier turns,
as those do that remove old reasoning, the reply gets a sequence of its own.
"""

import re
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from puretune.chat.prompts import as_rendered
from puretune.chat.reading_back import check_reply, context_notes, shows
from puretune.chat.tokens import Apart, Marked
from puretune.rows import Conversation, hidden
from puretune.template import MARK, Chat, Message, Render, decode, encode, with_reasoning, with_variables
from puretune.template.chat import QUESTION, common_start, reasoning_and_answer, without_stop
from puretune.template.formats import Thought
from safeio import require

_NEAR = 16  # characters on each side of the place where a prompt meets its reply
_PLAIN_REPLY = {"role": "assistant", "content": MARK}
_THINKING_IS_OFF = "have reasoning, which is not trained, since thinking is switched off in the template's variables"


@lru_cache(8)
def _before_a_reply(render: Render) -> tuple[str, str]:
    """What stands before a plain reply's words: the prompt's header, and what the model adds, such as a channel."""
    opening = render([QUESTION, _PLAIN_REPLY]).partition(MARK)[0]
    given = common_start(opening, render([QUESTION], None, True))
    return given.removeprefix(render([QUESTION])), opening.removeprefix(given)


def _with_thought(chat: Chat, prompt: str, reply: str, reasoning: str) -> str:
    """The reply, with its thought made to follow the prompt, which may have opened or closed one already."""
    opener, closer, form = chat.thought
    empty_thought = rf"\A\s*({re.escape(opener)}\s*)?{re.escape(closer)}\n*"
    is_open, is_closed = prompt.rstrip().endswith(opener), prompt.rstrip().endswith(closer)
    # Some templates hide reasoning even in the last turn, but the model has to write it.
    is_hidden = reasoning and closer in chat.template and not shows(reply, reasoning)
    if is_hidden or (is_open and closer not in reply):
        reply = form.format(reasoning) + re.sub(empty_thought, "", reply).lstrip("\n")
    if is_open and reply.lstrip().startswith(opener):
        return reply.lstrip().removeprefix(opener).removeprefix("\n")
    return re.sub(empty_thought, "", reply) if is_closed else reply


def prompt_and_reply(chat: Chat, messages: list[Message], tools: Any, text: str) -> tuple[str, str]:
    """The prompt for the last message, and its reply as far as the template writes it. `text` is all the messages."""
    *earlier, last = messages
    prompt = cue = chat.render(earlier, tools, True)
    header, added = _before_a_reply(chat.render)
    for marker in (chat.thought.closer, chat.thought.opener):  # a finished turn may lack the prompt's thought
        cue = cue.rstrip().removesuffix(marker) if cue.rstrip().endswith(marker) else cue
    start = next(filter(text.startswith, (prompt, cue)), None)
    if start is None:  # the template writes the earlier turns, or this one's header, otherwise than in its prompt
        opening = chat.render([*earlier, _PLAIN_REPLY], tools).partition(MARK)[0]
        start = common_start(opening.removesuffix(added), text)
    reply = text[len(start) :].removesuffix(chat.trailer)
    if earlier[-1]["role"] == "tool":  # some prompts have no header after a result
        reply = reply.removeprefix(header)
    reply = _with_thought(chat, prompt, reply, reasoning_and_answer(last)[0])
    return prompt, reply.rstrip() if chat.ending else reply


@lru_cache(1024)
def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text).ids


def _stop_for(chat: Chat, text: str, whole: str) -> str:
    """The stop token that ends a prompt and its reply: its own, the next in the `whole` text, or else the usual one."""
    stops = chat.stop_texts
    if not text.endswith(stops):
        stops = tuple(filter(None, (decode(chat, [stop]) for stop in chat.stops)))  # a tokenizer may lack a listed id
    own = next(filter(text.endswith, stops), None)
    stop = own or next((stop for stop in stops if whole.startswith(text + stop)), stops[0])
    is_a_token = _ids(chat.tokenizer, text.removesuffix(stop)[-1:] + stop)[-1] in chat.stops
    require(is_a_token, f"the reply ends on {stop}, but the tokenizer does not read that as the stop token there")
    return stop


def _joins_its_reply(chat: Chat, prompt: str, reply: str) -> bool:
    """Is the prompt tokenized differently when its reply follows than alone, as it is at inference?"""
    alone = _ids(chat.tokenizer, prompt[-_NEAR:])
    return encode(chat, prompt[-_NEAR:] + reply[:_NEAR])[: len(alone)] != alone


def _add_reply(chat: Chat, marked: list[Marked], prompt: str, reply: str, said: Message | None) -> None:
    """Make the reply a span of one of the texts, or else add a text for it. `said` is the turn to read back."""
    stop = _stop_for(chat, prompt + reply, marked[0].text)
    body = reply.removesuffix(chat.ending).removesuffix(stop)
    if said:
        check_reply(chat, prompt, body, said)
    inside = next((stop for stop in chat.stop_texts if stop in body), None)
    require(not inside, f"a reply has the stop token {inside} inside it; if it is rendered already, call it `text`")
    reply = reply.removesuffix(stop) + stop
    text, span = prompt + reply, (len(prompt), len(prompt) + len(reply))
    if _joins_its_reply(chat, prompt, reply):
        marked.append(Apart(text, [span]))
    elif holder := next((longer for longer in marked if longer.text.startswith(text)), None):
        holder.spans.append(span)
    else:
        marked.append(Marked(text, [span]))


def _mark_replies(chat: Chat, said: Conversation) -> list[Marked]:
    """The whole conversation's text, followed by a text for each reply that cannot be a span of it."""
    messages, first, last = said.messages, said.messages[0], said.messages[-1]
    is_one_exchange = said.trained == [False, True] and last.keys() == {"role", "content"}
    is_lone_question = is_one_exchange and first["role"] == "user" and not said.tools
    if is_lone_question and (prompt := as_rendered(chat, first["content"], may_begin_a_reply=False)):
        reply = _with_thought(chat, prompt, last["content"], "") + (chat.ending or decode(chat, chat.stops[:1]))
        marked = [Marked(prompt + reply + chat.trailer, [])]
        _add_reply(chat, marked, prompt, reply, None)
        return marked
    whole = chat.render(messages, said.tools)
    marked = [Marked(whole, [])]
    for i in reversed(range(len(messages))):  # the longest text first, so that the others can be spans of it
        if said.trained[i]:
            text = whole if messages[i] is last else chat.render(messages[: i + 1], said.tools)
            prompt, reply = prompt_and_reply(chat, messages[: i + 1], said.tools, text)
            _add_reply(chat, marked, prompt, reply, messages[i])
    return marked


@lru_cache(8)
def _thinks(render: Render, thought: Thought, system: str) -> bool:
    """False if the template's prompt closes the thought, or if it would be another with thinking switched on."""
    messages = [{"role": "system", "content": system}, QUESTION] if system else [QUESTION]
    prompt = render(messages, None, True)
    is_switched_on = prompt == render(messages, None, True, {"enable_thinking": True})
    return is_switched_on and not prompt.rstrip().endswith(thought.closer)


def _without_thoughts(chat: Chat, said: Conversation, wanted: bool, notes: set[str]) -> Conversation:
    """For a template that does not think. Reasoning is left out only if the user has said so."""
    switch = "enable_thinking" if "enable_thinking" in chat.template else "thinking"
    how = f"`-- data.template_vars.{switch}=true`" if switch in chat.template else "another --data.template"
    advice = f"to train it, and to have the export think, give {how}; to go on without it, give --data.no-reasoning"
    is_switched_off = not {**chat.variables, **said.variables}.get(switch, True)
    require(not wanted or is_switched_off, f"the row has reasoning, and the chat template does not think; {advice}")
    if wanted:
        notes.add(_THINKING_IS_OFF)
    messages = [dict(x, content=reasoning_and_answer(x)[1]) if x["role"] == "assistant" else x for x in said.messages]
    return said._replace(messages=[with_reasoning(message, "") for message in messages])


def mark(
    chat: Chat, said: Conversation, train_on: str = "assistant", reasoning: bool = True
) -> tuple[list[Marked], set[str]]:
    """The texts to train for a conversation, and notes on what the user should know about them."""
    chat, notes = with_variables(chat, said.variables), set[str]()
    messages = [message if reasoning else with_reasoning(message, "") for message in said.messages]
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    require(places or train_on == "all", "the row has no assistant turn")
    for i in places:
        messages[i] = dict(messages[i], content=without_stop(chat, messages[i]["content"]))  # the template writes one
    # An empty reply would teach silence, and a reply in the first turn has no prompt. Neither is trained.
    empty = {i for i in places if not messages[i]["content"].strip() and "tool_calls" not in messages[i]}
    chosen = set(places[-1:] if train_on == "last" else places) - empty - {0}
    trained = [on and i in chosen for i, on in enumerate(said.trained)]
    said = said._replace(messages=messages, trained=trained)
    has_reasoning = any(trained[i] and reasoning_and_answer(messages[i])[0] for i in places)
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""  # SmolLM3 has its switch there
    if has_reasoning and train_on != "all" and not _thinks(chat.render, chat.thought, system):
        said = _without_thoughts(chat, said, reasoning, notes)
    marked = _mark_replies(chat, said)
    notes |= context_notes(chat, said)
    if any(message["role"] == "user" and not message["content"].strip() for message in messages):
        notes.add("have an empty user turn")
    if chat.calls is None and any("tool_calls" in message for message in messages):
        notes.add("have calls in a format that is not known here; each name, key and value is checked to be written")
    if train_on == "all":
        whole = marked[0].text
        if reasoning and has_reasoning and not shows(whole, reasoning_and_answer(messages[places[-1]])[0]):
            notes.add(hidden("reasoning in the last reply", "train the replies alone, or give another --data.template"))
        return [Marked(whole, [(0, len(whole))])], notes
    if empty:
        notes.add("have an empty reply, which is not trained")
    return [text for text in marked if text.spans], notes

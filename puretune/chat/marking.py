"""Renders a conversation, and marks the spans of text to train on.

One method serves every template. For each reply, we render the conversation twice: up to the reply, with the generation
prompt, and then including the reply. What the second text adds is the reply. If the whole conversation starts with
that prompt and reply, the reply is a span of it. If the template rewrites earlier turns, as those do that remove old
reasoning, the reply gets a sequence of its own.
"""

import json
from collections.abc import Iterator

from puretune.chat import replies
from puretune.chat.prompts import rendered_question
from puretune.chat.tokens import Marked
from puretune.rows import Conversation
from puretune.template import Chat, Message
from puretune.template.limits import OverLimit
from safeio import UserError, require

# The forms of a tool call that templates insist on, the most usual first: (arguments as text, content as null)
DIALECTS = [(False, False), (False, True), (True, True), (True, False)]


def respelled(message: Message, arguments_as_text: bool, content_as_null: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(call["function"])
        if arguments_as_text:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        calls.append(dict(call, function=function))
    no_content = None if content_as_null else ""
    return dict(message, tool_calls=calls, content=message["content"] or no_content)


def _dialects(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    if any("tool_calls" in message for message in messages):
        yield from ([respelled(message, *dialect) for message in messages] for dialect in DIALECTS[1:])


def left_out(said: Conversation, texts: list[str], without_tools: str | None) -> set[str]:
    """Notes on the turns and tools that the template leaves out of all `texts`. texts[0] is the whole conversation."""
    notes, text = set(), "".join(texts)
    for message, trained in zip(said.messages, said.trained, strict=True):
        if trained:
            continue  # a trained reply was checked when it was marked
        role = message["role"]
        words = [replies.reasoning_and_answer(message)[1] if role == "assistant" else message["content"]]
        words += [call["function"]["name"] for call in message.get("tool_calls", [])]
        if not all(replies.shows(text, word) for word in words):
            notes.add(f"have a {role} turn that the template leaves out or changes")
    if texts[0] == without_tools:
        notes.add("have tool definitions that the template leaves out")
    return notes


def stops_inside(chat: Chat, messages: list[Message]) -> set[str]:
    if any(stop in message["content"] for stop in replies.special_stops(chat) for message in messages):
        return {"have a stop token inside a turn; if the text is rendered already, put it in a column `text`"}
    return set()


def _mark_in_dialect(chat: Chat, said: Conversation, dialect: list[Message]) -> tuple[list[Marked], set[str]]:
    whole = chat.render(dialect, said.tools)
    marked = [Marked(whole, [])]
    notes: set[str] = set()
    for i in reversed(range(len(dialect))):  # the longest text first, so that the others can be spans of it
        if not said.trained[i]:
            continue
        so_far = dialect[: i + 1]
        rendered = whole if len(so_far) == len(dialect) else chat.render(so_far, said.tools)
        prompt, reply = replies.prompt_and_reply(chat, so_far, said.tools, rendered, said.messages[i], notes)
        text = replies.with_stop(chat, prompt + reply, whole)
        holder = next((longer for longer in marked if longer.text.startswith(text)), None)
        if holder is None:
            holder = Marked(text, [])
            marked.append(holder)
        holder.spans.append((len(prompt), len(text)))
    without_tools = chat.render(dialect) if said.tools else None
    return marked, notes | left_out(said, [text for text, _ in marked], without_tools)


def _mark_replies(chat: Chat, said: Conversation) -> tuple[list[Marked], set[str]]:
    """The whole conversation's text, followed by a text for each reply that cannot be a span of it."""
    first = said.messages[0]
    is_one_exchange = said.trained == [False, True] and said.messages[1].keys() == {"role", "content"}
    is_lone_question = is_one_exchange and first["role"] == "user" and not said.tools
    prompt = rendered_question(chat, first["content"]) if is_lone_question else None
    if prompt:  # the file has applied the template already
        text = replies.with_stop(chat, prompt + said.messages[1]["content"] + chat.ending, "")
        return [Marked(text + chat.trailer, [(len(prompt), len(text))])], set()
    refusals = []
    for dialect in _dialects(said.messages):
        try:
            marked, notes = _mark_in_dialect(chat, said, dialect)
        except OverLimit:
            raise
        except UserError as error:
            refusals.append(error)
            continue
        return marked, notes | stops_inside(chat, said.messages)
    raise refusals[0]


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def mark(
    chat: Chat, said: Conversation, train_on: str = "assistant", reasoning: bool = True
) -> tuple[list[Marked], set[str]]:
    """The texts to train for a conversation, and notes on what the user should know about them."""
    messages = [message if reasoning else replies.without_reasoning_fields(message) for message in said.messages]
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    require(places or train_on == "all", "the row has no assistant turn")
    stops = replies.special_stops(chat)
    for i in places:
        messages[i] = dict(messages[i], content=replies.without_stop(messages[i]["content"], stops))
    # An empty reply would teach silence, and a reply in the first turn has no prompt. Neither is trained.
    empty = {i for i in places if _is_empty(messages[i])}
    chosen = set(places[-1:] if train_on == "last" else places) - empty - {0}
    trained = [on and i in chosen for i, on in enumerate(said.trained)]
    marked, notes = _mark_replies(chat, Conversation(messages, said.tools, trained))
    if any(message["role"] == "user" and _is_empty(message) for message in messages):
        notes.add("have an empty user turn")
    if train_on == "all":
        whole = marked[0].text
        return [Marked(whole, [(0, len(whole))])], notes - {replies.THINKING_IS_OFF, replies.NO_THOUGHT}
    if empty:
        notes.add("have an empty reply, which is not trained")
    return [text for text in marked if text.spans], notes

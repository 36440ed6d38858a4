"""Renders a conversation, and marks the spans of text to train on.

One method serves every template. For each reply, we render the conversation twice: up to the reply, with the generation
prompt, and then including the reply. What the second text adds is the reply, and it is read back to be sure. If the
whole conversation starts with that prompt and reply, the reply is a span of it. If the template rewrites earlier turns,
as those do that remove old reasoning, the reply gets a sequence of its own.
"""

from puretune.chat import replies
from puretune.chat.prompts import context_notes, rendered_question
from puretune.chat.reading_back import check_reply
from puretune.chat.tokens import Apart, Marked
from puretune.rows import Conversation
from puretune.template import Chat, Message, decode, with_variables
from puretune.template.dialects import reasoning_and_answer, with_reasoning
from safeio import require

_THINKING_IS_OFF = "have reasoning, which is not trained, since thinking is switched off in the template's variables"


def _add_reply(chat: Chat, marked: list[Marked], prompt: str, reply: str, said: Message | None) -> None:
    """Make the reply a span of one of the texts, or else add a text for it. `said` is the turn to read back."""
    stop = replies.stop_for(chat, prompt + reply, marked[0].text)
    body = reply.removesuffix(chat.ending).removesuffix(stop)
    if said:
        check_reply(chat, prompt, body, said)
    inside = next((stop for stop in replies.special_stops(chat) if stop in body), None)
    require(not inside, f"a reply has the stop token {inside} inside it; if it is rendered already, call it `text`")
    reply = reply.removesuffix(stop) + stop
    text, span = prompt + reply, (len(prompt), len(prompt) + len(reply))
    if replies.joins_its_reply(chat, prompt, reply):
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
    if is_lone_question and (prompt := rendered_question(chat, first["content"])):  # the file has applied the template
        reply = replies.with_thought(chat, prompt, last["content"], "") + (chat.ending or decode(chat, chat.stops[:1]))
        marked = [Marked(prompt + reply + chat.trailer, [])]
        _add_reply(chat, marked, prompt, reply, None)
        return marked
    whole = chat.render(messages, said.tools)
    marked = [Marked(whole, [])]
    for i in reversed(range(len(messages))):  # the longest text first, so that the others can be spans of it
        if said.trained[i]:
            text = whole if messages[i] is last else chat.render(messages[: i + 1], said.tools)
            prompt, reply = replies.prompt_and_reply(chat, messages[: i + 1], said.tools, text)
            _add_reply(chat, marked, prompt, reply, messages[i])
    return marked


def _without_thoughts(chat: Chat, said: Conversation, wanted: bool, notes: set[str]) -> Conversation:
    """For a template that does not think. Reasoning is left out only if the user has said so."""
    switch = "enable_thinking" if "enable_thinking" in chat.template else "thinking"
    how = f"`-- data.template_vars.{switch}=true`" if switch in chat.template else "another --data.template"
    require(
        not wanted or not {**chat.variables, **said.variables}.get(switch, True),
        f"the row has reasoning, and the chat template does not think; to train it, and to have the export think, "
        f"give {how}; to go on without it, give --data.no-reasoning",
    )
    if wanted:
        notes.add(_THINKING_IS_OFF)
    messages = [with_reasoning(message, "") for message in said.messages]
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = reasoning_and_answer(message)[1]
    return said._replace(messages=messages)


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def mark(
    chat: Chat, said: Conversation, train_on: str = "assistant", reasoning: bool = True
) -> tuple[list[Marked], set[str]]:
    """The texts to train for a conversation, and notes on what the user should know about them."""
    chat, notes = with_variables(chat, said.variables), set[str]()
    messages = [message if reasoning else with_reasoning(message, "") for message in said.messages]
    places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    require(places or train_on == "all", "the row has no assistant turn")
    stops = replies.special_stops(chat)
    for i in places:
        messages[i] = dict(messages[i], content=replies.without_stop(messages[i]["content"], stops))
    # An empty reply would teach silence, and a reply in the first turn has no prompt. Neither is trained.
    empty = {i for i in places if _is_empty(messages[i])}
    chosen = set(places[-1:] if train_on == "last" else places) - empty - {0}
    trained = [on and i in chosen for i, on in enumerate(said.trained)]
    said = said._replace(messages=messages, trained=trained)
    has_reasoning = any(trained[i] and reasoning_and_answer(messages[i])[0] for i in places)
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""  # SmolLM3 has its switch there
    if has_reasoning and train_on != "all" and not replies.thinks(chat.render, chat.thought, system):
        said = _without_thoughts(chat, said, reasoning, notes)
    marked = _mark_replies(chat, said)
    notes |= context_notes(chat, said)
    if any(message["role"] == "user" and _is_empty(message) for message in messages):
        notes.add("have an empty user turn")
    if train_on == "all":
        whole = marked[0].text
        return [Marked(whole, [(0, len(whole))])], notes
    if empty:
        notes.add("have an empty reply, which is not trained")
    return [text for text in marked if text.spans], notes

"""A conversation to tokens and targets, by the model's own, unchanged chat template.

One method serves every template. For each reply, render the conversation up to it with the generation prompt, and
again with it: what the second adds is the reply. Where the whole conversation starts with that prompt and reply, the
reply is a span of it; where the template rewrites history, the reply gets a sequence of its own.
"""

import bisect
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pack import Tokens
from rows import Conversation
from safeio.errors import UserError, require
from template import MARK, Chat, Message, common_start, decode


class Marked(NamedTuple):
    """Text, and the character spans of it to train."""

    text: str
    spans: list[tuple[int, int]]


def _shows(text: str, part: str) -> bool:
    """Templates trim, and some escape."""
    return part.strip() in text or "".join(part.split()) in "".join(text.split()) or json.dumps(part)[1:-1] in text


def _reply(chat: Chat, messages: list[Message], tools: Any, said: Message, notes: set[str]) -> tuple[str, str]:
    """The prompt for the last message and its reply, up to the end of the stop token. `said` is that message."""
    prompt, text = chat.render(messages[:-1], tools, True), chat.render(messages, tools)
    thought, _, answer = said["content"].rpartition("</think>")
    reasoning = said.get("reasoning_content") or thought.replace("<think>", "")
    thinking = prompt.rstrip().endswith("<think>")
    if text.startswith(prompt):
        reply = text[len(prompt) :]
    else:  # the template opens a finished turn otherwise than one still to be written
        opening = chat.render([*messages[:-1], {"role": "assistant", "content": MARK}], tools).partition(MARK)[0]
        opening = common_start(opening, text)
        reply = text[len(opening) :]
        if thinking and not reasoning.strip():
            notes.add("have a reply with no reasoning, which is trained without the <think> that ends the prompt")
            prompt, thinking = opening, False
    if reasoning.strip() and not _shows(reply, reasoning) and "</think>" in chat.template:
        # The template hides reasoning even in the last turn, but the model has to write it.
        reply = "<think>\n" * (not thinking) + reasoning.strip() + "\n</think>\n\n" + reply.lstrip()
    require(_shows(reply, answer), "the chat template drops or changes a reply")
    require(_shows(reply, reasoning), "the chat template drops reasoning; see --data.template and --data.no-reasoning")
    for call in said.get("tool_calls", []):
        words = [call["function"]["name"], *call["function"]["arguments"]]
        shown = all(_shows(reply, word) for word in words)
        require(shown, "the chat template drops a tool call; give one that has tool calls with --data.template")
    reply = reply.removesuffix(chat.trailer)
    return prompt, reply.rstrip() if chat.ending else reply


def _with_stop(chat: Chat, text: str, whole: str) -> str:
    """Make a prompt and its reply end on a stop token, if the template has not."""
    if chat.ending and text.endswith(chat.ending):
        return text
    stops = [decode(chat, [stop]) for stop in chat.stops]
    if text.endswith(tuple(filter(None, stops))) or (chat.ending and re.search(r"<\|\w+\|?>\Z", text)):
        return text  # tool calls may have a stop token of their own
    return next((text + stop for stop in stops if stop and whole.startswith(text + stop)), text + stops[0])


def _dialects(messages: list[Message]) -> Iterator[list[Message]]:
    """The same messages, in each spelling of a tool call that some template insists on; the most usual first."""

    def respell(message: Message, as_text: bool, as_null: bool) -> Message:
        calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
        for call in calls if as_text else []:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message | {"tool_calls": calls, "content": message["content"] or (None if as_null else "")}

    yield messages
    for form in [(False, True), (True, True), (True, False)] if any("tool_calls" in m for m in messages) else []:
        yield [respell(message, *form) if "tool_calls" in message else message for message in messages]


def _mark(chat: Chat, said: Conversation, dialect: list[Message], notes: set[str]) -> list[Marked]:
    whole = chat.render(dialect, said.tools)
    marked = [Marked(whole, [])]
    for i in reversed([i for i, trained in enumerate(said.trained) if trained]):
        prompt, reply = _reply(chat, dialect[: i + 1], said.tools, said.messages[i], notes)
        text = _with_stop(chat, prompt + reply, whole)
        if not (home := next((longer for longer in marked if longer.text.startswith(text)), None)):
            marked.append(home := Marked(text, []))
        home.spans.append((len(prompt), len(text)))
    texts = "".join(text for text, _ in marked)
    unseen = {m["role"] for m in said.messages if m["role"] != "assistant" and not _shows(texts, m["content"])}
    notes.update(f"have a {role} turn that the template leaves out or changes" for role in unseen)
    if said.tools and whole == chat.render(dialect):
        notes.add("have tool definitions that the template leaves out")
    return marked


def mark(
    chat: Chat, said: Conversation, train_on: str = "assistant", reasoning: bool = True
) -> tuple[list[Marked], set[str]]:
    """The texts to train for a conversation, and notes on what the user should know about them."""
    hidden = () if reasoning else ("reasoning_content", "thinking")
    messages = [{key: value for key, value in message.items() if key not in hidden} for message in said.messages]
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    require(replies or train_on == "all", "the row has no assistant turn")
    # An empty reply would teach silence, and an opening one has no prompt to follow: both are context only.
    empty = {i for i in replies if not messages[i]["content"].strip() and "tool_calls" not in messages[i]}
    chosen = set(replies[-1:] if train_on == "last" else replies) - empty - {0}
    said = Conversation(messages, said.tools, [on and i in chosen for i, on in enumerate(said.trained)])
    refusals = []
    for dialect in _dialects(messages):
        notes = {"have an empty reply, which is not trained"} if empty else set()
        notes |= {"have an empty user turn" for m in messages if m["role"] == "user" and not m["content"].strip()}
        try:
            marked = _mark(chat, said, dialect, notes)
        except UserError as error:
            refusals.append(error)
            continue
        if train_on == "all":
            return [Marked(marked[0].text, [(0, len(marked[0].text))])], notes
        return [sequence for sequence in marked if sequence.spans], notes
    raise refusals[0]


def tokenize(chat: Chat, marked: list[Marked]) -> list[Tokens]:
    """Tokenize each text whole, in one batch. A token is trained if any of it lies in a span."""
    sequences = []
    for (_, spans), encoding in zip(marked, chat.tokenizer.encode_batch([text for text, _ in marked]), strict=True):
        ids, offsets = np.array(encoding.ids, np.int32), encoding.offsets
        trained = np.zeros(len(ids), bool)
        for start, stop in spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            trained[max(first, 1) : bisect.bisect_left(offsets, stop, key=lambda offset: offset[0])] = True
        sequences.append(Tokens(ids, trained))
    return sequences


def mark_text(chat: Chat, text: str) -> Marked:
    """Plain text between one BOS, if the tokenizer uses one, and one EOS; all of it is trained."""
    bos, eos = decode(chat, chat.bos), chat.variables["eos_token"]
    text = bos + text.removeprefix(bos).removesuffix(eos) + eos
    return Marked(text, [(0, len(text))])


def windows(chat: Chat, document: str, length: int, piece: int = 2**18) -> Iterator[tuple[int, Tokens]]:
    """Cut a document into (line, window). A window starts on the last token of the one before, so each is predicted."""
    text, ids, lines, line = mark_text(chat, document).text, [], [], 1
    for start in range(0, len(text), piece):
        # Tokenize a piece at a time, with text on both sides, so that the cuts do not change the tokens.
        left = max(start - 1000, 0)
        encoding = chat.tokenizer.encode(text[left : start + piece + 1000])
        starts = np.array([offset for offset, _ in encoding.offsets]) + left - start
        inside = (starts >= 0) & (starts < piece)
        breaks = [match.start() for match in re.finditer("\n", text[start : start + piece])]
        ids += np.array(encoding.ids)[inside].tolist()
        lines += (line + np.searchsorted(breaks, starts[inside])).tolist()
        line += len(breaks)
        while len(ids) >= (length if start + piece < len(text) else 2):
            window = np.array(ids[:length], np.int32)
            yield lines[0], Tokens(window, np.arange(len(window)) > 0)
            del ids[: length - 1], lines[: length - 1]

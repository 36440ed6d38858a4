"""Make messages of the turns in a file, and decide which of them are trained."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

from puretune.rows.parts import Part, are_parts, content_parts, data_text, kind_of, labels, listed_parts, tool_calls
from puretune.rows.values import Keys, Notes, as_objects, as_text, decoded, hidden, refuse_media, snake
from puretune.template import Message, with_reasoning
from puretune.template.formats import python_calls
from safeio import UserError, require

_CALLERS = ("function_call", "tool_call")  # speakers whose content is a tool call
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", "environment", "function_response", "tool_response"),
}
ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers} | {"toolresult": "tool"}
CONTENT = ("content", "value", "text")
_OF_A_REPLY = ("content", "tool_calls", "reasoning_content", "thinking")
_SWITCHES = ("weight", "loss_weight", "loss", "train", "training")
_OF_THE_TASK = re.compile(r"(tool|function)_(call|use|result|response|invocation)s?|context|documents|attachments")


class Turn(NamedTuple):
    message: Message
    trained: bool
    id: Any = None  # the blocks of one reply may be saved as turns with one id
    is_a_piece: bool = False  # it has only reasoning or calls, which belong to a reply just before it


def as_turn(item: dict[str, Any]) -> Keys:
    """Logs may wrap a turn as {"message": ...}, and OpenAI's Responses have calls and results between the turns."""
    if "role" not in item and isinstance(item.get("message"), dict) and "role" in item["message"]:
        item = {**item, "message": None, **item["message"]}
    elif item.get("role") is None and "from" not in item and kind_of(item) not in (None, "text", "media"):
        item = {"role": "assistant", "content": [item]}
    return Keys(item, snake)


def speaker_of(turn: Keys) -> str:
    default = "user" if turn.get("parts") else ""  # Gemini's
    return str(turn.take("role", "from") or default).strip().lower()


def as_switch(value: Any) -> bool | None:
    """Read the usual spellings of 1 and 0 as True and False. Any other value gives None."""
    spellings = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
    return spellings.get(str(value).strip().lower())


def _is_trained(turn: Keys, role: str) -> bool:
    """Only a reply can be trained, so in another turn a switch that is on is left to be reported as unused."""
    is_reply = trained = role == "assistant"
    for name in filter(_SWITCHES.__contains__, turn.present()):
        is_on = as_switch(turn.get(name))
        require(is_on is not None or not is_reply, f"a turn's {name} must be 0 or 1, not {turn.get(name)!r}")
        turn.ignore(name if is_reply or is_on is False else "")
        trained = trained and bool(is_on)
    return trained


def _fields(turn: Keys, role: str, notes: Notes) -> list[Part]:
    """What a turn says beside its content: reasoning, calls, and Gemma's results."""
    parts = []
    if role == "assistant":
        if reasoning := turn.take_filled("reasoning_content", "thinking", "reasoning"):
            parts.append(Part("reasoning", as_text(reasoning, "reasoning")))
        calls = turn.take_filled("tool_calls", "function_call", "function_calls")
        if isinstance(calls, str) and calls == turn.get("function_calls"):  # OLMo's
            calls = python_calls(
                calls, lambda text: decoded(text, "function_calls should be calls such as name(key=1)")
            )
        parts += tool_calls(calls, "tool_calls", notes)
    for given in as_objects(turn.take_filled("tool_responses"), "tool_responses"):
        [result] = listed_parts({"function_response": given}, notes)
        parts.append(Part("result", result.value | {"response": given.get("response")}))  # the template writes its keys
    return parts


def _parts(turn: Keys, speaker: str, notes: Notes) -> list[Part]:
    """All that a turn says, from its fields and from its content."""
    role = ROLES[speaker]
    parts, content = _fields(turn, role, notes), turn.take(*CONTENT, "refusal")
    if turn.get("parts") is not None and (content in (None, "") or are_parts(turn.get("parts"))):
        listed = listed_parts(turn.get("parts"), notes)  # Vercel 4 repeats their words and calls in other keys
        if str(content or "") in "".join(part.value for part in listed if part.kind == "text"):
            turn.ignore("parts", "tool_invocations" if any(part.kind == "call" for part in listed) else "")
            return parts + listed
    if content is None and not parts and (role != "assistant" or len(turn.present()) > 1):
        raise UserError(f"a {role} turn has no content; its keys are {turn}")
    if speaker in _CALLERS:
        return parts + tool_calls(content, "a tool call", notes)
    return parts + content_parts(content, role, notes)


def _in_paragraphs(texts: Iterable[str]) -> str:
    """The words before and after a call become one text. They must not run into each other."""
    return reduce(lambda a, b: f"{a}\n\n{b}" if a[-1:].strip() and b[:1].strip() else a + b, texts, "")


def _message(turn: Keys, role: str, parts: list[Part], notes: Notes) -> Message:
    thoughts, calls = ([x.value for x in parts if x.kind == kind] for kind in ("reasoning", "call"))
    between_calls = groupby(parts, key=lambda part: part.kind == "call")
    words = _in_paragraphs("".join(x.value for x in run if x.kind == "text") for _, run in between_calls)
    message = {"role": role, "content": words, **labels(turn)}
    if any(thoughts):
        is_repeated = thoughts[0] == "".join(thoughts[1:])  # in a field, and again as parts
        message = with_reasoning(message, "".join(thoughts[is_repeated:]))
    if calls:
        message["tool_calls"] = calls
    # OLMo's template writes these two texts as they are.
    if calls and isinstance(turn.get("function_calls"), str):
        message["function_calls"] = turn.get("function_calls")
    if functions := turn.take_filled("functions", "tools"):
        message["functions"] = data_text(functions)
    if role != "assistant" and (any(thoughts) or calls):
        notes.add(hidden(f"reasoning or a tool call in a {role} turn", "give that turn to the assistant"))
    return message


def _read_turn(turn: Keys, notes: Notes) -> list[Turn]:
    """A turn usually gives one message, but each tool result among its parts becomes a message of its own."""
    speaker = speaker_of(turn)
    refuse_media(turn)
    if speaker not in ROLES:
        raise UserError(f"unknown role {speaker!r} in a turn with {turn}; give system, user, assistant or tool")
    role = ROLES[speaker]
    parts, trained = _parts(turn, speaker, notes) or [Part("text", "")], _is_trained(turn, role)
    has_blocks = isinstance(turn.get("content"), list) and not turn.get("tool_calls")
    turns: list[Turn] = []
    for are_results, run in groupby(parts, key=lambda part: part.kind == "result"):
        if are_results:
            turns += [Turn(part.value, False, turn.get("id")) for part in run]
        elif turns or (role == "assistant" and not has_blocks and speaker not in _CALLERS):
            turns.append(Turn(_message(turn, role, list(run), notes), trained))
        else:
            message = _message(turn, role, list(run), notes)
            turns.append(Turn(message, trained, turn.get("id"), is_a_piece=not message["content"]))
    turn.ignore("type", "status", "is_error")
    for key in turn.left():
        lost = hidden(f"the turn key {key!r}", "put it into a turn's content, or a reply's `tool_calls`")
        notes.add(lost if _OF_THE_TASK.fullmatch(snake(key)) else f"have the turn key {key!r}, which is not used")
    return turns


def _place_of_its_start(turn: Turn, before: list[Turn]) -> int | None:
    """Where the reply began that this turn goes on with, if it does. The model writes them as one, and stops once."""
    place = len(before) - 1
    while turn.is_a_piece and place > 0 and before[place].message["role"] == "tool" and before[place].id != turn.id:
        place -= 1  # a harness may run a call, and log its result, before the rest of the reply has come
    if place < 0 or not before[place].message["role"] == turn.message["role"] == "assistant":
        return None
    start = before[place]
    has_only_thought = not start.message["content"] and "tool_calls" not in start.message
    is_next = place == len(before) - 1 and (turn.is_a_piece or (has_only_thought and start.is_a_piece))
    return place if is_next or (turn.id is not None and turn.id == start.id) else None


def read_turns(given: list[dict[str, Any]], notes: Notes) -> list[Turn]:
    turns: list[Turn] = []
    for turn in (turn for item in given for turn in _read_turn(as_turn(item), notes)):
        if (place := _place_of_its_start(turn, turns)) is None:
            turns.append(turn)
            continue
        require(turns[place].trained == turn.trained, "a reply and the calls after it are one turn, with one weight")
        start, rest = turns[place].message, turn.message
        both = {key: start[key] + rest[key] for key in _OF_A_REPLY if key in start and key in rest}
        if "tool_calls" in start:
            both["content"] = _in_paragraphs([start["content"], rest["content"]])
        turns[place] = turns[place]._replace(message=rest | start | both)
    return turns


def _in_order_of(calls: list[dict[str, Any]], results: list[Turn]) -> list[Turn]:
    """Match the results to the calls by their ids, or else by the tools' names. If neither fits, the order stays."""
    for label in ("tool_call_id", "name"):
        waiting: dict[str, deque[Turn]] = defaultdict(deque)
        for result in results:
            waiting[str(result.message.get(label))].append(result)
        called = [str(call.get("id", "") if label == "tool_call_id" else call["function"]["name"]) for call in calls]
        found = [waiting[name].popleft() if waiting[name] else None for name in called]
        if not any(waiting.values()):
            require(all(found[: len(results)]), "a tool call has no result, though a later call of its reply has one")
            return list(filter(None, found))
    return results


def with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates write no ids, so only its place tells which call a result answers."""
    ordered: list[Turn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn.message["role"] == "tool"):
        calls = ordered[-1].message.get("tool_calls", []) if are_results and ordered else []
        results = list(run)
        ordered += _in_order_of(calls, results) if calls else results
    return ordered

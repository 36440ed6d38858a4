"""Make messages of the turns in a file, and decide which of them are trained."""

from itertools import groupby
from typing import Any, NamedTuple

from puretune.rows.parts import REASONING, Part, content_parts, listed_parts, tool_call
from puretune.rows.values import Keys, Notes, as_objects, as_text, refuse_media
from puretune.template import Message
from safeio import UserError, require

_CALLERS = ("function_call", "tool_call")  # speakers whose content is a tool call
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
CONTENT = ("content", "value", "text")
_SWITCHES = ("weight", "loss_weight", "loss", "train", "training")


class Turn(NamedTuple):
    message: Message
    trained: bool


def speaker_of(turn: Keys) -> str:
    speaker = turn.take("role", "from")
    if speaker is None:
        return "user" if turn.get("parts") else ""  # Gemini's default
    return str(speaker).strip().lower()


def as_switch(value: Any) -> bool | None:
    """Read the usual spellings of 1 and 0 as True and False. Any other value gives None."""
    spellings = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
    return spellings.get(str(value).strip().lower())


def _is_trained(turn: Keys, role: str) -> bool:
    trained = role == "assistant"
    for name in _SWITCHES:
        value = turn.get(name)
        if value is None:
            continue
        if as_switch(value) is False:
            turn.take(name)
            trained = False
        elif role == "assistant":  # only a reply can be trained, so in other turns the key is reported as unused
            require(as_switch(turn.take(name)), f"a turn's {name} must be 0 or 1, not {value!r}")
    return trained


def _calls(value: Any, what: str, notes: Notes) -> list[Part]:
    return [Part("call", tool_call(call, notes)) for call in as_objects(value, what)]


def _parts(turn: Keys, speaker: str, notes: Notes) -> list[Part]:
    """All that a turn says, from its fields and from its content."""
    role, parts = ROLES[speaker], []
    if role == "assistant":
        if reasoning := turn.take_filled(*REASONING):
            parts.append(Part("reasoning", as_text(reasoning, "reasoning")))
        parts += _calls(turn.take_filled("tool_calls", "function_call"), "tool_calls", notes)
    content = turn.take(*CONTENT)
    if content is None and turn.get("parts") is not None:
        return parts + listed_parts(turn.take("parts"), notes)
    may_be_empty = role == "assistant" and (parts or len(turn.present()) == 1)
    if content is None and not may_be_empty:
        raise UserError(f"a {role} turn has no content; its keys are {', '.join(map(str, turn.given))}")
    if speaker in _CALLERS:
        return parts + _calls(content, "a tool call", notes)
    return parts + content_parts(content, role, notes)


def _message(role: str, parts: list[Part], labels: dict[str, Any], notes: Notes) -> Message:
    message: Message = {"role": role, "content": "".join(value for kind, value in parts if kind == "text"), **labels}
    thoughts = [value for kind, value in parts if kind == "reasoning"]
    calls = [value for kind, value in parts if kind == "call"]
    if thoughts:  # some templates read the one name, and some the other
        message["reasoning_content"] = message["thinking"] = "".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    if role != "assistant" and (thoughts or calls):
        notes.add(f"have reasoning or a tool call in a {role} turn, where templates do not look for it")
    return message


def _read_turn(turn: Keys, speaker: str, notes: Notes) -> list[Turn]:
    """A turn usually gives one message, but each tool result among its parts becomes a message of its own."""
    refuse_media(turn)
    if not speaker:
        raise UserError(f"a turn has no role; its keys are {', '.join(map(str, turn.given))}")
    require(speaker in ROLES, f"unknown role {speaker!r}; the roles are system, user, assistant and tool")
    role = ROLES[speaker]
    parts = _parts(turn, speaker, notes) or [Part("text", "")]
    trained = _is_trained(turn, role)
    result = []
    for are_results, run in groupby(parts, key=lambda part: part.kind == "result"):
        if are_results:
            result += [Turn(part.value, False) for part in run]
        else:
            labels = {name: turn.take(name) for name in ("name", "tool_call_id") if turn.get(name) is not None}
            result.append(Turn(_message(role, list(run), labels, notes), trained))
    turn.report("turn key", notes)
    return result


def _with_calls(reply: Turn, caller: Turn, notes: Notes) -> Turn:
    """Join a reply and the tool calls in the next turn, since the model writes them as one turn, and stops once."""
    require(
        reply.trained == caller.trained, "a reply and the tool calls after it are one turn, so they need one weight"
    )
    message = dict(reply.message)
    for key, value in caller.message.items():
        if key in ("tool_calls", "reasoning_content", "thinking") and key in message:
            message[key] = message[key] + value
        elif key != "content" and message.setdefault(key, value) != value:
            notes.add(f"have the turn key {key!r}, which is not used")
    return Turn(message, reply.trained)


def read_turns(given: list[dict[str, Any]], notes: Notes) -> list[Turn]:
    turns: list[Turn] = []
    for turn in map(Keys, given):
        speaker = speaker_of(turn)
        read = _read_turn(turn, speaker, notes)
        if speaker in _CALLERS and turns and turns[-1].message["role"] == "assistant":
            turns[-1] = _with_calls(turns[-1], read.pop(0), notes)
        turns += read
    return turns


def without_final_reply(turns: list[Turn]) -> list[Turn]:
    end = len(turns)
    while end and turns[end - 1].message["role"] == "assistant":
        end -= 1
    return turns[:end]

"""Which columns of a record hold its data, and the conversation that they make."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from puretune.rows.columns import CHATS, PROMPTS, RESPONSES, chat_turns, column_turns, history_turns, prompt_turns
from puretune.rows.parts import listed_parts, tool_definitions
from puretune.rows.turns import Turn, as_switch, read_turns
from puretune.rows.values import Keys, Notes, as_text, plain, refuse_media
from puretune.template import Message
from safeio import UserError, require

Fields = tuple[str, str] | None  # the user's own names for the prompt and the response; the second may be empty
Shape = tuple[str, ...]  # a column of turns, a prompt and a response, or ("text",)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[bool]  # for each message


def first_of(names: Iterable[str], columns: Iterable[str]) -> str | None:
    have = set(columns)
    return next((name for name in names if name in have), None)


def _shape(columns: Iterable[str], fields: Fields) -> Shape | None:
    have = set(map(plain, columns))
    if fields and have.issuperset(map(plain, fields)):
        return tuple(map(plain, fields))
    if chat := first_of(CHATS, have):
        return (chat,)
    prompt, response = first_of(PROMPTS, have), first_of(RESPONSES, have)
    is_an_option = response == "a" and {"b", "c"} <= have  # of a multiple choice
    if prompt and response and not is_an_option:
        return prompt, response
    other = first_of(["text", "contents"], have)  # Gemini's name comes last, since it often means something else
    return (other,) if other else None


def is_known(fields: Fields, columns: Iterable[str]) -> bool:
    return _shape(columns, fields) is not None


def columns_of(record: Any) -> Keys:
    record = {"messages": record} if isinstance(record, list) else record
    require(isinstance(record, dict), f"a row should be an object, not {type(record).__name__}")
    return Keys(record)


def found_columns(row: Keys) -> str:
    return f"found the columns {', '.join(map(repr, row.given))}"


def _row_shape(row: Keys, fields: Fields) -> Shape:
    shape = _shape(row.present(), fields)
    if shape in (None, ("text",)):  # a pair with a null in it is a bad pair, even beside a text column
        shape = _shape(row.names, fields)
    if shape is None or (fields and shape != tuple(map(plain, fields))):
        wanted = f"no columns {fields[0]!r} and {fields[1]!r}" if fields else "unknown shape"
        hint = "name the two to train on with --data.prompt-field and --data.response-field"
        raise UserError(f"{wanted}: {found_columns(row)}; {hint}")
    return shape


def _gemini_system(row: Keys, notes: Notes) -> Any:
    instruction = row.take_filled("systeminstruction", "system_instruction")
    if not isinstance(instruction, dict):
        return instruction
    turn = Keys(instruction)
    turn.take("role")  # Gemini ignores it
    parts = listed_parts(turn.take("parts") or [], notes)
    require(all(part.kind == "text" for part in parts), "systemInstruction should hold only text")
    turn.report("turn key", notes)
    return "".join(part.value for part in parts)


def _system_turns(row: Keys, first: Message, notes: Notes) -> list[Turn]:
    """The system column. It gives way to a conversation's own system turn, and is then reported if it differs."""
    columns = ("system", "system_prompt")
    if first["role"] == "system":
        row.take(*[name for name in columns if row.get(name) == first["content"]])
        return []
    system = row.take_filled(*columns)
    if not system and "contents" in row.names:
        system = _gemini_system(row, notes)
    return read_turns([{"role": "system", "content": system}], notes) if system else []


def conversation(row: Keys, turns: list[Turn], notes: Notes) -> Conversation:
    """The turns, with the row's system prompt and tools."""
    turns = _system_turns(row, turns[0].message, notes) + turns
    tools = tool_definitions(row.take_filled("tools", "functions"), notes)
    return Conversation([turn.message for turn in turns], tools, [turn.trained for turn in turns])


def _prompt_and_response(row: Keys, prompt: str, response: str, notes: Notes) -> list[Turn]:
    """Alpaca, prompt and completion, question and answer. Replies inside the prompt are not trained."""
    require(response != "answers" or not isinstance(row.get(response), dict), "answers is an object, not one answer")
    asked = read_turns(prompt_turns(row, prompt, response), notes)
    answered = read_turns(column_turns(row.take(response), "assistant", response), notes)
    return read_turns(history_turns(row), notes) + [Turn(turn.message, False) for turn in asked] + answered


def read_row(row: Keys, fields: Fields, notes: Notes) -> Conversation | str:
    shape = _row_shape(row, fields)
    refuse_media(row, but=shape)
    if shape == ("text",):
        return as_text(row.take("text"), "text")
    if len(shape) == 1:
        return conversation(row, read_turns(chat_turns(row, shape[0], notes), notes), notes)
    return conversation(row, _prompt_and_response(row, shape[0], shape[1], notes), notes)


def is_wanted(row: Keys) -> bool:
    """False for a row that its file marks as a bad example (as KTO's do) or as weightless."""
    labels = [name for name in ("label", "kto_tag") if str(row.get(name)).lower() in ("true", "false")]  # 0 is a class
    weights = [name for name in ("weight", "loss_weight") if as_switch(row.get(name)) is not None]
    unused = set(map(plain, row.left()))  # a label may be the very response
    switches = [as_switch(row.take(name)) for name in labels + weights if name in unused]
    return all(switches)


def parse(record: Any, fields: Fields = None) -> Conversation | str:
    """The conversation that a record holds, or its plain text."""
    return read_row(columns_of(record), fields, set())


def unused_columns(record: Any, fields: Fields) -> list[str]:
    """Another column may hold what the reply depends on, such as the choices, or the very thing to learn."""
    if not isinstance(record, dict) or not is_known(fields, record):
        return []
    row = Keys(record)
    with suppress(UserError):
        read_row(row, fields, set())
    return row.left()

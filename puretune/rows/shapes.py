"""Decide which columns of a record hold its data, and make a conversation of them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from puretune.rows import columns
from puretune.rows.hiding import report_hidden
from puretune.rows.parts import text_of
from puretune.rows.tools import tool_definitions
from puretune.rows.turns import Turn, as_switch, read_turns, with_results_in_order
from puretune.rows.values import Keys, Notes, as_text, decoded, has_value, hidden, plain, refuse_media
from puretune.template import Message
from safeio import UserError, require

Fields = tuple[str, str] | None  # the user's own names for the prompt and the response; the second may be empty
Shape = tuple[str, ...]  # a column of turns, a prompt and a response, or ("text",)
PROMPT_COLUMNS = [*columns.CHATS, *columns.PROMPTS, "contents"]  # where a prompt may be, in order of preference


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    trained: list[bool]  # for each message
    variables: Mapping[str, Any] = {}  # the row's own for the template, from `chat_template_kwargs`


def first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    have = set(names)
    return next((name for name in wanted if name in have), None)


def _shape(names: Iterable[str], fields: Fields) -> Shape | None:
    have = set(map(plain, names))
    if fields and all(columns.has_column(plain(field), have) for field in fields):
        return tuple(map(plain, fields))
    if chat := first_of(columns.CHATS, have):
        return (chat,)
    prompt, response = first_of(columns.PROMPTS, have), first_of(columns.RESPONSES, have)
    is_an_option = response == "a" and {"b", "c"} <= have  # the columns a, b and c are the choices of a question
    if prompt and response and not is_an_option:
        return prompt, response
    other = first_of(["text", "contents"], have)  # Gemini's name comes last, since it often means something else
    return (other,) if other else None


def is_known(fields: Fields, names: Iterable[str]) -> bool:
    """Do these column names make a shape that `parse` can read?"""
    return _shape(names, fields) is not None


def columns_of(record: Any) -> Keys:
    record = {"messages": record} if isinstance(record, list) else record
    require(isinstance(record, dict), f"a row should be an object, not {type(record).__name__}")
    return Keys(record)


def found_columns(row: Keys) -> str:
    return f"found the columns {', '.join(map(repr, row.given))}"


def _row_shape(row: Keys, fields: Fields) -> Shape:
    shape = _shape(row.present(), fields)
    if shape in (None, ("text",)):  # a null prompt or response is an error, even if there is a text column
        shape = _shape(row.names, fields)
    if shape is None or (fields and shape != tuple(map(plain, fields))):
        wanted = f"no columns {fields[0]!r} and {fields[1]!r}" if fields else "unknown shape"
        hint = "name the two to train on with --data.prompt-field and --data.response-field"
        raise UserError(f"{wanted}: {found_columns(row)}; {hint}")
    return shape


def prompt_column(row: Keys, fields: Fields) -> str | None:
    if fields:
        require(columns.has_column(plain(fields[0]), row.names), f"no column {fields[0]!r}: {found_columns(row)}")
        return plain(fields[0])
    if columns.holds_turns(row.get("prompt"), "prompt"):  # such a prompt was made from the other columns
        return "prompt"
    return first_of(PROMPT_COLUMNS, [name for name in row.names if has_value(row.get(name))])


def _gemini_system(row: Keys, notes: Notes) -> Any:
    instruction = row.take_filled("systeminstruction", "system_instruction")
    if not isinstance(instruction, dict):
        return instruction
    turn = Keys(instruction)
    turn.take("role")  # Gemini ignores it
    text = text_of(turn.take("parts") or [], "systemInstruction", notes)
    turn.report("turn key", notes)
    return text


def _system_turns(row: Keys, first: Message, notes: Notes) -> list[Turn]:
    """The system column as a turn. If the conversation has its own, a column that differs is left unused."""
    if "input" in row.names and row.get("instructions"):  # OpenAI's Responses put them before any system turn
        return read_turns([{"role": "system", "content": row.take("instructions")}], notes)
    names = ("system", "system_prompt")
    if first["role"] == "system":
        row.take(*[name for name in names if row.get(name) == first["content"]])
        return []
    system = row.take_filled(*names)
    if not system and "contents" in row.names:
        system = _gemini_system(row, notes)
    return read_turns([{"role": "system", "content": system}], notes) if system else []


def _tools(row: Keys, messages: list[Message], notes: Notes) -> list[dict[str, Any]] | None:
    is_bedrocks = "toolSpec" in str(row.get("toolconfig"))  # Gemini has settings under that name
    tools = tool_definitions(row.take("toolconfig") if is_bedrocks else row.take_filled("tools", "functions"), notes)
    in_turns = [tool for one in messages if "functions" in one for tool in tool_definitions(one["functions"], notes)]
    return tools + [tool for tool in in_turns if tool not in tools] or None


def with_tools(row: Keys, turns: list[Turn], notes: Notes) -> Conversation:
    """The turns as a conversation, with the row's tools and its variables for the template."""
    turns = with_results_in_order(turns)
    variables = decoded(row.take_filled("chat_template_kwargs"), "chat_template_kwargs") or {}
    require(isinstance(variables, dict), "chat_template_kwargs should be an object")
    messages = [turn.message for turn in turns]
    return Conversation(messages, _tools(row, messages, notes), [turn.trained for turn in turns], variables)


def conversation(row: Keys, turns: list[Turn], notes: Notes) -> Conversation:
    """Like `with_tools`, and with the row's system prompt."""
    return with_tools(row, _system_turns(row, turns[0].message, notes) + turns, notes)


def _prompt_and_response(row: Keys, prompt: str, response: str, notes: Notes) -> list[Turn]:
    """The turns of a row with two columns, such as question and answer. Replies in the prompt are not trained."""
    require(response != "answers" or not isinstance(row.get(response), dict), "answers is an object, not one answer")
    asked = read_turns(columns.prompt_turns(row, prompt, response), notes)
    answered = read_turns(columns.column_turns(row.take(response), "assistant", response), notes)
    return read_turns(columns.history_turns(row), notes) + [Turn(turn.message, False) for turn in asked] + answered


def read_row(row: Keys, fields: Fields, notes: Notes) -> Conversation | str:
    shape = _row_shape(row, fields)
    refuse_media(row, but=shape)
    if shape == ("text",):
        text = as_text(row.take("text"), "text")
        report_hidden(row, [{"role": "user", "content": text}], None, (), notes)
        return text
    if len(shape) == 1:
        said = conversation(row, read_turns(columns.chat_turns(row, shape[0], notes), notes), notes)
    else:
        said = conversation(row, _prompt_and_response(row, shape[0], shape[1], notes), notes)
    is_unanswered = len(shape) == 1 and said.messages[-1]["role"] != "assistant"
    if is_unanswered and (response := first_of(columns.RESPONSES, map(plain, row.left()))):
        flags = f"--data.prompt-field {shape[0]} --data.response-field {response}"
        notes.add(hidden(f"the last reply in the column {response!r}", f"give {flags}"))
    report_hidden(row, said.messages, said.tools, shape, notes)
    return said


def is_wanted(row: Keys) -> bool:
    """False for a row that is labelled as a bad example, as in KTO's data, or that has a weight of 0."""
    # A label of 0 may be the number of a class, so only true and false count.
    labels = [name for name in ("label", "kto_tag") if str(row.get(name)).lower() in ("true", "false")]
    weights = [name for name in ("weight", "loss_weight") if as_switch(row.get(name)) is not None]
    unused = set(map(plain, row.left()))  # a label column that is trained as the response is no switch
    switches = [as_switch(row.take(name)) for name in labels + weights if name in unused]
    return all(switches)


def parse(record: Any, fields: Fields = None) -> Conversation | str:
    """The conversation that a record holds, or its plain text."""
    return read_row(columns_of(record), fields, set())

"""Each maker's trace reads as the same plain conversation, and what only looks like a part stays data."""

import json
import random

import datasets
import pyarrow.parquet
import pytest
from kit_data import END, load, make, stored, targets, turns

from puretune import prepare, rows
from puretune.images.sources import source_of, take_pictures
from puretune.rows import prompt_of
from puretune.rows.shapes import columns_of, read_row
from safeio import UserError

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"name": "tide", "description": "High water."}
ASKED, SAID = turns("When?", "Soon.")
CALLS = {"a": {"port": "Oban"}, "b": {"port": "Wick"}}
RESULTS = {"b": "11:45", "a": '{"time": "06:10"}'}  # they came back in another order than their calls


def openai():
    calls = [
        {"id": id, "type": "function", "function": {"name": "tide", "arguments": json.dumps(arguments)}}
        for id, arguments in CALLS.items()
    ]
    calling = {"role": "assistant", "content": "Wait.", "reasoning": "Look.", "tool_calls": calls, "refusal": None}
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in RESULTS.items()]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    return {"system": "S", "messages": [ASKED, calling, *results, SAID], "tools": tools}


def responses():
    def message(text):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {"type": "message", "id": text, "role": "assistant", "status": "completed", "content": content}

    output = [{"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Look."}]}]
    output.append(message("Wait."))
    for id, arguments in CALLS.items():
        call = {"id": "fc", "call_id": id, "name": "tide", "arguments": json.dumps(arguments)}
        output.append({"type": "function_call", **call})
    output += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in RESULTS.items()]
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA, "strict": None}]
    return {"instructions": "S", "input": "When?", "output": [*output, message("Soon.")], "tools": tools}


def anthropic():
    blocks = [{"type": "thinking", "thinking": "Look.", "signature": "x"}, {"type": "text", "text": "Wait."}]
    blocks += [{"type": "tool_use", "id": id, "name": "tide", "input": given} for id, given in CALLS.items()]
    results = [
        {"type": "tool_result", "tool_use_id": id, "content": [{"type": "text", "text": text}], "is_error": False}
        for id, text in RESULTS.items()
    ]
    messages = [ASKED, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}, SAID]
    system = [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}]
    return {"system": system, "messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}]}


def logged_by_block():
    """The first call's result is logged before the second call. The tools are as an MCP server lists them."""
    _, calling, results, _ = anthropic()["messages"]
    blocks = [{"role": "assistant", "id": "msg_1", "content": [block]} for block in calling["content"]]
    second, first = ({"role": "user", "content": [result]} for result in results["content"])
    lines = [{"type": turn["role"], "message": turn} for turn in (ASKED, *blocks[:3], first, blocks[3], second, SAID)]
    return {"system": "S", "messages": lines, "tools": {"tools": [TOOL | {"inputSchema": SCHEMA, "title": "Tide"}]}}


def bedrock():
    blocks = [{"reasoningContent": {"reasoningText": {"text": "Look.", "signature": "x"}}}, {"text": "Wait."}]
    blocks += [{"toolUse": {"toolUseId": id, "name": "tide", "input": given}} for id, given in CALLS.items()]
    contents = {"b": {"text": "11:45"}, "a": {"json": {"time": "06:10"}}}
    results = [{"toolResult": {"toolUseId": id, "content": [x], "status": "success"}} for id, x in contents.items()]
    messages = turns([{"text": "When?"}], blocks, results, [{"text": "Soon."}])
    cached = {"cachePoint": {"type": "default"}}
    tools = [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}, cached]
    return {"system": [{"text": "S"}, cached], "messages": messages, "toolConfig": {"tools": tools}}


def vercel():
    parts = [{"type": "reasoning", "text": "Look."}, {"type": "text", "text": "Wait."}]
    parts += [{"type": "tool-call", "toolCallId": id, "toolName": "tide", "input": x} for id, x in CALLS.items()]
    outputs = {"b": {"type": "text", "value": "11:45"}, "a": {"type": "json", "value": {"time": "06:10"}}}
    results = [{"type": "tool-result", "toolCallId": id, "output": output} for id, output in outputs.items()]
    messages = [*turns("When?", parts), {"role": "tool", "content": results}, SAID]
    return {"system": "S", "messages": messages, "tools": [{"type": "function", **TOOL, "inputSchema": SCHEMA}]}


def vercel_chat():
    step = {"type": "step-start"}
    parts = [step, {"type": "reasoning", "text": "Look.", "state": "done"}, {"type": "text", "text": "Wait."}]
    for id, given in CALLS.items():
        done = {"state": "output-available", "output": RESULTS[id]}
        parts.append({"type": "tool-tide", "toolCallId": id, "input": given, **done})
    messages = [{"role": "user", "parts": [{"type": "text", "text": "When?"}, {"type": "data-clock", "data": 9}]}]
    messages.append({"id": "m", "role": "assistant", "parts": [*parts, step, {"type": "text", "text": "Soon."}]})
    return vercel() | {"messages": messages}


def vercel_4_chat():
    done = {"state": "result", "step": 0, "toolName": "tide"}
    calls = [{"toolCallId": id, "args": given, "result": RESULTS[id], **done} for id, given in CALLS.items()]
    parts = [{"type": "reasoning", "reasoning": "Look.", "details": [{"type": "text", "text": "Look."}]}]
    parts += [{"type": "text", "text": "Wait."}, *({"type": "tool-invocation", "toolInvocation": x} for x in calls)]
    parts += [{"type": "step-start"}, {"type": "source", "source": {"id": "a"}}, {"type": "text", "text": "Soon."}]
    reply = {"role": "assistant", "content": "Wait.Soon.", "reasoning": "Look.", "toolInvocations": calls}
    asked = ASKED | {"parts": [{"type": "text", "text": "When?"}]}
    return vercel() | {"messages": [asked, reply | {"parts": parts}]}


def plain_call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}}


THOUGHT = {"reasoning_content": "Look.", "thinking": "Look."}
PLAIN = [
    {"role": "system", "content": "S"},
    ASKED,
    {"role": "assistant", "content": "Wait.", **THOUGHT, "tool_calls": [plain_call(*call) for call in CALLS.items()]},
    *({"role": "tool", "content": RESULTS[id], "tool_call_id": id} for id in CALLS),
    SAID,
]
TOOLS = openai()["tools"]
MAKERS = [openai, responses, anthropic, logged_by_block, bedrock, vercel, vercel_chat, vercel_4_chat]


def read(record):
    notes = set()
    return read_row(columns_of(record), None, notes), notes


@pytest.fixture(scope="module")
def qwen():
    return make("qwen3")[0]


@pytest.mark.parametrize("maker", MAKERS)
def test_every_makers_trace_is_the_same_conversation(maker):
    expected = rows.Conversation(PLAIN, TOOLS, [message["role"] == "assistant" for message in PLAIN])
    record = maker()
    assert read(record) == (expected, set()) and record == maker()
    in_cells = {key: x if isinstance(x, str) or key == "system" else json.dumps(x) for key, x in record.items()}
    assert rows.parse(in_cells) == expected


def test_gemmas_results_stand_between_the_call_and_the_answer():
    results = [{"name": "tide", "response": [{"type": "image"}]}]
    record = [ASKED, SAID | {"tool_calls": [plain_call("a", {})], "tool_responses": results}]
    said = rows.parse(record)
    assert [message["content"] for message in said.messages] == ["When?", "", '[{"type": "image"}]', "Soon."]
    assert said.trained == [False, True, False, True] and said.messages[2].items() >= results[0].items()
    assert take_pictures(record) == (record, [])


def test_olmos_keys_are_tools_calls_and_results():
    system = {"role": "system", "content": "S", "functions": json.dumps(TOOLS)}
    calling = {"role": "assistant", "content": None, "function_calls": 'tide(port="a=(b")\nsea.tide(high=true)'}
    said = rows.parse([system, ASKED, calling, {"role": "environment", "content": "06:10"}, SAID])
    assert [call["function"] for call in said.messages[2]["tool_calls"]] == [
        {"name": "tide", "arguments": {"port": "a=(b"}},
        {"name": "sea.tide", "arguments": {"high": True}},
    ]
    assert said.tools == TOOLS and said.messages[3] == {"role": "tool", "content": "06:10"}
    for bad in ("open('x')", 'port="a", port="b"', 'port="\\ud800"', "port=" + "[" * 99 + "]" * 99):
        with pytest.raises(UserError, match="function_calls should be calls"):
            rows.parse([ASKED, calling | {"function_calls": f"tide({bad})"}])
    as_json = json.dumps([call["function"] for call in said.messages[2]["tool_calls"]])
    assert (
        rows.parse([ASKED, calling | {"function_calls": as_json}]).messages[1]["tool_calls"]
        == said.messages[2]["tool_calls"]
    )


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "tool", "content": [{"Type": "image", "url": "a.png"}]}, "text model cannot take"),
        ({"mcp_call": {"output": "06:10"}}, "has no name"),
    ],
)
def test_a_part_with_no_key_called_type_is_refused_in_words(turn, cause):
    with pytest.raises(UserError, match=cause):
        rows.parse([ASKED, turn])


@pytest.mark.parametrize("label", ["tool_call_id", "name"])
def test_results_take_their_calls_order(label):
    names = list("abcdef")
    calls = [{"id": name, "function": {"name": name}} for name in names]
    for seed in range(10):
        results = [{"role": "tool", label: name, "content": name} for name in random.Random(seed).sample(names, 6)]
        asked = [ASKED, {"role": "assistant", "tool_calls": calls}]
        for said in (rows.parse({"prompt": asked, "completion": results}), prompt_of({"prompt": asked + results})):
            assert [message["content"] for message in said.messages[2:]] == names
    with pytest.raises(UserError, match="has no result"):
        rows.parse([*asked, {"role": "tool", label: "b", "content": "b"}, SAID])


def test_an_id_that_every_turn_has_joins_no_replies():
    def step(id):
        call, result = {"type": "tool_use", "id": id, "name": "f"}, {"type": "tool_result", "tool_use_id": id}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]

    trace = [ASKED, *step("a"), *step("b"), SAID, SAID]
    assert len(rows.parse([turn | {"id": 7} for turn in trace]).messages) == len(trace)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "redacted_thinking", "data": "QUJD"},
        {"reasoningContent": {"redactedContent": "QUJD"}},
        {"type": "reasoning", "summary": [], "encrypted_content": "QUJD"},
    ],
)
def test_encrypted_reasoning_is_left_out_and_counted(part):
    said, [note] = read(turns("When?", [part, {"text": "Soon."}]))
    assert said.messages == [ASKED, SAID] and "encrypted" in note


@pytest.mark.parametrize(
    "part",
    [
        {"type": "server_tool_use", "id": "a", "name": "search", "input": {}},
        {"type": "web_search_call", "id": "a"},
        {"type": "tool-approval-request", "toolCallId": "a"},
        {"type": "tool", "callID": "a"},
        {"builtinToolCall": {"name": "f"}},
        {"name": "f", "arguments": {}},
    ],
)
def test_a_call_that_is_not_understood_is_an_error(part):
    for record in (turns("Q", [part]), turns("Q", part), [ASKED, part], {"input": "Q", "output": [part]}):
        with pytest.raises(UserError, match=r"the part .* is not understood"):
            rows.parse(record)


@pytest.mark.parametrize(
    "data",
    [
        [{"type": "video", "title": "Knots"}, {"type": "video", "title": "Sails"}],
        [{"type": "image", "url": "a.png", "width": 3}],
        [{"type": "text", "content": "Knots", "page": 3}],
        [{"type": "text", "text": "Knots", "id": 3}],
        {"type": "text", "text": "Knots", "page": 3},
        [{"type": "function", "name": "f", "arguments": {}}, {"type": "phone_call", "call_id": 1}],
        {"found": [{"type": "image"}]},
    ],
    ids=str,
)
def test_a_tools_own_data_is_never_a_part(data):
    results = [
        {"role": "tool", "content": data},
        {"role": "user", "content": [{"type": "tool_result", "content": data}]},
        {"role": "user", "content": [{"toolResult": {"content": [{"json": data}]}}]},
        {"role": "tool", "content": [{"type": "tool-result", "output": {"type": "json", "value": data}}]},
        {"type": "function_call_output", "output": data},
    ]
    record = [ASKED, {"role": "assistant", "tool_calls": [plain_call("a", {"x": data})]}, *results]
    assert [message["content"] for message in rows.parse(record).messages[2:]] == [json.dumps(data)] * len(results)
    assert take_pictures(record) == (record, []) and take_pictures(results[0]) == (results[0], [])


def test_a_picture_in_a_result_is_found():
    encoded = "iVBORw0KGgoAAAA"
    anthropics = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
    for result in (
        {"type": "tool_result", "tool_use_id": "a", "content": [anthropics]},
        {"type": "tool_result", "content": [{"type": "image", "data": encoded, "mimeType": "image/png"}]},
        {"toolResult": {"toolUseId": "a", "content": [{"image": {"format": "png", "source": {"bytes": encoded}}}]}},
    ):
        text, [picture] = take_pictures([ASKED, {"role": "user", "content": [result]}])
        assert rows.parse(text).messages[1]["content"] == "<image>" and source_of(picture, None).endswith(encoded)


def test_a_rows_variables_are_read_for_replies_pairs_and_prompts():
    for given in ({"effort": "low"}, '{"effort": "low"}'):
        record = {"prompt": [ASKED], "chat_template_kwargs": given}
        pair = prepare.pair_of(record | {"chosen": "a", "rejected": "b"})
        read = [rows.parse(record | {"completion": "A"}), prompt_of(record), *pair]
        assert [said.variables for said in read] == [{"effort": "low"}] * 4


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_json_values_of_datasets_are_decoded_as_it_decodes_them(name, qwen):
    called = [{"function": {"name": "f", "arguments": {"x": None, "y": [1, "é"]}}}]
    records = [
        {"prompt": turns("Q"), "completion": [SAID | {"content": 'Say "a"\n'}], "answer": "ash"},
        {"prompt": turns([{"type": "text", "text": "Q"}]), "completion": [SAID | {"tool_calls": called}], "answer": 7},
    ]
    anything = datasets.Json()
    turn = {"role": datasets.Value("string"), "content": anything}
    features = datasets.Features(prompt=datasets.List(turn), completion=datasets.List(anything), answer=anything)
    saved = datasets.Dataset.from_list(records, features)
    (saved.save_to_disk if name == "saved" else saved.to_parquet)(name)
    dataset = load(qwen, name)
    assert [json.loads(row.record) for row in stored(dataset)] == list(saved) == records
    assert targets(qwen, dataset)[0][0].endswith('Say "a"\n' + END)


def test_a_broken_json_value_names_its_row(qwen):
    answers = pyarrow.array(['"A"', "{"], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"q": ["Q", "Q"], "a": answers}), "a.parquet")
    with pytest.raises(UserError, match=r"a.parquet:2: invalid JSON"):
        load(qwen, "a.parquet")


@pytest.mark.parametrize(
    "answer",
    [
        {"choices": [{"message": {"role": "assistant", "tool_calls": [{"function": {"name": "tide"}}]}}]},
        {"object": "response", "output": [{"type": "function_call", "name": "tide", "arguments": "{}"}]},
        {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": {"name": "tide"}}]}}]},
        {"output": {"message": {"role": "assistant", "content": [{"toolUse": {"name": "tide", "input": {}}}]}}},
    ],
)
def test_an_apis_whole_answer_is_its_reply(answer):
    reply = rows.parse({"prompt": "When?", "response": answer}).messages[-1]
    assert not reply["content"] and [call["function"]["name"] for call in reply["tool_calls"]] == ["tide"]
    data = {"choices": [{"message": "Soon."}]}
    assert rows.parse({"prompt": "When?", "response": data}).messages[-1]["content"] == json.dumps(data)


@pytest.mark.parametrize("is_in_pieces", [False, True])
def test_words_on_two_sides_of_a_call_do_not_run_together(is_in_pieces):
    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
    blocks = [{"type": "text", "text": "Fir"}, {"type": "text", "text": "st."}, call, {"type": "text", "text": "Next."}]
    contents = [[block] for block in blocks] if is_in_pieces else [blocks]
    said = rows.parse([ASKED, *({"id": "m", "role": "assistant", "content": content} for content in contents)])
    assert [turn["content"] for turn in said.messages] == ["When?", "First.\n\nNext."]


def test_vercels_tools_by_name_and_raw_input_are_read_and_its_unfinished_parts_refused():
    def read(part):
        tools = {"tide": {"description": TOOL["description"], "inputSchema": SCHEMA}}
        return rows.parse({"tools": tools, "messages": [ASKED, {"role": "assistant", "parts": [part]}]})

    call = {"type": "tool-tide", "toolCallId": "a"}
    said = read(call | {"state": "output-error", "rawInput": {"town": "Oban"}, "errorText": "Invalid"})
    assert said.tools == openai()["tools"]
    assert said.messages[1]["tool_calls"][0]["function"]["arguments"] == {"town": "Oban"}
    for part in (
        call | {"state": "input-streaming", "input": {}},
        {"type": "text", "text": "Ha", "state": "streaming"},
    ):
        with pytest.raises(UserError, match="saved before it was finished"):
            read(part)

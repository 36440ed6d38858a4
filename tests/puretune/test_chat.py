"""Targets from unchanged templates, against transformers and against trl's marked twins."""

import re
from datetime import date

import kit
import numpy as np
import pytest
import tokenizers
from kit_data import END, Spy, load, make, shown, turns

import hooks
from puretune import chat, prepare, rows
from puretune.chat import replies
from puretune.template import decode, make_chat
from safeio import UserError

STOCK = sorted(path.stem for path in kit.TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
TWINNED = [name for name in STOCK if (kit.TEMPLATES / f"{name}_training.jinja").exists()]
MUST_WORK = [
    "llama3",
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "mistral",
    "mistral_v2",
    "mistral_v3",
    "gemma",
    "gemma3",
]
MUST_WORK += ["phi3", "phi3_5", "phi4", "deepseek_r1_distill", "deepseek_r1_distill_v2", "smollm2", "smolvlm"]
CALL = {"id": "abcdef123", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up", "parameters": SCHEMA}}]
PLAIN = turns("Ask one", "Reply one", "Ask two", "Reply two")
WITH_TOOLS = [*turns("Ask one"), {"role": "assistant", "tool_calls": [CALL]}]
WITH_TOOLS += [{"role": "tool", "tool_call_id": "abcdef123", "name": "weather", "content": "Result"}, PLAIN[3]]


def encode(tokenizer, messages, tools=None, **options):
    return chat.tokenize(
        tokenizer, chat.mark(tokenizer, rows.parse({"messages": messages, "tools": tools}), **options)[0]
    )


def spans(tokenizer, sequences):
    """(prompt, trained text) for each trained run, in the conversation's order."""
    found = []
    for ids, trained in sequences:
        edges = np.flatnonzero(np.diff(np.r_[0, trained, 0])).reshape(-1, 2)
        found += [(decode(tokenizer, ids[:a]), decode(tokenizer, ids[a:b])) for a, b in edges]
    return sorted(found, key=lambda pair: pair[0].count("Ask") + pair[0].count("Result"))


def inference_prompt(reference, messages, **options):
    try:
        text = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        if "Ask" in text:
            return text
    except Exception:
        pass
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return reference.apply_chat_template(parts, tokenize=False, add_generation_prompt=True, **options)


@pytest.mark.parametrize("name", STOCK)
def test_stock_templates_train_each_reply_after_its_inference_prompt(name):
    tokenizer, reference = make(name)
    found = spans(tokenizer, encode(tokenizer, PLAIN))
    assert len(found) == 2
    for i, (prompt, reply) in zip((1, 3), found, strict=True):
        assert PLAIN[i]["content"] in reply and "Ask" not in reply and reply.count("Reply") == 1
        assert tokenizer.tokenizer.encode(reply).ids[-1] in tokenizer.stops
        assert prompt == inference_prompt(reference, PLAIN[:i])
        assert ("</think>" in reply) or not prompt.rstrip().endswith("<think>")


@pytest.mark.parametrize("name", TWINNED)
def test_spans_agree_with_the_marked_twin(name):
    """Twins differ from us on purpose in white space, empty reasoning and role headers; never in words or the stop."""
    tokenizer, reference = make(name)
    twin, messages = (kit.TEMPLATES / f"{name}_training.jinja").read_text(), PLAIN[:2]
    if re.match("idefics|llava|smolvlm", name):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    marked = reference.apply_chat_template(messages, chat_template=twin, return_assistant_tokens_mask=True)
    theirs = decode(tokenizer, np.array(marked["input_ids"])[np.array(marked["assistant_masks"], bool)])
    [(_, ours)] = spans(tokenizer, encode(tokenizer, messages))
    ours, theirs = (text[text.index("Reply") :].strip() for text in (ours, theirs))
    assert theirs in (ours, ours + tokenizer.trailer)  # Phi's twins also train the EOS that follows the stop token


@pytest.mark.parametrize("name", [name for name in MUST_WORK if name != "smolvlm"])
def test_ids_equal_apply_chat_template_with_one_bos(name):
    tokenizer, reference = make(name, add_bos=True)
    messages = turns(" Ask\n\none ", "猫 Reply  é", "Ask <|im_end|> two", "Reply two")
    ids = encode(tokenizer, messages, train_on="all")[0].ids.tolist()
    assert ids == reference.apply_chat_template(messages, return_dict=False) and ids.count(0) <= 1


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_is_trained_once_although_the_template_hides_it_later(name, inline):
    tokenizer, reference = make(name)
    messages = [dict(message) for message in PLAIN]
    for i in (1, 3):
        in_text = {"content": f"<think>\nThought {i}\n</think>\n\n{PLAIN[i]['content']}"}
        messages[i] |= in_text if inline else {"reasoning_content": f"Thought {i}"}
    sequences = encode(tokenizer, messages)
    assert len(sequences) == 2
    for i, (prompt, reply) in zip((1, 3), spans(tokenizer, sequences), strict=True):
        assert prompt == inference_prompt(reference, messages[:i]) and "Thought" not in prompt
        assert (prompt + reply).endswith(f"<think>\nThought {i}\n</think>\n\n{PLAIN[i]['content']}{tokenizer.ending}")


def test_a_whole_conversation_that_would_lose_its_last_reasoning_stops_the_run():
    row = {"messages": [PLAIN[0], PLAIN[1] | {"reasoning_content": "A thought"}]}
    with pytest.raises(UserError, match=r"rows.jsonl:1: .*reasoning in the last reply.*--data.allow-hidden"):
        load(make("deepseek_r1_distill")[0], [row], train_on="all")
    assert len(load(make("qwen3")[0], [row], train_on="all").members) == 1


def test_what_a_template_drops_is_an_error():
    tokenizer, _ = make("smollm2")
    thinking = [PLAIN[0], PLAIN[1] | {"reasoning_content": "Hmm"}]
    for messages, cause in [
        (WITH_TOOLS, "drops a tool call"),
        (thinking, "drops reasoning"),
        (PLAIN[:1], "no assistant"),
        (turns("Ask", f"Reply{END} and more"), "stop token .* inside"),
    ]:
        with pytest.raises(UserError, match=cause):
            encode(tokenizer, messages)
    assert len(encode(tokenizer, thinking, reasoning=False)) == 1
    with pytest.raises(UserError, match="drops a reply"):
        make("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4", "gemma4_v10", "deepseekv3_v5"])
def test_reasoning_is_trained_or_the_run_stops_if_the_template_does_not_think(name):
    messages = [PLAIN[0], PLAIN[1] | {"reasoning_content": "Hmm"}]
    tokenizer, _ = make(name)
    with pytest.raises(UserError, match=r"does not think.*--data.no-reasoning") as refusal:
        encode(tokenizer, messages)
    assert "Hmm" not in decode(tokenizer, encode(tokenizer, messages, reasoning=False)[0].ids)
    switch = re.search(r"template_vars\.(\w+)=true", str(refusal.value))[1]
    tokenizer, reference = make(name, template_vars={switch: True})
    [(prompt, reply)] = spans(tokenizer, encode(tokenizer, messages))
    assert re.search("(?s)Hmm.*(</think>|<channel.>).*Reply one", reply)
    assert prompt == inference_prompt(reference, messages[:1], chat_template=tokenizer.template)


@pytest.mark.parametrize("name", ["qwen3_8", "qwen3", "gptoss", "deepseek_r1_distill", "mistral_medium_3_5"])
@pytest.mark.parametrize("thought", ["Hmm", ""])
def test_a_thought_in_the_content_is_trained_as_one_in_its_field(name, thought):
    tokenizer, _ = make(name)
    inline = [PLAIN[0], PLAIN[1] | {"content": f"<think>\n{thought}\n</think>\n\nReply one"}]
    apart = [PLAIN[0], PLAIN[1] | {"reasoning_content": thought}]
    assert spans(tokenizer, encode(tokenizer, inline)) == spans(tokenizer, encode(tokenizer, apart))


def test_a_system_turn_that_switches_thinking_off_counts_too():
    closed = "{% if add_generation_prompt and '/no_think' in messages[0].content %}<think></think>{% endif %}"
    tokenizer, _ = make(kit.CHATML + closed)
    thinking = turns("Ask", "<think>Hmm</think>Reply")
    assert "Hmm" in spans(tokenizer, encode(tokenizer, thinking))[0][1]
    with pytest.raises(UserError, match="does not think"):
        encode(tokenizer, [{"role": "system", "content": "/no_think"}, *thinking])


def sentencepiece():
    """A tokenizer that puts a space before a text, and joins a space with the word after it."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=[END], show_progress=False)
    backend.train_from_iterator(["user: assistant: Ask one two Reply\n\0"], trainer)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    return make_chat(backend.to_str().encode(), template, {"eos_token": END})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "deepseek_r1_distill", "llama3", "sentencepiece"])
def test_each_reply_follows_the_very_ids_of_its_prompt(name):
    tokenizer = sentencepiece() if name == "sentencepiece" else make(name)[0]
    messages = turns("Ask one", "\n\nReply one", "Ask two", "Reply two", "Ask", "\n\nReply")
    found = []
    for ids, trained in encode(tokenizer, messages):
        found += [(ids[:a].tolist(), ids[:b]) for a, b in np.flatnonzero(np.diff(np.r_[0, trained, 0])).reshape(-1, 2)]
    assert len(found) == 3
    for i, (prompt, whole) in zip((1, 3, 5), sorted(found, key=lambda pair: len(pair[0])), strict=True):
        assert prompt == tokenizer.tokenizer.encode(tokenizer.render(messages[:i], None, True)).ids
        reply = decode(tokenizer, whole).removeprefix(decode(tokenizer, prompt))
        assert re.fullmatch(rf"(\n</think>)?(\n\n)?{messages[i]['content'].strip()}<\S+>", reply)


def test_a_stored_run_whose_seams_were_joined_is_told_so_and_can_go_on(flags, monkeypatch):
    flags += ["--data.train", kit.write_rows("seams.jsonl", [turns(word, "\n\nReply") for word in kit.WORDS])]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(replies, "_joins_its_reply", lambda *_: False)
        kit.run(*flags, "--data.no-cache", hooks=[kit.at(1, hooks.Request.SUSPEND)])
    with pytest.raises(UserError, match=r"read some of their rows differently.*--ckpt\.accept-new-data"):
        kit.run(*flags)
    assert kit.run(*flags, "--ckpt.accept-new-data").step > 1


BLIND = kit.CHATML.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize("reading", [None, prepare.PAIRS, prepare.PROMPTS], ids=["replies", "pairs", "prompts"])
@pytest.mark.parametrize(
    ("template", "more", "what"),
    [
        (BLIND, {"system": "Ask"}, "a system turn"),  # its words stand in the question too
        (kit.CHATML, {"tools": TOOLS}, "tool definitions"),
        (kit.CHATML, {"tools": TOOLS, "system": "You have a tool, weather(city)."}, None),
        ("llama3_1", {"tools": TOOLS, "system": "Be brief."}, None),
    ],
    ids=["system", "tools", "described", "shown"],
)
def test_what_a_template_hides_stops_the_run_unless_that_is_allowed(reading, template, more, what):
    tokenizer, _ = make(template)
    sides = {"chosen": "A", "rejected": "B"} if reading is prepare.PAIRS else {"completion": "A"}
    records = [{"prompt": "Ask", **sides}, {"prompt": "Ask", **sides, **more}]
    if what:
        with pytest.raises(UserError, match=f"rows.jsonl:2: .*{what}.*--data.template.*--data.allow-hidden"):
            load(tokenizer, records, reading)
    assert len(load(tokenizer, records, reading, allow_hidden=bool(what)).members) == 2


@pytest.mark.parametrize("reading", [None, prepare.PAIRS, prepare.SCORED_PAIRS, prepare.PROMPTS], ids=range(4))
def test_a_rows_variables_go_before_the_runs(reading):
    tokenizer, _ = make("gptoss", template_vars={"reasoning_effort": "high"})
    sides = {"completion": "A"} if reading in (None, prepare.PROMPTS) else {"chosen": "A", "rejected": "B"}
    own = {"chat_template_kwargs": {"reasoning_effort": "low"}}
    dataset = load(tokenizer, [{"prompt": "Ask", **sides, **own}, {"prompt": "Ask", **sides}], reading)
    efforts = re.findall(r"Reasoning: (\w+)", "".join(shown(tokenizer, dataset)))
    assert efforts == sorted(["low", "high"] * len(sides), reverse=True) and not dataset.report


def test_a_rows_variables_cost_no_further_renderings():
    tokenizer, calls, counts = make("gptoss")[0], [], []
    counting = tokenizer._replace(render=lambda *given: calls.append(given) or tokenizer.render(*given))
    for variables in [None, None, {"reasoning_effort": "low"}, {"reasoning_effort": "low"}]:
        calls.clear()
        chat.mark(counting, rows.parse({"messages": PLAIN, "chat_template_kwargs": variables}))
        counts.append(len(calls))
    assert counts[3] == counts[1] < counts[0]


def test_options_and_switches_choose_the_turns():
    tokenizer, _ = make("qwen2_5")

    def trained(messages, **options):
        return [reply for _, reply in spans(tokenizer, encode(tokenizer, messages, **options))]

    assert trained(PLAIN, train_on="last") == ["Reply two<|im_end|>"]
    assert trained([*PLAIN[:3], PLAIN[3] | {"weight": 0}]) == ["Reply one<|im_end|>"]
    assert trained([*PLAIN[:2], PLAIN[3], PLAIN[2]]) == ["Reply one<|im_end|>", "Reply two<|im_end|>"]
    assert trained(turns("Ask", " ", "Ask", "Reply")) == ["Reply<|im_end|>"]
    assert encode(tokenizer, PLAIN, train_on="all")[0].trained[1:].all()


def test_a_base_model_gets_the_plain_template_and_a_template_with_no_stop_gets_eos():
    tokenizer, _ = make(None, add_bos=True)
    assert spans(tokenizer, encode(tokenizer, PLAIN))[0] == ("<s>User:\nAsk one\nAssistant:\n", "Reply one<|im_end|>")
    tokenizer, _ = make(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert [reply for _, reply in spans(tokenizer, encode(tokenizer, PLAIN))] == [
        f"Reply {n}<|im_end|>" for n in ("one", "two")
    ]


def test_variables_and_the_date_reach_the_template_and_the_sandbox_holds():
    tokenizer, reference = make("qwen3", template_vars={"enable_thinking": False})
    [(prompt, reply)] = spans(tokenizer, encode(tokenizer, PLAIN[:2]))
    assert (prompt, reply) == (inference_prompt(reference, PLAIN[:1], enable_thinking=False), "Reply one<|im_end|>")
    assert prompt == inference_prompt(reference, PLAIN[:1], chat_template=tokenizer.template)
    tokenizer, _ = make("llama3_2", day=date(2001, 2, 3))
    assert "03 Feb 2001" in tokenizer.render(PLAIN)
    with pytest.raises(UserError, match="unsafe"):
        make("{{ messages.__class__.__mro__ }}" + kit.CHATML)


def test_a_long_conversation_is_tokenized_once():
    tokenizer, _ = make("qwen2_5")
    spy = Spy(tokenizer.tokenizer)
    sequences = encode(tokenizer._replace(tokenizer=spy), PLAIN * 30)
    assert len(spans(tokenizer, sequences)) == 60 and [n for n in spy.sizes if n > 32] == [
        len(tokenizer.render(PLAIN * 30))
    ]


@pytest.mark.parametrize("length", [2, 17, 64, 10_000])
def test_windows_predict_every_token_of_a_document_once(length):
    tokenizer, reference = make(None, add_bos=True)
    text = "".join(f"line {i}: the cat runs quickly é猫\n" for i in range(150))
    found = list(chat.windows(tokenizer, text.splitlines(keepends=True), length, piece=1013))
    assert [0, *(int(i) for _, w in found for i in w.ids[w.trained])] == [*reference(text).input_ids, 2]
    assert max(len(window.ids) for _, window in found) <= length
    assert found[0][0] == 1 and (len(found) == 1 or found[-1][0] > 145)

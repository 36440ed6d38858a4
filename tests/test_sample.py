"""sample.py: conversations and files of prompts, against transformers' generate."""

import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import kit
import pytest
import tokenizers
import torch
import transformers
from kit_models import edited, load
from PIL import Image

import sample
from puretune import decoding
from layers.fast import projections, varlen
from puretune.talk import conversation
from safeio import UserError, printable

SYSTEM = {"role": "system", "content": "the dog sleeps"}


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def their_reply(models):
    model, tokenizer = kit.reference(models()), transformers.AutoTokenizer.from_pretrained(models())

    def reply(said, length=6):
        is_text = isinstance(said, str)
        text = said if is_text else tokenizer.apply_chat_template(said, tokenize=False, add_generation_prompt=True)
        ids = torch.tensor([tokenizer.encode(text)])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, do_sample=False)
        return tokenizer.decode([token for token in made[0, ids.shape[1] :].tolist() if token != 2])

    return reply


def talk(folder, typed, monkeypatch, capsys, **options):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    capsys.readouterr()
    sample.run(str(folder), max_new_tokens=6, **options)
    return capsys.readouterr()


# Streaming


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_a_stream_has_the_tokens_of_a_sample_and_computes_no_further_than_it_is_read(family, models):
    (net, params), config, passes = load(models(family)), decoding.SampleConfig(12), []
    for stops in ([], range(250, 301)):
        [reply] = decoding.sample(net, params, [[5, 6, 7]], [[1]], stops, config)
        assert list(decoding.stream(net, params, [5, 6, 7], [1], stops, config)) == reply.ids
    first = net.stages[0]
    counting = first._replace(fn=lambda *arguments: passes.append(1) or first.fn(*arguments))
    next(decoding.stream(net._replace(stages=[counting, *net.stages[1:]]), params, [5], [1], [], config))
    assert passes == [1]


def with_byte_fallback():
    """As Llama 2 and Gemma have it: a space is a mark, and an unknown character is its bytes."""
    vocabulary = {token: i for i, token in enumerate(["▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return tokenizer


@pytest.mark.parametrize("make", [lambda: kit.make_tokenizer().backend_tokenizer, with_byte_fallback])
def test_only_whole_characters_are_streamed_and_each_as_soon_as_it_is_whole(make, monkeypatch):
    tokenizer, text, pieces = make(), "a 🦜犬 ö🦜", []
    ids, speaker = tokenizer.encode(text).ids, mock.Mock(chat=mock.Mock(tokenizer=tokenizer, stops=[999]))
    monkeypatch.setattr(decoding, "stream", lambda *_: iter([*ids, 999]))
    monkeypatch.setattr(conversation, "print", lambda piece, **_: pieces.append(piece), raising=False)
    assert conversation._speak(speaker, [], (), 0) == text
    assert [piece for piece in pieces if piece] == list(text) and len(ids) > len(text)


# Conversations


def test_a_conversation_keeps_its_history_and_prints_text_as_text(models, their_reply, monkeypatch, capsys):
    printed = talk(models(), "\ufeffthe cat\r\n\n  \nwhy 猫\nseven", monkeypatch, capsys, system=SYSTEM["content"])
    turns = [SYSTEM]
    for line in ("the cat", "why 猫", "seven"):
        turns.append(user(line))
        turns.append({"role": "assistant", "content": their_reply(turns)})
    assert printed.out == "".join(printable(turn["content"]) + "\n" for turn in turns[2::2])
    assert turns[-1]["content"] != their_reply([SYSTEM, user("seven")])


def test_a_models_escapes_do_not_reach_the_terminal(models, monkeypatch, capsys):
    ids = kit.make_tokenizer().encode("\x1b]0;title\x07\x9b2J\r")
    monkeypatch.setattr(decoding, "stream", lambda *_: iter(ids))
    assert talk(models(), "a\n", monkeypatch, capsys).out == "\\x1b]0;title\\x07\\x9b2J\\r\n"


def test_a_conversation_that_outgrows_the_context_forgets_its_start(models, monkeypatch, capsys):
    prompts, stream = [], decoding.stream
    monkeypatch.setattr(decoding, "stream", lambda *given: prompts.append(given[2]) or stream(*given))
    typed = "red\ngreen\nblue\n" + "cat " * 99 + "\nwhy\nseven\n"
    printed = talk(edited(models(), max_position_embeddings=80), typed, monkeypatch, capsys, system="dog")
    last = kit.make_tokenizer().decode(prompts[-1])
    assert len(prompts) == 5 and all(len(prompt) + 6 <= 80 for prompt in prompts)
    assert last.startswith("<|im_start|>system\ndog") and "user\nwhy" in last and "user\nred" not in last
    assert "are forgotten" in printed.err and printed.err.count("that message is left out") == 1


def test_a_reply_with_gpt_osss_channels_is_remembered_by_its_answer(models, monkeypatch, capsys):
    marks = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
    tokenizer, prompts = kit.make_tokenizer(marks, (kit.TEMPLATES / "gptoss.jinja").read_text()), []
    tokenizer.save_pretrained(edited(models()))
    reply = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>final<|message|>blue<|return|>"
    monkeypatch.setattr(decoding, "stream", lambda *given: prompts.append(given[2]) or iter(tokenizer.encode(reply)))
    talk("edited", "red\nwhy\n", monkeypatch, capsys)
    turns = [user("red"), {"role": "assistant", "content": "blue"}, user("why")]
    assert tokenizer.decode(prompts[1]) == tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True
    )


def test_without_a_template_each_line_is_continued(models, their_reply, monkeypatch, capsys):
    printed = talk(models(), "the cat\nwhy\n", monkeypatch, capsys, raw=True)
    assert printed.out == printable(f"{their_reply('the cat')}\n{their_reply('why')}\n") and "by itself" in printed.err


def test_a_quantized_model_stays_packed_and_talks_as_its_unpacked_weights_do(models, monkeypatch, capsys):
    given, stream = [], decoding.stream
    monkeypatch.setattr(decoding, "stream", lambda *arguments: given.append(arguments) or stream(*arguments))
    printed = talk(models(), "the cat\n", monkeypatch, capsys, quantize="nf4").out
    net, params, prompt, seed, stops, config, *_ = given[0]
    assert not isinstance(params["model.layers.0.self_attn.q_proj.weight"], torch.Tensor)
    unpacked = {name: weight.to(torch.float32) for name, weight in params.items()}
    [reply] = decoding.sample(net, unpacked, [prompt], [seed], stops, config)
    assert printed == printable(kit.make_tokenizer().decode(reply.words)) + "\n"


def test_bytes_that_are_no_text_are_refused(models, monkeypatch, capsys):
    with pytest.raises(UserError, match="not UTF-8"):
        talk(models(), "caf\udce9\n", monkeypatch, capsys)


@pytest.mark.slow
def test_at_a_terminal_a_reply_comes_before_the_next_line_and_ctrl_c_ends_cleanly(models, their_reply):
    ours, theirs = pty.openpty()
    command = kit.command("--model", models(), "--max-new-tokens", 6, script="sample.py")
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    screen = b""

    def wait_for(text, count):
        nonlocal screen
        while screen.count(text) < count:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)

    try:
        wait_for(b"\n> ", 1)
        os.write(ours, b"the cat\n")
        wait_for(b"\n> ", 2)
        while Path(f"/proc/{process.pid}/stat").read_text().split()[2] != "S":
            time.sleep(0.01)  # readline misses a signal that comes just before it waits
        process.send_signal(signal.SIGINT)
        process.wait(120)
    finally:
        process.kill()
    assert process.returncode == 0 and printable(their_reply([user("the cat")])) in screen.decode().replace("\r", "")


# Files of prompts

ROWS = [
    {"messages": [SYSTEM, user("red"), {"role": "assistant", "content": "dog"}, user("why")]},
    {"question": "the cat", "answer": "runs", "id": 7},
    {"conversations": [{"from": "human", "value": "blue"}, {"from": "gpt", "value": "a"}]},
    {"prompt": "seven", "chosen": "a", "rejected": "the"},
    {"text": "green cat"},
]


def answers(folder, prompts, **options):
    sample.run(str(folder), prompts=str(prompts), out="answers.jsonl", **{"max_new_tokens": 6} | options)
    return [json.loads(line) for line in Path("answers.jsonl").read_bytes().splitlines()]


def test_a_file_of_any_row_shapes_is_answered_in_order_and_in_batches(models, their_reply, monkeypatch):
    batches, sample_all = [], decoding.sample
    monkeypatch.setattr(decoding, "sample", lambda *a, **k: batches.append(len(a[2])) or sample_all(*a, **k))
    monkeypatch.setattr("puretune.talk.answers._BATCH", 3)
    found = answers(models(), kit.write_rows("rows.jsonl", ROWS), system="quickly")
    system = {"role": "system", "content": "quickly"}
    asked = [ROWS[0]["messages"], *([system, user(text)] for text in ("the cat", "blue", "seven")), "green cat"]
    assert [answer["reply"] for answer in found] == list(map(their_reply, asked)) and batches == [3, 2]
    assert [(answer["line"], answer["row"]) for answer in found] == list(enumerate(ROWS, 1))
    assert [answer["prompt"] for answer in found] == ["why", "the cat", "blue", "seven", "green cat"]


@pytest.mark.parametrize("build", [None, "own.py:build"])
def test_plain_gives_the_same_replies_by_no_fast_path(build, models, their_reply, monkeypatch):
    Path("own.py").write_text("from puretune.job import decoder as build")
    for owner, name in [(varlen, "choose"), (projections, "linears")]:
        monkeypatch.setattr(owner, name, lambda *given, name=name: pytest.fail(name))
    Path("rows.txt").write_text("the cat\nwhy")
    found = answers(models(), "rows.txt", plain=True, build=build)
    assert [answer["reply"] for answer in found] == [their_reply([user("the cat")]), their_reply([user("why")])]


def test_tables_and_lines_of_text_are_prompts_too(models, their_reply, capsys):
    Path("rows.csv").write_text("id;ask\n1;the cat\n2;why\n", encoding="utf-16")
    Path("rows.txt").write_bytes(b"the cat\r\n\r\nwhy")
    expected = [their_reply([user("the cat")]), their_reply([user("why")])]
    assert [answer["reply"] for answer in answers(models(), "rows.csv", prompt_field="ask")] == expected
    assert [(answer["line"], answer["reply"]) for answer in answers(models(), "rows.txt")] == [
        *zip([1, 3], expected, strict=True)
    ]
    capsys.readouterr()
    sample.run(str(models()), prompts="rows.txt", raw=True, max_new_tokens=6)
    printed = [json.loads(line)["reply"] for line in capsys.readouterr().out.splitlines()]
    assert printed == [their_reply("the cat"), their_reply("why")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"ask": "a"}', "no prompt.* --prompt-field"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": "a"', "JSON"),
        (json.dumps({"prompt": "cat " * 600}), "no room"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_row_is_named_before_anything_is_answered(line, cause, models):
    Path("rows.jsonl").write_text(f'{{"prompt": "a"}}\n{line}\n{{"prompt": "a"}}\n')
    with pytest.raises(UserError, match=f"rows.jsonl:2: .*{cause}"):
        answers(models(), "rows.jsonl")
    assert os.listdir() == ["rows.jsonl"]


def test_pictures_reach_a_files_rows_and_every_turn_of_a_conversation(seeing, monkeypatch, capsys):
    Image.new("RGB", (20, 12), "red").save("a.png")
    folder, given, stream = seeing("idefics3"), [], decoding.stream
    monkeypatch.setattr(decoding, "stream", lambda *arguments: given.append(arguments) or stream(*arguments))
    printed = talk(folder, "why\nthe cat\n", monkeypatch, capsys, image=("a.png",)).out
    assert [len(arguments[-1]) for arguments in given] == [1, 1]
    rows = [{"prompt": "why", "images": ["a.png"]}, {"prompt": "why"}]
    seen, blind = answers(folder, kit.write_rows("rows.jsonl", rows))
    assert printed.startswith(printable(seen["reply"]) + "\n") and seen["reply"] != blind["reply"]


def test_only_earlier_answers_are_written_over_and_only_by_whole_ones(models, monkeypatch):
    answers(models(), kit.write_rows("rows.jsonl", ROWS))
    kit.write_rows("other.jsonl", 2)
    os.link("rows.jsonl", "twin.jsonl")
    before = {path: path.read_bytes() for path in Path().glob("*.jsonl")}
    refused = [("rows.jsonl", "./rows.jsonl"), ("rows.jsonl", "twin.jsonl"), ("*.jsonl", "answers.jsonl")]
    for prompts, out in [*refused, ("rows.jsonl", "other.jsonl"), ("rows.jsonl", "rows.jsonl/a")]:
        with pytest.raises(UserError, match="--out"):
            sample.run(str(models()), prompts=prompts, out=out)
    monkeypatch.setattr(decoding, "sample", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        answers(models(), "rows.jsonl")
    assert all(path.read_bytes() == content for path, content in before.items())


def test_two_processes_draw_the_answers_that_one_does(models):
    expected = answers(models(), kit.write_rows("rows.jsonl", ROWS), temperature=1.0)
    flags = ["--model", models(), "--prompts", "rows.jsonl", "--max-new-tokens", 6, "--temperature", 1]
    printed = kit.cli(*flags, script="sample.py", ranks=2).stdout
    assert [json.loads(line) for line in printed.splitlines()] == expected


def test_sample_writes_several_replies_to_each_prompt(models):
    Path("asked.txt").write_text("why\ncat\n")
    sample.run(str(models()), prompts="asked.txt", out="said.jsonl", samples=3, temperature=1, max_new_tokens=5)
    said = kit.lines("said.jsonl")
    assert [row["line"] for row in said] == [1, 1, 1, 2, 2, 2] and len(set(map(json.dumps, said))) == 6


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"prompt": "a", "top_p": 0.5}, "--top-p"),
        ({"prompt": "a", "top_k": 5}, "--top-k"),
        ({"prompt": "a", "system": "b", "raw": True}, "--system"),
        ({"prompts": "rows.jsonl", "system": "b"}, "--system"),
        ({"prompts": "rows.jsonl", "image_folder": "."}, "--image-folder"),
    ],
)
def test_a_flag_that_could_have_no_effect_is_refused(options, flag, models):
    kit.write_rows("rows.jsonl", [{"text": "the cat"}])
    with pytest.raises(UserError, match=flag):
        sample.run(str(models()), max_new_tokens=1, **options)


def test_an_empty_system_prompt_is_given_and_a_cut_is_told(models, their_reply, capsys):
    sample.run(str(models()), "why", system="", max_new_tokens=6)
    printed = capsys.readouterr()
    assert printed.out == printable(their_reply([SYSTEM | {"content": ""}, user("why")])) + "\n"
    assert "cut off by --max-new-tokens" in printed.err


def test_answers_are_as_private_as_their_questions(models):
    Path(kit.write_rows("rows.jsonl", ROWS[:1])).chmod(0o600)
    assert answers(models(), "rows.jsonl") and Path("answers.jsonl").stat().st_mode & 0o077 == 0

"""--grpo.agent, with agents that use OpenAI's own SDK."""

import asyncio
import base64
import io
import json
import os
import signal
import ssl
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import kit
import kit_agents
import openai
import pytest
import torch
from kit_agents import TOOLS, call, script, write
from kit_peers import EXACT, our_gradients
from kit_recipes import run
from PIL import Image

import ckpt
import evaluate
from puretune import options, rollout
from puretune.rollout.prompts import FOR_AGENTS
from recipes import grpo
from safeio import RunError, UserError

NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client would read all the system's certificates
ASKED = [{"role": "user", "content": "why"}]
ADD = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "string"}}}}}]


def client_of(url, key, **more):
    return openai.OpenAI(base_url=url, api_key=key, http_client=openai.DefaultHttpxClient(verify=NO_TLS), **more)


def ask(url, key, messages=ASKED, **more):
    with client_of(url, key) as client:
        return client.chat.completions.create(model="any", messages=messages, **more).choices[0]


@pytest.fixture
def train(flags):
    """train(agent, *flags) takes a step on two rows, with groups of two."""
    kit.save_model("llama", "source", max_position_embeddings=1024)
    write(TOOLS, "source/chat_template.jinja")
    kit.write_rows("rows.jsonl", [{"n": n} for n in range(4)])
    flags = [*flags, *EXACT, "--model.source", "source", "--data.train", "rows.jsonl", "--batch-size", 2]
    flags += ["--grpo.group-size", 2, "--sample.max-new-tokens", 5, "--max-steps", 1]

    def train(agent, *more, hooks=()):
        config = options.parse(grpo.Config, list(map(str, [*flags, *more])))
        grpo.run(replace(config, grpo=replace(config.grpo, agent=agent)), hooks)

    train.flags = flags
    return train


@pytest.fixture
def played(monkeypatch):
    episodes, play = [], rollout.play

    def spy(*given):
        found = play(*given)
        episodes.extend(found)
        return found

    monkeypatch.setattr(rollout, "play", spy)
    return episodes


def assert_gradient_is_of_what_was_drawn(ours, episodes):
    theirs, total, tokens = kit.reference("source"), 0, sum(len(episode.sampled_ids) for episode in episodes)
    for episode, row in zip(episodes, kit.lines("run/conversations.jsonl"), strict=True):
        for context, reply in episode.turns:
            logprobs = theirs(torch.tensor([context + reply.ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
            total -= row["advantage"] * logprobs[range(len(reply.ids)), reply.ids].sum() / tokens
    total.backward()
    assert total != 0
    torch.testing.assert_close(ours, {name: x.grad for name, x in theirs.named_parameters()}, rtol=1e-3, atol=1e-5)


def test_what_was_drawn_is_trained_after_its_own_context_however_the_history_is_rewritten(train, played):
    def agent(row, url, key):
        first = ask(url, key, temperature=0, presence_penalty=1.5, max_tokens=99).message
        second = ask(url, key, [*ASKED, first, *ASKED], max_completion_tokens=2).message
        if row["n"]:
            ask(url, key, [{"role": "user", "content": f"In short: {first.content[:2]}"}], stop=["a", "e"])
        return {"score": sum(map(ord, first.content + second.content)), "n": row["n"]}

    gradients = []
    train(agent, "--micro-tokens", 60, hooks=[our_gradients(gradients)])
    assert_gradient_is_of_what_was_drawn(gradients[0], played)
    assert [[len(reply.ids) for _, reply in episode.turns[:2]] for episode in played] == [[5, 2]] * 4
    assert [episode.is_rewritten for episode in played] == [False, False, True, True]
    assert [turn["role"] for turn in played[2].messages] == ["assistant", "user"] * 2 + ["assistant"]
    metrics = kit.lines("run/metrics.jsonl")[0]
    assert [metrics[f"train/{name}"] for name in ("turns", "n", "out_of_turn")] == [2.5, 0.5, 0]


@pytest.mark.slow
def test_the_example_gives_the_bits_of_the_game_as_a_class(train, monkeypatch):
    kit.write_rows("rows.jsonl", [{"least": 1, "secret": secret} for secret in (2, 7)])
    monkeypatch.setattr(rollout, "seeds", lambda seed, step, split, rows, round: [[row.line] for row in rows])
    flags = [*train.flags, "--grpo.group-size", 4, "--grpo.max-turns", 4]
    episodes = [[call("guess", number=n) for n in (4, 2, 3, 1)], [call("guess", number=7) * 2], [call("hint")], ["no"]]
    contexts, game = script(monkeypatch, *episodes), f"{kit.ROOT}/examples/guess"
    run("grpo", *flags, "--grpo.agent", f"{game}.py:play", "--out", "agent")
    flags += ["--grpo.env", f"{game}.py:Game", "--grpo.reward", f"{game}.py:found", "--grpo.reward-weights", 0.1]
    run("grpo", *flags, "--out", "class")
    kit.assert_identical("agent", "class")
    assert contexts[:4] == contexts[4:] and kit.curve("agent", "train/grad_norm")[1] > 0
    source = Path(f"{game}.py").read_text()
    assert len(source[source.index("# The same game") : source.index("# The rows")].splitlines()) < 40


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_calls_are_read_and_their_ids_repeat(stream, train, monkeypatch):
    write((kit.TEMPLATES / "qwen3.jinja").read_text(), "source/chat_template.jinja")
    thought, seen = "<think>\nHm.\n</think>\n\n", []
    contexts = script(monkeypatch, [f"{thought}So.\n{call('add', a='007')}\n{call('add', a='1')}", f"{thought}<a"])

    def complete(client, messages, **more):
        if not stream:
            return client.chat.completions.create(model="any", messages=messages, **more)
        with client.chat.completions.stream(
            model="any", messages=messages, stream_options={"include_usage": True}, **more
        ) as events:
            return events.get_final_completion()

    def agent(row, url, key):
        with client_of(url, key) as client:
            assert len(client.models.list().data) == 1
            first = complete(client, ASKED, tools=ADD)
            message = first.choices[0].message
            results = [{"role": "tool", "tool_call_id": one.id, "content": one.id} for one in message.tool_calls]
            seen.append((first, complete(client, [*ASKED, message, *results], tools=ADD)))

    for out in ("run", "again"):
        train(agent, "--grpo.reward", f"{kit.ROOT}/examples/gsm8k_reward.py:reward", "--out", out)
    (first, second), message = seen[0], seen[0][0].choices[0].message
    assert (message.reasoning_content, message.content, first.choices[0].finish_reason) == ("Hm.", "So.", "tool_calls")
    assert [json.loads(one.function.arguments) for one in message.tool_calls] == [{"a": "007"}, {"a": "1"}]
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("<a", "stop")
    assert first.usage.prompt_tokens == len(kit.make_tokenizer().encode(contexts[0][0]))
    assert contexts[:2] == contexts[2:] and len(set(contexts[1])) == 4 and contexts[1][0].count("Hm.") == 1


def test_bad_requests_get_openais_errors_and_the_run_goes_on(train):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "rows.jsonl"}}]}
    bad = [
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"speaker": "a"}]}, "roles"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "cannot take"),
        ({"messages": [{"role": "user", "content": "why " * 999}]}, "maximum context"),
        ({"messages": [{"role": "user", "content": "why " * 10**6}]}, "maximum context"),
        ({"messages": [picture]}, "must be a data URL"),
        ({"tools": ADD, "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "the built-in tool"),
        ({"response_format": {"type": "json_object"}}, "response_format: this is not supported"),
        ({"n": 2}, "n must be 1"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ""}, "stop"),
    ]
    keys = ["guessed"]

    def agent(row, url, key):
        if row["n"] == 2:
            for more, cause in bad:
                with pytest.raises(openai.BadRequestError, match=cause):
                    ask(url, key, **more)
            with client_of(url, key) as client:
                for body, status in [(b"{", 400), (b"[]", 400), (b"[" * 999, 400), (b" " * (2**25 + 1), 413)]:
                    with pytest.raises(openai.APIStatusError, match=f"Error code: {status} - "):
                        client.post("/chat/completions", cast_to=object, content=body)
                with pytest.raises(openai.NotFoundError):
                    client.responses.create(model="any", input="why")
            for ended in keys[:3]:
                with pytest.raises(openai.AuthenticationError):
                    ask(url, ended)
        keys.append(key)
        ask(url, key)
        with pytest.raises(openai.BadRequestError, match=r"--grpo\.max-turns"):
            ask(url, key)
        assert url.startswith("http://127.0.0.1:")
        return 1

    train(agent, "--max-steps", 2, "--grpo.max-turns", 1)
    assert [row["reward"] for row in kit.lines("run/conversations.jsonl")] == [1] * 8 and len(set(keys)) == 9


def test_a_retry_gets_the_same_reply_and_a_second_request_another(train, played):
    retried = threading.Semaphore(0)

    def agent(row, url, key):
        if row["n"] == 1:  # hold the wave up, until the others have lost patience
            assert retried.acquire(timeout=60)
            return len(ask(url, key).message.content)
        with client_of(url, key, max_retries=0) as client:
            with pytest.raises(openai.APITimeoutError):
                client.chat.completions.create(model="any", messages=ASKED, timeout=0.3)
            time.sleep(0.1)
            retried.release()
        first = ask(url, key)
        return first == ask(url, key, extra_headers={"X-Stainless-Retry-Count": "1"}) != ask(url, key)

    train(agent)
    assert [(len(episode.turns), episode.outcome) for episode in played[:2]] == [(2, True)] * 2


@pytest.mark.slow
def test_a_harness_with_a_semaphore_or_with_parallel_calls_is_served_and_counted(train, capsys):
    turnstile = asyncio.Semaphore(2)

    async def limited(row, url, key):
        async with turnstile:
            await asyncio.to_thread(ask, url, key)
        return row["n"]

    async def parallel(row, url, key):
        await asyncio.sleep(0.5 * row["n"])  # so that the first row's requests all wait for one wave
        await asyncio.gather(*(asyncio.to_thread(ask, url, key) for _ in range(2 - row["n"])))
        return 1

    for out in ("run", "again"):  # the semaphore is bound to the first run's loop
        train(limited, "--grpo.patience", 0.1, "--out", out)
        assert kit.curve(out, "train/out_of_turn")[1] >= 2 and kit.curve(out, "train/reward") == {1: 0.5}
        assert "silent for longer than --grpo.patience. Only" in capsys.readouterr().err
    train(parallel, "--out", "parallel")
    assert kit.curve("parallel", "train/out_of_turn") == {1: 2} and "sampled out of turn" in capsys.readouterr().err


@pytest.mark.slow
def test_an_agent_that_raises_or_hangs_is_tried_again_and_then_has_no_reward(train, played, capsys):
    tries = []

    async def agent(row, url, key):
        tries.append(row["n"])
        is_again = tries.count(row["n"]) > 2
        if row["n"] != 3:
            await asyncio.to_thread(ask, url, key)
        if row["n"] == 0:
            await asyncio.sleep(600)
        return 1 / (row["n"] == 1 or (row["n"] == 2 and is_again))

    train(agent, "--batch-size", 4, "--grpo.timeout", 1, "--grpo.retries", 1, "--grpo.overlong", 1)
    assert [row["reward/agent"] for row in kit.lines("run/conversations.jsonl")] == [None] * 2 + [1] * 4 + [None] * 2
    assert [len(episode.turns) for episode in played] == [1] * 6 + [0] * 2 and len(tries) == 14
    errors = capsys.readouterr().err
    assert kit.curve("run", "train/failed") == {1: 0.5}
    assert "neither asked nor ended" in kit.lines("run/conversations.jsonl")[0]["failure"]
    assert errors.count("ZeroDivisionError") == errors.count("neither asked nor ended for 1 s") == 1


@pytest.mark.parametrize(
    ("deed", "error", "cause"),
    [(sys.exit, RunError, "at step 2, every episode has failed"), (int, UserError, "never called the model on rows")],
)
def test_a_step_with_nothing_to_learn_from_saves_and_fails(deed, error, cause, train):
    with pytest.raises(error, match=cause):
        train(lambda row, url, key: len(ask(url, key).message.content) if row["n"] < 2 else deed(), "--max-steps", 2)
    assert list(ckpt.find(Path("run/checkpoints"))) == [1]


def test_an_interrupt_inside_a_running_loop_leaves_nothing_behind(train):
    def agent(row, url, key):
        if row["n"] == 3 and once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        while row["n"] > 1:
            ask(url, key)
        return len(ask(url, key).message.content)

    async def cell():
        before = kit_agents.held()
        train(agent, "--max-steps", 2)
        kit_agents.assert_holds_only(before)

    once = threading.Lock()
    asyncio.run(cell())
    assert list(ckpt.find(Path("run/checkpoints"))) == [1]


@pytest.mark.slow
def test_each_request_is_trained_with_its_own_pictures(train, seeing):
    def part(colour):
        Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    def agent(row, url, key):
        turns = [[{"role": "user", "content": [part(colour), {"type": "text", "text": "why"}]}] for colour in colours]
        return sum(ord(letter) for messages in turns for letter in ask(url, key, messages).message.content)

    for colours in (["red", "blue"], ["red", "red"]):
        train(agent, "--model.source", seeing(), "--out", colours[1])
        assert kit.curve(colours[1], "train/logprob_gap")[1] < 1e-5
    assert kit.curve("red", "train/entropy") != kit.curve("blue", "train/entropy")


@pytest.mark.slow
def test_an_agent_can_send_the_pictures_that_its_row_holds(train, seeing, played):
    def url_of(colour):
        Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def agent(row, url, key):
        got.append([*row["images"], row["goal"]])
        parts = [{"type": "image_url", "image_url": {"url": picture}} for picture in row["images"]]
        return len(
            ask(url, key, [{"role": "user", "content": [*parts, {"type": "text", "text": "why"}]}]).finish_reason
        )

    got, urls = [], [url_of("red"), url_of("blue")]
    kit.write_rows("pictures.jsonl", [{"task": "why", "images": urls, "goal": urls[0]}] * 2)
    train(agent, "--model.source", seeing(), "--data.train", "pictures.jsonl")
    assert got == [[*urls, urls[0]]] * 4
    assert [len(episode.row.pictures) for episode in played if episode.turns] == [2] * 4


def test_an_agents_row_has_bytes_as_a_data_url():
    stored = FOR_AGENTS.stored({"shot": {"bytes": b"abc", "path": None}})
    assert json.loads(stored) == {"shot": {"bytes": "data:;base64,YWJj", "path": None}}


DELAYED = """
import asyncio, os, random, signal, ssl, openai
chance, no_tls = random.SystemRandom(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
async def agent(row, url, key):
    messages, http = [{"role": "user", "content": str(row["n"])}], openai.DefaultAsyncHttpxClient(verify=no_tls)
    async with openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http) as client:
        for _ in range(1 + row["n"] % 3):
            await asyncio.sleep(chance.random() / 20)
            reply = await client.chat.completions.create(model="any", messages=messages)
            messages += [reply.choices[0].message, {"role": "user", "content": reply.id}]
    if "KILL" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return len(messages[-2].content) % 2
"""


@pytest.mark.slow
def test_delays_and_a_kill_change_no_bit_and_ranks_and_evaluate_play_the_same(train, monkeypatch):
    write(DELAYED)
    flags = [*train.flags, "--grpo.agent", "mine.py:agent", "--max-steps", 2, "--grpo.refill", 1]
    flags += ["--data.val", "rows.jsonl", "--ckpt.every-steps", 1, "--val.samples", 2]
    run("grpo", *flags, "--dtype", "bfloat16", "--out", "whole")
    kill = kit.write_hook("if event.name == 'pre_training_step' and event.step == 2: os.environ['KILL'] = '1'")
    kit.cli(
        *flags,
        "--dtype",
        "bfloat16",
        "--hooks",
        kill,
        script="recipes/grpo.py",
        status=-9,
        env={"PYTHONPATH": str(kit.ROOT)},
    )
    assert list(ckpt.find(Path("run/checkpoints"))) == [1]
    run("grpo", *flags, "--dtype", "bfloat16")
    kit.assert_identical("run", "whole")
    assert kit.curve("run", "train/out_of_turn") == {1: 0, 2: 0} and kit.curve("run", "train/grad_norm")[2] > 0

    run("grpo", *flags, "--out", "one")
    kit.cli(*flags, "--shard", "--out", "two", script="recipes/grpo.py", ranks=2)
    for name in ("train/reward", "train/turns", "train/grad_norm", "val/reward"):
        assert kit.curve("two", name) == pytest.approx(kit.curve("one", name), rel=2e-3)
    given = "--model.source one/export --data.val rows.jsonl --grpo.agent mine.py:agent --val.samples 2 --out judged"
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *given.split(), "--val.max-new-tokens", "5"])
    evaluate.main()
    assert kit.curve("judged", "val/reward")[0] == kit.curve("one", "val/reward")[2]


@pytest.mark.parametrize(
    ("agent", "more", "cause"),
    [
        (lambda reply, row: 1, [], r"must take \(row, base_url, api_key\)"),
        (ask, ["--grpo.tools", "mine.py:add"], "does not go with"),
        (ask, ["--grpo.patience", 0], "--grpo.patience"),
    ],
)
def test_bad_flags_are_refused_before_training(agent, more, cause, train):
    with pytest.raises(UserError, match=cause):
        train(agent, *more)
    assert not Path("run").exists()

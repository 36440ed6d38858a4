"""sample.py --serve, with OpenAI's SDK as its client, against transformers."""

import random
import socket
import threading
from collections import Counter
from types import SimpleNamespace

import kit
import kit_agents
import openai
import pytest
import torch
from kit_agents import call, while_serving
from kit_data import chat_of

import sample
from puretune import decoding
from data import DataConfig
from puretune.chat.replies import prompt_and_reply
from puretune.rollout import protocol
from puretune.rollout.history import Renderer
from puretune.template import encode
from puretune.template.chat import CALL, with_reasoning, without_stop
from safeio import UserError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of text completions
ASKED = [{"role": "user", "content": "why"}]


def served(visit, model, **options):
    def with_a_client(url):
        with openai.OpenAI(base_url=url, api_key="any", max_retries=0, timeout=60) as client:
            return visit(client)

    return while_serving(with_a_client, model, **options)


def test_a_chat_is_transformers_whole_or_streamed_and_the_clients_settings_rule(models):
    tokenizer = kit.make_tokenizer()
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    ids = kit.reference(models()).generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :]
    greedy = tokenizer.decode(ids)

    def visit(client):
        def texts(**more):
            choices = client.chat.completions.create(model="any", messages=ASKED, **more).choices
            return [choice.message.content for choice in choices]

        assert [model.id for model in client.models.list()] == [str(models())]
        assert texts(temperature=0, max_tokens=60) == texts(extra_body={"top_k": 1}, max_tokens=60) == [greedy]
        assert texts(top_p=1e-6, max_tokens=60) == texts(temperature=1e-30, max_tokens=60) == [greedy]
        stop = next(greedy[i : i + 2] for i in range(9, 60) if greedy[i : i + 2].isascii())
        assert texts(temperature=0, max_tokens=60, stop=stop) == [greedy.partition(stop)[0]]
        assert texts(seed=1, n=2) == texts(seed=1, n=2) != texts(seed=2, n=2) and len({*texts(n=2), *texts()}) == 3
        chunks = list(
            client.chat.completions.create(model="", messages=ASKED, temperature=0, max_tokens=60, stream=True)
        )
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == greedy
        assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.BadRequestError, match="presence_penalty"):
            texts(presence_penalty=1)
        with pytest.raises(openai.PermissionDeniedError):
            texts(extra_headers={"Host": "example.com"})

    before = kit_agents.held()
    served(visit, models(), temperature=1, max_new_tokens=8)
    kit_agents.assert_holds_only(before)


def test_tokens_stream_as_they_are_drawn_and_a_request_joins_the_batch_or_leaves_it(models, monkeypatch):
    sizes, advance, has_read = [], decoding.Sampler.advance, threading.Event()

    def slowly(sampler):
        assert len(sizes) < 3 or has_read.wait(60)  # so the first chunk has to come before the reply's end
        drawn = advance(sampler)
        sizes.append(len(drawn))
        return drawn

    def visit(client):
        with client.completions.create(model="any", prompt="the cat", max_tokens=10**4, stream=True) as chunks:
            assert next(chunks).choices[0].finish_reason is None
            has_read.set()
            assert client.completions.create(model="any", prompt="a dog", max_tokens=3).usage.completion_tokens == 3
        client.completions.create(model="any", prompt="a dog", max_tokens=99)

    monkeypatch.setattr(decoding.Sampler, "advance", slowly)
    served(visit, kit.save_model("llama", "long", max_position_embeddings=10**5))
    assert max(sizes) == 2 and sizes[-1] == 1


@pytest.mark.parametrize("most", [0, 3])
def test_a_text_completion_echoes_transformers_log_probabilities(most, models):
    tokenizer, prompts = kit.make_tokenizer(), [[5, 280, 290, 7], [9]]

    def visit(client):
        for prompt, cause in [([999], "unknown token"), ("", "empty"), ([5] * 513, "maximum context")]:
            with pytest.raises(openai.BadRequestError, match=cause):
                client.completions.create(model="any", prompt=prompt)
        return [
            client.completions.create(model="any", prompt=prompts, max_tokens=most, echo=echo, logprobs=2).choices
            for echo in (True, False)
        ]

    theirs = kit.reference(models())
    for prompt, echoed, plain in zip(prompts, *served(visit, models()), strict=True):
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=3)[0, : len(prompt) + most]
        logprobs, found = theirs(ids[None]).logits[0, :-1].log_softmax(-1), echoed.logprobs
        assert echoed.text == tokenizer.decode(prompt) + plain.text and found.token_logprobs[0] is None
        assert plain.text == tokenizer.decode(ids[len(prompt) :]) and len(found.tokens) == len(ids)
        assert found.token_logprobs[1:] == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
            logprobs.amax(1).tolist(), abs=1e-4
        )
        assert plain.logprobs.token_logprobs == pytest.approx(found.token_logprobs[len(prompt) :], abs=1e-4)


def test_an_offset_counts_a_character_of_several_tokens_once(models):
    def visit(client):
        return client.completions.create(model="any", prompt="a😀é?" * 3, max_tokens=0, echo=True, logprobs=0)

    found = served(visit, models()).choices[0].logprobs
    assert [at for at, token in zip(found.text_offset, found.tokens, strict=True) if token == "?"] == [3, 7, 11]


def test_another_host_needs_a_key_and_a_port_that_is_taken_is_named(models, monkeypatch):
    with pytest.raises(UserError, match="PURETUNE_API_KEY"):
        sample.run(str(models()), serve=0, host="127.0.0.2")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen on port"):
        sample.run(str(models()), serve=taken.getsockname()[1])

    def visit(client):
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        return client.with_options(api_key="secret").models.list().data

    monkeypatch.setenv("PURETUNE_API_KEY", "secret")
    assert served(visit, models(), host="127.0.0.2")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "inkling", "muse_spark"])
def test_a_streams_pieces_add_up_to_the_whole_reply(name):
    chat, chance = chat_of((kit.TEMPLATES / f"{name}.jinja").read_text()), random.Random(0)
    renderer = Renderer(SimpleNamespace(json=lambda name: {}), chat, DataConfig(max_len=9999), False)
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
    pieces = [
        chat.thought.opener,
        chat.thought.closer,
        "<|channel|>final<|message|>",
        call("f"),
        "猫",
        " a",
        "\n",
        "<",
        "ST",
        "OP",
    ]
    chats = [[*ASKED, reply] for reply in (CALL, with_reasoning({"role": "assistant", "content": "Yes."}, "Hm."))]
    texts = [without_stop(chat, prompt_and_reply(chat, one, tools, chat.render(one, tools))[1]) for one in chats]
    if name not in ("inkling", "muse_spark"):  # whose markers mean something only in their own order
        texts += ["".join(chance.choices(pieces, k=6)) for _ in range(60)]
    for i, text in enumerate(texts):
        request = protocol.ChatRequest(messages=ASKED, tools=tools * (i % 2 == 0), stop="STOP", stream=True)
        ask, sent, deltas = protocol.Ask(request, request.episodes(renderer)[0]), Counter(), []
        for token in encode(chat, text):
            ask.drawn.append(token)
            deltas.append(protocol.choice(renderer, ask, sent)["delta"])
        ask.reply.set_result(decoding.Reply([*ask.drawn, chat.stops[0]], [], True))
        deltas.append(protocol.choice(renderer, ask, sent)["delta"])
        whole = protocol.choice(renderer, ask, Counter())["delta"]
        for key in ("content", "reasoning_content"):
            assert "".join(delta.get(key, "") for delta in deltas) == whole.get(key, "")

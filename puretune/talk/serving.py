"""Serve the model through OpenAI's API. A request joins the batch that is being sampled, under its own settings."""

import itertools
import os
import secrets
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

import grad
import pack
from puretune import decoding, hf
from data import DataConfig
from puretune.images.processing import MODEL_TYPES, model_type
from puretune.images.tower import can_see
from puretune.rollout.history import Renderer
from puretune.rollout.protocol import Ask, Desk, TextRequest
from puretune.talk import Speaker
from puretune.template import Chat, decode
from safeio import say


def _sampling(usual: decoding.SampleConfig, request: Any) -> decoding.SampleConfig:
    given = request.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
    most = usual.max_new_tokens if request.max_tokens is None else max(request.max_tokens, 1)
    return replace(usual, max_new_tokens=most, stop=request.stops, **given)


def _scored(speaker: Speaker, ids: list[int], most: int) -> list[list[float]]:
    """For each token but the first: its log-probability, those of the `most` likeliest in its place, and their ids."""
    assert speaker.net.arch
    head, row = hf.logit_stage(speaker.net), pack.Row([pack.Tokens(np.array(ids, np.int32), np.arange(len(ids)) > 0)])

    def in_brief(p: grad.Params, carry: grad.Carry, batch: grad.Batch) -> torch.Tensor:
        logprobs_NV = head.fn(p, carry, batch).float().log_softmax(-1)
        own_N1 = logprobs_NV.gather(1, batch["labels"][batch.get("chunk", slice(None)), None])
        return torch.cat([own_N1, *logprobs_NV.topk(most)], 1)

    stages = [*speaker.net.stages[:-1], head._replace(fn=in_brief)]
    batch = pack.to_device(pack.pack([row], reach=speaker.net.arch.reach), speaker.world.device)
    return grad.forward(stages, speaker.params, batch, speaker.transport).tolist()


def _characters_added(chat: Chat, ids: list[int]) -> int:
    """By the last of these tokens. A character that takes several counts for the one that completes it."""
    before, after = (len(decode(chat, some).rstrip("\ufffd")) for some in (ids[:-1], ids))
    return after - before


def _logprobs(speaker: Speaker, ask: Ask, reply: decoding.Reply) -> dict[str, Any] | None:
    """As a text completion has them, if it has asked for them. They are taken at temperature 1."""
    request, prompt = ask.request, ask.episode.context or []
    if not isinstance(request, TextRequest) or request.logprobs is None:
        return None
    ids, most = prompt + reply.ids, request.logprobs
    listed = slice(0 if request.echo else len(prompt), len(prompt) if request.max_tokens == 0 else None)
    tokens = [decode(speaker.chat, [token]) for token in ids[listed]]
    added = [_characters_added(speaker.chat, ids[max(i - 8, 0) : i + 1]) for i in range(len(ids))[listed]]
    places = [None, *_scored(speaker, ids, most)][listed]

    def likeliest(values: list[float]) -> dict[str, float]:
        """Two tokens may have the same text, and the likelier of them then stands."""
        pairs = zip(values[1 : 1 + most], values[1 + most :], strict=True)
        return {decode(speaker.chat, [token]): logprob for logprob, token in sorted(pairs)}

    return {
        "tokens": tokens,
        "text_offset": list(itertools.accumulate(added, initial=0))[:-1],
        "token_logprobs": [values and values[0] for values in places],
        "top_logprobs": [values and likeliest(values) for values in places],
    }


def _sample_forever(speaker: Speaker, arrived: SimpleQueue[Ask]) -> None:
    live: dict[Any, Ask] = {}
    with decoding.session(speaker.net, partial(decode, speaker.chat), has_turns=True) as net:
        sampler = decoding.Sampler(net, speaker.params, speaker.chat.stops, speaker.sampling, speaker.transport)
        while True:
            while not (live and arrived.empty()):
                ask = arrived.get()
                config = _sampling(speaker.sampling, ask.request)
                live[sampler.add(ask.episode.context or [], ask.seed, config, ask.episode.row.pictures)] = ask
            for request, token, _ in sampler.advance():
                live[request].drawn.append(token)
            for request, ask in list(live.items()):
                if ask.is_abandoned:
                    request.cancel()
                    del live[request]
                elif not request.left:
                    ask.logprobs = _logprobs(speaker, ask, request.reply())
                    live.pop(request).reply.set_result(request.reply())


def serve(speaker: Speaker, host: str, port: int, allow_hidden: bool) -> None:
    """Until Ctrl-C. Whoever connects while the weights are being read waits for them."""
    from puretune.rollout import server

    def take(asks: list[Ask], is_retry: bool) -> list[Ask]:
        for index, ask in enumerate(asks):
            ask.seed = speaker.seed_of(next(count)) if ask.request.seed is None else [ask.request.seed % 2**32, index]
            arrived.put(ask)
        return asks

    def desk_for(given: str) -> Desk | None:
        return desk if not key or secrets.compare_digest(ascii(given), ascii(key)) else None

    key, arrived, count = os.environ.get("PURETUNE_API_KEY"), SimpleQueue[Ask](), itertools.count()
    sees = model_type(speaker.source) in MODEL_TYPES and can_see(speaker.net)
    reading = DataConfig(max_len=speaker.context, allow_hidden=allow_hidden)
    desk = Desk(Renderer(speaker.source, speaker.chat, reading, sees), speaker.source.address, take, is_training=False)
    with server.listening(desk_for, host, port, has_keys=bool(key)) as base_url:
        speaker = speaker.loaded(has_pictures=sees)
        say(f"Serving {desk.model} at {base_url}")
        _sample_forever(speaker, arrived)

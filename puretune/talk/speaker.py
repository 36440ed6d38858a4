"""A model that is ready to reply: turns to its prompt, and its tokens to text as they come."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import NamedTuple

import torch

import grad
import parallel
from puretune import decoding, hf, launch
from layers.pictures import Pictures
from model import LoraConfig
from puretune.images.marking import prompt_with_pictures
from puretune.images.tower import with_tower
from puretune.options import Config
from puretune.template import Chat, Message, decode, encode
from safeio import UserError, printable, require, warn

_NO_CHARACTER = "\ufffd"  # what a tokenizer makes of bytes that are no character, or not one yet


class Opened(NamedTuple):
    """All but the weights, so that a mistake in a prompt shows before they are loaded."""

    source: hf.Source
    net: hf.Model
    chat: Chat
    context: int
    is_raw: bool  # it continues plain text, with no template
    opening: list[Message]  # the system turn, if there is one


class Speaker(NamedTuple):
    model: Opened
    params: grad.Params
    transport: grad.Transport
    config: decoding.SampleConfig
    seed: int


def seeds(seed: int, numbers: Iterable[int]) -> list[list[int]]:
    return [[seed % 2**32, number] for number in numbers]


def open_model(
    config: hf.ModelConfig, raw: bool, system: str | None, build: str | None, device: torch.device
) -> Opened:
    """`build` names the user's own function that builds the model, as `train.train` takes one."""
    source = hf.open_source(config)
    if build:
        net = launch.load_function(build, "--build")(Config(model=config), source, device)
    else:
        net = hf.decoder(source, LoraConfig())
    if not net.arch:
        raise UserError(f"--build {build}: only a model that is built on model.py's decoder can generate")
    chat, is_raw = hf.open_chat(source, source.template, {}, date.today()), raw or not source.template
    if system and is_raw:
        warn("--system has no effect without a chat template")
    require(is_text(system or ""), "--system is not UTF-8 text")
    opening = [{"role": "system", "content": system}] if system else []
    return Opened(source, net, chat, net.arch.context, is_raw, opening)


def load(
    model: Opened, world: parallel.World, dtype: str, config: decoding.SampleConfig, seed: int, has_pictures: bool
) -> Speaker:
    if has_pictures:
        model = model._replace(net=with_tower(model.net, model.source, model.chat))
    compute_dtype = parallel.compute_dtype(dtype, world.device)
    params = hf.load_weights(model.net, model.net.shapes, world, compute_dtype)
    return Speaker(model, params, parallel.transport(world, compute_dtype), config, seed)


def is_text(text: str) -> bool:
    """Python hands over bytes that are not UTF-8 as lone surrogates, from the command line and from a pipe."""
    return not re.search("[\ud800-\udfff]", text)


def prompt_of(model: Opened, turns: list[Message], images: Sequence[str]) -> tuple[list[int], Pictures]:
    """The prompt for a reply to these turns. Without a template, only the last of them counts."""
    require(is_text(turns[-1]["content"]), "the prompt is not UTF-8 text")
    if images:
        return prompt_with_pictures(model.source, model.chat, model.opening + turns, list(images))
    if model.is_raw:
        return model.chat.bos + encode(model.chat, turns[-1]["content"]), ()
    return encode(model.chat, model.chat.render(model.opening + turns, None, True)), ()


def pieces(tokens: Iterable[int], to_text: Callable[[list[int]], str]) -> Iterator[str]:
    """The text of these tokens, as soon as each character is whole. A token's text may depend on those before it."""
    ids, shown = [], 0
    for token in tokens:
        ids.append(token)
        settled = to_text(ids).rstrip(_NO_CHARACTER)
        yield settled[shown:]
        shown = max(shown, len(settled))
    yield to_text(ids)[shown:]


def speak(speaker: Speaker, prompt: list[int], pictures: Pictures, turn: int) -> tuple[str, bool]:
    """Print a reply as it is written. Return it, and whether it came to its end."""
    net, chat, [seed] = speaker.model.net, speaker.model.chat, seeds(speaker.seed, [turn])
    drawn = decoding.stream(net, speaker.params, prompt, seed, chat.stops, speaker.config, speaker.transport, pictures)
    ids: list[int] = []

    def words() -> Iterator[int]:
        for token in drawn:
            ids.append(token)
            if token not in chat.stops:
                yield token

    for piece in pieces(words(), partial(decode, chat)):
        print(printable(piece), end="", flush=True)
    print(flush=True)
    has_stopped = ids[-1] in chat.stops
    return decode(chat, ids[:-1] if has_stopped else ids), has_stopped

"""What sample.py does. This file opens the model; the others talk with it, answer a file, and serve it."""

import re
from datetime import date
from typing import NamedTuple

import torch

import grad
import parallel
from puretune import hf, launch
from model import LoraConfig
from parallel import World
from puretune.decoding import SampleConfig
from puretune.images.tower import with_tower
from puretune.options import Config
from puretune.template import Chat, Message
from safeio import UserError, require


class Speaker(NamedTuple):
    source: hf.Source
    net: hf.Model
    chat: Chat
    context: int
    is_raw: bool  # the model continues plain text, with no chat template
    opening: list[Message]  # the system turn, if there is one
    sampling: SampleConfig
    seed: int
    world: World
    dtype: torch.dtype
    params: grad.Params  # empty until `loaded`, so that a mistake in a prompt shows before the weights are read

    @property
    def transport(self) -> grad.Transport:
        return parallel.transport(self.world, self.dtype)

    def seed_of(self, number: int) -> list[int]:
        """The seed for a turn of a conversation, or for a row of a file."""
        return [self.seed % 2**32, number]

    def loaded(self, has_pictures: bool) -> "Speaker":
        net = with_tower(self.net, self.source, self.chat) if has_pictures else self.net
        return self._replace(net=net, params=hf.load_weights(net, net.shapes, self.world, self.dtype))


def is_text(text: str) -> bool:
    """Python hands over bytes that are not UTF-8 as lone surrogates, from the command line and from a pipe."""
    return not re.search("[\ud800-\udfff]", text)


def open_speaker(
    config: Config, world: World, sampling: SampleConfig, seed: int, raw: bool, system: str | None, build: str | None
) -> Speaker:
    """`build` names a function of the user's that builds the model from `config`, as `train.train` takes one."""
    source = hf.open_source(config.model)
    if build:
        net = launch.load_function(build, "--build")(config, source, world.device)
    else:
        net = hf.decoder(source, LoraConfig(), plain=config.plain)
    if not net.arch:
        raise UserError(f"--build {build}: only a model that is built on model.py's decoder can generate")
    chat, is_raw = hf.open_chat(source, source.template, {}, date.today()), raw or not source.template
    require(system is None or not is_raw, "--system needs a chat template, which --raw or this model goes without")
    require(is_text(system or ""), "--system is not UTF-8 text")
    opening = [{"role": "system", "content": system}] if system is not None else []
    dtype = parallel.compute_dtype(config.dtype, world.device)
    return Speaker(source, net, chat, net.arch.context, is_raw, opening, sampling, seed, world, dtype, {})

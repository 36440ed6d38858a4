"""Playing episodes with the user's own agent, a function that calls the model through OpenAI's API.

Each episode has a key, and whatever is asked with that key is a turn of it. Requests are sampled in waves: once every
episode has asked or ended, and in the episodes' order. So the bits do not depend on how fast each agent is.
"""

import inspect
import json
import secrets
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from puretune import launch, prepare
from hooks import interruptible
from puretune.decoding import Reply, SampleConfig
from puretune.rollout.calls import Failed, Limits, Start, in_the_background, takes
from puretune.rollout.environments import Environment, Kind
from puretune.rollout.episodes import Draw, Episode
from puretune.rollout.history import Renderer, with_exchange
from puretune.rollout.prompts import FOR_AGENTS
from puretune.rollout.protocol import Ask, Desk, message_of
from safeio import require

_TICK = 0.05  # seconds between two looks at the clock
_SILENT = (
    "the agent has been silent for longer than --grpo.patience. Only --grpo.timeout ends one that hangs. "
    "An async agent needs an async client, or it holds up all other episodes."
)


@dataclass(eq=False, kw_only=True)
class Agent(Environment):
    """An environment that holds the whole conversation itself."""

    function: Callable[[Any, str, str], Any]
    address: str
    patience: float
    base_url: str = ""
    desks: dict[str, Desk] = field(default_factory=dict)  # by their keys, for the episodes that are going on
    changed: threading.Event = field(default_factory=threading.Event)  # an attempt has asked, or ended

    @property
    def reading(self) -> prepare.Reading:
        return FOR_AGENTS


@contextmanager
def open_agent(address: str, limits: Limits, patience: float) -> Iterator[Agent]:
    """The agent at this address, as an environment for `play`. Its endpoint is open within this block."""
    from puretune.rollout import server

    function = launch.load_function(address, "--grpo.agent")
    require(takes(inspect.signature(function), 3), f"--grpo.agent {address} must take (row, base_url, api_key)")
    agent = Agent({None: Kind()}, limits=limits, function=function, address=address, patience=patience)
    with server.listening(agent.desks.get) as agent.base_url:
        yield agent


class _Attempt:
    """One call of the agent, which begins at once. Only `take` runs in the server's thread."""

    def __init__(self, agent: Agent, renderer: Renderer, start: Start, max_turns: int, episode: Episode) -> None:
        self.agent, self.episode, self.max_turns = agent, episode, max_turns
        self.key, self.asks = secrets.token_hex(), list[Ask]()
        self.since = time.monotonic()  # its start, or its last reply
        self.is_late = False  # a wave has gone without it, since it last asked
        self.overlaps = 0  # requests that came while another was waiting
        self.desk = agent.desks[self.key] = Desk(renderer, "puretune", self.take, is_training=True)
        self.running = start(partial(agent.function, json.loads(episode.row.record), agent.base_url, self.key))
        self.running.add_done_callback(lambda _: agent.changed.set())

    @property
    def waiting(self) -> list[Ask]:
        return self.asks[len(self.episode.turns) :]

    @property
    def silence(self) -> float:
        """The seconds for which it has been the agent's turn. The wait for a reply does not count."""
        return 0 if self.waiting else time.monotonic() - self.since

    def take(self, asks: list[Ask], is_retry: bool) -> list[Ask]:
        require(len(asks) == 1, "n must be 1 in training")
        for earlier in reversed(self.asks):
            if (is_retry or earlier.is_abandoned) and earlier.request == asks[0].request:  # no turn is trained twice
                earlier.is_abandoned = False
                return [earlier]
        require(len(self.asks) < self.max_turns, f"the episode has had its {self.max_turns} replies (--grpo.max-turns)")
        self.overlaps += bool(self.waiting)
        self.asks += asks
        self.agent.changed.set()
        if self.key not in self.agent.desks:  # it has ended while this request was being read
            asks[0].reply.cancel()
        return asks

    def answer(self, ask: Ask, reply: Reply) -> None:
        episode = with_exchange(self.episode, ask.episode, reply, message_of(self.desk.renderer, ask, reply))
        is_cut = not reply.stopped and len(reply.ids) != ask.request.max_tokens  # by the run's limit, not the agent's
        limit = "reply" if is_cut else episode.limit
        self.since = time.monotonic()
        self.episode = episode._replace(limit=limit, out_of_turn=episode.out_of_turn + self.is_late)
        self.is_late = False
        ask.reply.set_result(reply)

    def end(self) -> None:
        self.agent.desks.pop(self.key, None)
        for ask in self.waiting:
            ask.reply.cancel()
        self.episode = self.episode._replace(out_of_turn=self.episode.out_of_turn + self.overlaps + len(self.waiting))


def _finished(attempt: _Attempt, result: Any) -> Episode:
    """The episode, with the agent's reward, or with the reason why it has none."""
    agent, episode = attempt.agent, attempt.episode
    if isinstance(result, Failed):
        topic, cause = type(result.error).__name__, "".join(traceback.format_exception(result.error, limit=-3))
    elif episode.turns:
        return episode._replace(outcome=result)
    else:
        advice = "an agent must give its client the base_url and the api_key that it gets"
        require(attempt.desk.has_been_asked, f"{agent.address} never called the model on {episode.place}; {advice}")
        topic, cause = "refused", "none of its requests could be answered"
    failure = f"the agent {agent.address} failed on {episode.place}: {cause.strip()}"
    agent.warn_once(topic, f"an episode has no reward, since {failure}")
    return episode._replace(failure=failure)


def _sampling(config: SampleConfig, ask: Ask) -> SampleConfig:
    """The loss assumes the run's own settings. An agent can only end a reply sooner."""
    most = min(config.max_new_tokens, ask.request.max_tokens or config.max_new_tokens)
    return replace(config, max_new_tokens=most, stop=(*config.stop, *ask.request.stops))


def _sample_wave(attempts: list[_Attempt], draw: Draw, config: SampleConfig) -> None:
    wave = []
    for attempt in attempts:
        waiting = attempt.waiting
        attempt.is_late |= not waiting
        for turn, ask in enumerate(waiting, len(attempt.episode.turns)):
            ask.seed = [*attempt.episode.seed, turn]
            wave.append((attempt, ask))
    replies = draw([(ask.episode, ask.seed, _sampling(config, ask)) for _, ask in wave])
    for (attempt, ask), reply in zip(wave, replies, strict=True):
        attempt.answer(ask, reply)


def by_agent(
    agent: Agent, renderer: Renderer, begun: list[Episode], draw: Draw, config: SampleConfig, max_turns: int
) -> list[Episode]:
    """Run the agent for all these episodes at once, and sample what they ask for, until each has ended."""
    live, finished, retries = dict[int, _Attempt](), list(begun), [agent.limits.retries] * len(begun)

    def end(i: int, result: Any) -> None:
        attempt = live[i]
        attempt.end()
        attempt.running.cancel()
        if isinstance(result, Failed) and retries[i]:
            retries[i] -= 1
            anew = begun[i]._replace(out_of_turn=attempt.episode.out_of_turn)
            live[i] = _Attempt(agent, renderer, start, max_turns, anew)
            live[i].is_late = attempt.is_late
        else:
            finished[i] = _finished(live.pop(i), result)

    @interruptible()
    def wait_for_a_wave() -> bool:
        """False once all episodes have ended."""
        while True:
            agent.changed.clear()
            for i, attempt in list(live.items()):
                if attempt.running.done():
                    end(i, attempt.running.result())
                elif agent.limits.timeout and attempt.silence > agent.limits.timeout:
                    end(i, Failed(TimeoutError(f"it has neither asked nor ended for {agent.limits.timeout:g} s")))
                elif attempt.silence > agent.patience:
                    agent.warn_once("silent", f"on {attempt.episode.place}, {_SILENT}")
            are_in = all(attempt.waiting or attempt.silence > agent.patience for attempt in live.values())
            if not live or (are_in and any(attempt.waiting for attempt in live.values())):
                return bool(live)
            agent.changed.wait(_TICK)

    with in_the_background() as start:
        try:
            for i, episode in enumerate(begun):
                live[i] = _Attempt(agent, renderer, start, max_turns, episode)
            while wait_for_a_wave():
                _sample_wave(list(live.values()), draw, config)
        finally:
            for attempt in live.values():
                attempt.end()
    return finished

"""Playing episodes: open each, sample a reply for all that go on, let the environment answer, and so on."""

import json
from functools import partial

from tqdm import tqdm

import data
import parallel
from puretune import decoding
from grad import Params
from pack import Row
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.rollout.environments import Environment, Respond
from puretune.rollout.episodes import Episode
from puretune.rollout.opening import opened
from puretune.rollout.replies import find_reader
from puretune.rollout.setting import Setting
from puretune.rollout.turns import answered, with_reply
from puretune.template import decode
from safeio import say


def _for_other_ranks(episode: Episode) -> Episode:
    """A user's turn may hold what cannot be sent."""
    messages = json.loads(json.dumps(episode.messages, default=str, skipkeys=True))
    return episode._replace(messages=tuple(messages), environment=None)


def play(
    job: Job,
    params: Params,
    rows: list[Row],
    seeds: list[list[int]],
    config: SampleConfig,
    group_size: int = 1,
    environment: Environment | Respond | None = None,
    max_turns: int = 1,
) -> list[Episode]:
    """`group_size` episodes for each row, one group after another. A row's episodes follow from its seed.

    With an `Environment`, call this and score the episodes within its `leaving`.
    """
    world, chat = job.world, job.tokenizer
    setting = Setting(environment, job.source, chat, job.config.data, job.sets, bool(job.net.tower))
    agree, my_seeds = partial(parallel.all_agree, world), parallel.share(world, seeds)
    episodes = opened(setting, parallel.share(world, rows), group_size)
    layout, is_hidden = "{l_bar}{bar}| {elapsed}", True if world.rank else None
    bar = tqdm(desc="sampling", total=0, bar_format=layout, delay=1, leave=False, disable=is_hidden)
    with bar, decoding.session(job.net, partial(decode, chat), bool(environment) and max_turns > 1, bar.update) as net:
        for turn in range(max_turns):
            going_on = {i: episode.context for i, episode in episodes.items() if episode.context}
            if agree(not going_on):  # ranks wait for each other's tools here, where no timeout is near
                break
            bar.total = bar.n + len(going_on) * config.max_new_tokens
            turn_seeds = [[*my_seeds[i // group_size], episodes[i].index_in_group, turn] for i in going_on]
            contexts, pictures = list(going_on.values()), [episodes[i].row.pictures for i in going_on]
            replies = decoding.sample(
                net, params, contexts, turn_seeds, chat.stops, config, job.transport, agree, pictures
            )
            replied = {i: with_reply(setting, episodes[i], reply) for i, reply in zip(going_on, replies, strict=True)}
            episodes |= replied | answered(setting, replied, is_last=turn + 1 == max_turns)
    mine = list(episodes.values())
    by_rank = parallel.collect(world, list(map(_for_other_ranks, mine)) if world.size > 1 else [])
    return [episode for rank, sent in enumerate(by_rank) for episode in (mine if rank == world.rank else sent)]


def check(environment: Environment | None, job: Job) -> None:
    """For `train`'s `on_plan`: refuse a template that cannot carry the tools. A dry run shows what `reset` adds."""
    setting = Setting(environment, job.source, job.tokenizer, job.config.data, job.sets, bool(job.net.tower))
    if setting.environment.has_tools:
        find_reader(setting.chat, job.source)
    if job.config.dryrun and any(kind.make for kind in setting.environment.kinds.values()):
        with setting.environment.leaving():
            episode = opened(setting, [data.row(job.sets["train"], 0)], 1)[0]
        say(f"After reset, an episode of {episode.place} begins so:\n{decode(setting.chat, episode.context)}\n")

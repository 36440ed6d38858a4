"""Greedy replies to validation rows, and their rewards. They are sampled and scored as GRPO's episodes are."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import feeds
import parallel
from decoding import SampleConfig
from grad import Params
from hooks import Metrics
from job import Job
from pack import Row
from recipes import _episodes, _rewards
from recipes._episodes import Episode
from rows import Fields, parse
from safeio.errors import UserError
from template import decode
from validation._rows import Shown
from vision._records import take_pictures


def load_rewards(job: Job) -> dict[str, _rewards.Reward]:
    return _rewards.load(job.config.val.reward, "--val.reward")


def reward_metrics(names: list[str]) -> list[str]:
    """What is logged for these rewards: their sum, and each of them if there are several."""
    each = [f"reward/{name}" for name in names] if len(names) > 1 else []
    return ["reward", *each] if names else []


def _question(row: Row, fields: Fields) -> str | None:
    with suppress(UserError, AttributeError, IndexError):  # plain text, or a shape that only the user's code knows
        said: Any = parse(take_pictures(json.loads(row.record))[0], fields)
        return [message["content"] for message in said.messages if message["role"] == "user"][-1]
    return None


def _score(job: Job, episodes: list[Episode], step: int) -> tuple[list[Shown], Metrics]:
    """Each reply's columns, and the metrics that the rewards have logged themselves."""
    rewards = load_rewards(job)
    by_address = dict(zip(job.config.val.reward, rewards.values(), strict=True))  # an error then names the address
    held_out = [dataset for name, dataset in job.sets.items() if name != "train"]
    call = _rewards.Call(job, step, _rewards.column_names(held_out), columns={}, metrics={})
    scored = []
    for i, scores in enumerate(_rewards.score(by_address, episodes, call)):
        given = [score for score in scores.values() if score is not None]
        numbers = [sum(given) if given else None, *scores.values()]
        logged = {name: str(column[i]) for name, column in call.columns.items() if i < len(column)}
        scored.append(logged | dict(zip(reward_metrics(list(rewards)), numbers, strict=False)))
    return scored, feeds.means([call.metrics])


def answer(job: Job, params: Params, rows: list[Row], step: int) -> tuple[list[Shown], Metrics]:
    """A greedy reply to each row, with its rewards; and what those have logged. The ranks share the sampling."""
    greedy, mine = SampleConfig(job.config.val.max_new_tokens, temperature=0), _episodes.share(rows, job.world)
    episodes = _episodes.join(_episodes.play(job, params, mine, [[0]] * len(mine), 1, greedy), job.world)
    replies = []
    for row, episode in zip(rows, episodes, strict=True):
        asked = _question(row, job.config.data.fields) or decode(job.tokenizer, feeds.prompt_ids(row))
        replies.append({"prompt": asked, "reply": episode.last_reply})
    if not job.config.val.reward:
        return replies, {}
    scored, logged = parallel.on_leader(job.world, partial(_score, job, episodes, step))
    return [reply | columns for reply, columns in zip(replies, scored, strict=True)], logged


def mean_rewards(replies: list[Shown]) -> Metrics:
    """Each reward's mean over the replies that it applies to."""
    numbers = [{name: value for name, value in reply.items() if isinstance(value, float)} for reply in replies]
    return feeds.means(numbers)


def with_replies(shown: list[Shown], rows: list[Row], replies: list[Shown], step: int) -> list[Shown]:
    """Each reply joins its row's entry. If a feed shows samples in place of the rows, it gets an entry of its own."""
    if not any("reply" in entry for entry in shown):
        return [entry | reply for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    places = [{"step": step, "split": "val", "file": row.file, "line": row.line, "text": ""} for row in rows]
    return [place | reply for place, reply in zip(places, replies, strict=True)] + shown

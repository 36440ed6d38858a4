"""Greedy replies to validation rows, and their rewards. They are sampled and scored as GRPO's episodes are."""

import json
from contextlib import suppress
from typing import Any

import feeds
import rollout
from _internal.images.records import take_pictures
from _internal.scores import beside
from _internal.validation.breakdown import Shown
from decoding import SampleConfig
from grad import Params
from hooks import Metrics
from job import Job
from options import ValConfig
from pack import Row
from rows import Fields, parse
from safeio import UserError, warn
from template import decode


def reward_metrics(names: list[str]) -> list[str]:
    """What is logged for these rewards: their sum, and each of them if there are several."""
    each = [f"reward/{name}" for name in names] if len(names) > 1 else []
    return ["reward", *each] if names else []


def _question(row: Row, fields: Fields) -> str | None:
    with suppress(UserError, AttributeError, IndexError):  # plain text, or a shape that only the user's code knows
        said: Any = parse(take_pictures(json.loads(row.record))[0], fields)
        return [message["content"] for message in said.messages if message["role"] == "user"][-1]
    return None


def answer(job: Job, val: ValConfig, params: Params, rows: list[Row], step: int) -> tuple[list[Shown], Metrics]:
    """A greedy reply to each row, with its rewards; and what those have logged."""
    episodes = rollout.play(job, params, rows, [[0]] * len(rows), SampleConfig(val.max_new_tokens, temperature=0))
    replies: list[Shown] = []
    for row, episode in zip(rows, episodes, strict=True):
        asked = _question(row, episode.fields) or decode(job.tokenizer, feeds.prompt_ids(row))
        replies.append({"prompt": asked, "reply": episode.last_reply})
    if not val.reward:
        return replies, {}
    rewards = rollout.load_rewards(val.reward, "--val.reward")
    scores, logged = rollout.scorer(job, rewards, for_validation=True)(episodes, step)
    for reply, score in zip(replies, scores, strict=True):
        reply.update(zip(reward_metrics(list(rewards)), [score.total, *score.by_name.values()], strict=False))
        reply.update(beside({*reply, "step", "split", "file", "line", "text", "loss"}, score.columns))
    for name in rewards:
        if all(score.by_name[name] is None for score in scores):
            warn(f"at step {step}, the reward {name} is None for every reply")
    return replies, logged


def mean_rewards(replies: list[Shown]) -> Metrics:
    """Each reward's mean over the replies that it applies to."""
    numbers = [{name: value for name, value in reply.items() if isinstance(value, float)} for reply in replies]
    return feeds.means(numbers)


def with_replies(shown: list[Shown], rows: list[Row], replies: list[Shown]) -> list[Shown]:
    """Each reply joins its row's entry. If a feed shows samples in place of the rows, it gets an entry of its own."""
    if not any("reply" in entry for entry in shown):
        return [entry | reply for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    places = [{"file": row.file, "line": row.line, "text": ""} for row in rows]
    return [place | reply for place, reply in zip(places, replies, strict=True)] + shown

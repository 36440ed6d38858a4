"""Replies to validation rows, and their rewards. They are sampled and scored as GRPO's episodes are."""

from puretune import feeds, rollout
from grad import Params
from hooks import Metrics
from pack import Row
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.options import ValConfig
from puretune.rows import Conversation
from puretune.rows.prompts import question_of
from puretune.scores import beside
from puretune.validation.breakdown import Shown
from safeio import warn


def reward_metrics(names: list[str]) -> list[str]:
    """What is logged for these rewards: their sum, and each of them if there are several."""
    each = [f"reward/{name}" for name in names] if len(names) > 1 else []
    return ["reward", *each] if names else []


def answer(
    job: Job, val: ValConfig, seed: int, params: Params, rows: list[Row], step: int
) -> tuple[list[Shown], Metrics]:
    """`val.samples` replies to each row in turn, with their rewards; and what those have logged."""
    config, seeds = SampleConfig(val.max_new_tokens, val.drawn_at), rollout.seeds(seed, step, "val", rows)
    episodes = rollout.play(job, params, rows, seeds, config, val.samples)
    replies: list[Shown] = []
    for episode in episodes:
        asked = question_of(episode.prompt)
        if isinstance(episode.prompt, Conversation):
            asked = next((one["content"] for one in episode.prompt.messages[::-1] if one["role"] == "user"), asked)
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


def mean_rewards(replies: list[Shown], samples: int) -> Metrics:
    """Each reward's mean over the replies that it applies to; and pass@k, from each row's `samples` replies."""
    numbers = [{name: value for name, value in reply.items() if isinstance(value, float)} for reply in replies]
    totals = [reply.get("reward") for reply in replies]
    groups = [totals[start : start + samples] for start in range(0, len(totals), samples)]
    return feeds.means([*numbers, rollout.pass_rates(groups, samples)])


def with_replies(shown: list[Shown], rows: list[Row], replies: list[Shown]) -> list[Shown]:
    """A row's only reply joins its entry. Several, or one beside a feed's samples, get entries of their own."""
    if len(replies) == len(rows) and not any("reply" in entry for entry in shown):
        return [entry | reply for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    places = [
        {"file": row.file, "line": row.line, "text": ""} for row in rows for _ in range(len(replies) // len(rows))
    ]
    return [place | reply for place, reply in zip(places, replies, strict=True)] + shown

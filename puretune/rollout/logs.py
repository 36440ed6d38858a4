"""What the user is told of episodes and their scores: metrics, tables, and the signs of a run that cannot learn."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import data
from puretune import feeds
from hooks import STEP_METRICS, Metrics
from puretune.files.json_rows import json_text
from puretune.images.sources import without_content
from puretune.job import Job
from puretune.rollout.agents import Agent
from puretune.rollout.environments import Environment
from puretune.rollout.episodes import Episode
from puretune.rollout.forms import Reward
from puretune.rollout.rewards import Group, Sample, ties, totals
from puretune.rows import question_of
from puretune.rows.parts import are_result_parts
from puretune.scores import beside
from puretune.template import Chat, Message, decode
from puretune.template.chat import REASONING_FIELDS
from safeio import RunError, require, warn

_Figures = dict[str, Any]  # a feed's metrics: each is a number, or a list to be averaged
_MOST_LOGGED = 4000  # characters of a tool's or an environment's turn
_PATIENCE = 5  # steps in a row with no reward
# The share of the first step's episodes that a default limit may end. Turns get more, since all their calls have run.
_LIMITS = {"reply": ("--sample.max-new-tokens", 1 / 2), "turns": ("--grpo.max-turns", 3 / 4)}
_ADVICE = {
    "tied": "every group's rewards tie, so there is no gradient. Look at the replies in conversations.jsonl; try a "
    "larger --grpo.group-size, --grpo.refill, other prompts, or a reward with partial credit",
    "reply": "every reply is cut off. Raise --sample.max-new-tokens, or start from a model that stops",
    "length": "episodes end because the next turn does not fit into --data.max-len, or the model's context",
    "turns": "episodes still call tools in their last allowed reply. To let them finish, raise --grpo.max-turns",
    "out_of_turn": "some of the agent's requests were sampled out of turn, so the run will not repeat bit for bit. "
    "An episode was silent for longer than --grpo.patience, or made several requests at once",
}


# Metrics


def pass_rates(groups: Sequence[Sequence[float | None]], size: int) -> dict[str, list[float]]:
    """pass@k for each group of `size` rewards: an unbiased estimate of the chance that one of k replies is above 0.

    k is 1, `size`, and the powers of two between. None is left out, and so is a group with fewer than k rewards.
    """
    counts = [(sum(r is not None for r in group), sum(r is not None and r <= 0 for r in group)) for group in groups]
    return {
        f"pass@{k}": [1 - math.comb(failed, k) / math.comb(scored, k) for scored, failed in counts if scored >= k]
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }


def figures(episodes: Sequence[Episode], has_environment: bool) -> dict[str, list[Any]]:
    """The episodes' lengths and counts, as lists for a feed's metrics."""
    found: dict[str, list[Any]] = {
        "reply_tokens": [len(episode.sampled_ids) for episode in episodes],
        "truncated": [episode.was_cut for episode in episodes],
        "entropy": [x for episode in episodes for _, reply in episode.turns for x in reply.entropies],
    }
    if has_environment:
        found["turns"] = [len(episode.turns) for episode in episodes]
        found["tool_calls"] = [episode.tool_calls for episode in episodes]
        found["tool_errors"] = [episode.tool_errors for episode in episodes]
    return found


def _passable(rewards: dict[str, Reward]) -> list[str]:
    return [name for name, reward in rewards.items() if not reward.is_penalty]


def reward_figures(samples: Sequence[Sample], rewards: dict[str, Reward], size: int) -> dict[str, list[float]]:
    """`reward`, which is the weighted sum; and for each reward `reward/NAME`, and pass@k in groups of `size`.

    With several rewards that is `pass@K/NAME`. The sum has none, since a reward for the format alone lifts it above 0.
    """
    found, passable = {"reward": totals(samples)}, _passable(rewards)
    for name in rewards:
        values = [sample.score.by_name[name] for sample in samples]
        found[f"reward/{name}"] = [value for value in values if value is not None]
        if name in passable:
            rates = pass_rates([values[start : start + size] for start in range(0, len(values), size)], size)
            found |= {f"{metric}/{name}" if len(passable) > 1 else metric: rate for metric, rate in rates.items()}
    return found


# Tables


def _as_text(content: Any, is_reply: bool) -> str:
    if are_result_parts(content):
        text = "".join(str(part.get("text", f"[{part['type']}]")) for part in content)
    else:
        text = json_text(content) if isinstance(content, list) else "" if content is None else str(content)
    if len(text) > _MOST_LOGGED and not is_reply:
        text = f"{text[:_MOST_LOGGED]}... ({len(text):,} characters in all)"
    return text.encode(errors="backslashreplace").decode()


def _lines(message: Message) -> list[str]:
    role, calls = message["role"], message.get("tool_calls")
    lines = [f"{role} thinks: {message[name]}" for name in REASONING_FIELDS if message.get(name)][:1]
    if message.get("content") or not calls:
        lines.append(f"{message.get('name') or role}: {_as_text(message.get('content'), role == 'assistant')}")
    for call in calls or []:
        function = call.get("function", call)
        lines.append(f"{role} calls {function.get('name')} {json.dumps(function.get('arguments'), ensure_ascii=False)}")
    return lines


def _as_sft_row(episode: Episode) -> dict[str, Any]:
    """The columns that let a logged episode be trained on as it is."""
    images = without_content([picture.source for picture in episode.row.pictures])
    columns = {"tools": episode.tools, "chat_template_kwargs": episode.variables, "images": images}
    return {"messages": list(episode.history)} | {name: value for name, value in columns.items() if value}


def shown(chat: Chat, episode: Episode) -> dict[str, Any]:
    """An entry for the conversation tables. `text` is the last context and reply, and `reply` lists every turn."""
    last = [[*context, *reply.ids] for context, reply in episode.turns[-1:]]  # an agent may fail before it asks
    is_one_reply = len(episode.messages) == 1 and episode.messages[0].keys() == {"role", "content"}
    return {
        "file": episode.row.file,
        "line": episode.row.line,
        "text": "".join(decode(chat, ids) for ids in last),
        "prompt": question_of(episode.prompt),
        "reply": episode.last_reply if is_one_reply else "\n".join(x for one in episode.messages for x in _lines(one)),
        **({} if isinstance(episode.prompt, str) else _as_sft_row(episode)),
    }


def table_entry(chat: Chat, sample: Sample) -> dict[str, Any]:
    """`shown`, with the sample's rewards and advantages, and the columns that the rewards have logged."""
    score, entry = sample.score, shown(chat, sample.episode)
    entry |= {"reward": score.total} if score.by_name else {}
    entry |= {"failure": sample.episode.failure} if sample.episode.failure else {}
    entry |= {"advantage": sample.advantages[0]} if sample.advantages else {}
    entry |= {f"reward/{name}": value for name, value in score.by_name.items()}
    entry |= {"reward_by_turn": list(score.by_turn)} if score.by_turn else {}
    if sample.advantages and (score.by_turn or len(set(sample.advantages)) > 1):
        entry["advantage_by_turn"] = list(sample.advantages)
    return entry | beside({*entry, "step", "split", "loss"}, score.columns)


# Watching a run


@dataclass
class Monitor:
    """For a feed that trains on groups of samples. It gives each batch's metrics, and watches for trouble."""

    rewards: dict[str, Reward]
    environment: Environment | None
    given_limits: dict[str, int | None]  # by their names in `Episode.limit`; None if the user has left the default
    own_metrics: tuple[str, ...]  # those that the feed and the loss add
    warned: set[str] = field(default_factory=set)
    unrewarded: int = 0  # steps in a row

    def _figures(self, groups: list[Group]) -> _Figures:
        """A reward's accuracy is its pass@1, with each sample taken alone."""
        samples = [sample for group in groups for sample in group]
        found = {re.sub("^pass@1", "accuracy", name): x for name, x in reward_figures(samples, self.rewards, 1).items()}
        found |= figures([sample.episode for sample in samples], bool(self.environment))
        if isinstance(self.environment, Agent):  # which keeps its tools' errors to itself
            del found["tool_errors"]
            found["failed"] = [bool(sample.episode.failure) for sample in samples]
            found["out_of_turn"] = [sum(sample.episode.out_of_turn for sample in samples)]
        return found | {"tied": list(map(ties, groups))}

    def metric_names(self, size: int) -> tuple[str, ...]:
        """For `Objective.metrics`, if validation samples groups of `size`."""
        names = *self._figures([]), *self.own_metrics, "sampled_tokens", *reward_figures([], self.rewards, size)
        return (*names, "...") if any(reward.logs_metrics for reward in self.rewards.values()) else names

    def metrics(self, job: Job, step: int, split: str, groups: list[Group], logs: list[Metrics]) -> _Figures:
        """The metrics of all the groups that were drawn for a batch. `logs` holds what the rewards have logged."""
        samples, metrics = [sample for group in groups for sample in group], self._figures(groups)
        limits = [sample.episode.limit for sample in samples]
        if split == "train" and isinstance(self.environment, Agent) and all(one.episode.failure for one in samples):
            raise RunError(f"at step {step}, every episode has failed; {samples[0].episode.failure}")
        if (step, split) == (1, "train"):
            self._check_limits(limits)
        if split == "train" or job.config.val.only:
            self._warn_of_trouble(step, set(limits), metrics)
        if split == "train":
            self._check_rewarded(step, min(_PATIENCE, job.schedule.total_steps), metrics)
            for name, files in data.files_by_source(job.sets["train"]).items():
                metrics[f"{name}/reward"] = totals([sample for sample in samples if sample.episode.row.file in files])
            metrics["sampled_tokens"] = sum(metrics["reply_tokens"])
        else:
            metrics |= reward_figures(samples, self.rewards, len(groups[0]))
        return metrics | beside({*metrics, *self.own_metrics, *STEP_METRICS, "accuracy"}, feeds.means(logs))

    def _check_limits(self, limits: Sequence[str | None]) -> None:
        """An episode that a limit ends is scored as it stands. If most end so, that has to be the user's own choice."""
        for limit, (flag, share) in _LIMITS.items():
            cut = limits.count(limit)
            require(
                self.given_limits[limit] or cut <= share * len(limits),
                f"{cut} of the first step's {len(limits)} episodes were cut off by the default of {flag}, and would be "
                "scored as they stand. Raise it to let them finish. Any limit that you give is taken as meant.",
            )

    def _check_rewarded(self, step: int, patience: int, metrics: _Figures) -> None:
        names = _passable(self.rewards)
        self.unrewarded = 0 if any(metrics[f"reward/{name}"] for name in names) else self.unrewarded + 1
        problem = f"the reward {' and '.join(names)} gave only None for {patience} step(s) in a row"
        require(self.unrewarded < patience, f"at step {step}, {problem}, so nothing is learned")

    def _warn_of_trouble(self, step: int, limits: set[Any], metrics: _Figures) -> None:
        found = [f"reward/{name} is None for every sample" for name in self.rewards if not metrics[f"reward/{name}"]]
        found += [_ADVICE[limit] for limit in ("length", "turns") if limit in limits]
        found += [_ADVICE["reply"]] if limits == {"reply"} else []
        found += [_ADVICE["out_of_turn"]] if any(metrics.get("out_of_turn", ())) else []
        if 1 <= step <= 3 and metrics["reward"] and all(metrics["tied"]):  # later, the task may have been learned
            found.append(_ADVICE["tied"])
        for trouble in sorted(set(found) - self.warned):
            warn(f"at step {step}, {trouble}")
            self.warned.add(trouble)

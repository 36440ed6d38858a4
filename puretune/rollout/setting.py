"""What a rank plays its episodes with: the environment, and the model's template and way of calling tools."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from puretune import hf
from data import DataConfig, Dataset
from puretune.chat.prompts import prompt_text
from puretune.images.processing import Processor
from puretune.images.sources import EXTRA
from puretune.rollout.calls import blaming, call_all
from puretune.rollout.environments import Environment, Kind, Respond
from puretune.rollout.episodes import Episode, column_names
from puretune.rollout.history import read_given, rendered
from puretune.rollout.replies import Reader, find_reader
from puretune.template import Chat, Message
from safeio import require, warn

Episodes = dict[int, Episode]  # some of a rank's, by their places among all of them


class Setting:
    def __init__(
        self,
        environment: Environment | Respond | None,
        source: hf.Source,
        chat: Chat,
        rows: DataConfig,
        sets: dict[str, Dataset],
        sees: bool,
    ) -> None:
        if not isinstance(environment, Environment):
            environment = Environment({None: Kind(respond=environment)})
        if not environment.column_names and any(kind.make for kind in environment.kinds.values()):
            environment.column_names = column_names(sets.values())
        self.environment, self.chat, self.rows, self.sees = environment, chat, rows, sees
        self.processor = Processor(source, chat)

    @cached_property
    def reader(self) -> Reader:
        return find_reader(self.chat, self.processor.source)

    def kind_of(self, episode: Episode) -> Kind:
        return self.environment.kind_of(episode.columns)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.environment.warned_of:
            self.environment.warned_of.add(topic)
            warn(message, every_rank=True)

    def for_each(
        self, episodes: Episodes, failure: str, call: Callable[[Episode], Any], then: Callable[[Episode, Any], Episode]
    ) -> Episodes:
        """Make the user's `call` for all side by side, and `then` put each one's result into it."""
        calls = {i: (f"{failure} on {episode.place}", partial(call, episode)) for i, episode in episodes.items()}
        results, changed = call_all(list(calls.values()), self.environment.limits), {}
        for i, result in zip(calls, results, strict=True):
            with blaming(calls[i][0]):
                changed[i] = then(episodes[i], result)
        return changed

    def read_given(self, episode: Episode, turns: Sequence[Message]) -> tuple[Episode, list[Message]]:
        """The episode with these turns' pictures, and the turns as a template takes them."""
        messages, pictures = read_given(turns, self.processor, self.rows.image_folder)
        require(self.sees or not pictures, EXTRA)
        return episode._replace(row=episode.row._replace(pictures=episode.row.pictures + pictures)), messages

    def context(self, episode: Episode, history: Sequence[Message]) -> list[int]:
        """For the next reply. The file's prompt may have begun the first one."""

        def render(turns: list[Message]) -> str:
            if episode.turns:
                return self.chat.render(turns, episode.tools, True)
            return prompt_text(self.chat, turns, episode.tools)

        spelled = self.reader.spell(list(history)) if episode.has_tools else history
        return rendered(render, spelled, episode.row.pictures, self.processor)
